"""Applies a run's model to new rows, with the run's own encoding."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import safetensors.numpy
import safetensors.torch
import torch
from msgspec.structs import replace as replace_key
from scipy.special import expit
from torch import Tensor, nn

from hushfed.algorithms.own_algorithm import own_algorithm
from hushfed.algorithms.own_optimizers import blaming
from hushfed.algorithms.tables.trees import outputs_of
from hushfed.data.clients import Array
from hushfed.data.fields import row_shape
from hushfed.data.files import READING_KEYS
from hushfed.data.forecast import levels
from hushfed.data.scaling import centre_and_radius
from hushfed.data.standard_form import encoding_of_outputs, standard_inputs
from hushfed.data.unlabelled import name_of_rows, read_inputs
from hushfed.data.writers import require_table_suffix, table_bytes
from hushfed.errors import DataError, InputError, ModelError, first_line
from hushfed.learning.inputs import forward_all, forward_whole, logits_of, named_logits, tensors_in
from hushfed.learning.metrics import label_text
from hushfed.learning.models import build_model
from hushfed.learning.module_state import detached_copy
from hushfed.learning.outputs import OutputKind, class_scores, output_kind
from hushfed.learning.sequences import sequence_batches
from hushfed.learning.usercode import UserCode
from hushfed.rounds.algorithm import State, as_rows
from hushfed.runs.folder import RunFolder, write_output
from hushfed.runs.model_file import Interface, read_model_record
from hushfed.runs.stored_spec import read_stored_spec
from hushfed.spec.loading import load_spec
from hushfed.spec.schema import Encoding, Label, Model, Spec

Columns = dict[str, Array | pl.Series]


@dataclass(frozen=True)
class Predictions:
    table: pl.DataFrame
    notes: list[str]


@dataclass(frozen=True)
class Trained:
    """A run's result, with all that it takes to apply it."""

    spec: Spec
    interface: Interface
    module: nn.Module | None  # None where `state` is the result: trees, or an algorithm's own.
    state: State
    algorithm: Any = None  # From Python, or as its stored code.

    @staticmethod
    def just_run(folder: RunFolder, module: nn.Module, algorithm: Any) -> "Trained":
        """It needs the folder no more."""
        spec, interface = read_stored_spec(folder.spec), read_model_record(folder.model).interface
        if not spec.boosts_trees and any(True for _ in module.parameters()):
            return Trained(spec, interface, module, {})
        algorithm = algorithm or _stored_code(folder, spec, "algorithm", trust_code=True)
        return Trained(spec, interface, None, module.state_dict(), algorithm)

    @staticmethod
    def stored(
        folder: RunFolder, trust_code: bool, model: nn.Module | None, algorithm: Any
    ) -> "Trained":
        if not folder.model.exists():
            raise InputError(f"{folder.path} has no model yet. Finish the run with --resume.")
        spec, interface = read_stored_spec(folder.spec), read_model_record(folder.model).interface
        state = safetensors.torch.load_file(folder.model)
        if spec.works_on_cells:
            return Trained(spec, interface, None, state)
        module = detached_copy(model) if model else _built(folder, spec, interface, trust_code)
        fits = module is not None and module.state_dict().keys() == state.keys()
        if spec.training.algorithm and not fits and (module is not None or algorithm):
            algorithm = algorithm or _stored_code(folder, spec, "algorithm", trust_code)
            return Trained(spec, interface, None, state, algorithm)
        if module is None:
            raise InputError(
                "This run's model was given from Python, so the folder has its weights but not "
                "its code. Build the module, and give it to hushfed.predict as model, or load "
                f"{folder.model.name} with load_state_dict."
            )
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            way_out = "Give the module that was trained." if model else "Run `hushfed verify`."
            raise ModelError(
                f"The stored weights do not fit the model ({first_line(error)}). {way_out}"
            ) from None
        return Trained(spec, interface, module, {})

    def reading(self, overrides: Mapping[str, Any]) -> "Trained":
        """For a file that is spelled otherwise than the run's were."""
        if others := overrides.keys() - READING_KEYS:
            raise InputError(
                f"{min(others)} is fixed by the run. Here --set takes {', '.join(READING_KEYS)}."
            )
        given, names = load_spec({}, overrides).data, (k.removeprefix("data.") for k in overrides)
        data = replace_key(self.spec.data, **{name: getattr(given, name) for name in names})
        return replace(self, spec=replace_key(self.spec, data=data))

    def apply(self, data: Any, out: Path | None = None) -> Predictions:
        """A line for each row of `data`, in its order, beside the row's client if it names one."""
        spec, interface = self.spec, self.interface
        if spec.task_is_statistics:
            raise InputError("This run holds statistics, and no model. Read its statistics.json.")
        if out is not None:
            _require_no_data(out, data, spec)
        inputs, encoding = read_inputs(data, spec), encoding_of_outputs(spec, interface.scale)
        x = standard_inputs(inputs.x, encoding, interface.scale) if interface.scale else inputs.x
        if spec.boosts_trees:
            trees = {name: tensor.numpy() for name, tensor in self.state.items()}
            columns = _decoded(torch.from_numpy(outputs_of(trees, x)), encoding, "logits")
        elif (shape := row_shape(x)) != interface.input_shape:
            raise DataError(
                f"{name_of_rows(data)} has rows of shape {shape}, and the model was trained on "
                f"{interface.input_shape}. Give rows of that shape."
            )
        elif self.module is None:
            columns = self._by_algorithm(x)
        else:
            columns = self._by_model(detached_copy(self.module), x, encoding)
        found = Predictions(inputs.lines(columns, spec.data), inputs.notes)
        if out is not None:
            write_output(out, table_bytes(found.table, out))
        return found

    def _by_algorithm(self, x: Array) -> Columns:
        if (given := self.algorithm) is None:
            raise InputError(
                "This run's algorithm was given from Python, so the folder has its state but not "
                "its code. Give it to hushfed.predict as algorithm."
            )
        given = given.load() if isinstance(given, UserCode) else given
        algorithm = own_algorithm(given, self.spec, self.interface, None)
        with blaming("The algorithm's predict"):
            state = {name: tensor.clone() for name, tensor in self.state.items()}
            lines = torch.as_tensor(algorithm.predict(state, as_rows(x[:]))).numpy(force=True)
        if lines.shape[:1] != (len(x),):
            raise ModelError("The algorithm's predict must give a line for each row. Mend it.")
        return _numbered(lines)

    def _by_model(self, module: nn.Module, x: Array, encoding: Encoding) -> Columns:
        options, integers = self.spec.model, self.interface.integer_inputs
        if horizon := self.spec.data.horizon:
            return _amounts(_forecasts(forward_all(module, x, integers), x, horizon), options)
        if named_logits(whole := forward_whole(module, x[:2], integers)) is None:
            parts = tensors_in(forward_whole(module, x, integers))
            lines = (part.reshape(len(x), -1) for part in parts if part.shape[:1] == (len(x),))
            return _numbered(torch.cat(list(lines), 1).double().numpy())
        sample, class_axis = logits_of(whole), 1 if self.interface.classes_first else -1
        positions = tuple(sample.movedim(class_axis, -1).shape[1:-1])
        if self.spec.data.task == "classification" and positions:
            batches = sequence_batches(module, x, integers, positions)
            return _by_position(torch.cat([b.argmax(class_axis) for b in batches]), encoding)
        outputs, classes = forward_all(module, x, integers), len(encoding.classes or ())
        if classes and outputs[0].numel() in (classes, 1 if classes == 2 else classes):
            kind: OutputKind = "logits"
            if options.has_own_loss:
                kind = output_kind(partial(detached_copy, module), x, integers)
            return _decoded(outputs, encoding, kind)
        return _amounts(_in_units(outputs, encoding), options)


def _built(
    folder: RunFolder, spec: Spec, interface: Interface, trust_code: bool
) -> nn.Module | None:
    """None where the model was given from Python."""
    factory = _stored_code(folder, spec, "factory", trust_code)
    if factory is None and spec.model.kind is None:
        return None
    return build_model(
        spec.model, factory, interface.input_shape, interface.outputs, 0, spec.data.window
    )


def _stored_code(folder: RunFolder, spec: Spec, role: str, trust_code: bool) -> UserCode | None:
    if role not in spec.code:
        return None
    if not trust_code:
        raise InputError(
            f"This run's model is built by Python code, {folder.code(role)}. "
            "Read it, then pass --trust-code to let it run."
        )
    return UserCode.read(spec.code[role], stored=folder.code(role))


def _require_no_data(out: Path, data: Any, spec: Spec) -> None:
    require_table_suffix(out)
    for name in (data, spec.data.path, spec.data.test_path):
        file = Path(name) if isinstance(name, str | os.PathLike) else None
        if file and out.exists() and file.exists() and out.samefile(file):
            raise InputError(f"{out} holds data, which would be lost. Choose another --out.")


def _forecasts(outputs: Tensor, x: Array, horizon: int) -> Array:
    """A line for each step of each window, with a column for each of its outputs."""
    values = (outputs.numpy().reshape(len(x), -1) * levels(x)).reshape(len(x) * horizon, -1)
    return np.asarray(values, np.float64)


def _labels(classes: tuple[Label, ...]) -> pl.Series:
    alike = len(set(map(type, classes))) == 1
    return pl.Series(classes if alike else list(map(label_text, classes)))


def _by_position(numbers: Tensor, encoding: Encoding) -> Columns:
    labels = _labels(encoding.classes) if encoding.classes else None
    return {
        f"prediction_{i}": column.copy() if labels is None else labels.gather(column.copy())
        for i, column in enumerate(numbers.flatten(1).numpy().T)
    }


def _decoded(outputs: Tensor, encoding: Encoding, kind: OutputKind) -> Columns:
    if classes := encoding.classes:
        chances = class_scores(outputs, kind).softmax(1).numpy()
        return {"prediction": _labels(classes).gather(chances.argmax(1))} | {
            f"probability_{label_text(label)}": chances[:, i] for i, label in enumerate(classes)
        }
    return _numbered(_in_units(outputs, encoding))


def _in_units(outputs: Tensor, encoding: Encoding) -> Array:
    centre, radius = centre_and_radius(encoding.target_range)
    return np.asarray(outputs.double().numpy().reshape(len(outputs), -1) * radius + centre)


def _amounts(values: Array, options: Model) -> Columns:
    """As the loss means them."""
    if options.loss == "multi_label":
        return _numbered(values > 0) | _numbered(expit(values), "probability")
    if not (quantiles := options.levels):
        return _numbered(np.exp(values) if options.loss == "poisson" else values)
    values, columns = values.reshape(len(values), -1, len(quantiles)), Columns()
    if 0.5 in quantiles:
        columns = _numbered(values[..., quantiles.index(0.5)])
    for place, level in enumerate(quantiles):
        columns |= _numbered(values[..., place], f"quantile_{level}")
    return columns


def _numbered(values: Array, name: str = "prediction") -> Columns:
    values = values.reshape(len(values), -1)
    if values.shape[1] == 1:
        return {name: np.array(values[:, 0])}
    return {f"{name}_{i}": np.array(column) for i, column in enumerate(values.T)}
