"""Forecasts: their windows, their baseline, their draft and their predictions."""

import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import hushfed
from hushfed import load_spec
from hushfed.data import disk
from hushfed.data.dataset import load_dataset
from hushfed.data.forecast import levels, with_gaps_filled
from hushfed.data.own_rows import load_own
from hushfed.data.schema import form_of
from hushfed.data.unlabelled import read_inputs
from hushfed.learning.forecaster import build_forecaster
from hushfed.learning.scores import score_clients
from hushfed.simulation.setup import set_up
from hushfed.spec.sections.data import Window

SATURDAY = datetime(2024, 1, 6)
HOUR = timedelta(hours=1)
FLAGS = ("--client", "home", "--target", "kwh", "--time", "at")


def homes(count=12, hours=24 * 17, noise=0.3):
    """Each has a daily pattern and a size of its own."""
    rng, hour = np.random.default_rng(0), np.arange(hours)
    return pl.concat(
        pl.DataFrame(
            {
                "home": f"h{i}",
                "at": [SATURDAY + int(h) * HOUR for h in hour],
                "kwh": (1 + i)
                * (rng.uniform(1, 3, 24)[hour % 24] + noise * rng.normal(size=hours)),
            }
        )
        for i in range(count)
    )


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec_of(rows, **settings):
    rows.write_csv("homes.csv")
    window = {"length": 48, "horizon": 30, "step": 3600, "stride": 7}
    data = {"path": "homes.csv", "client": "home", "target": "kwh", "time": "at", "window": window}
    return load_spec({"seed": 0, "data": data, "training": {"rounds": 2}}, settings)


def rows_of(clients):
    block = clients.select(np.arange(len(clients.sizes)))
    return block.x[block.groups.rows()], block.y[block.groups.rows()]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_window_has_the_scaled_past_the_calendar_and_nothing_of_the_future(on_disk, monkeypatch):
    monkeypatch.setattr(disk, "MEMORY_BYTES", 0 if on_disk else disk.MEMORY_BYTES)
    rows = homes(2, 100).with_columns(heat=pl.int_range(200) % 100)
    spec = spec_of(
        rows.sample(fraction=1, shuffle=True, seed=0), **{"data.encoding.ranges.heat": [0, 100]}
    )
    dataset = load_dataset(spec)
    x, y = rows_of(dataset.clients)
    assert dataset.clients.sizes.tolist() == [4, 4]
    readings = rows["kwh"].to_numpy()[107:185]  # The second home's second window.
    level, hours = readings[:48].mean(), np.arange(7, 85)
    naive = np.r_[readings[24:48], readings[24:30]]
    angles = 2 * np.pi * hours / 24, 2 * np.pi * (5 + hours // 24) / 7
    expected = [
        np.r_[readings[:48], naive] / level,
        np.full(78, np.log(level)),
        *(wave(angle) for angle in angles for wave in (np.sin, np.cos)),
        np.r_[hours[:48] / 50 - 1, np.zeros(30)],
    ]
    np.testing.assert_allclose(x[5], expected, atol=1e-5)
    np.testing.assert_allclose((y * levels(x))[5], readings[48:], rtol=1e-12)
    assert (form_of(spec).input_shape, form_of(spec).outputs) == ((7, 78), 30)
    own_x, own_y = rows_of(load_own(spec, Path("homes.csv"), "h1").clients)
    assert ((own_x == x[4:]).all(), (own_y == y[4:]).all()) == (True, True)


def test_no_window_crosses_a_missing_reading_or_touches_a_held_out_one():
    rows = homes(1, 400).with_columns(kwh=pl.int_range(1, 401).replace(100, None))
    settings = {"data.holdout": 0.1, "data.holdout_by": "time", "data.window.stride": 1}
    dataset = load_dataset(spec_of(rows, **settings))
    x, y = rows_of(dataset.clients)
    trained = np.c_[x[:, 0, :48], y] * levels(x)
    np.testing.assert_allclose(np.diff(trained), 1, atol=1e-3)
    assert trained.max() + 0.5 < (dataset.test.x[:, 0, :1] * levels(dataset.test.x)).min()


def test_quality_and_baseline_are_in_the_targets_own_units():
    rows = homes(4, 200)
    rows.filter(home="h3").write_csv("test.csv")
    result = hushfed.simulate(spec_of(rows, **{"data.test_path": "test.csv"}), out="run")
    series = rows.filter(home="h3")["kwh"].to_numpy()
    windows = np.lib.stride_tricks.sliding_window_view(series, 78)[::7]
    quality = result.summary["quality"]
    naive = np.c_[windows[:, 24:48], windows[:, 24:30]]
    assert quality["baseline"]["mae"] == pytest.approx(np.abs(naive - windows[:, 48:]).mean(), 1e-5)
    x = load_dataset(load_spec("run/spec.toml")).test.x
    guessed = result.model(torch.from_numpy(x)).detach().numpy() * windows[:, :48].mean(1)[:, None]
    assert quality["mae"] == pytest.approx(np.abs(guessed - windows[:, 48:]).mean(), 1e-5)
    assert quality["loss"] == pytest.approx(quality["mae"], 1e-5)
    stored = load_spec("run/spec.toml").model
    assert (stored.kind, stored.loss) == ("forecast", "mae")


def test_each_clients_error_is_in_the_targets_own_units():
    setup = set_up(spec_of(homes(3, 200)), None, None)
    dataset, learner = setup.dataset, setup.learner
    scores = score_clients(
        learner, learner.layout.read(learner.module), dataset.clients, encoding=dataset.encoding
    )
    x, y = rows_of(dataset.clients)
    errors = np.abs(learner.module(torch.from_numpy(x)).detach().numpy() - y) * levels(x)
    np.testing.assert_allclose(scores.absolute / scores.rows, errors.reshape(3, -1).mean(1), 1e-5)


def test_the_draft_forecasts_each_homes_next_readings(cli):
    (rows := homes(40)).filter(pl.col("at") < SATURDAY + 24 * 16 * HOUR).write_csv("homes.csv")
    assert cli("init", "homes.csv", *FLAGS, "--horizon", 24, "--out", "spec.toml").status == 0
    raw = tomllib.loads(Path("spec.toml").read_text())
    assert (raw["data"]["window"]["period"], raw["data"]["window"]["length"]) == (24, 168)
    assert raw["data"]["encoding"] == {"source": "data", "scale": "level"}
    assert load_spec("spec.toml").data.encoding.is_derived
    summary = cli("simulate", "spec.toml", "--out", "run", "--json").json
    assert summary["privacy"]["epsilon"] <= 3
    assert summary["quality"]["mae"] < summary["quality"]["baseline"]["mae"]
    assert cli("predict", "run", "homes.csv", "--out", "next.csv").status == 0
    written = pl.read_csv("next.csv", try_parse_dates=True)
    assert written.columns == ["home", "at", "prediction"]
    both = written.join(rows, ["home", "at"])
    assert len(both) == len(written) == 40 * 24
    assert written["at"].min() == SATURDAY + 24 * 16 * HOUR
    # The noise alone is 0.3 * sqrt(2 / pi) / 2 of the load, or 0.12.
    assert (both["prediction"] - both["kwh"]).abs().sum() / both["kwh"].sum() < 0.16


def test_the_draft_and_the_forecast_do_not_depend_on_the_unit(cli):
    found = []
    for name, factor in (("kwh", 1), ("wh", 1000)):
        homes().with_columns(pl.col("kwh") * factor).write_csv("homes.csv")
        cli("init", "homes.csv", *FLAGS, "--horizon", 5, "--no-privacy", "--out", f"{name}.toml")
        cli("simulate", f"{name}.toml", "--set=training.rounds=3", "--out", name)
        cli("predict", name, "homes.csv", "--out", f"{name}.csv")
        found.append(pl.read_csv(f"{name}.csv")["prediction"].to_numpy() / factor)
    assert Path("kwh.toml").read_text() == Path("wh.toml").read_text()
    np.testing.assert_allclose(*found, rtol=1e-3)


def test_a_folder_of_short_exports_with_nothing_but_readings(cli):
    Path("exports").mkdir()
    for (home,), rows in homes(3, 30).partition_by("home", as_dict=True).items():
        start = pl.col("at").dt.strftime("%Y-%m-%dT%H:%M:%S+01:00")
        rows.select("kwh", at=start, end=start, unit=pl.lit("kWh")).write_csv(f"exports/{home}.csv")
    outcome = cli("init", "exports", *FLAGS[2:], "--out", "spec.toml")
    assert "forecasts the next reading" in outcome.out
    assert "'unit' is the same in every row" in outcome.out
    assert cli("simulate", "spec.toml", "--out", "run").status == 0
    assert cli("predict", "run", "exports", "--out", "next.parquet").status == 0
    after = (SATURDAY + 29 * HOUR).replace(tzinfo=UTC)
    assert pl.read_parquet("next.parquet")["client", "at"].rows() == [
        (f"h{i}", after) for i in range(3)
    ]


def test_predicting_takes_the_window_that_training_would_and_fills_gaps():
    rows = homes(2, 78, noise=0)
    spec = load_spec({"data": (dataset := load_dataset(spec_of(rows))).options})
    past = rows.filter(pl.col("at") < SATURDAY + 48 * HOUR)
    for kept, notes in ((past, 0), (past.filter(pl.col("at") != SATURDAY + 30 * HOUR), 1)):
        kept.reverse().write_csv("past.csv")
        inputs = read_inputs(Path("past.csv"), spec)
        np.testing.assert_allclose(inputs.x, rows_of(dataset.clients)[0], atol=1e-6)
        assert len(inputs.notes) == notes
    assert with_gaps_filled(np.array([[1, np.nan, np.nan, 5, np.nan]]), 3).tolist() == [
        [1, 3, 3, 5, 3]
    ]


def test_readings_at_a_finer_step_are_refused():
    spec = load_spec({"data": load_dataset(spec_of(rows := homes(1, 100))).options})
    rows.with_columns(at=SATURDAY + (pl.col("at") - SATURDAY) / 4).write_csv("fine.csv")
    with pytest.raises(hushfed.DataError, match="several readings for each step of 3600"):
        read_inputs(Path("fine.csv"), spec)


def test_monthly_readings_go_on_by_months():
    months = pl.date_range(datetime(2020, 1, 1), datetime(2023, 1, 1), "1mo", eager=True)
    window = {"length": 12, "horizon": 2, "step": 31 * 86400}
    spec = spec_of(pl.DataFrame({"home": "a", "at": months, "kwh": 1.5}), **{"data.window": window})
    [times] = read_inputs(Path("homes.csv"), load_spec({"data": load_dataset(spec).options})).times
    assert times.to_list() == [datetime(2023, 2, 1), datetime(2023, 3, 1)]


@pytest.mark.parametrize(
    ("length", "period", "horizon"), [(1, 1, 1), (30, 1, 4), (9, 4, 11), (4, 4, 2)]
)
def test_the_forecaster_starts_by_repeating_a_pattern_and_leaves_zeros_alone(
    length, period, horizon
):
    window = Window(length=length, period=period, horizon=horizon)
    model, x = build_forecaster(window, 7, horizon), torch.rand(2, 7, window.span)
    x[0, 0], x[1, 0] = (pattern := 1.0 + torch.arange(window.span) % period), 0
    assert torch.equal(model(x)[0], pattern[length:])
    torch.nn.init.normal_(model[1].weight)
    assert not model(x)[1].any()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((*FLAGS[:4], "--horizon", 3), "with --time"),
        (FLAGS[:4], "give --time and --horizon"),
        ((*FLAGS, "--horizon", 500), "Lower --horizon"),
        ((*FLAGS, "--horizon", 3, "--task", "classification"), "forecasts a continuous amount"),
    ],
)
def test_what_cannot_be_forecast_is_refused(cli, flags, words):
    homes(3, 100).write_csv("homes.csv")
    outcome = cli("init", "homes.csv", *flags, "--out", "spec.toml")
    assert (outcome.status, words in outcome.err) == (2, True)


def test_windows_that_would_copy_each_reading_too_often_are_refused():
    window = {"data.window.length": 4970, "data.window.stride": 1}
    with pytest.raises(hushfed.DataError, match=r"Raise data\.window\.stride to at least 20\."):
        load_dataset(spec_of(homes(1, 10_000), **window))
