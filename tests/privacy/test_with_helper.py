"""Runs with a helper: what each party sees, what is claimed, and the twin of the real server."""

import json
import math
import signal
from contextlib import closing

import msgspec
import numpy as np
import pytest
from privacy.specs import planned, released
from privacy.watching import BLT, HELPER, HUGE, Crash, Spy, gaussian_mu
from runs.small_run import train, weights
from toys import blobs, round_log
from visits import spec_for, visits

import hushfed
from hushfed.deployment.helper.state import HelperState
from hushfed.privacy.claim import Claim
from hushfed.privacy.statement import Statement
from hushfed.rounds.helper_sum import helper_terms
from hushfed.rounds.plan import make_plan
from hushfed.runs.summary import read_summary
from hushfed.secagg.helper import batch_of, masked_upload, unmasked_sum
from hushfed.simulation import api
from hushfed.simulation.helper import SimulatedHelper
from hushfed.spec.facts import Facts
from hushfed.spec.stages import stage_rounds

MASKS_ONLY = HELPER | {"privacy.trust": "central"}
RUN = HELPER | {"training.rounds": 4, "privacy.noise_multiplier": 2.0}


@pytest.mark.parametrize("noise", [{}, BLT], ids=["independent", "blt"])
def test_the_coordinator_sees_the_whole_noise_and_the_model_gets_it_twice(
    noise, monkeypatch, tmp_path
):
    settings = RUN | noise | {"training.cohort": 2, "aggregation.clip": 0.3, "seed": 1}
    zeros = Spy().run(monkeypatch, tmp_path / "zeros", settings, [0.0] * 4)
    first = zeros.cohorts[0][0]
    shifted = Spy().run(monkeypatch, tmp_path / "one", settings, HUGE * (np.arange(4) == first))
    seen, moved = (
        np.array([each.partial_sum.total.numpy() for each in spy.rounds])
        for spy in (zeros, shifted)
    )
    own = 2 * zeros.updates - seen
    shift = (moved - seen)[:, 0]
    assert shift == pytest.approx([0.3 * (first in c) for c in zeros.cohorts], abs=1e-5)
    assert np.cov(seen) == pytest.approx(np.cov(own), abs=0.02)
    assert abs(np.corrcoef(seen.ravel(), own.ravel())[0, 1]) < 0.01
    # Each party faces the other's noise alone. Against it, the worst client costs the stated ε.
    worst = 0.3 * np.array([1, 0, 1, 0] if noise else [1, 1, 1, 1])
    for faced in (seen, own):
        mu = np.sqrt(worst @ np.linalg.solve(np.cov(faced), worst))
        assert mu == pytest.approx(gaussian_mu(zeros.summary.privacy.epsilon), rel=0.015)
    assert zeros.updates[0].std() == pytest.approx(math.sqrt(2) * 2.0 * 0.3 / 2, rel=0.015)
    assert zeros.rounds[0].release.deviation == pytest.approx(math.sqrt(2) * 2.0 * 0.3 / 2)


def test_epsilon_is_that_of_central_noise_and_the_words_say_against_whom():
    def stated(settings):
        summary = planned(settings=settings | {"training.max_participations": 12})
        privacy = msgspec.convert(summary["privacy"], Statement)
        return privacy.epsilon, " ".join(privacy.sentences())

    (central, _), (noised, against), (masked, bare) = map(
        stated, ({"training.sampling": "check-in"}, HELPER, MASKS_ONLY)
    )
    assert central == noised == masked
    assert gaussian_mu(noised) == pytest.approx(math.sqrt(12))
    assert "does not collude with the helper, even if it invents every other client" in against
    assert "no guarantee against the coordinator" in bare
    assert "one client's update if it invents the rest of a batch" in bare


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy": None, "aggregation.clip": None},
        {"privacy": None},
        {"privacy.trust": "central", "aggregation.clip": "adaptive"},
        {"privacy.trust": "local"},
    ],
    ids=str,
)
def test_masks_alone_give_the_plain_model(settings):
    settings = {"seed": 3, "training.sampling": "check-in", "training.cohort": 4} | settings
    updates, sizes = [0.2, -3.0, np.nan, 0.7, 0.1], [1, 2, 3, 4, 5]
    plain = released(updates, settings | {"training.rounds": 3}, sizes)
    helped = settings | {"training.rounds": 3, "secure_aggregation.protocol": "helper"}
    assert released(updates, helped, sizes) == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize("noise", [{}, BLT], ids=["independent", "blt"])
def test_a_rehearsal_is_the_same_without_masks_and_after_a_stop(noise, tmp_path, monkeypatch):
    def stop(progress):
        if progress.round == 2:
            signal.raise_signal(signal.SIGINT)

    def crash(progress):
        if progress.round == 3:
            raise Crash

    settings, whole, parts = RUN | noise, tmp_path / "whole", tmp_path / "parts"
    summary = train(whole, settings)
    train(tmp_path / "bare", settings | {"secure_aggregation.masks": False})
    assert train(parts, settings, observe=stop)["stopped"] == "interrupted"
    with pytest.raises(Crash):
        train(parts, settings, resume=True, observe=crash)
    train(parts, settings, resume=True)
    assert weights(whole) == weights(parts) == weights(tmp_path / "bare")

    words = sum(len(values) for values in weights(whole).values())
    assert summary["secure_aggregation"]["client_bytes_up"] == words + 80
    assert [line["bytes_up"] for line in round_log(whole)] == [4 * (words + 80)] * 4
    found = hushfed.verify(whole)
    assert (found.status, found.epsilon_recomputed) == ("verified", pytest.approx(found.epsilon))
    with monkeypatch.context() as patch:
        patch.setattr(Claim, "epsilon", lambda *_: 0.97 * found.epsilon)
        train(whole, settings, resume=True)
    assert "second accountant finds" in hushfed.verify(whole).problems[0]


def test_a_summary_that_adds_the_helpers_noise_to_a_run_without_it_fails(tmp_path):
    summary = train(tmp_path, RUN | MASKS_ONLY)
    assert not read_summary(tmp_path / "summary.json").privacy.secure_aggregation.helper_noise
    summary["privacy"]["secure_aggregation"]["helper_noise"] = True
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert hushfed.verify(tmp_path).status == "failed"


@pytest.mark.parametrize("noise", ["independent", "blt"])
def test_the_real_helper_gives_the_twins_model_through_every_stage(noise, tmp_path, monkeypatch):
    settings = HELPER | {"seed": 2, "training.rounds": 3, "training.cohort": 100}
    settings |= {"privacy.noise": noise, "privacy.epsilon": 30.0, "privacy.evaluate": True}
    spec = spec_for(tmp_path, visits(400), "stay", settings | {"model.kind": "trees"})
    twin = hushfed.simulate(spec, out=tmp_path / "twin").summary
    plan, asked = api.set_up(spec, None, None).plan, []
    terms = helper_terms(plan, "a run")
    stages = {plan.of_stage(name).spec.seed: name for name in stage_rounds(plan.spec)}

    def through_the_server(_, secure, blocks):
        stage = stages.get(secure.plan.spec.seed)
        asked.append(round_ := secure.round_in(terms, stage, secure.round, bytes(32)))
        vectors = [secure.vector(b, at) for b in blocks for at in range(len(b.members))]
        count = len(vectors)
        vectors += [secure.zeros()] * (round_.agreed.batch - count)
        uploads = [masked_upload(round_, vector, state.key) for vector in vectors]
        return unmasked_sum(round_, uploads, state.answer(batch_of(round_, uploads))), count

    monkeypatch.setattr(SimulatedHelper, "sum", through_the_server)
    with closing(HelperState(tmp_path)) as state:
        real = hushfed.simulate(spec, out=tmp_path / "real").summary
    assert weights(tmp_path / "real") == weights(tmp_path / "twin")
    assert real["private_quality"] == twin["private_quality"]
    assert list(dict.fromkeys(round_.stage for round_ in asked)) == [1, 0, 2]
    assert len({round_.words for round_ in asked if round_.stage == 0}) > 1
    assert hushfed.verify(tmp_path / "real").ok


def test_the_helper_answers_no_round_that_the_budget_does_not_pay_for():
    spec = {
        "population": {"size": 100},
        "training": {"rounds": 50, "cohort": 10},
        "aggregation": {"clip": 1.0},
        "privacy": {"delta": 1e-5, "noise_multiplier": 5.0, "epsilon": 2.6},
    }
    (stage,) = helper_terms(make_plan(hushfed.load_spec(spec, HELPER), Facts()), "a run").stages
    assert (stage.rounds, stage.batch, stage.multiplier, stage.rehearsal_key) == (10, 10, 5.0, b"")


@pytest.mark.parametrize("settings", [HELPER, MASKS_ONLY], ids=["noise", "masks"])
def test_the_report_says_what_a_coordinator_that_invents_clients_learns(settings, tmp_path):
    spec = {"training": {"rounds": 2, "cohort": 4}, "aggregation": {"clip": 1.0}}
    spec["privacy"] = {"delta": 1e-5, "epsilon": 3.0}
    data = hushfed.Federation.from_tensors(**blobs())
    hushfed.simulate(hushfed.load_spec(spec, settings), data=data, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "does not collude with the helper" in page
    assert ("does not invent the rest of a batch" in page) == (settings == MASKS_ONLY)
    assert ("again from the coordinator" in page) == (settings == HELPER)
    assert not any(words in page for words in ("neighbour", "share of the noise", "in shares"))
