"""A client's own rows and model, and the update that they give."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hushfed.algorithms.client_scores import scorer_for
from hushfed.algorithms.local_training import codec_for, noise_alone
from hushfed.algorithms.personalisation import personal_model
from hushfed.coordination.setup import set_up_model, with_rows
from hushfed.data.arrays import ArraySource
from hushfed.data.clients import Block, Clients, Indices
from hushfed.data.dataset import Dataset, held_out
from hushfed.data.federation import Federation
from hushfed.data.files import READING_KEYS
from hushfed.data.lazy import Items, surveyed
from hushfed.data.own_rows import load_own
from hushfed.data.schema import form_of
from hushfed.deployment.client.consent import Agreement
from hushfed.deployment.protocol.terms import START, Terms, tensors_of
from hushfed.deployment.protocol.wire import MOST_EXTRA, CheatError, Listed, QueryHead, Shaped
from hushfed.errors import InputError, ModelError
from hushfed.learning.hooks import NO_HOOKS, Hooks
from hushfed.learning.learner import Learner
from hushfed.learning.metrics import Quality, evaluate
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.rounds.algorithm import PARAMS, Request
from hushfed.rounds.client import zero_uploads
from hushfed.rounds.plan import Plan
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.folder import FORMAT, digest
from hushfed.spec.loading import load_spec
from hushfed.spec.schema import Spec
from hushfed.spec.stages import StageName, stage_rounds
from hushfed.updates.clipping import SCORES, Uploads
from hushfed.updates.updates import DenseUpdates

# torch's generator and its tracing are the process's, so clients that share one take turns.
_TORCH = RLock()
Fetch = Callable[[Listed, int], bytes]


@dataclass(frozen=True)
class _AnyNumber:
    """One client, under whichever number the coordinator gives it."""

    only: Clients

    @property
    def sizes(self) -> Indices:
        return self.only.sizes

    def select(self, clients: Indices) -> Block:
        return self.only.select(np.zeros_like(clients))

    def fingerprint(self) -> int:
        return self.only.fingerprint()


class LocalTrainer:
    def __init__(
        self,
        agreement: Agreement,
        client: str,
        data: Path | Federation,
        code: Iterable[Path],
        reading: Mapping[str, Any],
        fetch: Fetch,
        hooks: Hooks = NO_HOOKS,
    ) -> None:
        terms, plan = agreement.terms, agreement.plan
        self.spec = spec = _with_own_spelling(_with_own_code(terms, code, hooks), reading)
        self.client, self._data, self._agreement = client, data, agreement
        self._format_1 = terms.run_format == 1
        # Whether it takes a place must not depend on the rows, so they wait until it has one.
        dataset = None if spec.checks_in and plan.claim else self._load()
        sample = dataset.sample() if dataset else form_of(spec).sample()
        with _torch_to_itself():
            self._shared = shared = set_up_model(spec, sample, terms.facts, plan=plan, hooks=hooks)
            self.layout, self.code = shared.learner.layout, shared.code
            if tensors_of(self.layout) != terms.tensors:
                raise ModelError(
                    "The model that is built here has other weights than the coordinator's. "
                    "Both sides need the same versions of hushfed and of what the model imports."
                )
            whole = shared.whole.module.state_dict().values()
            self.longest_file = sum(8 * t.numel() for t in whole) + 4 * MOST_EXTRA
            if start := terms.file(START):
                _load_start(shared.whole.module, fetch(start, self.longest_file))
            # Bounds on what a coordinator can make this client allocate.
            self._longest_answer = max(4 * shared.answer_length, MOST_EXTRA // 8)
        model, alone = self.layout.size * self.layout.dtype.itemsize, not stage_rounds(spec)
        self.longest_query = max(model * (1 if spec.trains_by_fedavg and alone else 4), MOST_EXTRA)
        self.codec = codec_for(spec, self.layout)
        self._latest: Tensor | None = None
        self.notes: tuple[str, ...] = ()
        self.has_read, self._units = False, spec.training.min_examples
        if dataset:
            self._take(dataset)

    def read_afresh(self) -> None:
        self._take(self._load())

    def _load(self) -> Dataset:
        return load_own(self.spec, self._data, self.client, format_1=self._format_1)

    def _take(self, dataset: Dataset) -> None:
        spec, shared, plan = self.spec, self._shared, self._agreement.plan
        self._units = int(dataset.unit_counts[0])
        self.has_enough_rows = self._units >= spec.training.min_examples
        few = ["This client is below training.min_examples, and does not train."]
        self.notes = (*dataset.notes, *few * (not self.has_enough_rows))
        with _torch_to_itself():
            setup = with_rows(shared, dataset)
            self._clients, side = _AnyNumber(setup.fed_clients), setup.client_side()
            stages = {n: setup.in_stage(setup.stage(n), own_rows=True) for n in stage_rounds(spec)}
            self._stages = {
                name: (staged.client_side(), _AnyNumber(staged.fed_clients))
                for name, staged in stages.items()
            }
            held = dataset.own_test and _AnyNumber(dataset.own_test)
            scorer = scorer_for(plan, setup.learner, held, dataset.own_test_persons)
            self._side = replace(side, scorer=scorer)
        self._personal = partial(personal_model, spec, setup.whole, dataset, side.memory)
        self._measure = (
            _own_measure(spec, shared.learner, dataset, self._data)
            if shared.learner.metrics and not spec.reads_cells
            else None
        )
        self.has_read = True

    def takes_part(self, stage: StageName | None) -> bool:
        if stage == "evaluate":
            return stage in self._stages and bool(self._stages[stage][1].sizes[0])
        return bool(self.has_enough_rows)

    def answers(self, query: QueryHead, plan: Plan) -> bool:
        if plan.spec.trains_by_fedavg:
            model = Shaped(PARAMS, query.type, (self.layout.size,))
            return query.length == self.layout.size and model in query.tensors
        return query.length <= self._longest_answer

    def uploads(
        self, request: Request, member: int, memory: Arrays, stage: StageName | None = None
    ) -> Uploads:
        if stage:
            side, clients = self._stages[stage]
            with _torch_to_itself():
                return replace(side.uploads(request, clients, np.array([member])), norms=None)
        self._side.memory.restore(_renumbered(memory, member))
        self._latest = request.query.broadcast.get(PARAMS)
        with _torch_to_itself():
            return replace(
                self._side.uploads(request, self._clients, np.array([member])), norms=None
            )

    def zeros(self, request: Request, member: int, plan: Plan) -> Uploads:
        """What a client with too few rows sends, as in a simulation."""
        scored = plan.spec.evaluation is not None
        return replace(
            zero_uploads(plan.mechanism, request, np.array([member]), scored), norms=None
        )

    def after_failure(self, request: Request, member: int, plan: Plan) -> Uploads:
        """Zeros, with any noise that an answer would have had."""
        if (mechanism := plan.mechanism.dp_sgd) is None:
            return self.zeros(request, member, plan)
        units, scores = max(self._units, self.spec.training.min_examples), None
        with _torch_to_itself():
            own = self._shared.hooks.client_optimizer
            row = noise_alone(plan, request, member, units, own, self.layout)
        if plan.spec.evaluation:
            stream = mechanism.randomness.stream(f"scores/{member}", request.round)
            nothing = torch.zeros(SCORES, dtype=torch.float64)
            scores = mechanism.with_clip(1.0).noised(nothing, stream, mechanism.steps)[None]
        members, counts = np.array([member]), np.array([units])
        uploads = mechanism.clipper.uploads(members, DenseUpdates(row[None]), counts)
        return replace(uploads, scores=scores, norms=None)

    def quality(self) -> Quality | None:
        """Of the last model that this client was sent to train. It never leaves the client."""
        if self._latest is None or self._measure is None:
            return None
        with _torch_to_itself():
            return self._measure(self._latest)

    def memory(self) -> Arrays:
        return self._side.memory.arrays()

    def personal(self, params: Tensor, memory: Arrays) -> bytes:
        """This client's own model, as safetensors."""
        if not self.has_read:
            self.read_afresh()
        self._side.memory.restore(_renumbered(memory, 0))
        with _torch_to_itself():
            weights = self._personal(params, 0).state_dict()
        plain = {
            name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()
        }
        return safetensors.torch.save(plain, {"format": str(FORMAT)})


def _own_measure(
    spec: Spec, learner: Learner, dataset: Dataset, data: Path | Federation
) -> Callable[[Tensor], Quality] | None:
    test, given = dataset.test, data._test if isinstance(data, Federation) else {}
    if isinstance(data, Federation) and (items := getattr(data._given, "test", None)) is not None:
        given = surveyed(items, needs_client=False) if isinstance(items, Items) else given
    if test is None and given:
        test = held_out(ArraySource("The test data", given), dataset.encoding, None, spec, [])
    if test is None:
        return None
    return partial(evaluate, learner, test=test, encoding=dataset.encoding, by_segment=False)


def _load_start(module: nn.Module, model: bytes) -> None:
    """A warm start's frozen weights and buffers do not travel in the rounds."""
    with suppress(safetensors.SafetensorError, RuntimeError):
        module.load_state_dict(safetensors.torch.load(model))
        return
    raise CheatError("sends a starting model that is not the plan's")


def _renumbered(memory: Arrays, member: int) -> Arrays:
    return memory | {name: np.array([member]) for name in memory if name.endswith("/members")}


def _with_own_spelling(spec: Spec, reading: Mapping[str, Any]) -> Spec:
    if other := set(reading) - set(READING_KEYS):
        raise InputError(
            f"{min(other)} is the plan's, and a client cannot change it. "
            f"It may set {', '.join(READING_KEYS)}."
        )
    return load_spec(spec, reading) if reading else spec


@contextmanager
def _torch_to_itself() -> Iterator[None]:
    with _TORCH, own_torch_settings():
        yield


def _with_own_code(terms: Terms, files: Iterable[Path], hooks: Hooks) -> Spec:
    """The coordinator names a file by its hash alone, and only among those that were given."""
    try:
        given = {digest(file.read_bytes()): file.absolute() for file in files}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check --code.") from None
    if hooks.algorithm is not None and not terms.spec.training.algorithm:
        raise InputError("This run has no training.algorithm. Leave the keyword algorithm out.")
    spec = hooks.named_in(terms.spec.for_clients)
    for role, reference in spec.code.items():
        if (file := given.get(terms.code.get(role, ""))) is None:
            raise InputError(
                f"The run's {role} is Python code, which is never taken from a coordinator. "
                "Get the file from the operator, read it, and give it as --code. Its SHA-256 "
                f"must be {terms.code.get(role, '')[:64]!r}."
            )
        spec = spec.with_code(role, f"{file}:{reference.rpartition(':')[2]}")
    return spec
