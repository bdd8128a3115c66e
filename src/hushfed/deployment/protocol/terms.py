"""The plan as a client is shown it, and pins it."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hushfed.coordination.client_view import needed, requirements, without_defaults
from hushfed.coordination.setup import Setup
from hushfed.deployment.protocol import outline
from hushfed.deployment.protocol.outline import Outline
from hushfed.deployment.protocol.wire import Listed, Shaped, without_ignorable
from hushfed.errors import RunError
from hushfed.learning.layout import Layout
from hushfed.privacy.claim import Claim
from hushfed.rounds.helper_sum import helper_terms
from hushfed.rounds.plan import Plan
from hushfed.runs.folder import digest
from hushfed.runs.ledger import RunFormat
from hushfed.secagg.helper import HelperTerms
from hushfed.spec.facts import Facts
from hushfed.spec.schema import Spec
from hushfed.spec.sections.keys import Seed

FORMAT = 2
PYTHON = "_python"  # The part that only this client reads, which any other ignores.
START = "start"  # The file with the model that the run starts from.


class _ForPython(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    run_format: RunFormat
    spec: Spec
    claim: Claim | None
    noise_seed: Seed | None  # A warm start's differs from the spec's seed.
    code: dict[str, str]  # For each role, the hash of the file that the client must have.


class Terms(_ForPython, frozen=True, kw_only=True):
    """It holds no ε: a client works that out."""

    run: str
    lasting: bool
    tensors: tuple[Shaped, ...]
    files: tuple[Listed, ...]
    helper: bytes | None  # Its public key.

    @property
    def plan(self) -> Plan:
        """As announced. A client checks it first."""
        spec = replace(self.spec, seed=self.noise_seed)
        return Plan(spec=spec, population=spec.population.size or 0, claim=self.claim)

    def for_helper(self) -> HelperTerms:
        return helper_terms(self.plan, self.run)

    def file(self, name: str) -> Listed | None:
        return next((file for file in self.files if file.name == name), None)

    @property
    def is_rehearsal(self) -> bool:
        return self.spec.seed is not None

    @property
    def facts(self) -> Facts:
        """The coordinator's test data is no concern of a client's."""
        old = self.run_format == 1
        return Facts(serving=True, rehearsal=self.is_rehearsal, tested=True, resumes_format_1=old)


def terms_of(setup: Setup, plan: Plan, lasting: bool = False, helper: bytes | None = None) -> Terms:
    return Terms(
        run_format=2,
        run=secrets.token_hex(32),
        lasting=lasting,
        spec=needed(setup.plan.spec),
        claim=plan.claim,
        noise_seed=plan.spec.seed,
        tensors=tensors_of(setup.learner.layout),
        code={role: digest(code.source) for role, code in setup.code.items()},
        files=listed(files_of(setup)),
        helper=helper,
    )


def files_of(setup: Setup) -> dict[str, bytes]:
    """What the terms pin by its hash, and a client may fetch."""
    return {START: setup.start.model} if setup.start else {}


def listed(files: Mapping[str, bytes]) -> tuple[Listed, ...]:
    return tuple(Listed(name, digest(content), len(content)) for name, content in files.items())


def tensors_of(layout: Layout) -> tuple[Shaped, ...]:
    kind: Any = str(layout.dtype).removeprefix("torch.")
    return tuple(
        Shaped(name, kind, shape) for name, shape in zip(layout.names, layout.shapes, strict=True)
    )


def outline_of(terms: Terms) -> Outline:
    spec, plan = terms.spec, terms.plan
    about = outline.About(
        id=terms.run,
        name=spec.name,
        purpose=spec.purpose,
        authorization=spec.authorization,
        rehearsal=terms.is_rehearsal,
        lasting=terms.lasting,
    )
    model, helper = spec.model, None
    if spec.uses_helper and terms.helper:
        helper = outline.HelperOutline(key=terms.helper, terms=terms.for_helper().to_bytes())
    return Outline(
        format=FORMAT,
        run=about,
        requires=tuple(requirements(plan)),
        privacy=outline.guarantee_of(plan),
        stages=tuple(outline.stages_of(plan, plan.affordable(spec.training.rounds)).values()),
        data=outline.rows_of(spec),
        model=outline.Network(
            kind=model.kind, hidden=model.hidden, loss=model.loss, tensors=terms.tensors
        ),
        training=outline.training_of(spec),
        helper=helper,
        files=terms.files,
    )


def encoded(terms: Terms) -> bytes:
    own = {name: getattr(terms, name) for name in _ForPython.__struct_fields__}
    shown = msgspec.to_builtins(outline_of(terms))
    return msgspec.json.encode(shown | {PYTHON: without_defaults(own)})


def read_terms(text: bytes) -> tuple[Terms, Outline]:
    try:
        whole = msgspec.json.decode(text, type=dict[str, Any])
        if whole.get("format") != FORMAT:
            raise ValueError(f"they have format {whole.get('format')}")
        shown = msgspec.convert(without_ignorable(whole), Outline)
        own = msgspec.convert(without_ignorable(whole.get(PYTHON)), _ForPython)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise RunError(
            f"The run's terms have something that this hushfed does not know "
            f"({str(error)[:200]!r}). Upgrade hushfed."
        ) from None
    terms = Terms(
        **msgspec.structs.asdict(own),
        run=shown.run.id,
        lasting=shown.run.lasting,
        tensors=shown.model.tensors,
        files=shown.files,
        helper=shown.helper.key if shown.helper else None,
    )
    return terms, shown
