"""What a coordinator and a real client work out without the whole data, against a simulation."""

import numpy as np
import polars as pl
import pytest
from toys import blobs

from hushfed import DataError, Federation, SpecError, load_spec
from hushfed.data.dataset import load_dataset
from hushfed.data.holdout import roster
from hushfed.data.own_rows import load_own
from hushfed.data.schema import form_of, load_public_test

IDS = ["10", "b", "007", "7", "A", "-3", "a", "=1+1"]
RNG = np.random.default_rng(0)
ROWS = pl.DataFrame(
    {
        "id": RNG.choice(IDS, 120),
        "t": RNG.permutation(120),
        "area": RNG.choice(["north", "south"], 120),
        "colour": RNG.choice(["red", "blue"], 120),
        "weight": RNG.random(120),
        "size": RNG.random(120),
        "y": RNG.random(120),
    }
)
ENCODING = {
    "target_range": [0, 2],
    "ranges": {"SIZE": [0, 2], "weight": [0, 1]},
    "categories": {"colour": ["red", "green", "blue"]},
    "optional": ["size"],
}


@pytest.fixture
def spec_of(tmp_path):
    ROWS.write_csv(tmp_path / "all.csv")
    columns = {"client": "id", "target": "y", "time": "t", "segment": "area"}
    data = {"path": tmp_path / "all.csv", "encoding": ENCODING, **columns}
    return lambda **more: load_spec({"seed": 3, "data": data | more})


def rows_of(block, client):
    own = block.select(np.array([client]))
    return [part.tolist() for part in own.take(np.arange(own.sizes[0])[None])]


def test_the_form_is_what_a_simulation_finds(spec_of):
    form, dataset = form_of(spec_of()), load_dataset(spec_of())
    assert form.options == dataset.options
    assert list(form.encoding.ranges) == ["weight", "size"]
    assert (form.input_shape, form.outputs, form.classifies) == ((6,), 1, False)
    sent = load_spec({"data": form.options}, {"data.path": None})
    assert list(form_of(sent).encoding.ranges) == ["weight", "size"]


def test_all_that_a_spec_lacks_is_named_at_once():
    data = {"target": "y", "features": ["a", "b"], "task": "classification"}
    with pytest.raises(SpecError, match=r"for 'b' in .*data\.encoding\.classes"):
        form_of(load_spec({"data": data | {"encoding": {"ranges": {"a": [0, 1]}}}}))
    with pytest.raises(SpecError, match=r"data\.arrays\.shape.*data\.task"):
        form_of(load_spec({"data": {"path": "absent.npz"}}))


def test_init_describes_arrays_and_other_shapes_are_refused(cli, tmp_path):
    np.savez(path := tmp_path / "rows.npz", **blobs())
    assert cli("init", path, "--no-privacy", "--out", tmp_path / "spec.toml").status == 0
    spec = load_spec(tmp_path / "spec.toml", {"data.path": "absent.npz"})
    assert (form_of(spec).input_shape, form_of(spec).outputs) == ((4,), 3)
    assert load_own(spec, path, "11").clients.sizes.tolist() == [6]
    with pytest.raises(DataError, match=r"shape \(5,\).*is for float rows of shape \(4,\)"):
        load_own(spec, Federation.from_tensors(np.zeros((2, 5)), [0, 1]), "11")


def test_named_inputs_have_a_form_too(tmp_path):
    arrays = {"x.mask": np.ones((4, 3), bool), "x.ids": np.ones((4, 3), "i2"), "y": np.ones(4)}
    np.savez(path := tmp_path / "rows.npz", **arrays)
    spec = load_spec({"data": form_of(load_spec({"data": {"path": path}})).options})
    x, _ = form_of(spec).sample()
    assert (x["ids"].dtype, x["mask"].shape) == (np.int64, (12, 3))
    assert load_own(spec, path, "a").clients.sizes.tolist() == [4]


def test_the_public_test_file_is_read_by_itself(spec_of, tmp_path):
    ROWS.head(9).drop("id").write_csv(path := tmp_path / "test.csv")
    alone = load_public_test(spec_of(test_path=path, path="absent.csv"), [])
    simulated = load_dataset(spec_of(test_path=path)).test
    assert (alone.x.tolist(), alone.y.tolist()) == (simulated.x.tolist(), simulated.y.tolist())


@pytest.mark.parametrize(
    ("by", "alone"), [("time", True), ("time", False), ("rows", True), ("rows", False)]
)
def test_a_client_has_the_rows_that_it_has_in_a_simulation(spec_of, tmp_path, by, alone):
    spec = spec_of(holdout=0.3, holdout_by=by)
    whole = load_dataset(spec)
    for number, name in list(enumerate(whole.names))[::3]:
        ROWS.filter(id=name).drop("id")[:, ::-1].write_csv(tmp_path / "own.csv")
        own = load_own(spec, tmp_path / ("own.csv" if alone else "all.csv"), name)
        assert rows_of(own.clients, 0) == rows_of(whole.clients, number)
        assert rows_of(own.own_test, 0) == rows_of(whole.own_test, number)
        assert alone or "Only the" in own.notes[-1]


def test_other_clients_rows_are_never_pooled(spec_of, tmp_path):
    with pytest.raises(DataError, match=r"8 clients.*none of 'c'"):
        load_own(spec_of(), tmp_path / "all.csv", "c")


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_ids_alone_give_a_simulations_numbers(spec_of, holdout):
    spec = spec_of(holdout=holdout)
    assert list(roster(spec, IDS).training) == load_dataset(spec).names.tolist()
    spec = load_spec({"data": {"holdout": holdout}})
    for ids in (IDS, [30, 4, -1, 100]):
        data = Federation.from_tensors(np.zeros((len(ids), 1)), np.zeros(len(ids)), ids)
        names = load_dataset(spec, data).names.astype(str).tolist()
        assert list(roster(spec, map(str, ids)).training) == names


def test_a_clients_segment_is_that_of_most_of_its_rows(load):
    text = "id,area,x,y\na,s,1,1\nb,s,1,1\na,n,1,1\nb,n,1,1\na,s,1,1\nc,,1,1\n"
    segments = load(text, segment="area").segments
    assert segments.names[segments.codes].tolist() == ["s", "n", "(none)"]


def test_a_persons_own_test_rows_are_those_of_its_devices():
    row = np.arange(60)
    data = Federation.from_tensors(row[:, None] * 1.0, row * 1.0, row % 6, person=9 - row % 3)
    holdout, privacy = {"holdout": 0.2, "holdout_by": "rows"}, {"delta": 1e-5, "unit": "person"}
    dataset = load_dataset(load_spec({"data": holdout, "privacy": privacy}), data)
    assert dataset.names.tolist() == [7, 8, 9]
    for number, name in enumerate(dataset.names):
        assert [9 - y % 3 for y in rows_of(dataset.own_test, number)[1][0]] == [name] * 4
