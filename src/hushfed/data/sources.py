"""Opens what the spec or the caller names, as training rows and test rows."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from hushfed.data.arrays import ArraySource, read_arrays
from hushfed.data.federation import Federation, GivenArrays, GivenDataset, GivenFrame
from hushfed.data.files import existing, is_npz, name_of
from hushfed.data.images import is_images, read_images
from hushfed.data.lazy import surveyed
from hushfed.data.npz import ROLES, Arrays
from hushfed.data.source import Scope, Source
from hushfed.data.table_source import ForecastSource, WindowSource
from hushfed.errors import DataError
from hushfed.spec.schema import Data

if TYPE_CHECKING:
    from hushfed.data.table import Table


def open_sources(
    options: Data, given: Federation | None, scope: Scope
) -> tuple[Source, Source | None]:
    held = given._given if given else None
    whole: Scope = scope if scope == "format 1" else "file"  # No guarantee covers test rows.
    if isinstance(held, GivenFrame):
        training = _table_source(_frame_table("The frame", held.frame, options, scope))
        if held.test is None:
            return training, open_test(options, {}, whole)
        test = _frame_table("The test frame", held.test, options, whole)
        return training, _table_source(test, needs_client=False)
    if given and isinstance(held, GivenArrays):
        return ArraySource("The tensors", held.training, options.task), open_test(
            options, given._test
        )
    if given and isinstance(held, GivenDataset):
        test_arrays = surveyed(held.test, needs_client=False) if held.test else given._test
        source = ArraySource(held.items.name, surveyed(held.items, held.client), options.task)
        return source, open_test(options, test_arrays)
    path = existing(options.path or "")
    if is_images(path):
        return _image_source(path, options), open_test(options, {})
    if is_npz(path):
        arrays, test_arrays = read_arrays(
            path, options.partition is None, _same_kind(options, scope)
        )
        _refuse_column_keys(options, path)
        return ArraySource(path.name, arrays, options.task), open_test(options, test_arrays)
    return _table_source(open_table(path, options, scope)), open_test(options, {}, whole)


def open_test(options: Data, bundled: Arrays, scope: Scope = "file") -> Source | None:
    """`test_path` if there is one, and otherwise any test arrays that came with the data."""
    if options.test_path is None:
        return (
            ArraySource("The test data", bundled, options.task)
            if bundled and not options.holdout
            else None
        )
    path = existing(options.test_path)
    if is_images(path):
        return _image_source(path, options)
    if is_npz(path):
        refuse_windows(options)
        arrays, test_arrays = read_arrays(path)
        return ArraySource(path.name, test_arrays or arrays, options.task)
    return _table_source(open_table(path, options, scope), needs_client=False)


def open_own(options: Data, data: Path | Federation, scope: Scope, client: str) -> Source:
    """One client's rows, which need not say whose they are, or in which segment."""
    given = data._given if isinstance(data, Federation) else existing(data)
    if isinstance(given, Path) and is_images(given):
        return _image_source(given, options)
    if isinstance(given, GivenArrays | GivenDataset) or (isinstance(given, Path) and is_npz(given)):
        if options.is_table:
            raise DataError("The spec is for a table, not for arrays. Give one with its columns.")
        if isinstance(given, Path):
            return ArraySource(given.name, read_arrays(given)[0], options.task)
        if isinstance(given, GivenDataset):
            return ArraySource(given.items.name, surveyed(given.items, given.client), options.task)
        return ArraySource("The tensors", given.training, options.task)
    if not options.is_table:
        raise DataError("The spec is for arrays, not for a table. Give an .npz with x and y.")
    if isinstance(given, GivenFrame):
        table = _frame_table("The frame", given.frame, replace(options, **given.columns), scope)
        table.keep_own(client)
    elif isinstance(given, Path):
        table = open_table(given, options, scope, client)
    else:
        raise DataError("One client's data is a file, or a Federation that is not from_callable.")
    return _table_source(table, needs_client=False, needs_segment=False)


def open_table(path: Path, options: Data, scope: Scope = "file", own: str | None = None) -> "Table":
    # Polars is imported only where there is a table, which spares array runs half a second.
    from hushfed.data.readers import FILE_COLUMN, read_table
    from hushfed.data.table import Table
    from hushfed.data.totals import leave_out_summaries

    if path.is_dir() and options.client is None and options.partition is None:
        options = replace(options, client=FILE_COLUMN)
    table = Table(raw := read_table(path, options), options, scope)
    table.keep_own(own)
    if raw.by_hand:
        leave_out_summaries(table)
    return table


def _same_kind(options: Data, scope: Scope) -> tuple[str, ...]:
    """The arrays in which one file's floats would change what the others' whole numbers mean."""
    return () if scope in ("file", "format 1") else ("x",) if options.task else ("x", "y")


def _image_source(folder: Path, options: Data) -> Source:
    if options.target or options.features or options.window:
        raise DataError(
            f"{name_of(folder)} holds images, which have no columns. "
            "Remove data.target, data.features and [data.window]."
        )
    return ArraySource(name_of(folder), read_images(folder, options), options.task)


def _table_source(table: "Table", **needs: bool) -> Source:
    from hushfed.data.table_source import TableSource

    source, window = TableSource(table, **needs), table.options.window
    if not (window and len(source)):
        return source
    return (ForecastSource if window.horizon else WindowSource)(source, window)


def _frame_table(name: str, frame: Any, options: Data, scope: Scope = "file") -> "Table":
    from hushfed.data.readers import read_frame
    from hushfed.data.table import Table

    return Table(read_frame(name, frame), options, scope)


def refuse_windows(options: Data) -> None:
    if options.window:
        raise DataError(
            "[data.window] cuts a table, and arrays reach the model as they are. "
            "Remove it and give x as (windows, channels, length), or give a table."
        )


def _refuse_column_keys(options: Data, path: Path) -> None:
    refuse_windows(options)
    named = {role: getattr(options, role) for role in ROLES[2:]}
    odd = [role for role, name in named.items() if name not in (None, role)]
    odd += ["target"] * (options.target not in (None, "y")) + ["features"] * bool(options.features)
    if odd:
        raise DataError(
            f"{path.name} holds arrays named x, y, client, segment and time, not columns. "
            f"Remove data.{odd[0]}."
        )
