"""What must hold whatever the mechanism: the second opinion, resuming, and fresh noise."""

import json
import signal

import numpy as np
import pytest
from privacy.watching import MECHANISMS, Crash, Spy, largest_stored
from runs.small_run import summary, train, weights
from toys import round_log

import hushfed
from hushfed.privacy.claim import Claim
from hushfed.runs.ledger import read_chain

SIX_ROUNDS = {"training.rounds": 6, "privacy.noise_multiplier": 2.0}


@pytest.mark.parametrize("name", MECHANISMS)
def test_verify_recomputes_epsilon_and_fails_on_a_forged_one(name, tmp_path, monkeypatch):
    settings = SIX_ROUNDS | MECHANISMS[name]
    honest, found = train(tmp_path, settings), hushfed.verify(tmp_path)
    stated = honest["privacy"]["epsilon"]
    assert (found.status, found.epsilon) == ("verified", stated)
    if name == "fixed":  # The first accountant's bound is loose.
        assert 0.5 * stated < found.epsilon_recomputed < stated
    else:
        assert found.epsilon_recomputed == pytest.approx(stated, rel=1e-3)

    honest["privacy"]["epsilon_cohort_known"] *= 0.97
    (tmp_path / "summary.json").write_text(json.dumps(honest))
    assert "epsilon_cohort_known" in " ".join(hushfed.verify(tmp_path).problems)

    # A first accountant that understates: ledger, model and summary all agree on its figure.
    with monkeypatch.context() as patch:
        patch.setattr(Claim, "epsilon", lambda *_: 0.97 * found.epsilon_recomputed)
        train(tmp_path, settings, resume=True)
    forged = hushfed.verify(tmp_path)
    assert forged.status == "failed" and "second accountant finds" in forged.problems[0]


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_rehearsal_resumes_bit_for_bit_after_a_stop_and_a_crash(name, tmp_path):
    settings, whole, parts = SIX_ROUNDS | MECHANISMS[name], tmp_path / "whole", tmp_path / "parts"
    settings |= {"server.schedule": "linear", "population.dropout": 0.2}

    def stop(progress):
        if progress.round == 3:
            signal.raise_signal(signal.SIGINT)

    def crash(progress):
        if progress.round == 5:
            raise Crash

    train(whole, settings)
    assert train(parts, settings, observe=stop)["stopped"] == "interrupted"
    with pytest.raises(Crash):
        train(parts, settings, resume=True, observe=crash)
    train(parts, settings | {"run.threads": 3}, resume=True)
    assert weights(parts) == weights(whole)
    assert round_log(parts) == round_log(whole)
    assert summary(parts)["privacy"] == summary(whole)["privacy"]


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_lost_round_stays_charged_and_no_noise_comes_twice(name, tmp_path, monkeypatch):
    settings = {"training.cohort": 4} | SIX_ROUNDS | MECHANISMS[name] | {"training.rounds": 4}
    if name in ("local", "dp-sgd"):  # Their noise comes only from those who answer.
        settings |= {"training.sampling": "fixed"}
    spy = Spy(crashes_at=(2,))
    with pytest.raises(Crash):
        spy.run(monkeypatch, tmp_path, settings, [0.0] * 10, padding=10_000)
    spy.run(monkeypatch, tmp_path, settings, [0.0] * 10, padding=10_000)
    events = read_chain(tmp_path / "ledger.sqlite").events
    assert events == [seen.receipt.event for seen in spy.rounds]
    assert spy.summary.privacy.charges == len(events) == (4 if name == "controller" else 5)
    # The share of each release that the earlier ones do not predict. BLT's is at least 0.88.
    fresh = np.linalg.cholesky(np.corrcoef(spy.updates)).diagonal()
    assert fresh.min() > (0.8 if name == "blt" else 0.99)
    assert hushfed.verify(tmp_path).problems == []


@pytest.mark.parametrize("name", ["poisson", "local", "dp-sgd"])
def test_a_lost_round_counts_towards_each_clients_limit(name, tmp_path, monkeypatch):
    settings = MECHANISMS[name] | {"training.cohort": 9, "training.max_participations": 3}
    spy, settings = Spy(crashes_at=(2,)), settings | SIX_ROUNDS
    with pytest.raises(Crash):
        spy.run(monkeypatch, tmp_path, settings, [0.0] * 10, padding=1)
    spy.run(monkeypatch, tmp_path, settings, [0.0] * 10, padding=1)
    joined = np.bincount([client for cohort in spy.cohorts for client in cohort])
    assert joined.max() <= spy.summary.privacy.participations == 3


@pytest.mark.parametrize("name", ["adaptive", "controller", "local", "dp-sgd", "blt"])
def test_a_coordinator_stores_no_trace_of_a_loss_of_a_billion(name, tmp_path, monkeypatch):
    settings = {"seed": 0, "training.cohort": 4} | SIX_ROUNDS | MECHANISMS[name]
    spy = Spy().run(monkeypatch, tmp_path, settings, [0.0] * 5 + [1e9**0.5] * 5, padding=1)
    assert max(client for cohort in spy.cohorts for client in cohort) >= 5
    assert largest_stored(tmp_path) < 20_000
