import shutil
from importlib.resources import files
from pathlib import Path

import hushfed


def test_the_demo_learns_within_its_budget_and_its_spec_can_be_copied(cli, tmp_path):
    done = cli("demo", "--out", tmp_path / "demo", "--json")
    summary = done.json
    privacy, quality = summary["privacy"], summary["quality"]
    assert done.status == 0
    assert (privacy["epsilon"] <= 1, privacy["delta"], privacy["rehearsal"]) == (True, 1e-5, False)
    assert min(quality["auc"], summary["non_private"]["quality"]["auc"]) >= 0.76
    assert summary["private_quality"]["auc"]["low"] > 0.5
    assert summary["non_private"]["privacy"] is None
    assert len(quality["segments"]) == 6
    assert summary["notes"] == []
    assert "Verified" in Path(summary["report"]).read_text(encoding="utf-8")

    for file in (tmp_path / "demo").glob("doctor-visits.*"):
        shutil.copy(file, tmp_path)
    planned = cli("plan", tmp_path / "doctor-visits.toml", "--json").json
    assert planned["privacy"]["epsilon"] == privacy["epsilon"]
    assert planned["clients"] == summary["clients"]

    again = cli("demo", "--out", tmp_path / "demo")
    assert (again.status, "--resume" in again.err) == (2, True)


def test_the_demos_spec_is_the_draft_of_the_command_that_it_names(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files("hushfed") / "demo", tmp_path / "demo"))
    text = Path("doctor-visits.toml").read_text()
    [command] = [line for line in text.splitlines() if line.startswith("# hushfed init")]
    assert cli(*command.split()[2:], "--out", "draft.toml").status == 0

    added = ("purpose", "authorization", "population.min_segment", "population.devices")
    undone = dict.fromkeys(added) | {"data.encoding.source": "data"}
    assert hushfed.load_spec("doctor-visits.toml", undone) == hushfed.load_spec("draft.toml")


def test_the_demo_ends_by_saying_where_its_report_is(cli, tmp_path):
    quick = ("training.rounds=1", "privacy.amplification=false", "data.holdout=")
    done = cli("demo", "--out", tmp_path, *(f"--set={setting}" for setting in quick))
    assert done.out.splitlines()[-1].endswith(str(tmp_path / "report.html"))


def test_a_bad_setting_writes_nothing(cli, tmp_path):
    assert cli("demo", "--out", tmp_path, "--set", "training.round=1").status == 2
    assert not list(tmp_path.iterdir())


def test_an_edited_copy_of_the_spec_is_kept(cli, tmp_path):
    (tmp_path / "doctor-visits.toml").write_text("mine")
    assert cli("demo", "--out", tmp_path).status == 2
    assert (tmp_path / "doctor-visits.toml").read_text() == "mine"
