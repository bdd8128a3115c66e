"""What a spec fixes about its rows, for a coordinator and clients who never see the whole data."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from dataclasses import replace as replace_field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from hushfed.data.cell_form import indexed_columns
from hushfed.data.clients import Array, HeldOut
from hushfed.data.dataset import (
    SAMPLE_ROWS,
    held_out,
    resolved,
    stated_task,
    with_classes,
)
from hushfed.data.fields import fields, input_type
from hushfed.data.files import TABLES, files_in
from hushfed.data.forecast import OWN_CHANNELS
from hushfed.data.images import is_images
from hushfed.data.labels import folded
from hushfed.data.npz import Header, read_headers
from hushfed.data.rows import Rows
from hushfed.data.scaling import check_encoding, input_width
from hushfed.data.sources import open_table, open_test, refuse_windows
from hushfed.data.windows import Windows
from hushfed.errors import DataError, SpecError
from hushfed.spec.schema import Data, Encoding, Spec
from hushfed.spec.sections.data import ArrayForm, NamedInput

INPUT_TYPES = {"float": np.float32, "uint8": np.uint8, "integer": np.int64}


@dataclass(frozen=True, kw_only=True)
class Form:
    options: Data  # Complete, so that its own form needs no file. This is what clients are sent.
    input_shape: tuple[int, ...]
    input_type: np.dtype[Any]
    target_shape: tuple[int, ...] = ()
    as_cells: bool = False

    @property
    def encoding(self) -> Encoding:
        return self.options.encoding or Encoding()

    @property
    def classifies(self) -> bool:
        return self.options.task == "classification"

    @property
    def outputs(self) -> int:
        return len(self.encoding.classes or ()) if self.classifies else math.prod(self.target_shape)

    def sample(self) -> tuple[Array, Array]:
        """Made-up rows to try a model on. Whole-number inputs are 0 and 1."""
        rng = np.random.default_rng(0)
        x = np.empty((SAMPLE_ROWS, *self.input_shape), self.input_type)
        for values in fields(x).values() or [x]:
            values[...] = 2 * rng.random(values.shape)
        if self.as_cells:
            x[:, -1] = -1
            for column, count in enumerate(self.encoding.category_counts):
                x[:, column] = rng.integers(count, size=SAMPLE_ROWS) if count else x[:, column]
            for column, bounds in enumerate(self.encoding.ranges.values()):
                x[:, column] = x[:, column].clip(*bounds)
        if self.options.task == "statistics":
            return x, np.zeros(SAMPLE_ROWS)
        if self.classifies:
            y = np.arange(SAMPLE_ROWS * math.prod(self.target_shape)) % (self.outputs or 2)
            return x, y.reshape(SAMPLE_ROWS, *self.target_shape)
        return x, rng.random((SAMPLE_ROWS, *self.target_shape))

    def require(self, name: str, x: Rows | Windows, y: Array) -> None:
        found = x.shape[1:], input_type(x.dtype), math.prod(y.shape[1:])
        wanted = self.input_shape, input_type(self.input_type), math.prod(self.target_shape)
        if found != wanted:
            has, needs = (
                f"{kind} rows of shape {shape} with {width} target values"
                for shape, kind, width in (found, wanted)
            )
            raise DataError(f"{name} has {has}, and the spec is for {needs}. Make them alike.")


def form_of(spec: Spec) -> Form:
    """Reads no row. What the spec leaves open may come from the header of a file that it names."""
    options, encoding = spec.data, spec.data.encoding or Encoding()
    check_encoding(encoding)
    options = replace(options, task=stated_task(spec))
    if options.task is None and encoding.source == "public":
        options = replace(options, task="regression")
    named = Path(options.path or options.test_path or "-").suffix.lower()
    has_columns = options.target or options.features or not all(map(str.isdigit, encoding.columns))
    if options.arrays or named == ".npz" or not (has_columns or named in TABLES):
        form = _array_form(options)
        return _in_cells(_with_indexed_columns(form)) if spec.reads_cells else form
    takes_raw_target = spec.reads_cells or not spec.model.scales_target
    form = _table_form(options, takes_raw_target or bool(options.horizon))
    return _in_cells(form) if spec.reads_cells else form


def load_public_test(spec: Spec, notes: list[str]) -> HeldOut | None:
    """`data.test_path` by itself, as a simulation reads it."""
    form = form_of(spec)
    if (source := open_test(form.options, {})) is None:
        return None
    test = held_out(source, form.encoding, None, spec, notes)
    form.require(source.name, test.x, test.y)
    notes += source.notes
    return test


def array_form(x: Header, y: Header) -> ArrayForm:
    if x[1].names:
        inputs = {k: NamedInput(shape=s, type=t) for k, (t, s) in input_type(x[1]).items()}
        return ArrayForm(inputs=inputs, target_shape=y[0][1:])
    return ArrayForm(shape=x[0][1:], type=input_type(x[1]), target_shape=y[0][1:])


def _in_cells(form: Form) -> Form:
    return Form(
        options=form.options,
        input_shape=(len(form.encoding.columns) + 1,),
        input_type=np.dtype(np.float64),
        as_cells=True,
    )


def _with_indexed_columns(form: Form) -> Form:
    has_fields = bool(form.input_type.names)
    encoding = indexed_columns("data.arrays", form.input_shape, has_fields, form.encoding)
    return replace_field(form, options=replace(form.options, encoding=encoding))


def _table_form(options: Data, takes_raw_target: bool) -> Form:
    stated = options.encoding or Encoding()
    ranges, categories = (
        {folded(column): entry for column, entry in entries.items()}
        for entries in (stated.ranges, stated.categories)
    )
    features = list(dict.fromkeys(options.features or _in_header_order(options, stated)))
    if options.horizon:
        features = [column for column in features if folded(column) != folded(options.target or "")]
    numeric, described = set(map(folded, stated.numeric)), set(map(folded, stated.columns))
    entry = "an entry in numeric" if stated.scale == "private" else "a range"
    lacking = [
        f"{entry} or categories for {column!r} in [data.encoding]"
        for column in features
        if folded(column) not in described
    ]
    if not (features or options.horizon):
        lacking.append("the features' ranges or categories in [data.encoding]")
    lacking += ["data.target"] * (options.target is None and options.task != "statistics")
    unscaled = stated.target_range is None and stated.source != "public" and not takes_raw_target
    lacking += ["data.encoding.target_range"] * (options.task == "regression" and unscaled)
    optional = set(map(folded, stated.optional))
    encoding = _with_outputs(options, lacking)
    encoding = replace(
        encoding,
        ranges={c: ranges[folded(c)] for c in features if folded(c) in ranges},
        numeric=tuple(c for c in features if folded(c) in numeric),
        categories={c: categories[folded(c)] for c in features if folded(c) in categories},
        optional=tuple(c for c in features if folded(c) in optional & ranges.keys()),
    )
    width = input_width(encoding) + (OWN_CHANNELS if options.horizon else 0)
    return Form(
        options=resolved(options, options.task, encoding),
        input_shape=(width, *([options.window.span] if options.window else [])),
        input_type=np.dtype(np.float32),
        target_shape=(options.horizon,) if options.horizon else (),
    )


def _array_form(options: Data) -> Form:
    refuse_windows(options)
    arrays = options.arrays
    for path in _files_at_hand(options):
        with suppress(DataError, KeyError):
            headers = read_headers(path)
            if options.task == "statistics":
                headers["y"] = (), np.dtype(np.float64)
            arrays = arrays or array_form(headers["x"], headers["y"])
            if options.task is None:
                amounts = headers["y"][1].kind == "f"
                options = replace(options, task="regression" if amounts else "classification")
            break
    sequences = arrays is not None and math.prod(arrays.target_shape) > 1
    lacking = [] if arrays else ["data.arrays.shape, the shape of a row"]
    encoding = _with_outputs(options, lacking, sequences)
    assert arrays is not None
    named = [(k, INPUT_TYPES[i.type], i.shape) for k, i in sorted((arrays.inputs or {}).items())]
    return Form(
        options=replace(options, encoding=encoding, arrays=arrays),
        input_shape=arrays.shape,
        input_type=np.dtype(named or INPUT_TYPES[arrays.type]),
        target_shape=() if encoding.classes and not sequences else arrays.target_shape,
    )


def _with_outputs(options: Data, lacking: list[str], sequences: bool = False) -> Encoding:
    """The encoding, once nothing is lacking."""
    if options.task is None:
        lacking = [*lacking, "data.task, with data.encoding.classes or target_range"]
    elif options.task == "classification" and not (options.encoding and options.encoding.classes):
        lacking = lacking + ["data.encoding.classes"] * (not sequences)
    if lacking or options.task is None:
        more = f"; and {len(lacking) - 6:,} more" if len(lacking) > 6 else ""
        raise SpecError(
            "Without the clients' data the spec must describe the rows, and it lacks "
            f"{'; '.join(lacking[:6])}{more}. `hushfed init` writes these from a sample file."
        )
    return with_classes(options, options.task, ())


def _in_header_order(options: Data, stated: Encoding) -> list[str]:
    """Without data.features, a simulation takes the columns as the file orders them."""
    columns = {folded(column): column for column in stated.columns}
    is_folder = options.path and Path(options.path).is_dir()
    if options.horizon or (stated.source == "public" and is_folder):
        return list(columns.values())
    for path in _files_at_hand(options):
        with suppress(DataError):
            headers = [h for h in open_table(path, options).headers if folded(h) in columns]
            if len(headers) == len(columns):
                return headers
    return list(columns.values())


def _files_at_hand(options: Data) -> Iterator[Path]:
    for path in (Path(name) for name in (options.test_path, options.path) if name):
        if path.exists() and not is_images(path):
            yield files_in(path)[0][0] if path.is_dir() else path
