"""Loads what a spec names and checks it all, before anything is written or charged."""

from dataclasses import replace

from msgspec.structs import replace as replace_key
from torch import nn

from hushfed.coordination.setup import LocalSetup, in_own_units, resolved, set_up_model, with_rows
from hushfed.data.dataset import Dataset, load_dataset
from hushfed.data.default_unit import with_unit
from hushfed.data.federation import Federation
from hushfed.data.lazy import is_lazy
from hushfed.errors import DataError, InputError, ModelError
from hushfed.learning.hooks import NO_HOOKS, Hooks
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import began_in_format_1
from hushfed.runs.lineage import start_of
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse_before_loading
from hushfed.spec.schema import Spec


def set_up(
    spec: Spec,
    module: nn.Module | None,
    data: Federation | Dataset | None,
    folder: RunFolder | None = None,
    hooks: Hooks = NO_HOOKS,
) -> LocalSetup:
    """`folder` is where the run may have begun already. It is only read."""
    spec, format_1 = hooks.named_in(spec), began_in_format_1(folder)
    if module is not None and spec.boosts_trees:  # The model that is given wins.
        spec = replace_key(spec, model=replace_key(spec.model, kind=None))
    facts = Facts(given_data=data is not None, resumes_format_1=format_1)
    refuse_before_loading(spec, facts)
    _check_arguments(spec, module, data)
    spec = with_unit(spec, data if isinstance(data, Federation) else None, format_1)
    start = start_of(spec, folder)
    dataset = (
        data
        if isinstance(data, Dataset)
        else load_dataset(in_own_units(spec, folder), data, format_1)
    )
    if spec.run.backend == "ray" and is_lazy(dataset.clients):
        raise DataError(
            "Ray's workers keep the rows that they are sent, and a data set or a folder of images "
            'is read afresh in each round. Set run.backend = "local".'
        )
    spec = resolved(spec, dataset.options, live_model=module is not None)
    sizes = dataset.unit_counts
    eligible = int((sizes >= spec.training.min_examples).sum())
    facts = replace(facts, clients=len(sizes), eligible=eligible, tested=dataset.test is not None)
    return with_rows(
        set_up_model(spec, dataset.sample(), facts, module=module, start=start, hooks=hooks),
        dataset,
    )


def _check_arguments(spec: Spec, module: object, data: object) -> None:
    if not isinstance(module, nn.Module | None):
        raise ModelError(f"model is a {type(module).__name__}. Give a torch.nn.Module.")
    if not isinstance(data, Federation | Dataset | None):
        raise InputError(f"data is a {type(data).__name__}. Wrap it in a hushfed.Federation.")
    if data is None and spec.data.path is None:
        raise DataError("The spec names no data, so there is no client to train. Set data.path.")
