"""Rows as they are, for private scaling, trees and statistics; and the held-out units."""

import numpy as np
import polars as pl
import pytest

from hushfed import DataError, Federation, SpecError, load_spec
from hushfed.data import disk, holdout
from hushfed.data.dataset import load_dataset
from hushfed.data.folds import load_folds
from hushfed.data.holdout import roster
from hushfed.data.own_rows import load_own
from hushfed.data.schema import form_of, load_public_test
from hushfed.data.tags import tags_of
from hushfed.data.unlabelled import read_inputs

NAN = np.nan
TEXT = """id,colour,income,age,area,y
a,Red,1e9,30,north,0.1
a,mauve,,130,west,7000000.25
b,,-2.5,,South,-3
b,blue,4,-1,,
"""
ENCODING = {
    "source": "public",
    "scale": "private",
    "numeric": ["income"],
    "ranges": {"age": [0, 100]},
    "categories": {"colour": ["red", "blue"]},
    "segments": ["south", "north"],
}
CELLS = [[30, 1e9, 0, 1], [100, NAN, 2, -1], [NAN, -2.5, NAN, 0], [0, 4, 1, -1]]


@pytest.fixture
def spec_of(tmp_path):
    (path := tmp_path / "rows.csv").write_text(TEXT)
    data = {"path": path, "client": "id", "target": "y", "segment": "area", "encoding": ENCODING}
    return lambda **keys: load_spec({"data": data | {"task": "regression"}}, keys)


def rows_of(clients):
    block = clients.select(np.arange(len(clients.sizes)))
    return block.x[block.groups.rows()], block.y[block.groups.rows()]


def test_every_loader_gives_the_same_cells(spec_of, tmp_path):
    path = tmp_path / "rows.csv"
    dataset = load_dataset(spec := spec_of(**{"data.test_path": path}))
    assert dataset.encoding.columns == ("age", "income", "colour")
    assert dataset.encoding.category_counts == (0, 0, 3)
    public = load_public_test(spec, [])
    frame = Federation.from_frame(pl.read_csv(path))
    own = [rows_of(load_own(spec, path, client).clients) for client in "ab"]
    for x, y in (
        rows_of(dataset.clients),
        rows_of(load_dataset(spec, frame).clients),
        rows_of(load_folds(spec, 2).whole.clients),
        map(np.concatenate, zip(*own, strict=True)),
        (dataset.test.x, dataset.test.y),
        (public.x, public.y),
    ):
        assert x.dtype == y.dtype == np.float64
        np.testing.assert_array_equal(x, CELLS[:3])
        assert y.tolist() == [0.1, 7000000.25, -3]
    resolved = load_spec({"data": dataset.options})
    np.testing.assert_array_equal(read_inputs(path, resolved).x, CELLS)
    form = form_of(spec_of(**{"data.path": None}))
    x, _ = form.sample()
    assert (form.encoding, x.shape[1], x.dtype) == (dataset.encoding, 4, np.float64)
    assert set(x[:, 2]) <= {0, 1, 2}
    assert set(x[:, 3]) == {-1}


def test_a_target_range_clamps_and_never_scales(spec_of):
    dataset = load_dataset(spec_of(**{"data.encoding.target_range": [0, 10]}))
    assert rows_of(dataset.clients)[1].tolist() == [0.1, 10, 0]


def test_statistics_keep_every_row(spec_of):
    spec = spec_of(**{"data.task": "statistics", "data.target": None})
    x, y = rows_of(load_dataset(spec).clients)
    np.testing.assert_array_equal(x, CELLS)
    assert y.tolist() == [0] * 4
    assert form_of(spec).input_shape == (4,)


def test_private_scaling_takes_no_number_from_the_rows(spec_of):
    encoding = load_dataset(spec_of(**{"data.encoding": {"scale": "private"}})).encoding
    assert (encoding.ranges, encoding.optional, encoding.target_range) == ({}, (), None)
    assert encoding.numeric == ("income", "age")
    assert encoding.categories == {"colour": ("mauve", "Red")}
    assert encoding.segments == ("north", "South", "west")
    assert encoding.is_derived


def test_a_column_is_listed_once(spec_of):
    with pytest.raises(SpecError, match=r"'age' is in data\.encoding\.numeric, and again"):
        load_dataset(spec_of(**{"data.encoding.numeric": ["income", "age"]}))


@pytest.mark.parametrize("task", ["regression", "statistics"])
def test_flat_arrays_have_columns_by_index(task, tmp_path):
    x, y = np.arange(8, dtype=np.float32).reshape(4, 2), np.arange(4.0)
    np.savez(path := tmp_path / "rows.npz", x=x, y=y, client=[0, 0, 1, 1])
    encoding = {"scale": "private", "ranges": {"1": [0, 4]}}
    spec = load_spec({"data": {"path": path, "task": task, "encoding": encoding}})
    called = Federation.from_callable(lambda i: (x[2 * i : 2 * i + 2], y[2 * i : 2 * i + 2]), 2)
    for dataset in load_dataset(spec), load_dataset(spec, called):
        cells, targets = rows_of(dataset.clients)
        assert cells.tolist() == [[1, 0, -1], [3, 2, -1], [4, 4, -1], [4, 6, -1]]
        assert targets.tolist() == (y * (task == "regression")).tolist()
        assert dataset.encoding == form_of(spec).encoding
        assert (read_inputs(path, load_spec({"data": dataset.options})).x == cells).all()
    assert rows_of(load_own(spec, path, "1").clients)[0].tolist() == [[4, 4, -1], [4, 6, -1]]


def test_images_are_refused():
    images = Federation.from_tensors(np.zeros((4, 3, 3)), np.arange(4.0), [0, 0, 1, 1])
    with pytest.raises(DataError, match=r"shape \(3, 3\).*flat rows\. Choose another model\.kind"):
        load_dataset(load_spec({"model": {"kind": "trees"}}), images)


@pytest.mark.parametrize("form", ["memory", "disk", "windows", "persons", "called"])
def test_held_out_units_keep_all_their_rows(form, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_TEST_ROWS", 5)
    ids = np.tile(np.arange(40), 3)
    units = ids % 17 if form == "persons" else ids
    rows = {"id": ids, "who": units, "t": np.arange(120), "x": units, "y": units}
    pl.DataFrame(rows).write_csv(path := tmp_path / "rows.csv")
    data = {"path": path, "client": "id", "target": "y", "holdout": 0.4, "task": "regression"}
    data["encoding"] = {"source": "public", "ranges": {"x": [0, 64]}}
    raw, given = {"data": data}, None
    if form == "disk":
        monkeypatch.setattr(disk, "MEMORY_BYTES", 0)
    elif form == "windows":
        data |= {"time": "t", "window": {"length": 1}}
    elif form == "persons":
        data["person"] = "who"
        raw["privacy"] = {"unit": "person", "epsilon": 1, "delta": 1e-5}
    elif form == "called":
        given = Federation.from_callable(lambda i: ([[i / 32 - 1]] * 3, [float(i)] * 3), 40)
        del data["encoding"]
    dataset = load_dataset(spec := load_spec(raw), given)
    held = np.array(roster(spec, map(str, units)).held_out, int)
    assert len(dataset.test.y) == 5
    assert dataset.held_out_names.astype(int).tolist() == held.tolist()
    assert dataset.held_out_tags.by_number.tolist() == tags_of(held).tolist()
    assert dataset.held_out_clients.sizes.tolist() == np.bincount(units)[held].tolist()
    x, y = rows_of(dataset.held_out_clients)
    assert (
        y.tolist()
        == (32 * (x.ravel() + 1)).tolist()
        == np.repeat(held, np.bincount(units)[held]).tolist()
    )
    if form == "memory":
        assert load_own(spec, path, str(held[0])).clients.sizes.tolist() == [3]
