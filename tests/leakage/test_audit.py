"""Whole audits, on short levers."""

import json
import stat

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn
from toys import Constant, blobs, flat

import hushfed
from hushfed.runs.audit_record import ABLATIONS, Canaries, ReleaseAudit

MARKUP = "<img src=x onerror=alert(1)>"
PRIVATE = {"privacy": {"epsilon": 1.0, "delta": 1e-5}, "aggregation.clip": 1.0}
SPEC = """
seed = 1
[data]
path = "rows.csv"
client = "id"
target = "y"
task = "classification"
[model]
hidden = [16]
[training]
rounds = 3
batch_size = "full"
[aggregation]
clip = 1.0
[privacy]
epsilon = 1.0
delta = 1e-5
"""


@pytest.fixture(autouse=True)
def short(monkeypatch):
    """The attacks on the release have tests of their own."""
    for ablation, sizes in {"batch": (1, 2), "steps": (1,), "cohort": (1,)}.items():
        monkeypatch.setitem(ABLATIONS, ablation, sizes)
    monkeypatch.setattr("hushfed.leakage.api.audit_release", lambda *_: None)
    monkeypatch.setattr("hushfed.leakage.ablations.SEARCH_WORK", 0.1)
    monkeypatch.setattr("hushfed.leakage.ablations.OVERDRAFT", 300)
    monkeypatch.setattr("hushfed.leakage.ablations.FEWEST_ITERATIONS", 5)
    torch.manual_seed(0)


def audit(settings=None, model=None, data=None, effort=0.1, **options):
    spec = {"seed": 0, "data": {"task": "classification"}, "training": {"rounds": 1}}
    data = data or hushfed.Federation.from_tensors(**blobs(60, 2, 10))
    spec = hushfed.load_spec(spec | ({} if model else {"model": {"hidden": [16]}}), settings)
    return hushfed.audit(spec, model, data, effort=effort, **options).summary


def results(summary, attack="reconstruction", **fields):
    wanted = {"attack": attack} | fields
    found = [r for r in summary["results"] if wanted.items() <= r.items()]
    assert found
    return found


@pytest.fixture
def spec(tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.integers(1000, 2000, 80) for i in range(8)}
    columns |= {"id": np.arange(80) // 2, "y": np.arange(80) % 3, "<b>": [MARKUP, "plain"] * 40}
    pl.DataFrame(columns).write_csv(tmp_path / "rows.csv")
    (tmp_path / "spec.toml").write_text(SPEC)
    return tmp_path / "spec.toml"


def test_central_noise_hides_nothing_from_the_coordinator_and_the_audit_repeats():
    summary = audit(PRIVATE)
    assert summary == audit(PRIVATE)
    assert (summary["control"], summary["verdict"]) == ("passed", "leaks")
    for result in results(summary, batch=1, noise=True):
        assert result["relative_error"] < 1e-4 and result["score"] > result["prior_only"] + 0.2
    assert results(summary, "labels", batch=1, noise=True)[0]["score"] == 1
    assert any("before it adds the noise" in finding for finding in summary["findings"])


@pytest.mark.parametrize(
    "setting", [{"privacy.trust": "local"}, {"privacy.unit": "example", "training.min_examples": 2}]
)
def test_under_the_clients_own_noise_no_attack_beats_a_guess(setting):
    summary = audit(PRIVATE | setting, effort=1)
    assert results(summary, batch=1, noise=False)[0]["score"] > 0.999
    for result in (r for r in summary["results"] if r["noise"]):
        spread = max(result["spread"], result["prior_only_spread"])
        assert result["score"] <= result["prior_only"] + spread
    assert (summary["control"], summary["verdict"]) == ("passed", "degraded")
    assert "safe" not in json.dumps(summary)


def test_under_secure_aggregation_the_own_setting_is_a_sum():
    summary = audit({"secure_aggregation": {}, "training.cohort": 20, "training.sampling": "fixed"})
    assert summary["own"]["cohort"] == 20
    assert all(r["recovered"] < 0.05 for r in results(summary, cohort=20))
    assert "each round's sum" in summary["findings"][1]


def test_the_attack_sees_the_compressed_update_and_the_control_does_not():
    summary = audit({"compression.bits": 1})
    assert summary["control_score"] > 0.999
    assert results(summary, batch=1)[0]["relative_error"] > 0.01


def test_batch_norm_is_attacked_from_two_rows_and_left_unchanged():
    model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.BatchNorm1d(16), nn.Linear(16, 3))
    before, summary = flat(model), audit(model=model)
    assert {r["batch"] for r in results(summary)} == {2}
    assert flat(model).equal(before) and not model[2].running_mean.any()


def test_a_failed_control_makes_the_verdict_inconclusive():
    summary = audit(model=Constant(3))
    assert (summary["control"], summary["verdict"]) == ("failed", "inconclusive")

    tokens = blobs(20, 2, 5) | {"x": np.arange(200).reshape(40, 5) % 7}
    model = nn.Sequential(nn.EmbeddingBag(7, 4), nn.Linear(4, 3))
    summary = audit(model=model, data=hushfed.Federation.from_tensors(**tokens))
    assert summary["verdict"] == "inconclusive" and "tokens" in summary["findings"][0]


def test_a_setting_too_large_to_attack_is_not_called_degraded():
    data = hushfed.Federation.from_tensors(**blobs(4, 3200, 10))
    summary = audit(data=data, effort=0.01)
    assert summary["verdict"] == "untested" and "100 steps" in summary["notes"][0]


def test_a_runs_audit_joins_its_report_and_changes_nothing_else(cli, spec, tmp_path):
    run, public = tmp_path / "run", tmp_path / "public"
    spec.write_text(SPEC.replace("seed = 1", "") + "[population]\nsize = 40\n")
    assert cli("simulate", spec, "--out", run).status == 0
    stored = (run / "spec.toml").read_text().replace('source = "data"', 'source = "public"')
    spec.write_text(stored)
    assert cli("simulate", spec, "--out", run, "--resume").status == 0
    before = {path: path.read_bytes() for path in run.iterdir() if path.name != "report.html"}

    outcome = cli("audit", spec, "--out", run, "--effort", 0.1, "--json")
    assert outcome.status == 0 and "Attack 1/" in outcome.err
    assert outcome.json == json.loads((run / "audit.json").read_text())
    assert outcome.json["rounds"] == 3
    assert all(path.read_bytes() == content for path, content in before.items())
    report, private = (run / "report.html").read_text(), run / "audit-private.html"
    assert 'id="audit-reconstructions"' in report and "Private data" in private.read_text()
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert MARKUP not in private.read_text() and "&lt;b&gt;" in private.read_text()
    # The first original and its exact reconstruction are one row of the table, in its units.
    cells = [line for line in private.read_text().splitlines() if "<td>" in line]
    values = [line.replace("<strong>", "").split("<td>")[2].split("<")[0] for line in cells[:2]]
    assert values[0] == values[1] and int(values[0]) in pl.read_csv(tmp_path / "rows.csv")["x0"]

    assert cli("publish", run, "--out", public).status == 0
    assert not list(public.glob("*audit*"))
    assert 'id="audit"' not in (public / "report.html").read_text()
    assert "published" in cli("audit", spec, "--out", public).err

    changed = cli("audit", spec, "--out", run, "--set", "training.lr=0.5")
    assert changed.status == 2 and "training" in changed.err and "--run" in changed.err


def test_the_weights_under_attack_are_the_runs(spec, tmp_path):
    from hushfed.leakage.target import audited
    from hushfed.runs.folder import RunFolder

    run = RunFolder(tmp_path / "run")
    trained = flat(hushfed.simulate(spec, out=run.path).model)
    for _ in ("from the model", "from the checkpoint"):
        same = audited(hushfed.load_spec(spec), None, None, run, False)
        assert same.trained[0].equal(trained) and same.rounds == 3
        assert not flat(same.setup.learner.module).equal(trained)
        other = audited(hushfed.load_spec(spec, {"privacy.epsilon": 0.1}), None, None, run, False)
        # Another ε says nothing of these weights, so membership must not be judged by it.
        assert flat(other.path.learner.module).equal(trained) and other.trained is None
        with pytest.raises(hushfed.ModelError):
            audited(hushfed.load_spec(spec, {"model.hidden": [5]}), None, None, run, False)
        run.model.unlink(missing_ok=True)


def test_a_refuted_claim_exits_1_and_no_budget_is_charged(cli, spec, tmp_path, monkeypatch):
    canaries = Canaries(
        claimed=1, rounds=3, estimate=5, lower_bound=2, ceiling=9, canaries=10, controls=10
    )
    release = ReleaseAudit(canaries=canaries, membership=None, differencing=(), notes=())
    monkeypatch.setattr("hushfed.leakage.api.audit_release", lambda *_: release)
    monkeypatch.setitem(ABLATIONS, "batch", (1,))
    ledger = tmp_path / "people.sqlite"
    assert cli("budget", "create", ledger, "--epsilon", 2, "--delta", 1e-5).status == 0
    before, settings = ledger.read_bytes(), ["--set", "seed=", "--set", f"privacy.ledger={ledger}"]
    outcome = cli("audit", spec, "--out", tmp_path / "out", "--effort", 0.01, *settings)
    assert outcome.status == 1 and "above the claim" in outcome.out
    assert ledger.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--effort", 0], "effort"),
        (["--effort", "nan"], "effort"),
        (["--run", "nowhere"], "holds no run"),
        (["--set", "training.min_examples=3"], "min_examples"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(cli, spec, tmp_path, flags, cause):
    outcome = cli("audit", spec, "--out", tmp_path / "out", *flags)
    assert outcome.status == 2 and cause in outcome.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("shape", "mark"), [((9, 9), "<img"), ((3, 9, 9), "<img"), ((9,), "<svg")])
def test_pictures_and_signals_are_drawn(shape, mark, tmp_path, monkeypatch):
    monkeypatch.setitem(ABLATIONS, "batch", (1,))
    x = np.random.default_rng(0).integers(256, size=(20, *shape), dtype=np.uint8)
    data = hushfed.Federation.from_tensors(x, np.arange(20) % 2, np.arange(20))
    summary = audit(data=data, out=tmp_path)
    assert {r["prior"] for r in results(summary)} == {"none", "smooth", "learnt"}
    assert (tmp_path / "audit-private.html").read_text().count(mark) == 4
    assert "<img" not in (tmp_path / "audit.html").read_text()


def test_with_a_helper_one_client_is_attacked_and_only_the_helpers_noise_hides_it():
    settings = PRIVATE | {"training.sampling": "check-in", "training.cohort": 20}
    settings |= {"secure_aggregation.protocol": "helper", "training.batch_size": 1}
    data = hushfed.Federation.from_tensors(**blobs(60, 1, 10))
    bare, noised = (
        audit(settings | {"privacy.trust": trust}, data=data)
        for trust in ("central", "distributed")
    )
    assert bare["own"]["cohort"] == noised["own"]["cohort"] == 1
    assert bare["verdict"] == "leaks" != noised["verdict"]
    assert "invents the rest of a batch" in " ".join(bare["findings"] + bare["notes"])
