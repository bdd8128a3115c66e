"""Loads what a spec names and checks it all, before anything is written or charged."""

from dataclasses import dataclass
from dataclasses import replace as replace_fact

import numpy as np
from msgspec.structs import replace
from torch import nn

from hushfed.coordination.warm_start import load_weights, plan_from, require_same_encoding
from hushfed.data.dataset import Dataset, load_dataset, output_width
from hushfed.data.federation import Federation
from hushfed.data.fields import row_shape
from hushfed.errors import DataError, InputError, ModelError
from hushfed.learning.choice import Choice, choose_engine
from hushfed.learning.inspection import inspect_model
from hushfed.learning.learner import Learner
from hushfed.learning.losses import make_loss
from hushfed.learning.models import build_model
from hushfed.learning.usercode import UserCode
from hushfed.rounds.halves import engine_training
from hushfed.rounds.plan import Plan
from hushfed.runs.folder import RunFolder
from hushfed.runs.lineage import Start, start_of
from hushfed.runs.model_file import Interface
from hushfed.runs.summary import Clients
from hushfed.spec.facts import Facts
from hushfed.spec.rules import SOURCE_RULES, broken, refuse
from hushfed.spec.schema import Spec

DEFAULT_LOSSES = {"classification": "cross_entropy", "regression": "mse"}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A plan with the data and the model that it was checked against."""

    plan: Plan
    dataset: Dataset
    clients: Clients
    learner: Learner
    choice: Choice
    interface: Interface
    code: dict[str, UserCode]
    start: Start | None = None


def set_up(
    spec: Spec, module: nn.Module | None, data: Federation | None, folder: RunFolder | None = None
) -> Setup:
    """`folder` is where the run may have begun already. It is only read."""
    facts = Facts(given_data=data is not None)
    if broken(spec, facts, SOURCE_RULES):
        refuse(spec, facts)
    _check_arguments(spec, module, data)
    start = start_of(spec, folder)
    dataset = load_dataset(spec, data)
    spec = _resolved(spec, dataset, live_model=module is not None)
    if start:
        require_same_encoding(start, spec)
    sizes = dataset.clients.sizes
    clients = Clients(
        training=len(sizes),
        eligible=int((sizes >= spec.training.min_examples).sum()),
        examples=int(sizes.sum()),
    )
    eligible = sizes[sizes >= spec.training.min_examples]
    fewest = int(eligible.min()) if len(eligible) else None
    facts = replace_fact(facts, clients=len(sizes), eligible=len(eligible), fewest_examples=fewest)
    code = {
        role: UserCode.read(reference)
        for role, reference in (("factory", spec.model.factory), ("loss", spec.model.loss))
        if reference and ":" in reference
    }
    x, y = dataset.sample()
    classes = len(dataset.encoding.classes or ()) if spec.data.task == "classification" else None
    outputs = output_width(dataset.encoding, y) if classes is None else classes
    try:
        if module is None:
            factory = code.get("factory")
            module = build_model(spec.model, factory, row_shape(x), outputs, spec.setup_seed)
        loss = make_loss(spec.model.loss or "", code.get("loss"))
        learner = inspect_model(module, loss, x, y, classes, spec.setup_seed)
    except ModelError:
        refuse(spec, facts)  # A refused spec is the likelier cause.
        raise
    statistics, mixes = learner.layout.statistics, learner.smallest_batch > 1
    interface = Interface(
        input_shape=row_shape(x), outputs=outputs, integer_inputs=learner.integer_inputs
    )
    if start:
        load_weights(start, learner.module, interface, spec)
    facts = replace_fact(
        facts, tested=dataset.test is not None, learning_buffers=statistics, needs_batches=mixes
    )
    plan = plan_from(start, spec, facts)
    training = engine_training(spec)
    trained = eligible if training is spec.training else np.ones(1)
    return Setup(
        plan=plan,
        dataset=dataset,
        clients=clients,
        learner=learner,
        choice=choose_engine(learner.on(spec.run.device), training, spec.run.engine, x, y, trained),
        interface=interface,
        code=code,
        start=start,
    )


def _check_arguments(spec: Spec, module: object, data: object) -> None:
    if not isinstance(module, nn.Module | None):
        raise ModelError(f"model is a {type(module).__name__}. Give a torch.nn.Module.")
    if not isinstance(data, Federation | None):
        raise InputError(f"data is a {type(data).__name__}. Wrap it in a hushfed.Federation.")
    if data is None and spec.data.path is None:
        raise DataError("The spec names no data, so there is no client to train. Set data.path.")


def _resolved(spec: Spec, dataset: Dataset, live_model: bool) -> Spec:
    """The spec that the run stores. A model that was given live has neither kind nor factory."""
    model = replace(spec.model, loss=spec.model.loss or DEFAULT_LOSSES[dataset.options.task or ""])
    if live_model:
        model = replace(model, kind=None, hidden=None, factory=None)
    elif model.factory is None and model.kind is None:
        model = replace(model, kind="mlp" if model.hidden else "linear")
    return replace(spec, data=dataset.options, model=model)
