"""Windows over readings. Each reading's only input, and its target, is its own number."""

import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from hushfed import DataError, Federation, load_spec
from hushfed.data.dataset import load_dataset
from hushfed.data.own_rows import load_own
from hushfed.data.schema import form_of
from hushfed.data.unlabelled import read_inputs

UNSCALED = {"source": "public", "ranges": {"x": [-1024, 1024]}}
COLUMNS = {"client": "id", "target": "y", "time": "t", "task": "regression", "features": ["x"]}


def readings(**times):
    pairs = [(name, time) for name, own in times.items() for time in own]
    frame = pl.DataFrame(pairs, ["id", "t"], orient="row").with_row_index("x")
    return frame.with_columns(y=pl.col("x") * 1.0).sample(fraction=1, shuffle=True, seed=0)


def spec_of(length=3, stride=1, step=None, **data):
    window = {"length": length, "stride": stride, "step": step}
    return load_spec({"data": COLUMNS | {"encoding": UNSCALED, "window": window} | data})


def windows(frame, **options):
    return load_dataset(spec_of(**options), Federation.from_frame(frame))


def numbers(block, client):
    own = block.select(np.array([client]))
    x, y = own.take(np.arange(own.sizes[0])[None])
    x = (x[0, :, 0] * 1024).astype(int)
    assert (x[:, x.shape[1] // 2] == y[0]).all()
    return x.tolist()


def test_no_window_holds_the_readings_of_two_persons():
    moved_in = (pl.col("id") == "b") | (pl.col("t") == 8)  # The middle of none of a's windows.
    frame = readings(a=range(9), b=range(9)).with_columns(who=moved_in.cast(pl.Int32))
    spec = load_spec(spec_of(person="who"), {"privacy": {"epsilon": 1.0, "delta": 1e-5}})
    with pytest.raises(DataError, match="'a' has rows of the persons '0' and '1'"):
        load_dataset(spec, Federation.from_frame(frame))


def test_no_window_crosses_a_gap_a_repeated_time_or_a_client():
    frame = readings(a=[0, 10, 21, 30, 50, 60, 70], b=[80, 90, 100, 110, 120], c=[1, 2, 2, 3])
    dataset = windows(frame)
    assert numbers(dataset.clients, 0) == [[0, 1, 2], [1, 2, 3], [4, 5, 6]]
    assert numbers(dataset.clients, 1) == [[7, 8, 9], [8, 9, 10], [9, 10, 11]]
    assert dataset.names.tolist() == ["a", "b"]
    for words in ("1 gaps and 1 repeated", "from 1 to 10", "such as 'c'"):
        assert words in " ".join(dataset.notes)
    assert numbers(windows(frame, stride=2).clients, 1) == [[7, 8, 9], [9, 10, 11]]
    assert len(numbers(windows(frame, step=20).clients, 0)) == 5
    with pytest.raises(DataError, match=r"longest unbroken series has 5.*data\.window\.length"):
        windows(frame, length=6)


def test_a_reading_without_a_target_is_still_an_input():
    frame = readings(a=range(5)).with_columns(pl.col("y").replace(2.0, None))
    assert numbers(windows(frame).clients, 0) == [[0, 1, 2], [2, 3, 4]]
    classes = {"task": "classification", "encoding": UNSCALED | {"classes": [0, 1, 2, 3, 4]}}
    assert numbers(windows(frame, **classes).clients, 0) == [[0, 1, 2], [2, 3, 4]]


def test_dates_are_seconds_apart_and_a_doubt_about_gaps_is_refused():
    times = [datetime(2024, 2, 1, 22) + timedelta(hours=hour) for hour in (0, 1, 2, 4)]
    frame = readings(a=times)
    text = frame.with_columns(pl.col("t").dt.strftime("%d/%m/%Y %H:%M"))
    for found in (windows(frame, step=3600), windows(text, time_format="%d/%m/%Y %H:%M")):
        assert numbers(found.clients, 0) == [[0, 1, 2]]
    with pytest.raises(DataError, match=r"gaps between the rows.*data\.time_format"):
        windows(text)


@pytest.mark.parametrize("by", ["time", "rows"])
def test_no_test_window_shares_a_reading_with_a_training_one(by):
    frame = readings(a=range(104), b=range(54))
    spec = spec_of(5, holdout=0.2, holdout_by=by)
    dataset = load_dataset(spec, Federation.from_frame(frame))
    for client, count in enumerate((100, 50)):
        training, test = numbers(dataset.clients, client), numbers(dataset.own_test, client)
        assert not np.isin(test, training).any()
        assert len(test) == count / 5
        assert count - len(test) - len(training) in ((4,) if by == "time" else range(4, 9))
        assert by == "rows" or np.min(test) > np.max(training)
    own = load_own(spec, Federation.from_frame(frame.filter(id="b").drop("id")), "b")
    assert (numbers(own.clients, 0), numbers(own.own_test, 0)) == (training, test)
    assert form_of(spec).input_shape == dataset.test.x.shape[1:] == (1, 5)


def test_ranges_come_from_the_readings_that_are_trained_on():
    dataset = windows(readings(a=range(12)), encoding={}, holdout=0.2, holdout_by="time")
    assert dataset.encoding.ranges == {"x": (0, 7)}


def test_windows_are_not_copied():
    frame = pl.select(id=0, t=pl.int_range(20_000)).with_columns(x=0.5, y=0.5)
    tracemalloc.start()
    clients = windows(frame, length=1000).clients
    clients.take(np.arange(8)[None]), clients.fingerprint()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < clients.x.nbytes / 5


def test_each_row_gets_the_prediction_of_the_window_around_it(tmp_path):
    frame = readings(a=[0, 1, 2, 3, 9], b=[0, 1, 2])
    frame.drop("y").write_csv(path := tmp_path / "new.csv")
    options = form_of(spec_of(stride=2)).options
    inputs = read_inputs(path, load_spec({"data": options}))
    lines = inputs.lines({"prediction": inputs.x[:, 0, 1] * 1024}, options)
    assert lines.columns == ["id", "t", "prediction"]
    assert lines["prediction"].to_list() == [x if x in (1, 2, 6) else None for x in frame["x"]]
