import json
import re

import numpy as np
import pytest
from toys import blobs

import hushfed
from hushfed.runs.folder import RunFolder
from hushfed.runs.stored_spec import spec_hash
from hushfed.simulation.api import train_in

SPEC = """
name = "<script>alert(1)</script>"
[data]
path = "rows.npz"
holdout = 0.5
holdout_by = "rows"
[training]
rounds = 12
batch_size = "full"
lr = 0.25
"""
PRIVATE = (
    "privacy.delta=1e-5",
    "privacy.noise_multiplier=1",
    "privacy.amplification=false",
    "aggregation.clip=1",
)
# Eleven clients of a constant 1, and one of 13: the mean is 2.
TARGETS = np.array([1.0] * 11 + [13.0])


@pytest.fixture
def spec(tmp_path):
    client = np.repeat(np.arange(12), 4)
    segment = np.where(client == 11, "<img src=x>", "usual")
    x, y = np.zeros((48, 1), "f4"), TARGETS[client].astype("f4")
    np.savez(tmp_path / "rows.npz", x=x, y=y, client=client, segment=segment)
    (tmp_path / "spec.toml").write_text(SPEC)
    return tmp_path / "spec.toml"


def compare(cli, spec, *arguments, settings=(), seeds=1):
    sets = [part for setting in settings for part in ("--set", setting)]
    return cli("compare", spec, "--out", spec.parent / "out", "--seeds", seeds, *sets, *arguments)


def rows_of(outcome):
    assert outcome.status == 0, outcome.err
    return {row["name"]: row for row in outcome.json["rows"]}


def test_each_twin_on_paper(cli, spec):
    rows = rows_of(compare(cli, spec, "--json", "--vary", "aggregation.rule=median"))
    mae = {name: row["figures"]["mae"]["mean"] for name, row in rows.items()}
    shared = dict.fromkeys(("spec", "iid", "centralized"), 22 / 12)
    assert mae == pytest.approx(shared | {"alone": 0, "aggregation.rule=median": 1}, abs=0.01)
    assert rows["spec"]["figures"]["worst_tenth"]["mean"] == pytest.approx(6, abs=0.01)
    # Shuffled, the two rows of 13 still lie with the worst two clients.
    assert rows["spec"]["figures"]["worst_tenth_by_luck"]["mean"] == pytest.approx(6, abs=0.01)
    assert rows["centralized"]["segments"]["<img src=x>"]["mae"]["mean"] == pytest.approx(
        11, abs=0.01
    )
    norms = [
        rows[name]["segments"]["<img src=x>"]["update_norm"]["mean"] for name in ("spec", "iid")
    ]
    assert norms[1] < norms[0] / 2
    page = (spec.parent / "out/compare.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "outside the guarantee" in page
    assert not re.search("<script|<img|https?:", page)


def test_a_row_is_the_spec_run_with_each_seed(cli, spec):
    np.savez(spec.parent / "rows.npz", **blobs(rows=8))
    settings = {
        "data.holdout_by": "clients",
        "training.rounds": 2,
        "training.batch_size": 4,
        "seed": 5,
    }
    outcome = compare(
        cli, spec, "--json", settings=[f"{k}={v}" for k, v in settings.items()], seeds=2
    )
    losses = [
        hushfed.simulate(hushfed.load_spec(spec, settings | {"seed": seed})).summary["quality"][
            "loss"
        ]
        for seed in (5, 6)
    ]
    spread = rows_of(outcome)["spec"]["figures"]["loss"]
    assert spread["values"] == losses
    assert (spread["mean"], spread["deviation"]) == pytest.approx(
        (np.mean(losses), np.std(losses, ddof=1))
    )


def test_privacy_costs_the_unusual_client_and_no_ledger(cli, spec):
    ledger = spec.parent / "people.sqlite"
    assert cli("budget", "create", ledger, "--epsilon", 1, "--delta", 1e-5).status == 0
    before = ledger.read_bytes()
    outcome = compare(cli, spec, settings=(*PRIVATE, f"privacy.ledger={ledger.name}"))
    assert "outside the privacy guarantee" in outcome.out
    assert "in MAE for the unusual tenth" in outcome.out and "is a gain" in outcome.out
    assert ledger.read_bytes() == before
    found = json.loads((spec.parent / "out/compare.json").read_text())
    rows = {row["name"]: row for row in found["rows"]}
    assert [name for name, row in rows.items() if row["epsilon"]] == ["spec"]
    assert rows["non-private"]["figures"]["mae"]["mean"] == pytest.approx(22 / 12, abs=0.01)
    # The clip keeps the one far client from pulling the model from 1 to 2, which suits the rest.
    assert rows["spec"]["segments"]["<img src=x>"]["clip_rate"]["mean"] == 1
    assert rows["spec"]["segments"]["<img src=x>"]["mae"]["mean"] > 11.6
    assert found["privacy_cost"]["others"]["mean"] < -0.6 < found["privacy_cost"]["unusual"]["mean"]
    assert sorted(file.suffix for file in (spec.parent / "out").iterdir()) == [
        ".csv",
        ".html",
        ".json",
    ]


def test_a_row_that_diverges_says_so_and_small_segments_stay_merged(cli, spec):
    settings = ["population.min_segment=2"]
    outcome = compare(cli, spec, "--json", "--vary", "server.lr=1e30", settings=settings)
    assert rows_of(outcome)["server.lr=1e+30"]["failure"] == "diverged in 1 of 1"
    assert "img src" not in outcome.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--vary", "seed=1,2"), "--vary cannot vary seed"),
        (("--vary", "training.lrr=1"), "Did you mean 'lr'"),
        (("--vary", "aggregation.weighting=equal,capped"), "At aggregation.weighting=capped: "),
        (("--set", "data.holdout=", "--set", "data.holdout_by="), "needs test data"),
        (("--seeds", 5000), "over the limit"),
    ],
)
def test_refusals_come_before_any_run(cli, spec, arguments, message):
    outcome = compare(cli, spec, *arguments)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not (spec.parent / "out").exists()


def test_a_comparison_joins_only_the_run_of_its_own_spec_and_rows(cli, spec, monkeypatch):
    run, reported = RunFolder(spec.parent / "out"), []
    monkeypatch.setattr("hushfed.studies.compare.write_report", reported.append)
    train_in(run, hushfed.load_spec(spec))
    ledger = run.ledger.read_bytes()
    assert "differs in its spec" in compare(cli, spec, settings=["training.lr=0.1"]).err
    outcome = cli("compare", run.spec, "--out", run.path, "--seeds", 1, "--json")
    assert outcome.json["spec_hash"] == spec_hash(run.spec.read_bytes())
    assert (reported, run.ledger.read_bytes()) == ([run], ledger)
    rows = dict(np.load(spec.parent / "rows.npz"))
    np.savez(spec.parent / "rows.npz", **rows | {"x": rows["x"] + 1})
    assert "differs in its data" in compare(cli, spec).err
    run.summary.write_text(json.dumps(json.loads(run.summary.read_text()) | {"deployment": {}}))
    assert compare(cli, spec).status == 0  # A real run takes stand-in rows.


def test_a_comparison_is_not_overwritten(cli, spec):
    (spec.parent / "out").mkdir()
    (spec.parent / "out/compare.csv").write_text("mine")
    assert compare(cli, spec).status == 2
    assert (spec.parent / "out/compare.csv").read_text() == "mine"
