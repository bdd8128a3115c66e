import itertools
import signal

import numpy as np
import pytest
import tomlkit
from runs import victim
from runs.small_run import SPEC, UNSEEDED, charges, summary, train, weights
from toys import blobs, round_log

import hushfed
from hushfed.privacy import mechanism

# An amplified ε would be most of each short-lived process's work.
TWO_ROUNDS = {"training.rounds": 2, "privacy.amplification": False}


def killed_at_each_write(tmp_path, settings):
    for moment in itertools.count():
        out, record = tmp_path / f"run{moment}", tmp_path / f"releases{moment}"
        record.touch()
        if not (code := victim.exit_code(victim.die_at_write, moment, out, settings, record)):
            assert moment > 15
            return
        assert code == -signal.SIGKILL
        yield out, record


def distinct(record):
    return len(set(record.read_text().split()))


def test_a_rehearsal_killed_at_any_write_resumes_to_the_unbroken_run(tmp_path):
    whole = tmp_path / "whole"
    unbroken = train(whole, TWO_ROUNDS)
    for out, record in killed_at_each_write(tmp_path, TWO_ROUNDS):
        assert distinct(record) <= charges(out)
        resumed = train(out, TWO_ROUNDS, resume=True)
        assert (out / "model.safetensors").read_bytes() == (
            whole / "model.safetensors"
        ).read_bytes()
        assert resumed["privacy"] == unbroken["privacy"]
        assert round_log(out) == round_log(whole)
        assert hushfed.verify(out).problems == []


def test_unseeded_releases_never_outnumber_charges(tmp_path, monkeypatch):
    settings, totals = TWO_ROUNDS | UNSEEDED, set()
    for out, record in killed_at_each_write(tmp_path, settings):
        spent = charges(out)
        assert distinct(record) <= spent
        with monkeypatch.context() as patch:
            patch.setattr(mechanism, "add_noise", victim.noting_releases(record))
            resumed = train(out, settings, resume=True)
        assert distinct(record) == len(record.read_text().split()), "noise was drawn twice"
        assert max(distinct(record), spent) <= charges(out) == resumed["privacy"]["charges"]
        assert [line["round"] for line in round_log(out)] == [1, 2]
        assert hushfed.verify(out).problems == []
        totals.add(charges(out))
    assert {2, 3} <= totals


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("settings", [{}, UNSEEDED], ids=["seeded", "unseeded"])
def test_a_signal_leaves_a_folder_that_verifies_and_resumes(tmp_path, sent, settings):
    out = tmp_path / "run"
    assert victim.exit_code(victim.signal_in_round, 2, [sent], out, settings) == 0
    assert (summary(out)["stopped"], charges(out)) == ("interrupted", 2)
    assert hushfed.verify(out).ok
    assert (train(out, settings, resume=True)["stopped"], charges(out)) == ("rounds", 3)
    assert hushfed.verify(out).ok
    train(tmp_path / "whole", settings)
    assert (weights(out) == weights(tmp_path / "whole")) == (settings != UNSEEDED)


def test_a_second_ctrl_c_stops_at_once_and_keeps_the_charge(tmp_path):
    twice = [signal.SIGINT] * 2
    assert victim.exit_code(victim.signal_in_round, 1, twice, tmp_path, UNSEEDED) == 130
    assert "--resume" in hushfed.verify(tmp_path).problems[0]
    assert train(tmp_path, UNSEEDED, resume=True)["privacy"]["charges"] == 4


def test_a_lost_round_counts_against_the_budget_and_the_participation_limit(tmp_path):
    settings = UNSEEDED | {"training.sampling": "all", "training.rounds": 20}
    settings |= {"privacy.noise_multiplier": 5.0, "privacy.epsilon": 2.65}
    limited = settings | {"training.max_participations": 4}
    for out, terms in (tmp_path / "budget", settings), (tmp_path / "limit", limited):
        assert victim.exit_code(victim.signal_in_round, 1, [signal.SIGKILL], out, terms) < 0
        train(out, terms, resume=True)
        assert hushfed.verify(out).ok
    budget = summary(tmp_path / "budget")
    assert (budget["rounds"]["completed"], budget["privacy"]["charges"]) == (9, 10)
    assert sum(line["invited"] for line in round_log(tmp_path / "limit")) == 3 * 10


def test_one_writer_at_a_time(tmp_path):
    codes = []

    def intrude(progress):
        if progress.round == 1:
            codes.append(victim.exit_code(victim.expect_a_lock, tmp_path))

    assert train(tmp_path, observe=intrude)["privacy"]["charges"] == 3
    assert codes == [0]
    assert hushfed.verify(tmp_path).ok


def test_ctrl_c_on_the_command_line_exits_130_with_a_summary(tmp_path, cli, monkeypatch):
    np.savez(tmp_path / "data.npz", **blobs(10, rows=3))
    (tmp_path / "spec.toml").write_text(tomlkit.dumps(SPEC | {"data": {"path": "data.npz"}}))
    interrupting = victim.noting_releases(
        tmp_path / "releases", then=lambda: signal.raise_signal(signal.SIGINT)
    )
    monkeypatch.setattr(mechanism, "add_noise", interrupting)
    outcome = cli("simulate", tmp_path / "spec.toml", "--out", tmp_path / "run", "--json")
    assert (outcome.status, outcome.json["stopped"]) == (130, "interrupted")
    assert cli("verify", tmp_path / "run").status == 0
