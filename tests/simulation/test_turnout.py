"""The population model, against cases worked out on paper."""

import copy
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from toys import Constant, blobs, flat, round_log

import hushfed
from hushfed.runs.folder import RunFolder
from hushfed.simulation.api import train_in
from hushfed.simulation.population.devices import read_trace
from hushfed.simulation.population.segments import MERGED, too_small


def run(targets, settings, sizes=1, segments=None, out=None, resume=False):
    """Each client's update is its target less the model, which is one float32: 4 bytes."""
    client = np.repeat(np.arange(len(targets)), sizes)
    y = np.asarray(targets, "f4")[client]
    more = {} if segments is None else {"segment": np.asarray(segments)[client]}
    data = hushfed.Federation.from_tensors(np.zeros((len(y), 1), "f4"), y, client, **more)
    spec = {
        "seed": 0,
        "training": {"rounds": 1, "batch_size": "full", "lr": 0.5},
        "aggregation": {"weighting": "equal"},
    }
    spec = hushfed.load_spec(spec, settings)
    if out is None:
        return hushfed.simulate(spec, Constant(), data)
    model, summary = train_in(RunFolder(out), spec, Constant(), data, resume=resume)  # No report.
    return SimpleNamespace(model=model, summary=msgspec.to_builtins(summary))


# 32 bits at 32e-6 Mbit/s take 1 s. Download + training + upload, for 10, 20, 10 and 40 rows:
# fast 1 + 1 + 2 = 4 s and 1 + 2 + 2 = 5 s; slow 1 + 10 + 4 = 15 s and 1 + 40 + 4 = 45 s.
PAPER = {
    "targets": [1, 3, 8, 20],
    "sizes": [10, 20, 10, 40],
    "segments": ["fast"] * 2 + ["slow"] * 2,
}
DEVICES = {
    "all": {"download_mbps": 32e-6, "compute_watts": 3600, "radio_watts": 360, "battery_wh": 100},
    "fast": {"examples_per_second": 10, "upload_mbps": 16e-6},
    "Slow": {"examples_per_second": 1, "upload_mbps": 8e-6},
}


@pytest.mark.parametrize(
    ("deadline", "completing", "seconds", "bytes_up", "watt_hours", "model"),
    [
        (None, 4, 45, 16, 1.3 + 2.3 + 10.5 + 40.5, 8),
        (60, 4, 45, 16, 1.3 + 2.3 + 10.5 + 40.5, 8),
        (15, 3, 15, 12, 1.3 + 2.3 + 10.5 + 14.1, 4),
        (13, 2, 13, 10, 1.3 + 2.3 + 10.3 + 12.1, 2),
        (0.5, 0, 0.5, 0, 4 * 0.05, 0),
    ],
)
def test_a_round_on_paper(deadline, completing, seconds, bytes_up, watt_hours, model, tmp_path):
    settings = {"population.devices": DEVICES, "population.deadline": deadline}
    result = run(**PAPER, settings=settings, out=tmp_path)
    found, [line] = result.summary["population"], round_log(tmp_path)
    steps = ("invited", "participating", "completing", "included")
    assert [found[s] for s in steps] == [line[s] for s in steps] == [4, 4, completing, completing]
    assert line["late"] == found["clock"]["lost"]["late"] == 4 - completing
    assert found["clock"]["round_seconds"]["p99"] == pytest.approx(seconds)
    assert result.summary["cost"]["bytes_up"] == bytes_up
    assert result.summary["cost"]["bytes_down"] == (8 if deadline == 0.5 else 16)
    assert found["modelled_watt_hours"] == pytest.approx(watt_hours)
    assert found["modelled_battery_share"] == pytest.approx(watt_hours / 4 / 100)
    assert flat(result.model).item() == pytest.approx(model)


def test_percentiles_and_the_day_on_paper(tmp_path):
    devices = copy.deepcopy(DEVICES)
    devices["Slow"]["availability"] = [0.0] * 22 + [1.0] * 2
    settings = {"training.rounds": 24, "population": {"devices": devices, "interval": 3600}}
    summary = run(**PAPER, settings=settings | {"population.start_hour": 12}, out=tmp_path).summary
    assert [line["hour"] for line in round_log(tmp_path) if line["included"] == 4] == [22, 23]
    found = summary["population"]
    assert found["clock"]["round_seconds"] == pytest.approx({"p50": 5, "p95": 45, "p99": 45})
    assert found["clock"]["hours"] == pytest.approx(23 + 5 / 3600)
    assert found["clock"]["lost"]["unavailable"] == 44
    assert found["bias"] == pytest.approx(1 / 2 - 4 / 52)
    assert [own["under_represented"] for own in found["segments"].values()] == [False, True]
    assert any("'slow' is under-represented" in note for note in summary["notes"])


def test_a_long_round_delays_the_next_and_one_who_left_is_waited_for(tmp_path):
    settings = {"training.rounds": 2, "population": {"devices": DEVICES, "interval": 10}}
    run(**PAPER, settings=settings, out=tmp_path / "a")
    assert round_log(tmp_path / "a")[1]["hour"] == pytest.approx(45 / 3600)
    settings |= {"population.devices.fast.dropout_upload": 1.0, "population.deadline": 99}
    run(**PAPER, settings=settings, out=tmp_path / "b")
    line = round_log(tmp_path / "b")[0]
    assert (line["round_seconds"], line["left_upload"], line["bytes_up"]) == (99, 2, 12)


def test_each_cause_takes_its_stated_share():
    device = {"availability": 0.9, "charging": 0.8, "unmetered": 0.1, "battery": [0.2, 1.0]}
    device |= {"dropout_download": 0.1, "dropout_training": 0.2, "dropout_upload": 0.3}
    population = {"devices": {"all": device}, "require": ["charging"], "min_battery": 0.4}
    settings = {"training.rounds": 5, "population": population | {"dropout": 0.5}}
    summary = run(np.ones(4000), settings).summary
    found, joined = summary["population"], 0.9 * 0.8 * 0.75
    expected = {"unavailable": 0.1, "ineligible": 0.9 - joined, "left_download": joined * 0.1}
    expected |= {"left_training": joined * 0.18, "left_upload": joined * 0.72 * 0.65, "late": 0}
    lost = found["clock"]["lost"]
    assert {cause: n / 20_000 for cause, n in lost.items()} == pytest.approx(expected, abs=0.012)
    assert sum(lost.values()) + found["completing"] == found["invited"] == 20_000
    assert any("'unmetered' has no effect" in note for note in summary["notes"])


def test_spread_is_log_normal_and_lasts(tmp_path):
    device = {"examples_per_second": 1.0, "spread": 1.0}
    settings = {"training.rounds": 2, "population": {"devices": {"all": device}, "deadline": np.e}}
    run(np.ones(4000), settings, out=tmp_path)
    first, second = (line["late"] for line in round_log(tmp_path))
    assert first == second == pytest.approx(4000 * 0.1587, rel=0.1)


def test_perfect_devices_change_no_cohort_dropout_or_epsilon():
    settings = {"training.rounds": 5, "training.cohort": 10, "population.dropout": 0.3}
    settings |= {"privacy": {"delta": 1e-5, "noise_multiplier": 1.0}, "aggregation.clip": 1.0}
    plain, perfect, poor = (
        run(np.linspace(0, 1, 40), settings | {"population.devices": devices})
        for devices in (None, {"all": {"availability": 1.0}}, {"all": {"availability": 0.2}})
    )
    assert flat(plain.model) == flat(perfect.model) != flat(poor.model)
    assert plain.summary["privacy"] == poor.summary["privacy"]
    assert plain.summary["population"]["clock"] is None


def test_under_privacy_no_client_moves_the_clock(tmp_path):
    settings = {"privacy": {"delta": 1e-5, "noise_multiplier": 1.0}, "aggregation.clip": 1.0}
    settings |= {"training.rounds": 3, "population.deadline": 60.0}
    daily = {"availability": [1.0, 0.5], "dropout_upload": 0.5}
    # With no speeds, a round still lasts until the deadline only if someone leaves.
    with pytest.raises(hushfed.SpecError, match="clock-couples-clients"):
        run([1], settings | {"population.devices.all": daily, "population.interval": 30})
    settings |= {"population.devices.all": daily | {"examples_per_second": 1.0}}
    run([1, 2], settings, sizes=[1, 100], out=tmp_path)
    assert [60 * line["hour"] for line in round_log(tmp_path)] == pytest.approx([0, 1, 2])


def test_a_resumed_run_gives_the_same_figures(tmp_path):
    devices = {"all": {"availability": [0.9, 0.3, 0.6], "examples_per_second": 1e-4, "spread": 0.5}}
    devices |= {"old": {"share": 0.25, "compute_watts": 2.0}, "new": {"share": 0.75}}
    settings = {"training.cohort": 10, "population.devices": devices, "aggregation.clip": 0.2}
    targets = np.linspace(0, 1, 40)
    whole = run(targets, settings | {"training.rounds": 8}).summary["population"]
    run(targets, settings | {"training.rounds": 3}, out=tmp_path)
    resumed = run(targets, settings | {"training.rounds": 8}, out=tmp_path, resume=True)
    assert resumed.summary["population"] == whole
    assert {name: own["clients"] for name, own in whole["segments"].items()} == {
        "new": 30,
        "old": 10,
    }


def test_segments_that_shares_make_up_each_get_their_quality():
    settings = {"data.holdout": 0.5, "data.holdout_by": "rows"}
    settings |= {"population.devices": {"old": {"share": 0.25}, "new": {"share": 0.75}}}
    found = run(np.linspace(0, 1, 80), settings, 2).summary["quality"]["segments"]
    assert {name: own["examples"] for name, own in found.items()} == {"new": 60, "old": 20}


def test_clipping_norms_and_disagreement_by_segment():
    found = run([1, 3, -8, 20], {"aggregation.clip": 2.0}, 1, ["a", "a", "b", "b"]).summary
    a, b = found["population"]["segments"].values()
    assert (a["clip_rate"], b["clip_rate"]) == (0.5, 1)
    assert (a["update_norm"], b["update_norm"]) == pytest.approx((2, 14), rel=1e-4)
    clipped = np.array([1, 2, -2, 2])
    assert found["population"]["disagreement"] == pytest.approx(clipped.var() / 3.25, rel=1e-4)


def test_an_aborted_round_includes_nobody():
    settings = {"population": {"devices": DEVICES, "deadline": 13}, "training.min_cohort": 3}
    found = run(**PAPER, settings=settings).summary["population"]
    assert (found["completing"], found["included"], found["bias"]) == (2, 0, None)


@pytest.mark.parametrize("stage", ["download", "training", "upload", "unmasking"])
@pytest.mark.parametrize("leaving", [2, 15])
def test_secure_aggregation_survives_a_few_leaving_at_any_stage(stage, leaving):
    segments = ["gone"] * leaving + ["stays"] * (20 - leaving)
    settings = {"secure_aggregation": {}, "aggregation.clip": 50.0}
    settings |= {f"population.devices.gone.dropout_{stage}": 1.0}
    result = run(np.arange(20), settings, segments=segments)
    included = np.arange(0 if stage == "unmasking" else leaving, 20 if leaving == 2 else 0)
    assert result.summary["population"]["included"] == len(included)
    expected = included.mean() if len(included) else 0
    assert flat(result.model).item() == pytest.approx(expected, abs=0.01)


def test_luck_alone_is_told_from_clients_that_are_served_worse():
    def figures(y):
        data = hushfed.Federation.from_tensors(
            np.zeros((len(y), 1), np.float32), y, np.arange(len(y)) // 20
        )
        spec = {"data": {"holdout": 0.5, "holdout_by": "rows"}, "training": {"rounds": 1}}
        population = hushfed.simulate(spec, data=data).summary["population"]
        return population["worst_tenth"]["mae"] / population["worst_tenth_by_luck"]

    errors = np.random.default_rng(0).normal(size=2000)
    assert figures(errors) == pytest.approx(1, abs=0.15)
    assert figures(errors * np.where(np.arange(2000) < 200, 10, 1)) > 1.8


def test_the_worst_tenth():
    settings = {"data.holdout": 0.5, "data.holdout_by": "rows"}
    found = run(np.arange(20) ** 2 / 10, settings, sizes=2).summary["population"]["worst_tenth"]
    assert found == pytest.approx({"clients": 2, "of": 20, "mae": (32.4 + 36.1) / 2 - 12.35})


def test_small_segments_are_merged_everywhere(tmp_path):
    arrays = blobs(clients=20, rows=10)
    names = np.repeat(["big", "mid", "rare-1", "rare-2"], [11, 6, 2, 1])[arrays["client"]]
    data = hushfed.Federation.from_tensors(**arrays, segment=names)
    spec = {"seed": 0, "data": {"holdout": 0.2, "holdout_by": "rows"}, "training": {"rounds": 1}}
    plain = hushfed.simulate(spec, data=data).summary["quality"]["segments"]
    summary = hushfed.simulate(spec | {"population": {"min_segment": 3}}, data=data, out=tmp_path)
    quality, population = summary.summary["quality"], summary.summary["population"]
    for segments in (quality["segments"], population["segments"]):
        assert {name: own["clients"] for name, own in segments.items()} == {
            "big": 11,
            "mid": 6,
            MERGED: 3,
        }
    pooled = (2 * plain["rare-1"]["loss"] + plain["rare-2"]["loss"]) / 3
    assert quality["segments"][MERGED]["loss"] == pytest.approx(pooled)
    assert population["worst_tenth"]["clients"] == 3
    assert not [file for file in tmp_path.iterdir() if b"rare-" in file.read_bytes()]


def test_a_lone_small_segment_takes_the_next_in():
    assert too_small([{"a": 9, "b": 6, "c": 1}], 5) == {"b", "c"}
    assert too_small([{"a": 9, "b": 6, "c": 7}, {"a": 5, "b": 8, "c": 2}], 5) == {"a", "c"}


TRACE = """client,hour,availability,battery,examples_per_second
0,0,yes,1,
0,12,no,1,
1,6,1,0.1,2
1,18,1,0.9,0.5
someone else,0,0,0,1
"""
TRACED = {"training.rounds": 5, "population": {"interval": 6 * 3600, "min_battery": 0.5}}
SAVED_AS = {
    "clean": TRACE,
    "in words": TRACE.replace("examples_per_second", "Examples Per Second"),
    "european": TRACE.replace(",", ";").replace(".", ","),
    "titled": "\ufeffFleet export\n\n" + TRACE.upper().replace("\n", "\r\n") + ",,,,\r\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_trace_on_paper(form, tmp_path):
    (trace := tmp_path / "trace.csv").write_text(SAVED_AS[form], encoding="utf-8")
    settings = TRACED | {"population.trace": trace, "population.devices.all.examples_per_second": 4}
    summary = run([1, 2, 3], settings, out=tmp_path / "run").summary
    log = [
        (n["unavailable"], n["ineligible"], n["round_seconds"]) for n in round_log(tmp_path / "run")
    ]
    assert log == [(0, 0, 2), (0, 1, 0.25), (1, 1, 0.25), (1, 0, 2), (0, 0, 2)]
    assert any("1 of the 3 clients are not in population.trace" in n for n in summary["notes"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client,battery\n0,80\n", "'battery' in row 1 is '80'. Give a number from 0 to 1"),
        ("client,hour\n0,2024-01-01\n", "'hour' in row 1 is '2024-01-01'"),
        ("client,hour\n0,1\n1,\n", "'hour' in row 2 is empty"),
        ("client,availabilty\n0,1\n", "Did you mean 'availability'"),
        ("client,charging\n0,1\n0,0\n", "two rows for the client '0'"),
        ("client,charging\nx,1\n", "names none of the training clients"),
        ("client,charging\n", "names none of the training clients"),
        ("device,charging\n0,1\n", "has no column 'client'"),
    ],
)
def test_a_bad_trace_is_refused_before_anything_is_written(text, message, tmp_path):
    (trace := tmp_path / "trace.csv").write_text(text)
    with pytest.raises(hushfed.DataError, match=message):
        run([1, 2], {"population.trace": trace}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_trace_gives_each_clients_latest_row_or_else_its_last(tmp_path):
    rng = np.random.default_rng(0)
    hours = [np.sort(rng.choice(24, count, replace=False)) for count in (0, 1, 24, 0, 7, 16, 3, 0)]
    lines = (f"{c},{h},{(h + 1) / 100}\n" for c, own in enumerate(hours) for h in own)
    (file := tmp_path / "trace.csv").write_text("client,hour,battery\n" + "".join(lines))
    trace, clients = read_trace(str(file), np.arange(8)), np.arange(8)
    for now in np.arange(0, 48, 0.5):
        latest = [[np.nan, *own[-1:], *own[own <= now % 24]][-1] for own in hours]
        found = trace.at(clients, 3600 * now)["battery"]
        assert found == pytest.approx((np.array(latest) + 1) / 100, nan_ok=True)
    assert trace.traced == 5


def test_a_run_is_not_resumed_on_another_trace(tmp_path):
    (trace := tmp_path / "trace.csv").write_text(TRACE)
    run([1, 2], {"population.trace": trace}, out=tmp_path / "run")
    trace.write_text(TRACE.replace("0.9", "0.8"))
    with pytest.raises(hushfed.DataError, match="not that of the run"):
        run([1, 2], {"population.trace": trace}, out=tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("segments", "devices", "message"),
    [
        (["fast", "slow"], {"slwo": {}}, "Did you mean 'slow'"),
        (None, {"slow": {}}, "and the data has none"),
        (["fast", "slow"], {"slow": {"share": 1.0}}, "The data has segments"),
    ],
)
def test_devices_must_fit_the_segments(segments, devices, message):
    with pytest.raises(hushfed.SpecError, match=message):
        run([1, 2], {"population.devices": devices}, segments=segments)
