"""A constant guess stands beside each figure, and a model that does not beat it is called that."""

import json
import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from deployment.rig import Rig
from pytest import approx
from report.reading import part, source, text
from toys import Constant

import hushfed
from hushfed.runs.measures import leading_measure, shortfall

UNBEATEN = "The model does not beat a constant guess."


@pytest.fixture
def rare(tmp_path, monkeypatch):
    """A tenth of the training rows are positive, and a fifth of the test rows. `x` shows which."""
    monkeypatch.chdir(tmp_path)
    for name, every in (("train", 10), ("test", 5)):
        y = (np.arange(200) % every == 0).astype(int)
        pl.DataFrame({"id": np.arange(200) // 10, "x": y, "y": y}).write_csv(f"{name}.csv")
    Path("spec.toml").write_text(
        'seed = 1\n[data]\npath = "train.csv"\ntest_path = "test.csv"\nclient = "id"\n'
        'target = "y"\n[training]\nrounds = 10\n[run]\nthreads = 1\nengine = "loop"\n'
    )
    return tmp_path


def test_the_constant_is_fitted_to_the_training_rows_and_accuracy_does_not_lead(rare, cli):
    done = cli("simulate", "spec.toml", "--out", "run", "--set", "training.lr=1")
    summary = json.loads(Path("run/summary.json").read_text())
    baseline = summary["quality"]["baseline"]
    assert (baseline["accuracy"], baseline["auc"], baseline["pr_auc"]) == approx((0.8, 0.5, 0.2))
    assert baseline["log_loss"] == approx(-0.2 * math.log(0.1) - 0.8 * math.log(0.9))
    assert "Quality  AUC 1.00, accuracy 100.0%" in done.out
    assert "Baseline a constant guess has AUC 0.500, accuracy 80.0%" in done.out
    page = text(source(rare / "run"))
    assert "1.00 AUC" in page and "A constant guess has 0.500." in page
    assert "a constant guess" in part(rare / "run", "quality")
    assert "does not beat" not in done.out + page
    assert "the model beats a constant guess" in text(source(rare / "run").split("<main>")[0])


def test_a_model_that_learnt_nothing_is_called_that_on_the_first_screen(rare, cli):
    done = cli("simulate", "spec.toml", "--out", "run", "--set", "training.lr=0")
    assert "does not beat a constant guess" in done.out
    screen = text(source(rare / "run").split("<main>")[0])
    assert "does not beat a constant guess" in screen and "beats" not in screen


def test_a_worst_tenth_that_luck_explains_is_not_shown_as_a_score(rare, cli):
    """With one test row each, a client's accuracy is 0 or 1 however the rows are dealt."""
    pl.read_csv("train.csv").with_columns(id=pl.int_range(200)).write_csv("single.csv")
    settings = ("data.path=single.csv", "data.test_path=", "data.holdout=0.5", "training.lr=0")
    done = cli("simulate", "spec.toml", "--out", "run", *(f"--set={s}" for s in settings))
    assert "No worse than luck" in source(rare / "run") and "Worst" not in done.out


@pytest.mark.parametrize(("loss", "guess"), [("mse", 4), ("mae", 2)])
def test_an_amount_is_guessed_by_the_constant_that_suits_the_loss(loss, guess):
    x, y, tested = np.zeros((3, 1), "f4"), np.float32([1, 2, 9]), np.float32([2, 3, 7])
    data = hushfed.Federation.from_tensors(x, y, [0, 1, 2], test=(x, tested))
    spec = {"model": {"loss": loss}, "training": {"rounds": 1, "lr": 0}}
    summary = hushfed.simulate(spec, Constant(), data).summary
    squared, absolute = np.mean((tested - guess) ** 2), np.mean(abs(tested - guess))
    assert summary["quality"]["baseline"] == approx(
        {
            "mae": absolute,
            "rmse": squared**0.5,
            "r2": 1 - squared / tested.var(),
            "loss": squared if loss == "mse" else absolute,
        },
        rel=1e-5,
    )
    assert UNBEATEN in summary["notes"]


def test_a_forecast_is_set_against_the_same_time_in_the_period_before(tmp_path, cli):
    kwh = np.random.default_rng(0).uniform(1, 9, 30)
    days = np.datetime64("2024-01-01") + np.arange(30)
    pl.DataFrame({"home": "a", "at": days, "kwh": kwh}).write_csv(path := tmp_path / "homes.csv")
    (spec := tmp_path / "spec.toml").write_text(
        f'[data]\npath = "{path.name}"\ntest_path = "{path.name}"\nclient = "home"\n'
        'target = "kwh"\ntime = "at"\nwindow = {length = 14, period = 7, horizon = 2, stride = 1}\n'
        "[training]\nrounds = 1\n"
    )
    done = cli("simulate", spec, "--out", tmp_path / "run")
    quality = json.loads((tmp_path / "run" / "summary.json").read_text())["quality"]
    errors = np.lib.stride_tricks.sliding_window_view(kwh[14:] - kwh[7:-7], 2)
    assert quality["baseline"]["mae"] == approx(abs(errors).mean(), rel=1e-5)
    assert "Baseline the seasonal naive forecast has MAE" in done.out


def test_a_real_coordinator_fits_it_to_its_test_file(tmp_path):
    y = np.array([0, 0, 0, 1, 2])
    np.savez(tmp_path / "test.npz", x=np.zeros((5, 4), "f4"), y=y)
    _, summary = Rig(tmp_path, {"data.test_path": tmp_path / "test.npz"}).run()
    assert summary.quality["baseline"]["accuracy"] == approx(0.6)
    assert summary.quality["baseline"]["log_loss"] == approx(-np.log([0.6, 0.2, 0.2])[y].mean())


@pytest.mark.parametrize(
    ("commonest", "auc", "log_loss", "leads", "said"),
    [
        (0.55, 0.8, 0.5, "accuracy", None),
        (0.92, 0.8, 0.5, "auc", None),
        (0.92, 0.8, 0.7, "auc", "By log loss, the model does not beat a constant guess."),
        (0.92, 0.5, 0.6, "auc", UNBEATEN),
        (0.92, None, None, "accuracy", UNBEATEN),
    ],
)
def test_what_leads_and_what_is_said(commonest, auc, log_loss, leads, said):
    baseline = {"accuracy": commonest, "auc": 0.5, "log_loss": 0.6}
    quality = {"accuracy": 0.914, "auc": auc, "log_loss": log_loss, "recall": {"no": 1, "yes": 0}}
    assert leading_measure(quality | {"baseline": baseline}) == leads
    assert shortfall(quality | {"baseline": baseline}) == said


def search(cli, rates, *more, out="search"):
    grid = ("--grid", f"training.lr={rates}", "--folds", 2)
    return cli("sweep", "spec.toml", *grid, "--out", out, *more)


def test_a_sweep_ranks_by_log_loss_unless_told_otherwise(rare, cli):
    found = search(cli, "0.3,1", "--json").json
    assert (found["ranked_by"], found["best"]) == ("log_loss", {"training.lr": 1})
    assert found["baseline"]["log_loss"] == approx(-0.1 * math.log(0.1) - 0.9 * math.log(0.9))
    assert "does not beat" not in str(found["notes"])
    by_accuracy = search(cli, "0,1", "--metric", "accuracy", "--json", out="other").json
    assert (by_accuracy["ranked_by"], by_accuracy["best"]) == ("accuracy", {"training.lr": 1})
    again = search(cli, "0.3,1", "--resume", "--metric", "auc")
    assert again.status == 2 and "was ranked by log_loss" in again.err


def test_a_sweep_says_when_its_best_point_is_no_better_than_the_constant(rare, cli):
    done = search(cli, "0,1e-9")
    assert "Baseline a constant guess has log loss 0.325" in done.out
    assert "By log loss, even the best point does not beat a constant guess." in done.out


def test_a_metric_of_another_task_is_refused_before_anything_is_written(rare, cli):
    done = search(cli, "0,1", "--metric", "rmse")
    assert done.status == 2 and "--metric cannot be 'rmse'" in done.err
    assert not Path("search").exists()


def test_a_comparison_names_the_rows_that_do_not_beat_the_constant(rare, cli):
    settings = ("--set", "training.lr=1", "--vary", "training.lr=0", "--seeds", 1)
    done = cli("compare", "spec.toml", *settings, "--out", "compared")
    assert "A constant guess has accuracy 80.0%, AUC 0.500" in done.out
    notes = json.loads(Path("compared/compare.json").read_text())["notes"]
    assert [n.split(":")[0] for n in notes if "does not beat" in n] == ["training.lr=0"]


@pytest.fixture
def own_metrics(rare):
    """The first grows with the learning rate. The second is named as a column of the report is."""
    Path("own.py").write_text(
        "def gap(output, target): return output[:, 1].max() - output[:, 1].min()\n"
        "def drift(output, target): return len(target) + 7\n"
    )
    return "--set", 'model.metrics=["own.py:gap", "own.py:drift"]'


def test_a_metric_of_your_own_is_in_the_reports_table(rare, own_metrics, cli):
    done = cli("simulate", "spec.toml", "--out", "run", *own_metrics)
    table = part(rare / "run", "quality")
    assert "drift 207" in done.out and "gapdrift" in table and "207" in table


def test_a_sweep_ranks_by_either_end_of_a_metric_of_your_own(own_metrics, cli):
    for end, best in (("max", 5), ("min", 1)):
        found = search(cli, "1,5", *own_metrics, "--metric", f"{end}:gap", "--json", out=end).json
        assert (found["ranked_by"], found["best"]) == ("gap", {"training.lr": best})
        assert pl.read_csv(f"{end}/results.csv")["gap"][0] == found["rows"][0]["mean"]["gap"]
    again = search(cli, "1,5", *own_metrics, "--resume", out="max")
    assert "ranked by gap" in again.out and "Best     training.lr=5" in again.out
    unsaid = search(cli, "1,5", *own_metrics, "--metric", "gap")
    assert unsaid.status == 2 and "max:gap or min:gap" in unsaid.err
