"""Check-in rounds between clients that are never awake together."""

import asyncio
import json
import os
import shutil
import signal
from contextlib import nullcontext, suppress
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from deployment.processes import helping, start, status
from deployment.rig import CENTRAL, CHECK_IN, HELPER, LOCAL, WAIT, Rig, in_thread, until, weights
from safetensors.numpy import load

import hushfed
from hushfed.deployment.client import visit
from hushfed.deployment.client.state import ClientState
from hushfed.deployment.client.trainer import LocalTrainer
from hushfed.deployment.coordinator import places
from hushfed.deployment.coordinator.registry import Member
from hushfed.deployment.coordinator.status import RunStatus
from hushfed.deployment.protocol import wire
from hushfed.runs.population import create_population, read_population

BLT = CENTRAL | {"privacy.noise": "blt"}
SHARED = HELPER | {"privacy.trust": "distributed"}
STAGED = CENTRAL | {"data.encoding.scale": "private", "scaling.rounds": 2, "model.kind": "trees"}
KMEANS = Path(__file__).parents[2] / "examples/algorithms/kmeans.py"
ONES = np.full(15, 0.01, "<f4").tobytes()


def crash(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunStatus, "say", lambda *_: 1 / 0)
        assert isinstance(served.exception(WAIT), ZeroDivisionError)


@pytest.mark.parametrize("settings", [CHECK_IN, SHARED | BLT], ids=["plain", "helper"])
def test_processes_that_are_never_awake_together_train_the_simulators_model(tmp_path, settings):
    rig = Rig(tmp_path, settings | {"training.rounds": 2}).enrol()
    with helping(rig) if settings != CHECK_IN else nullcontext():
        coordinator = start(*rig.serve_command, "--stay")
        for name in rig.names * 2:
            assert status(start(*rig.join_command(name), "--once")) == 0
        # The last answer is acknowledged before the helper is asked for its masks.
        until((rig.home / "ended").exists)
    outcomes = [rig.once(name) for name in rig.names]
    coordinator.terminate()
    assert status(coordinator) == 0
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=2e-6)
    assert hushfed.verify(rig.out, [outcome["receipt"] for outcome in outcomes]).ok
    assert (weights(rig.state("0") / "final") == weights(rig.out)).all()


@pytest.mark.parametrize("settings", [LOCAL, STAGED], ids=["local", "trees"])
def test_other_mechanisms_and_algorithms_give_the_simulators_model_too(tmp_path, settings):
    rig = Rig(tmp_path, CHECK_IN | settings).enrol()
    shown = []
    outcomes = rig.take_turns(rig.serve(), consent=lambda terms: not shown.append(terms))
    assert f"in up to {5 if settings is STAGED else 3} rounds" in shown[0]
    assert ("how long" in shown[0]) == (settings is LOCAL)
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=2e-5)
    assert [outcome["rounds"] for outcome in outcomes] == [3] * 3
    assert hushfed.verify(rig.out, [outcome["receipt"] for outcome in outcomes]).ok


def test_a_client_that_checks_in_after_the_end_is_waited_for_until_it_has_the_model(clock):
    hub = SimpleNamespace(ending=("finished", b""), timers=SimpleNamespace(idle_seconds=30.0))
    given, leaving = places.Places(hub, None, None), clock.now - 1

    for name in ("late", "gone"):
        asyncio.run(given.check_in(Member(name), SimpleNamespace(stays=True)))
    given.forget("late")

    clock.now += 29
    assert given.expects_anyone(leaving)
    given.forget("gone")
    assert not given.expects_anyone(leaving)
    asyncio.run(given.check_in(Member("silent"), SimpleNamespace(stays=True)))
    clock.now += 31
    assert not given.expects_anyone(leaving)


def test_clients_that_stay_get_the_final_model_and_predict_with_it(tmp_path, cli):
    rig = Rig(tmp_path, CHECK_IN | CENTRAL, rehearsal=False)
    outcomes, summary = rig.run()
    assert {outcome["stopped"] for outcome in outcomes} == {"finished"}
    assert outcomes[0]["epsilon_spent"] == pytest.approx(summary.privacy.epsilon)
    for name, folder in (("own.csv", outcomes[0]["final"]), ("run.csv", rig.out)):
        assert cli("predict", folder, tmp_path / "0.npz", "--out", tmp_path / name).status == 0
    assert (tmp_path / "own.csv").read_text() == (tmp_path / "run.csv").read_text()


def test_a_scale_and_an_evaluation_run_with_a_helper_and_each_unit_keeps_its_side(tmp_path):
    settings = STAGED | {"data.holdout": 0.4, "privacy.evaluate": True, "seed": 1}
    settings |= {"training.rounds": 2, "privacy.noise_multiplier": 0.05}
    rig = Rig(tmp_path, HELPER | settings | {"population.size": 6, "training.cohort": 2}, clients=7)
    with helping(rig):
        outcomes, summary = rig.run()
    costs = {name: cost.client_updates for name, cost in summary.stage_costs.items()}
    assert costs == {"scale": 4, "evaluate": 4}
    assert hushfed.verify(rig.out, [one["receipt"] for one in outcomes if one["receipt"]]).ok


def test_a_kill_of_any_party_at_each_write_loses_no_answer_and_repeats_no_noise(
    tmp_path, eager_clients
):
    quiet = {"privacy.noise_multiplier": 1e-3, "training.batch_size": "full", "seed": 0}
    quiet |= {"deployment.idle_seconds": 10}  # The wait for a client that dies before its goodbye.
    rig = Rig(tmp_path, SHARED | quiet | {"training.rounds": 5}, rehearsal=False).enrol()
    rig.helper, releases, lives = tmp_path / "helper", tmp_path / "releases", {}

    def keep_up(party, *command):
        (tmp_path / party).touch()
        while party not in lives or status(lives[party]) == -signal.SIGKILL:
            lives[party] = start(*command, fatal=tmp_path / party, releases=releases)
        return lives[party].exitcode

    helper = in_thread(keep_up, "h", "helper", rig.helper, "--port", 0)
    until((rig.helper / "helper.json").exists)
    served = in_thread(keep_up, "s", *rig.serve_command)
    killed = in_thread(keep_up, "c", *rig.join_command("2"))
    others = [rig.join(name) for name in "01"]
    try:
        assert (served.result(2 * WAIT), killed.result(WAIT)) == (0, 0)
    finally:
        lives["h"].terminate()
    assert helper.result(WAIT) == 0 and [one.result(WAIT)["rounds"] for one in others] == [5, 5]

    moments = "".join((tmp_path / party).read_text() for party in "sch")
    for moment in ("COMMIT of REPLACE INTO answers", "after saving checkpoint", "sending ComeBack"):
        assert moment in moments
    assert "after saving answer.frame" in moments and "COMMIT" in (tmp_path / "h").read_text()
    seen = set(releases.read_text().splitlines())
    assert len(seen) == len({line.rpartition(" ")[0] for line in seen}) == 2 * 5
    assert rig.summary["privacy"]["charges"] == rig.charges == 5
    # An answer that was lost or counted twice would move a weight by some 0.01.
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=1e-3)
    assert hushfed.verify(rig.out, [rig.state(name) / "receipt.json" for name in rig.names]).ok


def test_places_are_held_and_limited_and_waiting_is_free(tmp_path, clock):
    limits = {"training.cohort": 1, "training.max_participations": 2, "privacy.min_separation": 2}
    timers = {"deployment.round_seconds": 0.5, "training.rounds": 5}
    rig = Rig(tmp_path, CHECK_IN | CENTRAL | limits | timers, rehearsal=False).enrol()
    served = rig.serve()
    until(lambda: "to check in" in rig.get("/status", rig.token)[1])
    assert rig.charges == 0
    with rig.puppet("0") as eager, rig.puppet("1") as slow, rig.puppet("2") as third:
        assert slow.check_in().round == 1
        assert (eager.check_in().reason, eager.answer(1, ONES)) == ("full", "full")
        until(lambda: "stalled" in rig.get("/health")[1])
        assert json.loads(rig.get("/health")[1])["answers"] == 0 and rig.metric("hushfed_stalled")
        assert eager.check_in().reason == "full"
        clock.now += 1
        assert eager.check_in().round == 1 == rig.charges
        with pytest.raises(hushfed.RunError, match="expects 60 bytes"):
            eager.answer(1, ONES + bytes(4))
        assert [eager.answer(1, ONES), eager.answer(1, ONES)] == ["counted"] * 2
        for number, puppet in ((2, slow), (3, eager), (4, slow), (5, third)):
            assert puppet is eager or eager.check_in().reason == "not-your-turn"
            assert puppet is eager or eager.answer(number, ONES) == "late"
            assert puppet.check_in().round == number
            assert puppet.answer(number, ONES) == "counted"
    assert served.result(WAIT).cost.client_updates == 5 == rig.charges
    assert ONES not in b"".join(file.read_bytes() for file in rig.home.iterdir())


@pytest.mark.parametrize("restarts", [False, True])
def test_a_clock_that_is_set_back_neither_overfills_nor_blocks_a_round(
    tmp_path, clock, monkeypatch, restarts
):
    rig = Rig(tmp_path, CHECK_IN | CENTRAL | {"training.cohort": 1, "training.rounds": 1})
    served = rig.enrol().serve()
    with rig.puppet("0") as first, rig.puppet("1") as second, rig.puppet("2") as third:
        assert first.check_in().round == 1
        clock.now += 601
        assert second.check_in().round == 1
        clock.wall_offset = -86_400
        if restarts:
            crash(served, monkeypatch)
            served = rig.serve()
        assert second.check_in().seconds == 600
        assert [first.check_in().reason, first.answer(1, ONES)] == ["full", "full"]
        clock.now += 601
        assert third.check_in().round == 1 and third.answer(1, ONES) == "counted"
    assert served.result(WAIT).rounds.completed == 1


def test_two_copies_of_a_folder_cannot_both_close_its_last_round(tmp_path, monkeypatch):
    people = create_population(tmp_path / "people.sqlite", 100.0, 1e-5, "client").path
    settings = {"training.cohort": 1, "training.rounds": 1, "privacy.ledger": people}
    rig, resumed = Rig(tmp_path, CHECK_IN | CENTRAL | settings, rehearsal=False).enrol(), Event()
    served = rig.serve()
    with rig.puppet("0") as puppet:
        assert puppet.check_in().round == 1
        crash(served, monkeypatch)
        copy = shutil.copytree(rig.out, tmp_path / "copy")
        served = rig.serve(observe=lambda _: resumed.set())
        assert resumed.wait(WAIT)
        rig.out = copy
        assert "another copy of this run" in str(rig.serve(observe=lambda _: 1 / 0).exception(WAIT))
        assert puppet.answer(1, ONES) == "counted"
    assert served.result(WAIT).rounds.completed == 1 and hushfed.verify(tmp_path / "run").ok
    assert [spend.charges for spend in read_population(people).spends.values()] == [1]


def test_a_client_that_comes_while_a_round_closes_is_told_that_none_is_open(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "LONGEST_HOLD", 0.05)
    rig, told = Rig(tmp_path, CHECK_IN | {"training.cohort": 1, "training.rounds": 2}), Event()
    served = rig.enrol().serve(observe=lambda now: now.round and told.wait(WAIT))
    assert rig.once("0")["reason"] == "counted"
    with rig.puppet("1") as puppet:
        assert puppet.send(wire.CheckIn(puppet.terms, {"train": 1}))[0].reason == "busy"
    told.set()
    assert rig.once("0")["rounds"] == 2 == served.result(WAIT).rounds.completed


def test_a_run_does_not_go_on_without_its_count_of_each_units_rounds(tmp_path):
    rig = Rig(tmp_path, CHECK_IN | CENTRAL | {"training.cohort": 1}, rehearsal=False).enrol()
    served = rig.serve(observe=lambda now: now.round and 1 / 0)
    assert rig.address
    with rig.puppet("0") as puppet, suppress(hushfed.RunError):
        assert puppet.check_in().round == 1
        puppet.send(wire.Answer(puppet.terms, "train", 1), ONES, patience=0)
    assert isinstance(served.exception(WAIT), ZeroDivisionError)
    for file in rig.home.glob("round.sqlite*"):
        file.unlink()
    listening = Event()
    served = rig.serve(observe=lambda _: listening.set())
    assert listening.wait(WAIT)
    with rig.puppet("1") as puppet, suppress(hushfed.RunError):
        puppet.send(wire.CheckIn(puppet.terms, {"train": 1}), patience=0)
    assert "count of each unit's rounds" in str(served.exception(WAIT))


def test_rows_are_read_afresh_after_the_place_and_a_failure_sends_zeros(tmp_path):
    quiet = {"training.cohort": 1, "privacy.noise_multiplier": 1e-3, "training.min_examples": 3}
    rig, models = Rig(tmp_path, CHECK_IN | CENTRAL | quiet, 1, rehearsal=False).enrol(), []
    rows, told = dict(np.load(file := tmp_path / "0.npz")), []
    file.write_bytes(b"damaged")

    def tell(line):
        told.append(line)
        if line.startswith("Round"):
            np.savez(file, **{name: v[: 2 if "1 of" in line else None] for name, v in rows.items()})

    def observe(now):
        models.append(load((rig.out / "checkpoint.safetensors").read_bytes())["server/params"])

    rig.finish(rig.serve(observe=observe), [rig.join("0", tell=tell)])
    steps = np.linalg.norm(np.diff(models, axis=0), axis=1)
    assert steps == pytest.approx([0, 0, 0.1], abs=0.005)
    assert sum("sent zeros" in line for line in told) == 1 == sum("min_examples" in t for t in told)


@pytest.mark.parametrize(
    ("settings", "deviation"),
    [
        # Two steps at the rate 0.5, each over an expected batch of 3.
        ({"model.hidden": [500], "training.batch_size": 3, "training.lr": 0.5}, 0.2 * 2**0.5 / 6),
        ({"training.algorithm": f"{KMEANS}:KMeans", "data.arrays.shape": [1000]}, 2 * 2**0.5 / 6),
    ],
    ids=["dp-sgd", "own algorithm"],
)
def test_a_site_that_fails_sends_the_noise_of_an_answer(tmp_path, monkeypatch, settings, deviation):
    site = {"privacy.unit": "example", "training.min_examples": 6, "training.rounds": 1}
    rig = Rig(tmp_path, CHECK_IN | CENTRAL | site | {"training.cohort": 1} | settings, clients=1)
    (tmp_path / "0.npz").write_bytes(b"damaged")
    sent, keep = [], ClientState.keep_answer
    monkeypatch.setattr(ClientState, "keep_answer", lambda *all: sent.extend(all[1:]) or keep(*all))
    shown = []
    (outcome,), _ = rig.run(code=[KMEANS], consent=lambda terms: not shown.append(terms))
    assert "ε does not cover a row that makes its whole client fail" in shown[0]
    assert "sent zeros" in outcome["problem"] and (sent[0].counted, sent[0].weight) == (True, 1)
    assert np.frombuffer(sent[1], "<f4").std() == pytest.approx(deviation, rel=0.06)


@pytest.mark.parametrize(("work", "leaves"), [(0.01, 1), (0.9, 1), (2.5, 4), (40, 48)])
def test_the_time_of_a_noised_answer_shows_only_its_slot(tmp_path, monkeypatch, work, leaves):
    now, load = [0.0], LocalTrainer.read_afresh
    monkeypatch.setattr(
        visit, "time", SimpleNamespace(monotonic=lambda: sum(now), sleep=now.append)
    )
    monkeypatch.setattr(LocalTrainer, "read_afresh", lambda own: now.append(work) or load(own))
    monkeypatch.setattr(ClientState, "remember", lambda *_: now.append(0.05))  # Only on success.
    one = {"training.cohort": 1, "training.rounds": 1}
    Rig(tmp_path, CHECK_IN | LOCAL | one, clients=1, rehearsal=False).run()
    assert sum(now) == pytest.approx(leaves)


def test_a_bad_seed_frees_its_place_and_an_interrupted_round_goes_on(tmp_path):
    rig = Rig(tmp_path, SHARED | {"training.rounds": 1, "training.cohort": 2}, rehearsal=False)
    with helping(rig):
        coordinator = start(*rig.enrol().serve_command)
        assert "Give --helper" in str(rig.join("0", helper=None).exception(WAIT))
        other = json.loads((rig.helper / "helper.json").read_text()) | {"key": "A" * 43 + "="}
        (wrong := tmp_path / "wrong.json").write_text(json.dumps(other))
        assert "another helper" in str(rig.join("0", helper=wrong).exception(WAIT))
        assert "sum of 2 clients" in str(rig.join("0", min_group=3).exception(WAIT))
        with rig.puppet("2") as puppet:
            assert puppet.check_in().round == 1
            assert puppet.answer(1, os.urandom(80 + 4 * 15)) == "counted"
        assert rig.once("0", require_own_noise=True)["reason"] == "counted"
        until(lambda: rig.metric("hushfed_uploads_faulty_total") == 1)
        coordinator.terminate()
        assert status(coordinator) == 130 and hushfed.verify(rig.out).ok
        served = rig.serve()
        assert rig.once("1")["reason"] == "counted"
        assert served.result(WAIT).rounds.completed == 1 == rig.charges
    assert abs(weights(rig.out)).max() < 2
