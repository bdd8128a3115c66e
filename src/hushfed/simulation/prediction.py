"""Applies a run's model to new rows, with the run's own encoding."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor, nn

from hushfed.algorithms.tables.trees import outputs_of
from hushfed.data.clients import Array
from hushfed.data.fields import row_shape
from hushfed.data.forecast import levels
from hushfed.data.scaling import centre_and_radius
from hushfed.data.standard_form import encoding_of_outputs, standard_inputs
from hushfed.data.unlabelled import read_inputs
from hushfed.errors import DataError, InputError, ModelError, first_line
from hushfed.learning.inputs import forward_all
from hushfed.learning.metrics import label_text
from hushfed.learning.models import build_model
from hushfed.learning.outputs import OutputKind, class_scores, output_kind
from hushfed.learning.sequences import sequence_batches
from hushfed.learning.usercode import UserCode
from hushfed.runs.folder import RunFolder
from hushfed.runs.model_file import Interface, read_model_record
from hushfed.spec.schema import Encoding, Label, Spec


@dataclass(frozen=True)
class Predictions:
    table: pl.DataFrame
    notes: list[str]


def predict(folder: RunFolder, spec: Spec, data: Path, trust_code: bool) -> Predictions:
    """A line for each row of `data`, in its order, beside the row's client where it names one."""
    if not folder.model.exists():
        raise InputError(f"{folder.path} has no model yet. Finish the run with --resume.")
    if spec.task_is_statistics:
        raise InputError(f"{folder.path} holds statistics, and no model. Read {folder.statistics}.")
    interface = read_model_record(folder.model).interface
    encoding, integers = encoding_of_outputs(spec, interface.scale), interface.integer_inputs
    if spec.boosts_trees:
        inputs, trees = read_inputs(data, spec), safetensors.numpy.load_file(folder.model)
        decoded = _decoded(torch.from_numpy(outputs_of(trees, inputs.x)), encoding, "logits")
        return Predictions(inputs.lines(decoded, spec.data), inputs.notes)
    module = _stored_model(folder, spec, interface, trust_code)
    inputs = read_inputs(data, spec)
    if interface.scale:
        inputs = replace(inputs, x=standard_inputs(inputs.x, encoding, interface.scale))
    if (shape := row_shape(inputs.x)) != interface.input_shape:
        raise DataError(
            f"{data.name} has rows of shape {shape}, and the model was trained on "
            f"{interface.input_shape}. Give rows of that shape."
        )
    if horizon := spec.data.horizon:
        values = _forecasts(forward_all(module, inputs.x, integers), inputs.x, horizon)
        return Predictions(inputs.lines(values, spec.data), inputs.notes)
    sample = forward_all(module, inputs.x[:2], integers)
    class_axis = 1 if interface.classes_first else -1
    positions = tuple(sample.movedim(class_axis, -1).shape[1:-1])
    if spec.data.task == "classification" and positions:
        batches = sequence_batches(module, inputs.x, integers, positions)
        columns = _by_position(torch.cat([batch.argmax(class_axis) for batch in batches]), encoding)
    else:
        kind: OutputKind = "logits"
        if encoding.classes and spec.model.has_own_loss:
            kind = output_kind(partial(copy.deepcopy, module), inputs.x, integers)
        columns = _decoded(forward_all(module, inputs.x, integers), encoding, kind)
    return Predictions(inputs.lines(columns, spec.data), inputs.notes)


def _stored_model(
    folder: RunFolder, spec: Spec, interface: Interface, trust_code: bool
) -> nn.Module:
    options, factory = spec.model, None
    if options.factory is not None:
        if not trust_code:
            raise InputError(
                f"This run's model is built by Python code, {folder.code('factory')}. "
                "Read it, then pass --trust-code to let it run."
            )
        factory = UserCode.read(options.factory, stored=folder.code("factory"))
    elif options.kind is None:
        raise InputError(
            "This run's model was given from Python, so the folder has its weights but not its "
            f"code. Build the module, and load {folder.model.name} with load_state_dict."
        )
    module = build_model(
        options, factory, interface.input_shape, interface.outputs, 0, spec.data.window
    )
    try:
        module.load_state_dict(safetensors.torch.load_file(folder.model))
    except RuntimeError as error:
        raise ModelError(
            f"The stored weights do not fit the model ({first_line(error)}). Run `hushfed verify`."
        ) from None
    return module


def _forecasts(outputs: Tensor, x: Array, horizon: int) -> dict[str, Array | pl.Series]:
    """A line for each step of each window, with a column for each of its outputs."""
    values = (outputs.numpy().reshape(len(x), -1) * levels(x)).reshape(len(x) * horizon, -1)
    return _decoded(torch.from_numpy(values), Encoding(), "logits")


def _labels(classes: tuple[Label, ...]) -> pl.Series:
    alike = len(set(map(type, classes))) == 1
    return pl.Series(classes if alike else list(map(label_text, classes)))


def _by_position(numbers: Tensor, encoding: Encoding) -> dict[str, Array | pl.Series]:
    labels = _labels(encoding.classes) if encoding.classes else None
    return {
        f"prediction_{i}": column.copy() if labels is None else labels.gather(column.copy())
        for i, column in enumerate(numbers.flatten(1).numpy().T)
    }


def _decoded(outputs: Tensor, encoding: Encoding, kind: OutputKind) -> dict[str, Array | pl.Series]:
    if classes := encoding.classes:
        chances = class_scores(outputs, kind).softmax(1).numpy()
        return {"prediction": _labels(classes).gather(chances.argmax(1))} | {
            f"probability_{label_text(label)}": chances[:, i] for i, label in enumerate(classes)
        }
    centre, radius = centre_and_radius(encoding.target_range)
    values = outputs.double().numpy().reshape(len(outputs), -1) * radius + centre
    if values.shape[1] == 1:
        return {"prediction": values[:, 0]}
    return {f"prediction_{i}": np.array(column) for i, column in enumerate(values.T)}
