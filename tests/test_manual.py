"""Follows the README and the guides as a reader would: every block, in order, in one folder."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import hushfed

ROOT = Path(__file__).parents[1]
# What a test cannot repeat in its own process, and where it does run.
RUN_ELSEWHERE = {
    "make install": ".ci/run",
    "make test": ".ci/run",
    "make demo": "test_make_demo",
    ". .venv/bin/activate": "test_an_installed_copy_is_whole",
    "pip install .": "test_an_installed_copy_is_whole",
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", text_of(page), re.DOTALL | re.MULTILINE)


@pytest.fixture
def follow(cli):
    """Gives each command's output by its words, and the Python blocks' names."""

    def run(page):
        outputs, names = {}, {}
        for language, code in blocks(page):
            if language == "python":
                exec(code, names)
            elif language == "toml":
                Path(re.match(r"# (\S+)\n", code)[1]).write_text(code, encoding="utf-8")
            elif language == "json":
                json.loads(code)
            else:
                assert language == "sh", f"{page} has a block that no test runs: {code}"
                for line in filter(None, code.replace("\\\n", "").splitlines()):
                    words = shlex.split(line, comments=True)
                    outputs[" ".join(words)] = command(words)
        return outputs, names

    def command(words):
        if words == ["hushfed", "demo", "--out", "demo"]:
            # tests/cli/test_demo.py runs it; what follows needs only its data.
            return shutil.copytree(files("hushfed") / "demo", "demo")
        if words[0] != "hushfed":
            return RUN_ELSEWHERE[" ".join(words)]
        done = cli(*words[1:])
        assert done.status == 0, f"{words}: {done.err}"
        return done.out

    return run


def test_the_readme(follow):
    rows = (f"h{i % 12},{i % 24},{i % 24 / 10 + 0.05}\n" for i in range(96))
    Path("readings.csv").write_text("household,hour,load\n" + "".join(rows))
    outputs, _ = follow("README.md")
    assert any(str(output).startswith("Verified") for output in outputs.values())


def test_the_tutorial(follow):
    outputs, _ = follow("docs/tutorial.md")
    summary = json.loads(Path("runs/model/summary.json").read_text())
    assert summary["quality"]["auc"] == pytest.approx(0.78, abs=0.03)
    assert (summary["privacy"]["rehearsal"], summary["notes"]) == (False, [])
    assert outputs["hushfed verify public"].startswith("Verified")
    assert json.loads(Path("public/published.json").read_text())["private_quality"]["auc"]
    assert json.loads(Path("runs/columns/statistics.json").read_text())["columns"]["age"]["mean"]
    assert len(Path("predictions.csv").read_text().splitlines()) == 14_267


def test_the_concepts(follow):
    assert "recovered" in follow("docs/concepts.md")[1]
    rows = re.findall(
        r"\| (\d+) \| (\d+) \| ([\d.]+) \|", text_of("docs/concepts.md").replace(",", "")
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
    assert follow("docs/migrating.md")[1]["ported"].summary["quality"]["accuracy"] > 0.8
    accuracy, noise = map(float, capsys.readouterr().out.split())
    assert (accuracy > 0.8, noise > 0) == (True, True)


def test_the_page_of_commands(follow):
    assert follow("docs/commands.md")[0]["hushfed verify runs/first"].startswith("Verified")


def test_the_guides_from_a_budget_to_a_published_copy(follow):
    rows = (f"h{i % 100},{i % 24},{i % 24 / 10 + 0.05}\n" for i in range(300))
    Path("readings.csv").write_text("household,hour,load\n" + "".join(rows))
    Path("spec.toml").write_text(
        "training.rounds = 2\naggregation.clip = 1.0\npopulation.size = 100\n"
        "run.keep_checkpoints = 8\n"
        "privacy = { epsilon = 1.0, delta = 1e-5 }\n"
        '[data]\npath = "readings.csv"\nclient = "household"\ntarget = "load"\n'
        'encoding = { source = "public", target_range = [0, 3], ranges = { hour = [0, 23] } }\n'
    )
    assert "runs/march" in follow("docs/budget.md")[0]["hushfed budget show people.sqlite"]
    assert follow("docs/publish.md")[0]["hushfed verify public/march"].startswith("Verified")
    assert follow("docs/run-folder.md")[0]


def test_the_page_on_extending(follow):
    names = follow("docs/extending.md")[1]
    for run in ("smoothed", "measured", "optimised", "updated"):
        assert names[run].summary["quality"]["accuracy"] > 0.6
    assert hushfed.load_spec("own.toml").code.keys() == {"loss", "metric_0", "client_update"}


def test_the_python_page(follow):
    assert follow("docs/python.md")[1]["result"].summary["rounds"]["completed"] == 5


def test_the_example_spec_plans_and_runs_with_the_example_factory(cli):
    examples = dict(blocks("docs/spec.md"))
    shutil.copy(files("hushfed") / "demo" / "doctor-visits.csv", ".")
    Path("spec.toml").write_text(examples["toml"])
    Path("model.py").write_text(examples["python"])
    assert cli("plan", "spec.toml").status == 0
    model = {"factory": "model.py:build", "loss": "model.py:smoothed"}
    spec = hushfed.load_spec("spec.toml", {"model": model, "privacy": None, "training.rounds": 1})
    assert hushfed.simulate(spec).summary["rounds"]["completed"] == 1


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
