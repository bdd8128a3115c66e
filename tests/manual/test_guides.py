"""Each guide's commands run, and do what the guide says of them."""

import json
from pathlib import Path

import polars as pl
import pytest
from deployment.rig import until
from manual.reader import ROOT

import hushfed

# Ray starts only in a network namespace, so tests/simulation/test_cluster.py follows that guide.
ELSEWHERE = {"cluster"}


@pytest.fixture
def guide(follow, request):
    """Follows the guide that the test is named after."""
    page = f"docs/guides/{request.node.name.removeprefix('test_')}.md"
    return lambda **shortened: follow(page, **shortened)


def stored(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def summary(run):
    return stored(f"{run}/summary.json")


def test_every_guide_is_followed():
    guides = {path.stem for path in (ROOT / "docs/guides").glob("*.md")}
    assert {name for name in guides if f"test_{name}" not in globals()} == ELSEWHERE


def test_tables(guide):
    guide()
    for run in ("model", "sites", "mlp"):
        assert summary(f"runs/{run}")["quality"]["auc"] > 0.65
    assert len(summary("runs/model")["quality"]["segments"]) == 6
    claim = summary("runs/sites")["privacy"]
    assert (claim["unit"], claim["trust"]) == ("person-at-site", "local")
    age = stored("runs/columns/statistics.json")["columns"]["age"]["mean"]["value"]
    assert age == pytest.approx(pl.read_csv("demo/doctor-visits.csv")["age"].mean(), abs=3)


def test_forecasts(guide):
    guide()
    window = hushfed.load_spec("load.toml").data.window
    keys = ("length", "horizon", "period", "stride", "step")
    assert [getattr(window, key) for key in keys] == [168, 24, 24, 25, 3600]
    quality = summary("runs/load")["quality"]
    assert quality["mae"] < quality["baseline"]["mae"]
    assert len(pl.read_csv("tomorrow.csv")) == 100 * 24


def test_python(guide):
    assert guide().names["jittered"].summary["rounds"]["completed"] == 5
    assert summary("runs/python")["quality"]["accuracy"] > 0.8
    assert summary("runs/own")["quality"]["auc"] > 0.65
    assert len(pl.read_csv("predictions.csv")) == 14_266


def test_extending(guide):
    names = guide().names
    for run in ("smoothed", "measured", "optimised", "updated"):
        assert names[run].summary["quality"]["accuracy"] > 0.6
    assert hushfed.load_spec("own.toml").code.keys() == {"loss", "metric_0", "client_update"}


def test_populations(guide):
    guide()
    segments = summary("runs/phones")["population"]["segments"]
    assert [name for name, one in segments.items() if one["under_represented"]] == ["site 6"]
    assert "population.deadline=120" in Path("comparison/compare.csv").read_text()


def test_remedies(guide):
    guide()
    runs = ("attacked", "defended", "compressed", "personal", "gossip")
    quality = {run: summary(f"runs/{run}")["quality"] for run in runs}
    assert quality["attacked"]["auc"] < 0.5 < 0.65 < quality["defended"]["auc"]
    assert quality["gossip"]["auc"] > 0.65 < quality["compressed"]["auc"]
    sent = {run: summary(f"runs/{run}")["cost"]["bytes_up"] for run in runs}
    assert 20 * sent["compressed"] < sent["defended"] > sent["personal"]


def test_sweep(guide):
    guide(sweep=["--set=run.threads=1"])
    assert len(pl.read_csv("search/results.csv")) == 2
    assert summary("best")["quality"]["auc"] > 0.65
    assert hushfed.load_spec("best/spec.toml").tuned_on_data


def test_audit(guide):
    guide(simulate=["--set=seed=1"], audit=["--effort=0.05"])
    assert stored("runs/mlp/audit.json")["verdict"] == "leaks"
    assert stored("runs/what-if/audit.json")["control"] == "passed"


def test_deployment(guide):
    outputs = guide().outputs
    assert outputs["hushfed verify public --receipt one.invite.state/receipt.json"].startswith(
        "Verified"
    )
    published = stored("public/published.json")
    assert (published["privacy"]["rehearsal"], published["privacy"]["trust"]) == (False, "local")
    assert published["private_quality"]["auc"]["value"] > 0.55
    assert len(pl.read_csv("predictions.csv")) == 14_266
    assert "https://fl.example.org:8443" in Path("remote.invite").read_text()


def test_devices(guide):
    guide()
    until(Path("fleet/coordinator/paused").exists)  # The federation is between runs.
    receipts = [f"invitations/{name}.invite.state/receipt.json" for name in "123"]
    assert hushfed.verify("runs/march", receipts).ok
    assert summary("runs/march")["cost"]["client_updates"] == 3
    assert summary("runs/march")["privacy"]["trust"] == "distributed"


def test_budget(guide):
    shown = guide().outputs["hushfed budget show demo/people.sqlite"]
    assert "march" in shown
    assert "ε = 3.27" in shown and "tight only near the cap" in shown
    claim = summary("demo/april")["privacy"]
    assert 0.99 < claim["epsilon_inherited"] < 2.9 < claim["epsilon"] <= 3


def test_publish(guide):
    assert guide().outputs["hushfed verify public"].startswith("Verified")
    assert stored("declared/published.json")["caveats"] == []
    assert not Path("public/summary.json").exists()
