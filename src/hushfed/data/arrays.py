"""Data that comes as arrays: an .npz file, a folder of them, or tensors from Python."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hushfed.data import labels
from hushfed.data.cell_form import array_cells, indexed_columns
from hushfed.data.clients import Array, Codes, Groups
from hushfed.data.disk import DiskRows
from hushfed.data.fields import fields, input_type
from hushfed.data.files import client_ids, files_in
from hushfed.data.lazy import LazyRows
from hushfed.data.npz import Arrays, read_npz
from hushfed.data.rows import Rows, chunks, in_memory, picked
from hushfed.data.sequences import has_positions, position_targets
from hushfed.data.source import dropped_note
from hushfed.errors import DataError
from hushfed.spec.schema import Encoding, Label, Task


class ArraySource:
    """`x` and `y`, and optionally `client`, `segment` and `time`, with one entry a row."""

    def __init__(self, name: str, arrays: Arrays, task: Task | None = None) -> None:
        self.name = name
        self.notes: list[str] = []
        if task == "statistics" and "x" in arrays:
            arrays = {**arrays, "y": np.zeros(arrays["x"].shape[:1])}
        check_arrays(name, arrays)
        self._arrays = dict(arrays)
        if (y := arrays["y"]).dtype.kind == "f" and np.isnan(y).any():
            labelled = np.flatnonzero(~np.isnan(y).reshape(len(y), -1).any(axis=1))
            self._arrays = {role: picked(array, labelled) for role, array in arrays.items()}
            self.notes.append(dropped_note(name, len(y) - len(labelled), "target"))

    def __len__(self) -> int:
        return len(self._arrays["y"])

    def client(self) -> Codes | None:
        return Codes.of(self._arrays["client"]) if "client" in self._arrays else None

    def owner(self, role: str) -> Codes | None:
        return Codes.of(self._arrays[role]) if role in self._arrays else None

    def segment(self) -> Codes | None:
        return Codes.of(self._arrays["segment"]) if "segment" in self._arrays else None

    def time(self) -> Array:
        times: Array | None = self._arrays.get("time")
        if times is None or times.dtype.kind not in "iufM":
            raise DataError(f"{self.name} has no array 'time' of numbers or dates. Add one.")
        return times

    def evident_task(self) -> Task:
        return "regression" if self._arrays["y"].dtype.kind == "f" else "classification"

    def classes(self) -> Sequence[Label]:
        if has_positions(self._arrays["y"]):  # A vocabulary is the model's, and too long to list.
            position_targets(self.name, self._arrays["y"], Encoding())
            return ()
        found = np.unique(self._labels())
        if found.dtype.kind in "iu" and found[0] >= 0 and found[-1] < labels.MAX_CLASSES:
            # Whole numbers are the model's output positions, whether or not each occurs.
            return range(max(int(found[-1]) + 1, 2))
        return labels.distinct(found[: labels.MAX_CLASSES + 1].tolist())

    def describe(
        self, stated: Encoding, training: Groups, scale_target: bool, as_cells: bool
    ) -> Encoding:
        if as_cells:
            x = self._arrays["x"]
            return indexed_columns(self.name, x.shape[1:], bool(x.dtype.names), stated)
        if stated.ranges or stated.categories or stated.target_range:
            raise DataError(
                f"{self.name} holds arrays, which reach the model unchanged. "
                "Remove the ranges and categories from [data.encoding]."
            )
        return stated

    def features(self, encoding: Encoding) -> Rows:
        x: Array | DiskRows = self._arrays["x"]
        return x

    def cells(self, encoding: Encoding) -> Array:
        return array_cells(self.name, self._arrays["x"], encoding)

    def targets(self, encoding: Encoding) -> Array:
        if not encoding.classes:
            y: Array = self._arrays["y"]
            if y.dtype.kind in "SU":
                raise DataError(f'{self.name} has text targets. Set data.task = "classification".')
            return y
        if has_positions(self._arrays["y"]):
            return position_targets(self.name, self._arrays["y"], encoding)
        found = np.unique(self._labels())
        numbers = labels.class_numbers(found.tolist(), encoding.classes, self.name)
        if found.dtype.kind in "iu" and found.tolist() == numbers:
            return self._labels()
        return np.array(numbers, dtype=np.int32)[np.searchsorted(found, self._labels())]

    def _labels(self) -> Array:
        y: Array = self._arrays["y"]
        if not y.size:
            raise DataError(f"{self.name}: y has shape {y.shape}. Give a label for each row.")
        return y.reshape(len(y))


def check_arrays(name: str, arrays: Arrays, needed: Sequence[str] = ("x", "y")) -> None:
    for role in needed:
        if role not in arrays:
            raise DataError(f"{name} has no array {role!r}. Save it as {role} or {role}_train.")
    if isinstance(lazy := arrays["x"], LazyRows):  # Its items were checked as they were read.
        check_arrays(name, {**arrays, "x": np.zeros(len(lazy), bool)}, needed)
        return
    if arrays["x"].dtype.names:
        for key, part in fields(arrays["x"]).items():
            check_arrays(f"{name}, input {key!r}", {**arrays, "x": part}, needed)
        return
    x = arrays["x"]
    if not x.shape or x.dtype.kind not in "biuf" or 0 in x.shape[1:]:
        raise DataError(f"{name}: x is {x.dtype} of shape {x.shape}. Give rows of numbers.")
    for role, array in arrays.items():
        one_each = role in ("x", "y") or len(array.shape) == 1
        kinds = "biufSU" if role == "y" else "biufSUM"
        if array.shape[:1] != x.shape[:1] or not one_each or array.dtype.kind not in kinds:
            raise DataError(
                f"{name}: x has {len(x):,} rows, and {role} is {array.dtype} of shape "
                f"{array.shape}. Give every array one number or string a row."
            )
        if (row := _first_bad_row(array, allow_nan=role == "y")) is not None:
            raise DataError(
                f"{name}: {role}[{row}] is not finite (NaN or infinity). Fill or remove that row."
            )


def _first_bad_row(array: Rows, allow_nan: bool) -> int | None:
    if array.dtype.kind not in "fM":
        return None
    start = 0
    for chunk in chunks(array):
        good = ~np.isinf(chunk) if allow_nan else np.isfinite(chunk)
        if not good.all():
            return start + int(np.argmin(good.reshape(len(chunk), -1).all(axis=1)))
        start += len(chunk)
    return None


def read_arrays(
    path: Path, name_clients: bool = True, same_kind: tuple[str, ...] = ()
) -> tuple[Arrays, Arrays]:
    """The training arrays and the test arrays of an .npz, or of a folder of them."""
    if not path.is_dir():
        return read_npz(path)
    files = files_in(path)[0]
    read = zip(*map(read_npz, files), strict=True)
    training, test = (
        _joined(dict(zip(files, part, strict=True)), name_clients, same_kind) for part in read
    )
    return training, test


def _joined(files: dict[Path, Arrays], name_clients: bool, same_kind: tuple[str, ...]) -> Arrays:
    files = {file: arrays for file, arrays in files.items() if arrays}
    forms = {}
    for (file, arrays), name in zip(files.items(), client_ids(list(files)), strict=True):
        check_arrays(file.name, arrays, needed=("x",))
        if name_clients:
            arrays.setdefault("client", np.full(len(arrays["x"]), name))
        # Joined, bytes would turn into numbers that are no longer scaled.
        form = {role: array.shape[1:] for role, array in arrays.items()}, arrays["x"].dtype == "u1"
        kinds = [input_type(arrays[role].dtype) for role in same_kind if role in arrays]
        forms[file] = form, kinds
        if forms[file] != forms[first := next(iter(forms))]:
            raise DataError(
                f"{file} and {first.name} differ in their arrays' names, shapes or types. "
                "Make them alike."
            )
    roles = next(iter(files.values()), {})
    return {role: np.concatenate([in_memory(a[role]) for a in files.values()]) for role in roles}
