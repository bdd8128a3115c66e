"""Kills, resumes, and the same table from any workers."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
from toys import blobs

from hushfed.privacy.second_accountant import gaussian_epsilon
from hushfed.studies.journal import Journal

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks.isolation import on_loopback_only, why_no_isolation

PRIVATE = {"aggregation.clip": 1.0, "privacy.delta": 1e-5, "privacy.noise_multiplier": 2.0}
RATES = "training.lr=0.1,0.2,0.3"
COMMAND = [sys.executable, "-m", "hushfed", "sweep", "spec.toml", "--grid", RATES, "--folds=2"]
# The command, which stops itself once two trials are scored, however fast the rest would be.
PAUSING = """
import os, signal, itertools
from hushfed.cli import main
from hushfed.studies.journal import Journal

def finish(*arguments, finish=Journal.finish, calls=itertools.count(1)):
    finish(*arguments)
    if next(calls) == 2:
        os.kill(os.getpid(), signal.SIGSTOP)

Journal.finish = finish
main()
"""
FACTORY = """
import torch
from beside import squash

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.nn.functional.dropout(squash(x), 0.2, self.training))

def build():
    return Net(4, 3)
"""


@pytest.fixture
def own_model(write_spec):
    Path("model.py").write_text(FACTORY)
    Path("beside.py").write_text("def squash(x): return x.tanh()\n")
    return write_spec({"model.factory": "model.py:build", "training.cohort": 8})


def journal(folder):
    with closing(sqlite3.connect(Path(folder, "trials.sqlite"))) as connection:
        return connection.execute("SELECT attempts, score FROM trials").fetchall()


def test_a_killed_search_on_two_processes_resumes_to_the_table_of_one(own_model, sweep, scored):
    command = [sys.executable, "-c", PAUSING, *COMMAND[3:], "--out=out", "--set=run.threads=2"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            children = process.children()
            assert "Another search" in sweep(RATES, more=["--resume"]).json["error"]
        finally:
            process.kill()
        process.communicate(timeout=300)  # The workers share the pipe, and are gone by its end.
    assert len(children) >= 2
    finished = sum(score is not None for _, score in journal("out"))

    assert sweep(RATES, more=["--resume"]).status == 0
    assert (finished, len(scored)) == (2, 4)
    assert sweep(RATES, out="one").status == 0
    assert Path("out/results.csv").read_bytes() == Path("one/results.csv").read_bytes()
    assert not Path("out/.running-trials").exists()


@pytest.mark.parametrize(("seed", "runs"), [(None, 4), (1, 3)])
def test_only_a_lost_unseeded_attempt_is_paid_for_again(write_spec, sweep, scored, seed, runs):
    write_spec(PRIVATE | {"seed": seed})
    scored.fail = (3,)
    assert sweep(RATES).status == 1
    found = sweep(RATES, more=["--resume"]).json
    assert scored == [(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 0), (0.2, 1), (0.3, 0), (0.3, 1)]
    assert found["privacy"]["epsilon"] == pytest.approx(gaussian_epsilon((runs / 2) ** 0.5, 1e-5))
    assert sweep(RATES, more=["--resume"]).json == found


def test_ctrl_c_lets_the_running_trial_finish(write_spec, sweep, monkeypatch):
    def interrupted(*arguments):
        begin(*arguments)
        signal.raise_signal(signal.SIGINT)  # On the books, and not yet handed to a worker.

    begin = Journal.begin
    monkeypatch.setattr(Journal, "begin", interrupted)
    write_spec()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    try:
        assert sweep(RATES).status == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert [(attempts, score is not None) for attempts, score in journal("out")] == [(1, True)]


@pytest.mark.parametrize("changed", ["--grid", "--folds", "the spec", "the data", "[model] names"])
def test_another_search_is_not_resumed(own_model, sweep, changed):
    assert sweep("training.lr=0.1").status == 0
    if changed == "the data":
        np.savez("rows.npz", **blobs(12, seed=1))
    if changed == "[model] names":
        Path("model.py").write_text(FACTORY.replace("0.2", "0.3"))
    done = sweep(
        "training.lr=0.2" if changed == "--grid" else "training.lr=0.1",
        folds=3 if changed == "--folds" else 2,
        more=[
            "--resume",
            "--set=server.lr=0.5" if changed == "the spec" else "--set=run.threads=2",
        ],
    )
    assert done.status == 2 and f"{changed} has changed" in done.json["error"]


def test_ray_gives_the_local_table(own_model, sweep):
    if reason := "the `ray` extra is not installed" if not find_spec("ray") else why_no_isolation():
        pytest.skip(f"Ray is only started in a network namespace; {reason}")
    command = [*COMMAND, "--out=ray", "--json", "--set=run.backend=ray", "--set=run.threads=2"]
    with tempfile.TemporaryDirectory() as home:
        variables = os.environ | {"HOME": home, "TMPDIR": home}
        done = subprocess.run(
            on_loopback_only(command), env=variables, capture_output=True, text=True, timeout=600
        )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == sweep(RATES).json
