import json
import re
import shutil
import signal
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from runs.small_run import (
    PLAIN,
    SPEC,
    UNSEEDED,
    charges,
    contents,
    edit,
    gaussian_epsilon,
    spec_file,
    sql,
    summary,
    train,
    weights,
    write_audit,
)
from toys import blobs, round_log

import hushfed
from hushfed.privacy.sampling import Poisson
from hushfed.runs.folder import RunFolder
from hushfed.runs.population import create_population
from hushfed.runs.stored_spec import without_paths
from hushfed.simulation.api import train_in
from hushfed.spec.checking import keys
from hushfed.spec.loading import dump_spec

PUBLIC = UNSEEDED | {
    "population.size": 10,
    "data.encoding.source": "public",
    "data.encoding.classes": [0, 1, 2],
}
FILES = ["ledger.sqlite", "model.safetensors", "published.json", "report.html", "spec.toml"]
CODE = """import torch
def build(): return torch.nn.Linear(4, 3)
def loss(output, target): return torch.nn.functional.cross_entropy(output, target)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    train(folder, PUBLIC | {"training.cohort": 1, "training.rounds": 12})
    return folder


@pytest.fixture
def copy(original, tmp_path, cli):
    return published(cli, original, tmp_path / "copy")


def published(cli, run, out):
    outcome = cli("publish", run, "--out", out)
    assert outcome.status == 0, outcome.err
    return out


def everything(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def figures(folder):
    return json.loads((folder / "published.json").read_text())


def test_the_copy_verifies_reports_and_predicts(original, copy, tmp_path, cli):
    before = contents(copy)
    assert sorted(before) == FILES and [path.name for path in tmp_path.iterdir()] == ["copy"]
    found = cli("verify", copy, "--json").json
    assert (found["ok"], found["epsilon"]) == (True, summary(original)["privacy"]["epsilon"])
    assert cli("report", copy).status == 0 and contents(copy) == before
    np.savez(tmp_path / "new.npz", x=blobs()["x"])
    for run, out in (original, "a.csv"), (copy, "b.csv"):
        assert cli("predict", run, tmp_path / "new.npz", "--out", tmp_path / out).status == 0
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def test_it_gives_the_public_bound_on_participations(original, copy, cli):
    real, privacy = summary(original)["privacy"], figures(copy)["privacy"]
    assert real["participations"] < privacy["participations"] == 12
    assert privacy["epsilon_cohort_known"] == pytest.approx(gaussian_epsilon(12))
    assert "12 " in (copy / "report.html").read_text(encoding="utf-8").split("up to ")[1][:3]
    assert "may show a lower figure" in (copy / "report.html").read_text(encoding="utf-8")
    assert "may show a lower figure" in cli("publish", copy, "--out", copy.parent / "again").out
    own = shutil.copytree(original, copy.parent / "own")
    assert cli("report", own).status == 0
    assert "may show a higher figure" in (own / "report.html").read_text(encoding="utf-8")
    (copy / "published.json").write_text(json.dumps(figures(copy) | {"privacy": real}))
    assert "privacy.participations" in hushfed.verify(copy).problems[0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"training.min_cohort": 4, "privacy.amplification": False, "population.dropout": 0.2}],
    ids=["amplified", "aborting"],
)
def test_two_runs_with_different_cohorts_publish_the_same(tmp_path, cli, settings):
    def without_hashes(name, clients):
        """The hashes follow from the noised model."""
        settings_ = PUBLIC | settings | {"training.rounds": 6, "data.holdout": 0.2}
        train(tmp_path / name, settings_, clients=clients, data_seed=clients)
        copy = published(cli, tmp_path / name, tmp_path / f"{name}-copy")
        files = contents(copy)
        model = files["model.safetensors"]
        files["model.safetensors"] = model[: 8 + int.from_bytes(model[:8], "little")]
        return {name: re.sub(rb"[0-9a-f]{64,}", b"", content) for name, content in files.items()}

    first, second = without_hashes("a", 10), without_hashes("b", 60)
    invited = [[line["invited"] for line in round_log(tmp_path / name)] for name in "ab"]
    assert invited[0] != invited[1]
    rows = [sql(tmp_path / f"{name}-copy", "SELECT body FROM entries") for name in "ab"]
    assert rows[0][:-1] == rows[1][:-1]
    for name in FILES[1:]:
        assert first[name] == second[name]
    assert len(first["ledger.sqlite"]) == pytest.approx(len(second["ledger.sqlite"]), abs=200)


def test_a_sentinel_loss_appears_nowhere(tmp_path, cli):
    arrays = blobs(10, rows=4) | {"y": np.zeros(40, "f4")}
    arrays["y"][arrays["client"] == 0] = 1_234_567_890
    regression = {"data.task": "regression", "model.loss": "mae", "data.encoding.classes": None}
    held_out = {"data.holdout": 0.5, "data.holdout_by": "rows", "training.sampling": "all"}
    spec = hushfed.load_spec(SPEC, PUBLIC | regression | held_out)
    train_in(RunFolder(tmp_path / "run"), spec, None, hushfed.Federation.from_tensors(**arrays))
    assert summary(tmp_path / "run")["quality"]["loss"] == pytest.approx(123_456_789, rel=1e-4)
    copy = published(cli, tmp_path / "run", tmp_path / "copy")
    sentinel = rb"(?<![0-9a-f])1[.,]?23(,?45|[0-9]*e\+?0?[89])"
    assert re.search(sentinel, everything(tmp_path / "run"))
    assert not re.search(sentinel, everything(copy))
    tensors = safetensors.numpy.load_file(copy / "model.safetensors")
    assert max(abs(tensor).max() for tensor in tensors.values()) < 100


def test_no_path_is_published_or_can_be_confirmed_by_a_hash(tmp_path, cli):
    opened = []
    for user in ("alice", "bob"):
        home = tmp_path / user
        ledger = create_population(home / "people.sqlite", 50.0, 1e-5, "client").path
        (home / "own.py").write_text(CODE)
        code = {"model.factory": f"{home}/own.py:build", "model.loss": f"{home}/own.py:loss"}
        places = {"privacy.ledger": str(ledger), "data.test_path": str(home / "data.npz")}
        spec = spec_file(
            home, PUBLIC | PLAIN | code | places | {"run.address": f"{user}-cluster:6379"}
        )
        train_in(RunFolder(home / "first"), hushfed.load_spec(spec))
        init = {"model.init": str(home / "first")}
        train_in(RunFolder(home / "run"), hushfed.load_spec(spec, init))
        outcome = cli("publish", home / "run", "--out", tmp_path / "copy")
        assert "stored-code/factory.py is your own code" in outcome.out
        assert not re.search(f"{user}|{tmp_path.name}".encode(), everything(tmp_path / "copy"))
        predict = ("predict", tmp_path / "copy", home / "data.npz", "--out", home / "out.csv")
        assert cli(*predict, "--trust-code").status == 0
        opened.append(json.loads(sql(tmp_path / "copy", "SELECT body FROM entries")[0][0]))
        shutil.rmtree(tmp_path / "copy")
    assert opened[0]["spec_hash"] == opened[1]["spec_hash"]


@given(st.text("a/:\\\"'[]=# \t\r\n\x1b\x7fé\u2028", min_size=1))
def test_any_path_is_withheld_and_text_that_looks_like_one_is_kept(text):
    places = ("data.path", "data.test_path", "model.init", "privacy.ledger", "run.address")
    kept = {"purpose": f'{text}\n[data]\npath = "x"', "data.encoding.categories.path": [text]}
    settings = dict.fromkeys(places, text) | {"model.factory": f"{text}.py:build"}
    stored = dump_spec(hushfed.load_spec(SPEC, settings | kept)).encode()
    expected = tomllib.loads(stored.decode())
    for section, key in (place.split(".") for place in places):
        expected[section][key] = "withheld"
    expected["model"]["factory"] = "stored-code/factory.py:build"
    assert tomllib.loads(without_paths(stored).decode()) == expected
    assert without_paths(without_paths(stored)) == without_paths(stored)


def test_every_key_that_is_read_as_a_path_is_withheld(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    anchored = 0
    for key in keys():
        try:
            stored = dump_spec(hushfed.load_spec(SPEC, {key: "own.py:build"})).encode()
        except hushfed.SpecError:
            continue
        anchored += tmp_path.name.encode() in stored
        assert tmp_path.name.encode() not in without_paths(stored), key
    assert anchored >= 6


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"seed": 1}, "Remove seed"),
        ({"privacy": None}, "has no [privacy]"),
        ({"data.encoding.source": "data"}, "data.encoding.source=public"),
        ({"population.size": None}, "population.size=N"),
    ],
    ids=str,
)
def test_a_run_that_the_guarantee_does_not_cover_is_refused(tmp_path, cli, settings, named):
    train(tmp_path / "run", PUBLIC | settings)
    outcome = cli("publish", tmp_path / "run", "--out", tmp_path / "copy")
    assert outcome.status == 2 and named in outcome.err and "problems" not in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_fix_declares_public_what_came_from_the_data_at_no_cost(tmp_path, cli):
    run = tmp_path / "run"
    train_in(RunFolder(run), hushfed.load_spec(spec_file(tmp_path, UNSEEDED)))
    model, refusal = weights(run), cli("publish", run, "--out", tmp_path / "copy").err
    encoding, size = (command.split() for command in re.findall("`hushfed (.*?)`", refusal))
    wrong = cli(*size[:-1], "population.size=11")
    assert wrong.status == 2 and "Set population.size to 10," in wrong.err
    assert cli(*encoding).status == cli(*size[:-1], "population.size=10").status == 0
    assert (weights(published(cli, run, tmp_path / "copy")), charges(run)) == (model, 3)


def test_an_unfinished_or_changed_run_is_refused(tmp_path, cli):
    run, publish = tmp_path / "run", ("publish", tmp_path / "run", "--out", tmp_path / "copy")
    train(run, PUBLIC, observe=lambda now: now.round == 1 and signal.raise_signal(signal.SIGINT))
    outcome = cli(*publish)
    assert outcome.status == 2 and "interrupted" in outcome.err and "--resume" in outcome.err
    train(run, PUBLIC, resume=True)
    edit(run / "spec.toml", "clip = 1.0", "clip = 0.1")
    outcome = cli(*publish)
    assert outcome.status == 1 and "spec.toml was changed" in outcome.err
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("doubt", ["Rounds aborted", "canaries in audit.json"])
def test_an_epsilon_in_doubt_is_neither_published_nor_inherited(tmp_path, cli, monkeypatch, doubt):
    run, settings = tmp_path / "run", PUBLIC | {"training.cohort": 9, "training.min_cohort": 1}
    if "aborted" in doubt:
        monkeypatch.setattr(Poisson, "draw", lambda *_: np.zeros(0, np.int64))
    train(run, settings | {"privacy.noise_multiplier": 5.0})
    write_audit(run, lower_bound=0.0 if "aborted" in doubt else 5.0, spec_hash="before a resume")
    outcome = cli("publish", run, "--out", tmp_path / "copy")
    assert outcome.status == 2 and doubt in outcome.err and "problems" not in outcome.err
    with pytest.raises(hushfed.SpecError, match=doubt):
        train(tmp_path / "child", PUBLIC | {"model.init": str(run)})
    train(tmp_path / "child", {"privacy": None, "model.init": str(run)})


def test_an_ancestors_counted_size_is_refused_too(tmp_path, cli):
    train(tmp_path / "a", PUBLIC | {"population.size": None, "training.sampling": "all"})
    for parent, child in "ab", "bc":
        init = {"model.init": str(tmp_path / parent), "training.sampling": "all"}
        train(tmp_path / child, PUBLIC | init)
    assert "descends from" in cli("publish", tmp_path / "c", "--out", tmp_path / "copy").err


def test_a_copy_is_a_parent_as_good_as_its_run(original, copy, tmp_path):
    first, second = (
        train(tmp_path / name, PUBLIC | {"model.init": str(parent), "training.sampling": "all"})
        for name, parent in (("a", original), ("b", copy))
    )
    assert first["privacy"] == second["privacy"]
    assert first["privacy"]["epsilon_inherited"] == figures(copy)["privacy"]["epsilon"]


def test_nothing_is_written_over_or_into_a_copy(original, copy, cli):
    before = contents(copy)
    for out in (copy, copy / "spec.toml", copy / "spec.toml/inside"):
        assert cli("publish", original, "--out", out).status == 2
    with pytest.raises(hushfed.InputError, match="published copy"):
        train(copy, PUBLIC, resume=True)
    assert contents(copy) == before


def test_a_changed_copy_fails_and_its_report_claims_nothing(original, copy, cli):
    shutil.copy(original / "rounds.jsonl", copy)
    assert "holds rounds.jsonl" in hushfed.verify(copy).problems[0]
    (copy / "rounds.jsonl").unlink()
    edit(copy / "published.json", repr(figures(copy)["privacy"]["epsilon"]), "0.5")
    assert "published.json gives privacy.epsilon" in hushfed.verify(copy).problems[0]
    assert cli("report", copy, "--json").json["status"] == "failed"
    assert "ε = " not in (copy / "report.html").read_text(encoding="utf-8")


def test_publish_and_budget_need_no_torch(tmp_path):
    ledger = create_population(tmp_path / "people.sqlite", 50.0, 1e-5, "client").path
    train(tmp_path / "run", PUBLIC | {"privacy.ledger": str(ledger), "training.sampling": "all"})
    program = (
        "import sys; from hushfed.cli import run;"
        "assert not any(run(line.split()) for line in sys.argv[1:]);"
        "assert 'torch' not in sys.modules"
    )
    lines = ("publish run --out copy", "verify copy", "budget show people.sqlite")
    done = subprocess.run(
        [sys.executable, "-c", program, *lines], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr
