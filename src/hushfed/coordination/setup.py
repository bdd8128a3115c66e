"""One set-up of a spec's model and plan, for a simulation, a coordinator and a client."""

from dataclasses import dataclass, fields
from dataclasses import replace as replace_field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from torch import nn

from hushfed.algorithms.client_scores import scorer_for
from hushfed.algorithms.fedavg import FedAvg
from hushfed.algorithms.local_training import (
    DrawingAfresh,
    engine_training,
    fedavg_work,
    own_starts,
)
from hushfed.algorithms.own_algorithm import own_algorithm
from hushfed.algorithms.own_optimizers import ServerOptimizer
from hushfed.algorithms.own_training import own_engine
from hushfed.algorithms.personalisation import shared_part
from hushfed.algorithms.scaled_rows import OnScaledRows, WithScale
from hushfed.algorithms.tables.answers import Arrays
from hushfed.algorithms.tables.settings import settled
from hushfed.coordination.methods import Methods
from hushfed.coordination.warm_start import load_weights, plan_from, require_same_encoding
from hushfed.data import clients as data
from hushfed.data.clients import Array, Block, Groups, HeldOut
from hushfed.data.dataset import Dataset, output_width
from hushfed.data.fields import row_shape
from hushfed.data.lazy import is_lazy
from hushfed.data.standard_form import (
    Scale,
    StandardClients,
    as_ranges,
    encoding_of_outputs,
    scale_from_ranges,
    standard_block,
    standard_test,
)
from hushfed.errors import ModelError, SpecError
from hushfed.learning.choice import Choice, choose_engine
from hushfed.learning.hooks import NO_HOOKS, Hooks
from hushfed.learning.inspection import inspect_model
from hushfed.learning.learner import Learner
from hushfed.learning.loop import LoopEngine
from hushfed.learning.losses import check_targets, make_loss
from hushfed.learning.models import build_model
from hushfed.learning.own_metrics import check_metrics
from hushfed.learning.usercode import UserCode
from hushfed.rounds.algorithm import PARAMS, Algorithm, State
from hushfed.rounds.client import ClientSide, NoisedWithinClients
from hushfed.rounds.memory import Memory, checked_state
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundState
from hushfed.runs.folder import RunFolder
from hushfed.runs.lineage import Start
from hushfed.runs.model_file import Interface
from hushfed.runs.stored_spec import read_stored_spec
from hushfed.runs.summary import Clients
from hushfed.spec.facts import Facts
from hushfed.spec.limits import require_trainable_size
from hushfed.spec.rules import decidable, refuse
from hushfed.spec.schema import Data, Encoding, Spec
from hushfed.spec.stages import StageName

DEFAULT_LOSSES = {"classification": "cross_entropy", "regression": "mse", "statistics": "mse"}
NO_DATA = -1  # No checksum is negative, so `simulate --resume` never takes a served run up.


@dataclass(frozen=True)
class Stage:
    """A few rounds before or after the run's own."""

    name: StageName
    plan: Plan
    algorithm: Algorithm

    @property
    def held_out(self) -> bool:
        return self.name == "evaluate"

    @property
    def asks_held_out_clients(self) -> bool:
        """If not, any held-out units are inside the clients that train."""
        privacy = self.plan.spec.privacy
        return self.held_out and not (privacy and privacy.is_within_clients)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a run computes, as far as its coordinator knows. No client's rows are here."""

    plan: Plan
    learner: Learner  # Its layout leaves out the layers that stay on a client.
    whole: Learner
    interface: Interface
    code: dict[str, UserCode]
    hooks: Hooks = NO_HOOKS  # Those from Python and those from the files.
    server_optimizer: ServerOptimizer | None = None
    start: Start | None
    clients: Clients
    public_test: HeldOut | None = None  # The rows of a real coordinator's own test file.
    data_fingerprint: int = NO_DATA  # A run is resumed only where this is unchanged.
    notes: tuple[str, ...] = ()
    scaled: Arrays | None = None  # The scale stage's result, once it has run.
    staged: Algorithm | None = None  # In place of the run's own, during a stage.

    @property
    def is_real(self) -> bool:
        """Under a claim, real clients' exact statistics are stored nowhere."""
        return True

    @property
    def engine(self) -> tuple[str, str]:
        """Its name, and why it was chosen."""
        return "remote", "each client trains on its own machine"

    @property
    def test(self) -> HeldOut | None:
        return self.public_test

    @cached_property
    def methods(self) -> Methods:
        return Methods(self.plan, self.learner, self.scaled)

    @cached_property
    def algorithm(self) -> Algorithm:
        if self.staged or self.plan.spec.works_on_cells:
            return self.staged or self.methods.own_rounds()
        scale = self.interface.scale
        return WithScale(self._on_inputs(), scale) if scale else self._on_inputs()

    def stage(self, name: StageName, server: State | None = None) -> Stage:
        """`server` holds the model to evaluate."""
        if name == "scale":
            return Stage(name, self.plan.of_stage(name), self.methods.scale_stage())
        algorithm = self.methods.evaluation_stage(server, self.interface.scale)
        return Stage(name, self.plan.of_stage(name), algorithm)

    def with_scale(self, scaled: Arrays) -> Self:
        found = replace_field(self, scaled=scaled)
        if not self.interface.scale:
            return found
        interface = replace(self.interface, scale=found.methods.network_scale())
        return replace_field(found, interface=interface)

    @property
    def model_test(self) -> HeldOut | None:
        """The test rows as the model takes them."""
        encoding, scale = self.plan.spec.data.encoding or Encoding(), self.interface.scale
        return standard_test(self.test, encoding, scale) if self.test and scale else self.test

    @property
    def model_encoding(self) -> Encoding:
        return encoding_of_outputs(self.plan.spec, self.interface.scale)

    def _on_inputs(self) -> Algorithm:
        if self.hooks.algorithm is not None:
            return own_algorithm(self.hooks.algorithm, self.plan.spec, self.interface, self.learner)
        layout = self.learner.layout
        first = layout.read(self.learner.module)
        return FedAvg(self.plan.spec, first, layout.trainable_size, self.server_optimizer)

    @cached_property
    def answer_length(self) -> int:
        """In the first round."""
        return self.algorithm.query(self.first_state().server).length

    def first_state(self, roster: int = 0) -> RoundState:
        server = checked_state(self.algorithm.start(), "An algorithm's state")
        return RoundState(server=server, mechanism=self.plan.mechanism.with_roster(roster))

    def result(self, server: State) -> nn.Module:
        """The trained model, or a module that holds an algorithm's state as its buffers."""
        if self.plan.spec.boosts_trees:
            return self.methods.model(server)
        if PARAMS in server:
            return self.learner.fresh_module(server[PARAMS]).eval()
        holder = nn.Module()
        for name, tensor in server.items():
            holder.register_buffer(name, tensor.detach())
        return holder.eval()


@dataclass(frozen=True, kw_only=True)
class LocalSetup(Setup):
    """The same where clients' rows are at hand: all of them in a simulation, or a client's own."""

    dataset: Dataset
    choice: Choice

    @property
    def is_real(self) -> bool:
        return False

    @property
    def engine(self) -> tuple[str, str]:
        return self.choice.engine.name, self.choice.reason

    @property
    def test(self) -> HeldOut | None:
        return self.dataset.test

    @property
    def fed_clients(self) -> data.Clients:
        """As `client_side` takes them."""
        clients = self.dataset.clients
        as_cells = self.plan.spec.works_on_cells or self.interface.scale
        return clients if as_cells else self.choice.feeding(clients)

    def on_scaled_rows(self, scale: Scale) -> Self:
        """The same network and plan, on rows that are scaled beforehand, as if by ranges."""
        dataset, cells = self.dataset, self.dataset.encoding
        scaled = replace_field(
            dataset,
            options=replace(dataset.options, encoding=as_ranges(cells, scale)),
            clients=StandardClients(dataset.clients, cells, scale),
            test=dataset.test and standard_test(dataset.test, cells, scale),
        )
        interface = replace(self.interface, scale=())
        return replace_field(self, dataset=scaled, interface=interface)

    def in_stage(self, stage: Stage, own_rows: bool = False) -> Self:
        """With the units that the stage asks. A real client's `own_rows` are all on one side."""
        dataset = self.dataset
        if stage.held_out and not (own_rows and stage.asks_held_out_clients):
            dataset = dataset.held_out_units(inside=not stage.asks_held_out_clients)
        return replace_field(self, plan=stage.plan, staged=stage.algorithm, dataset=dataset)

    def client_side(self) -> ClientSide:
        """The one path from rows to an upload: simulated, audited and real."""
        plan, dataset, memory = self.plan, self.dataset, Memory()
        spec, mechanism = plan.spec, plan.mechanism
        if spec.trains_by_fedavg:
            work = fedavg_work(
                plan, self.choice.engine, dataset, memory, self.hooks.client_optimizer
            )
        elif mechanism.dp_sgd:
            work = NoisedWithinClients(self.algorithm, mechanism.dp_sgd, dataset.persons)
        else:
            work = self.algorithm.client_work(dataset.tags, memory)
        if self.interface.scale and not self.staged:
            work = OnScaledRows(work, dataset.encoding, self.choice.feeding)
        single = (
            spec.aggregation.robust or spec.secure_aggregation or spec.compression or spec.hostile
        )
        return ClientSide(
            work=DrawingAfresh(work) if is_lazy(dataset.clients) else work,
            mechanism=mechanism,
            scorer=scorer_for(plan, self.learner, dataset.own_test, dataset.own_test_persons),
            memory=memory,
            writes_out=bool(
                single or mechanism.noises_uploads or own_starts(spec) or spec.training.algorithm
            ),
        )


def set_up_model(
    spec: Spec,
    sample: tuple[Array, Array],
    facts: Facts,
    *,
    module: nn.Module | None = None,
    start: Start | None = None,
    plan: Plan | None = None,
    hooks: Hooks = NO_HOOKS,
) -> Setup:
    """`spec` is resolved, and the files that it names are run. A client has its `plan` already."""
    if start:
        require_same_encoding(start, spec)
    code = {role: UserCode.read(reference) for role, reference in spec.code.items()}
    hooks = hooks.completed(spec, code)
    encoding = spec.data.encoding or Encoding()
    scale = scale_from_ranges(encoding) if spec.reads_cells else ()
    x, y = as_network_rows(sample, encoding, scale)
    if spec.works_on_cells:  # They use only the loss of this stand-in.
        module, scale = nn.Linear(x.shape[1], len(encoding.classes or (0,))), ()
    classes = len(encoding.classes or ()) if spec.data.task == "classification" else None
    outputs = output_width(encoding, y) if classes is None else classes
    outputs *= len(spec.model.levels) or 1
    try:
        if module is None and not facts.resumes_format_1:
            require_trainable_size(spec.model)
        if module is None:
            module = build_model(
                spec.model,
                code.get("factory"),
                row_shape(x),
                outputs,
                spec.setup_seed,
                spec.data.window,
            )
        loss = make_loss(spec.model.loss or "", hooks.loss, spec.model)
        check_targets(spec.model, y, classes)
        whole = inspect_model(
            module, loss, x, y, classes, spec.setup_seed, format_1=facts.resumes_format_1
        )
        whole = replace_field(whole, metrics=hooks.metrics or {})
        check_metrics(whole, x, y, encoding)
        learner = shared_part(spec, whole)
    except ModelError:
        refuse(spec, facts, decidable(spec))  # A refused spec is the likelier cause.
        raise
    interface = Interface(
        input_shape=row_shape(x),
        outputs=outputs,
        integer_inputs=learner.integer_inputs,
        classes_first=learner.classes_first,
        scale=start.interface.scale if start and scale else scale,
    )
    if start:
        load_weights(start, learner.module, interface, spec)
    facts = replace_field(
        facts, learning_buffers=learner.layout.statistics, needs_batches=learner.smallest_batch > 1
    )
    amounts = encoding.classes or encoding.target_range or spec.reads_cells
    scorable = bool(amounts) and y.size == len(y) and not learner.sequences
    facts = replace_field(facts, scorable=scorable and spec.model.scales_target)
    if plan:
        refuse(spec, facts)
    else:
        spec = settled(spec, facts)
    plan = plan or plan_from(start, spec, facts)
    own, first = hooks.server_optimizer, learner.layout.read(learner.module)
    return Setup(
        plan=plan,
        learner=learner,
        whole=whole,
        interface=interface,
        code=code,
        hooks=hooks,
        server_optimizer=own and ServerOptimizer(own, learner.layout, first),
        start=start,
        clients=Clients(training=plan.population, eligible=None, examples=None),
    )


def as_network_rows(
    sample: tuple[Array, Array], encoding: Encoding, scale: Scale
) -> tuple[Array, Array]:
    """Rows in cell form, as a network takes them. Any others stay as they are."""
    if not scale:
        return sample
    block = standard_block(
        Block(*sample, Groups.consecutive(np.array([len(sample[1])]))), encoding, scale
    )
    return block.x, block.y


def with_rows(setup: Setup, dataset: Dataset, rows: int | None = None) -> LocalSetup:
    """With the engine that suits these clients, or clients of so many `rows`."""
    spec, sizes = setup.plan.spec, dataset.clients.sizes
    eligible = sizes[dataset.unit_counts >= spec.training.min_examples]
    training, persons = engine_training(spec), dataset.persons
    whole = setup.whole.on(spec.run.device)
    sample = as_network_rows(dataset.sample(), dataset.encoding, setup.interface.scale)
    if own := own_engine(setup.hooks, whole, spec, dataset.clients):
        choice = Choice(own, "the clients train by code of your own")
    elif spec.trains_by_fedavg and is_lazy(dataset.clients):
        choice = choose_engine(whole, training, "loop", *sample, sizes)
        choice = replace_field(choice, reason="the rows are read a batch at a time")
    elif spec.trains_by_fedavg:
        typical = eligible if rows is None else np.array([rows])
        if training is not spec.training:  # To the engine, each unit inside a client is a client.
            typical = persons.sizes if persons else typical[:0]
        trained = typical if len(typical) else np.ones(1)
        choice = choose_engine(
            whole,
            training,
            spec.run.engine,
            *sample,
            trained,
            own_starts=own_starts(spec),
        )
    else:
        choice = Choice(LoopEngine(whole, training), "the algorithm does the clients' work itself")
    known: dict[str, Any] = {field.name: getattr(setup, field.name) for field in fields(Setup)}
    clients = Clients(
        training=len(sizes),
        eligible=len(eligible),
        examples=int(sizes.sum()),
        persons=int(dataset.unit_counts.sum()) if persons else None,
    )
    known.update(clients=clients)
    return LocalSetup(**known, dataset=dataset, choice=choice)


def resolved(spec: Spec, options: Data, live_model: bool) -> Spec:
    """The spec that the run stores. A model that was given live has neither kind nor factory."""
    loss = "mae" if options.horizon else DEFAULT_LOSSES[options.task or ""]
    model = replace(spec.model, loss=spec.model.loss or loss)
    if live_model:
        model = replace(model, kind=None, hidden=None, factory=None)
    elif model.factory is None and model.kind is None and options.task != "statistics":
        kind = "mlp" if model.hidden else "forecast" if options.horizon else "linear"
        model = replace(model, kind=kind)
    return replace(spec, data=options, model=model)


def in_own_units(spec: Spec, folder: RunFolder | None = None) -> Spec:
    """Without a target's range where the loss is the user's, which gets the target as it is.

    So a stored spec has a range only if the model was trained on scaled targets. Format 1 did that
    under any loss, and a run that resumes such a model, or starts from it, keeps its scale.
    """
    encoding = spec.data.encoding
    if spec.model.scales_target or not (encoding and encoding.target_range):
        return spec
    parent = RunFolder(Path(spec.model.init)) if spec.model.init else None
    begun = next((run for run in (folder, parent) if run and run.spec.exists()), None)
    if begun and (stored := read_stored_spec(begun.spec)).data.encoding:
        if stored.data.encoding.target_range and stored.model.has_own_loss:
            return spec
        if stored.data.encoding.target_range and begun is parent:
            raise SpecError(
                f"The run in {spec.model.init} predicts a target scaled to -1..1, and this "
                "loss gets it in its own units. Keep that run's model.loss, or start afresh."
            )
    task = spec.data.task or (None if encoding.classes else "regression")
    encoding = replace(encoding, target_range=None)
    return replace(spec, data=replace(spec.data, task=task, encoding=encoding))
