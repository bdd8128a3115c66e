"""A spec's model and loss, built and tried on a few rows."""

from dataclasses import dataclass
from dataclasses import replace as replace_fact
from pathlib import Path

from msgspec.structs import replace
from torch import nn

from hushfed.data.clients import Array
from hushfed.data.dataset import output_width
from hushfed.data.fields import row_shape
from hushfed.errors import ModelError, SpecError
from hushfed.learning.inspection import inspect_model
from hushfed.learning.learner import Learner
from hushfed.learning.losses import make_loss
from hushfed.learning.models import build_model
from hushfed.learning.usercode import UserCode
from hushfed.rounds.personal import shared_part
from hushfed.runs.folder import RunFolder
from hushfed.runs.model_file import Interface
from hushfed.runs.stored_spec import read_stored_spec
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse
from hushfed.spec.schema import Data, Encoding, Spec

DEFAULT_LOSSES = {"classification": "cross_entropy", "regression": "mse"}


@dataclass(frozen=True, kw_only=True)
class Modelled:
    learner: Learner  # Its layout leaves out the layers that stay on a client.
    whole: Learner
    interface: Interface
    code: dict[str, UserCode]
    facts: Facts  # With what the model showed.


def resolved(spec: Spec, options: Data, live_model: bool) -> Spec:
    """The spec that the run stores. A model that was given live has neither kind nor factory."""
    model = replace(spec.model, loss=spec.model.loss or DEFAULT_LOSSES[options.task or ""])
    if live_model:
        model = replace(model, kind=None, hidden=None, factory=None)
    elif model.factory is None and model.kind is None:
        model = replace(model, kind="mlp" if model.hidden else "linear")
    return replace(spec, data=options, model=model)


def in_own_units(spec: Spec, folder: RunFolder | None = None) -> Spec:
    """Without a target's range where the loss is the user's, which gets the target as it is.

    So a stored spec has a range only if the model was trained on scaled targets. Format 1 did that
    under any loss, and a run that resumes such a model, or starts from it, keeps its scale.
    """
    encoding = spec.data.encoding
    if not (spec.model.has_own_loss and encoding and encoding.target_range):
        return spec
    parent = RunFolder(Path(spec.model.init)) if spec.model.init else None
    begun = next((run for run in (folder, parent) if run and run.spec.exists()), None)
    if begun and (stored := read_stored_spec(begun.spec)).data.encoding:
        if stored.data.encoding.target_range and stored.model.has_own_loss:
            return spec
        if stored.data.encoding.target_range and begun is parent:
            raise SpecError(
                f"The run in {spec.model.init} predicts a target scaled to -1..1, and a loss of "
                "your own gets it in its own units. Keep that run's model.loss, or start afresh."
            )
    task = spec.data.task or (None if encoding.classes else "regression")
    encoding = replace(encoding, target_range=None)
    return replace(spec, data=replace(spec.data, task=task, encoding=encoding))


def modelled(
    spec: Spec, module: nn.Module | None, x: Array, y: Array, facts: Facts, format_1: bool = False
) -> Modelled:
    """`spec` is resolved. The files that it names as factory and loss are run."""
    code = {
        role: UserCode.read(reference)
        for role, reference in (("factory", spec.model.factory), ("loss", spec.model.loss))
        if reference and ":" in reference
    }
    encoding = spec.data.encoding or Encoding()
    classes = len(encoding.classes or ()) if spec.data.task == "classification" else None
    outputs = output_width(encoding, y) if classes is None else classes
    try:
        if module is None:
            factory = code.get("factory")
            module = build_model(spec.model, factory, row_shape(x), outputs, spec.setup_seed)
        loss = make_loss(spec.model.loss or "", code.get("loss"))
        whole = inspect_model(module, loss, x, y, classes, spec.setup_seed, format_1=format_1)
        learner = shared_part(spec, whole)
    except ModelError:
        refuse(spec, facts)  # A refused spec is the likelier cause.
        raise
    statistics, mixes = learner.layout.statistics, learner.smallest_batch > 1
    return Modelled(
        learner=learner,
        whole=whole,
        interface=Interface(
            input_shape=row_shape(x),
            outputs=outputs,
            integer_inputs=learner.integer_inputs,
            classes_first=learner.classes_first,
        ),
        code=code,
        facts=replace_fact(facts, learning_buffers=statistics, needs_batches=mixes),
    )
