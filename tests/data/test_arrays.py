import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from toys import blobs, flat

import hushfed
from hushfed import DataError, Federation

SPEC = {"seed": 1, "data": {"holdout": 0.2}, "training": {"rounds": 2, "cohort": 5}}


def test_an_npz_groups_rows_by_client_and_changes_no_value(load, by_client, tmp_path):
    x, y = np.array([[1.5], [2.5], [3.5], [4.5]]), np.array([7.0, 8.0, np.nan, 9.0])
    np.savez(path := tmp_path / "a.npz", x=x, y=y, client=["b", "a", "a", "b"], other=[1])
    dataset = load(path)
    assert by_client(dataset) == [([[2.5]], [8]), ([[1.5], [4.5]], [7, 9])]
    assert dataset.notes == ("a.npz: dropped 1 row without a target.",)


def test_train_and_test_arrays_with_text_labels(load, by_client, tmp_path):
    arrays = {"x_train": np.eye(2), "y_train": ["dog", "cat"], "client_train": [5, 5]}
    np.savez_compressed(path := tmp_path / "a.npz", **arrays, x_test=[[2.0, 3.0]], y_test=["dog"])
    dataset = load(path)
    assert dataset.encoding.classes == ("cat", "dog")
    assert (by_client(dataset)[0][1], dataset.test.y.tolist()) == ([1, 0], [1])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": [[0.0], [np.nan]]}, r"x\[1\] is not finite"),
        ({"x": [[np.inf], [0.0]]}, r"x\[0\] is not finite"),
        ({"y": [0.0, -np.inf]}, r"y\[1\] is not finite"),
        ({"y": [0]}, "x has 2 rows"),
        ({"y": None}, "no array 'y'"),
        ({"client": None}, "which client"),
        ({"x": np.array([{}, {}])}, "not objects"),
        ({"x": ["a", "b"]}, "rows of numbers"),
        ({"x_test": [[0.0, 1.0]], "y_test": [0]}, "Make them alike"),
    ],
)
def test_a_bad_npz_is_refused_by_name(load, tmp_path, changes, words):
    arrays = {"x": [[0.0], [1.0]], "y": [0, 1], "client": [0, 1]} | changes
    np.savez(path := tmp_path / "a.npz", **{k: v for k, v in arrays.items() if v is not None})
    with pytest.raises(DataError, match=words):
        load(path)


def test_a_cut_npz_is_refused(load, tmp_path):
    np.savez(path := tmp_path / "a.npz", **blobs())
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DataError, match="Cannot read"):
        load(path)


def test_a_file_tensors_and_a_callable_train_one_model(tmp_path):
    arrays = blobs(rows=np.arange(20) % 4 + 1)
    x, y, client = arrays.values()
    np.savez(path := tmp_path / "a.npz", **arrays)
    expected = hushfed.simulate(hushfed.load_spec(SPEC, {"data.path": path}))
    for data in (
        Federation.from_tensors(torch.tensor(x, requires_grad=True), torch.tensor(y), client),
        Federation.from_callable(lambda i: (x[client == i], y[client == i]), np.int64(20)),
    ):
        result = hushfed.simulate(SPEC, data=data)
        assert torch.equal(flat(result.model), flat(expected.model))
        assert result.summary["quality"] == expected.summary["quality"]


def test_a_callable_may_have_named_and_empty_clients(load):
    rows = {"a": ([[1.0], [2.0]], [0, 1]), "b": ([], []), "c": ([[3.0]], [2])}
    dataset = load(Federation.from_callable(rows.get, list(rows), test=([[4.0]], [1])))
    assert dataset.clients.sizes.tolist() == [2, 0, 1]
    assert dataset.encoding.classes == (0, 1, 2)
    assert dataset.clients.select(np.array([2, 1, 0])).x.tolist() == [[3], [1], [2]]
    assert dataset.clients.select(np.array([1])).x.shape == (0, 1)
    assert dataset.test.x.tolist() == [[4]]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda i: 1 / 0, "Client 0 did not load .ZeroDivisionError"),
        (lambda i: (np.ones((2, i + 1)), [0, 1]), "Client 1 has .* Make them alike"),
        (lambda i: ([], []), "no client with any rows"),
    ],
)
def test_a_bad_callable_is_refused_by_name(load, function, words):
    with pytest.raises(DataError, match=words):
        load(Federation.from_callable(function, 2))


COLUMNS = {
    "id": ["b", "a", "b"],
    "n": [0, None, 4],
    "c": ["u", "v", None],
    "y": [True, False, True],
}
ENCODED = [([[0, 1, 0, 1]], [0]), ([[-1, 0, 1, 0], [1, 0, 0, 0]], [1, 1])]


@pytest.mark.parametrize("kind", [pl.DataFrame, pl.LazyFrame])
def test_a_polars_frame(load, by_client, kind):
    dataset = load(
        Federation.from_frame(kind(COLUMNS), client="id", test=kind(COLUMNS)), target="y"
    )
    assert by_client(dataset) == ENCODED
    assert dataset.test.y.tolist() == [1, 0, 1]


def test_a_pandas_frame(load, by_client):
    frame = pd.DataFrame(COLUMNS)
    dated = frame.assign(day=np.datetime64("2024-01-02"), note=None)
    forms = (frame.convert_dtypes(), frame.astype({"c": "category"}), frame.set_index("id"), dated)
    for form in (frame, *forms):
        assert by_client(load(Federation.from_frame(form, client="id", target="y"))) == ENCODED


def test_the_fingerprint_follows_who_owns_each_row(load):
    prints = {
        load(Federation.from_tensors(np.eye(3), [0, 1, 1], client)).clients.fingerprint()
        for client in ([1, 0, 1], [1, 1, 0], [1, 1, 0])
    }
    assert len(prints) == 2


def test_a_pandas_category_of_whole_numbers_is_no_amount(load, by_client):
    frame = pd.DataFrame({"id": [1, 1, 2], "ward": [10, 700, 30], "y": [5, 2, 9]})
    frame = frame.astype({"ward": "category", "y": "category"})
    dataset = load(Federation.from_frame(frame, client="id", target="y"))
    assert (dataset.encoding.categories, dataset.encoding.classes) == (
        {"ward": (10, 30, 700)},
        (2, 5, 9),
    )
    assert by_client(dataset) == [([[1, 0, 0], [0, 0, 1]], [1, 0]), ([[0, 1, 0]], [2])]
