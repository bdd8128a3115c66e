"""The README, the tutorial, and the other pages that have something to run."""

import json
import re
import runpy
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
from manual.reader import ROOT, text_of

import hushfed


def test_the_readme(follow):
    rows = (f"h{i % 12},{i % 24},{i % 24 / 10 + 0.05}\n" for i in range(96))
    Path("readings.csv").write_text("household,hour,load\n" + "".join(rows))
    assert follow("README.md").outputs["hushfed verify runs/a"].startswith("Verified")


def test_the_tutorial(follow):
    outputs = follow("docs/tutorial.md").outputs
    summary = json.loads(Path("runs/model/summary.json").read_text())
    assert summary["quality"]["auc"] == pytest.approx(0.78, abs=0.03)
    assert (summary["privacy"]["rehearsal"], summary["notes"]) == (False, [])
    assert outputs["hushfed verify public"].startswith("Verified")
    assert json.loads(Path("public/published.json").read_text())["private_quality"]["auc"]
    assert len(Path("predictions.csv").read_text().splitlines()) == 14_267


def test_the_page_on_privacy(follow):
    assert "recovered" in follow("docs/privacy.md").names
    assert 7.04 < hushfed.plan("example.toml").summary["privacy"]["epsilon"] <= 7.05
    rows = re.findall(
        r"\| (\d+) \| (\d+) \| ([\d.]+) \|", text_of("docs/privacy.md").replace(",", "")
    )
    assert len(rows) == 4
    for rounds, cohort, epsilon in rows:
        spec = {
            "population": {"size": 10_000},
            "training": {"rounds": int(rounds), "cohort": int(cohort)},
            "aggregation": {"clip": 1.0},
            "privacy": {"noise_multiplier": 2.0, "delta": 1e-5},
        }
        planned = hushfed.plan(spec).summary["privacy"]["epsilon"]
        assert float(epsilon) - 0.01 < planned <= float(epsilon)


def test_the_page_for_those_who_migrate(follow, capsys):
    assert follow("docs/migrating.md").names["ported"].summary["quality"]["accuracy"] > 0.8
    accuracy, noise = map(float, capsys.readouterr().out.split())
    assert (accuracy > 0.8, noise > 0) == (True, True)


def test_the_page_on_models(follow):
    assert follow("docs/models.md").names["result"].summary["rounds"]["completed"] == 5


def test_the_example_spec(follow):
    follow("docs/spec.md")
    shutil.copytree(files("hushfed") / "demo", "demo")
    assert hushfed.plan("spec.toml").summary["rounds"]["planned"] == 20
    assert "privacy" in json.loads(Path("hushfed.schema.json").read_text())["properties"]


def test_make_demo(cli):
    """Shortened to one round: tests/cli/test_demo.py runs it whole."""
    make = ["make", "--silent", "--dry-run", "--old-file=install", "-f", ROOT / "Makefile", "demo"]
    recipe = subprocess.check_output(make, text=True)
    program, *words = subprocess.check_output(f"echo {recipe}", shell=True, text=True).split()
    quick = ("training.rounds=1", "privacy.amplification=false", "data.holdout=")
    assert program == ".venv/bin/hushfed"
    assert cli(*words, *(f"--set={setting}" for setting in quick)).status == 0


def test_an_installed_copy_is_whole(tmp_path, monkeypatch):
    """Without a compiler. tools/check_install.py also runs a demo, and installs from a git URL."""
    monkeypatch.setenv("CC", "no-such-compiler")

    def held(package):
        paths = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
        return {path for path in paths if path.suffix not in (".pyc", ".so", ".c", ".h")}

    tool = runpy.run_path(ROOT / "tools/check_install.py")
    tool["install"](tool["source_copy"](tmp_path), tmp_path)
    [installed] = tmp_path.glob(".venv/lib/*/site-packages/hushfed")
    assert held(installed) == held(ROOT / "src/hushfed")
    assert not list(installed.rglob("*.so"))
    schema = tool["run"]("bash", "-c", ". .venv/bin/activate && hushfed schema", cwd=tmp_path)
    assert json.loads(schema)["properties"]["seed"]["description"].startswith("Makes the run")
