"""Loads what a spec names and checks it all, before anything is written or charged."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from hushfed.coordination.modelling import in_own_units, modelled, resolved
from hushfed.coordination.warm_start import load_weights, plan_from, require_same_encoding
from hushfed.data.dataset import Dataset, load_dataset
from hushfed.data.federation import Federation
from hushfed.errors import DataError, InputError, ModelError
from hushfed.learning.choice import Choice, choose_engine
from hushfed.learning.learner import Learner
from hushfed.learning.usercode import UserCode
from hushfed.rounds.halves import engine_training, own_starts
from hushfed.rounds.plan import Plan
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import began_in_format_1
from hushfed.runs.lineage import Start, start_of
from hushfed.runs.model_file import Interface
from hushfed.runs.summary import Clients
from hushfed.spec.facts import Facts
from hushfed.spec.rules import SOURCE_RULES, broken, refuse
from hushfed.spec.schema import Spec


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
    format_1 = began_in_format_1(folder)
    facts = Facts(given_data=data is not None, resumes_format_1=format_1)
    if broken(spec, facts, SOURCE_RULES):
        refuse(spec, facts)
    _check_arguments(spec, module, data)
    start = start_of(spec, folder)
    dataset = load_dataset(in_own_units(spec, folder), data, format_1)
    spec = resolved(spec, dataset.options, live_model=module is not None)
    if start:
        require_same_encoding(start, spec)
    sizes = dataset.clients.sizes
    clients = Clients(
        training=len(sizes),
        eligible=int((sizes >= spec.training.min_examples).sum()),
        examples=int(sizes.sum()),
    )
    eligible = sizes[sizes >= spec.training.min_examples]
    facts = replace(facts, clients=len(sizes), eligible=len(eligible))
    x, y = dataset.sample()
    facts = replace(facts, tested=dataset.test is not None)
    model = modelled(spec, module, x, y, facts, format_1)
    learner = model.learner
    if start:
        load_weights(start, learner.module, model.interface, spec)
    plan = plan_from(start, spec, model.facts)
    training = engine_training(spec)
    trained = eligible if training is spec.training else np.ones(1)
    whole = model.whole.on(spec.run.device)
    choice = choose_engine(
        whole, training, spec.run.engine, x, y, trained, own_starts=own_starts(spec)
    )
    return Setup(
        plan=plan,
        dataset=dataset,
        clients=clients,
        learner=learner,
        choice=choice,
        interface=model.interface,
        code=model.code,
        start=start,
    )


def _check_arguments(spec: Spec, module: object, data: object) -> None:
    if not isinstance(module, nn.Module | None):
        raise ModelError(f"model is a {type(module).__name__}. Give a torch.nn.Module.")
    if not isinstance(data, Federation | None):
        raise InputError(f"data is a {type(data).__name__}. Wrap it in a hushfed.Federation.")
    if data is None and spec.data.path is None:
        raise DataError("The spec names no data, so there is no client to train. Set data.path.")
