"""Partitions, holdouts and segments. A row's only input is its own number."""

from collections import Counter

import numpy as np
import pytest
from toys import Constant

import hushfed
from hushfed import DataError, Federation
from hushfed.data import holdout

ROWS = np.arange(600)
UNOWNED = Federation.from_tensors(ROWS[:, None] * 1.0, ROWS % 10)
OWNED = Federation.from_tensors(ROWS[:, None] * 1.0, ROWS % 10, ROWS % 20, time=-ROWS)


@pytest.fixture
def dealt(load, by_client):
    def call(seed=0, **partition):
        dataset = load(UNOWNED, seed=seed, partition=partition)
        return [[int(row) for [row] in x] for x, _ in by_client(dataset)]

    return call


def joined(clients):
    return sorted(row for rows in clients for row in rows)


@pytest.mark.parametrize("scheme", ["iid", "shards", "dirichlet"])
def test_a_partition_deals_each_row_once_by_the_seed(dealt, scheme):
    clients = dealt(scheme=scheme, clients=7)
    assert (len(clients), joined(clients)) == (7, ROWS.tolist())
    assert clients == dealt(scheme=scheme, clients=7) != dealt(1, scheme=scheme, clients=7)


def test_labels_are_as_skewed_as_each_scheme_says(dealt):
    def top_share(**partition):
        counts = [Counter(row % 10 for row in rows) for rows in dealt(clients=10, **partition)]
        return sum(max(own.values(), default=0) for own in counts) / len(ROWS)

    assert top_share(scheme="shards", shards=1) == 1
    assert top_share(scheme="shards") >= 0.5
    assert top_share(scheme="dirichlet", alpha=0.02) > 0.5
    assert top_share(scheme="dirichlet", alpha=100) < 0.2
    assert top_share(scheme="iid") < 0.2


def test_shards_repeat_evenly_and_only_on_request(dealt):
    partition = {"scheme": "shards", "clients": 90, "examples": 20}
    with pytest.raises(DataError, match=r"only 30 of the 90.*repeat = true"):
        dealt(**partition)
    clients = dealt(**partition, repeat=True)
    assert joined(clients) == np.repeat(ROWS, 3).tolist()
    assert all(len(rows) == 20 and len({row % 10 for row in rows}) <= 2 for rows in clients)


@pytest.mark.parametrize("by", ["clients", "rows", "time"])
def test_a_holdout_splits_the_rows(load, by_client, monkeypatch, by):
    monkeypatch.setattr(holdout, "RANKING_CLIENTS", 7)
    dataset = load(OWNED, holdout=0.2, holdout_by=by, time="time")
    trained = [[int(row) for [row] in x] for x, _ in by_client(dataset)]
    held = dataset.test.x[:, 0].astype(int)
    assert joined([*trained, held]) == ROWS.tolist()
    assert (dataset.test.y == held % 10).all()
    assert all(len({row % 20 for row in rows}) == 1 for rows in trained)
    expected = (
        dict.fromkeys([3, 11, 13, 17, 18], 30) if by == "clients" else dict.fromkeys(range(20), 6)
    )
    assert Counter(held % 20) == expected
    assert (held.max() == 119) == (by == "time")


@pytest.mark.parametrize("spell", [int, "home {}".format])
def test_each_unit_is_held_out_with_the_stated_chance_under_each_seed(spell):
    ids = np.array([spell(number) for number in range(20_000)])
    one, other = (holdout.Holdout(0.2, seed).units(ids) for seed in (0, 1))
    assert (one.mean(), other.mean()) == pytest.approx((0.2, 0.2), abs=0.01)  # 3.5 deviations.
    assert (one & other).mean() == pytest.approx(0.04, abs=0.005)


def test_every_row_of_a_client_is_as_likely_to_be_held_out(load):
    row = np.arange(20_000)
    data = Federation.from_tensors(row[:, None] * 1.0, row % 2, row // 4)
    held = load(data, holdout=0.25, holdout_by="rows").test.x[:, 0].astype(int)
    assert np.bincount(held % 4) / 5000 == pytest.approx([0.25] * 4, abs=0.025)


def test_time_is_read_as_dates_and_ranges_come_from_training_rows(load):
    text = "id,day,x,y\na,13/01/2024,1,1\na,02/02/2024,9,9\na,31/12/2023,3,3\n"
    dataset = load(text, holdout=0.3, holdout_by="time", time="day")
    assert dataset.encoding.ranges == {"x": (1, 3)}
    assert dataset.test.y.tolist() == [7]


def test_dates_whose_order_is_in_doubt_need_a_format(load):
    text = "id,day,x,y\na,01/02/2024,1,1\na,02/01/2024,2,2\n"
    options = {"holdout": 0.5, "holdout_by": "time", "time": "day"}
    with pytest.raises(DataError, match=r"data\.time_format"):
        load(text, **options)
    assert load(text, **options, time_format="%d/%m/%Y").encoding.ranges == {"x": (2, 2)}


@pytest.mark.parametrize(("share", "by"), [(0.01, "clients"), (0.99, "clients"), (0.01, "rows")])
def test_a_holdout_that_leaves_one_side_empty_is_refused(load, share, by):
    with pytest.raises(DataError, match="holdout_by"):
        load(OWNED, holdout=share, holdout_by=by)


@pytest.mark.parametrize(
    ("data", "share"),
    [
        (OWNED, 0.5),
        (Federation.from_callable(lambda i: (ROWS[i::20, None] * 1.0, ROWS[i::20] % 10), 20), 0.5),
        (Federation.from_tensors([[0.0]], [0], [0], test=(ROWS[:300, None], ROWS[:300] % 10)), 0),
    ],
)
def test_too_many_test_rows_are_sampled(load, monkeypatch, data, share):
    monkeypatch.setattr(holdout, "MAX_TEST_ROWS", 50)
    dataset = load(data, holdout=share)
    rows = dataset.test.x[:, 0]
    assert len(set(rows)) == 50
    assert (dataset.test.y == rows % 10).all()
    count = len(ROWS) - dataset.clients.sizes.sum() if share else 300
    assert dataset.notes == (f"Quality is measured on a random 50 of the {count} test rows.",)


def test_a_segment_belongs_to_a_row(tmp_path):
    (tmp_path / "train.csv").write_text("id,area,x,y\na,north,1,0.5\nb,south,2,1.5\n")
    (tmp_path / "test.csv").write_text("id,area,x,y\nc,north,1,1\nc,,1,2\nd,north,1,6\n")
    data = {"path": tmp_path / "train.csv", "test_path": tmp_path / "test.csv", "segment": "area"}
    spec = {"data": data | {"client": "id", "target": "y"}, "training": {"rounds": 1, "lr": 0}}
    model = Constant()  # Zero, which is the middle of the targets' range: 1.
    segments = hushfed.simulate(spec, model).summary["quality"]["segments"]
    found = {name: (figures["clients"], figures["mae"]) for name, figures in segments.items()}
    assert found == {"north": (2, 2.5), "(none)": (1, 1)}
