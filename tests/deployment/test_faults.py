"""Outages, garbage and damage under default settings, and whom each is blamed on."""

import json
import os
from datetime import datetime, timedelta
from threading import Event

import numpy as np
import pytest
from deployment.rig import CENTRAL, CHECK_IN, DISTRIBUTED, LOCAL, WAIT, Rig, until
from scipy.stats import binom

from hushfed.deployment import tls
from hushfed.deployment.client import api, session
from hushfed.deployment.coordinator.setup import set_up_coordinator
from hushfed.deployment.coordinator.turnout import fewest_present
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import Invitation
from hushfed.runs.folder import RunFolder

DP_SGD = CENTRAL | {"privacy.unit": "example", "training.min_examples": 6}


def waits(rig, counts):
    return until(lambda: f"Waiting for clients: {counts}" in rig.get("/status", rig.token)[1])


def test_two_of_four_sites_that_stop_after_round_2_spend_nothing_until_they_return(tmp_path):
    settings = DISTRIBUTED | {"training.rounds": 4, "secure_aggregation.max_dropout": 0.25}
    rig = Rig(tmp_path, settings, clients=4, rehearsal=False).enrol()
    served, joined = rig.serve(), [rig.join(name) for name in "01"]
    for _ in range(2):
        for one in [rig.join(name, once=True) for name in "23"]:
            assert one.result(WAIT)["reason"] == "counted"
    waits(rig, "2 of 3")
    assert rig.charges == len(rig.log) == 2
    _, summary = rig.finish(served, [*joined, *map(rig.join, "23")])
    assert (summary.rounds.completed, summary.rounds.aborted, rig.charges) == (4, 0, 4)


def test_a_few_clients_of_many_start_no_round_whatever_wait_for_says(tmp_path):
    rig = Rig(tmp_path, CENTRAL | {"training.cohort": 5}, clients=10, rehearsal=False).enrol()
    served, joined = rig.serve(wait_for=4), [rig.join(name) for name in "0123"]
    waits(rig, "4 of 6")
    assert rig.charges == 0
    assert rig.finish(served, [*joined, *map(rig.join, "456789")])[1].rounds.completed == 3


@pytest.mark.parametrize(
    ("settings", "fewest"),
    [
        ({}, 501),
        ({"population.dropout": 0.9}, 50),
        ({"training.min_cohort": 70, "privacy.amplification": False}, None),
    ],
)
def test_the_presence_that_a_round_waits_for(tmp_path, settings, fewest):
    rig = Rig(tmp_path, CENTRAL | {"population.size": 1000, "training.cohort": 100} | settings)
    found = fewest_present(set_up_coordinator(rig.spec, RunFolder(rig.out), False).plan)
    assert found == fewest or binom.cdf(69, found, 0.1) <= 0.01 < binom.cdf(69, found - 1, 0.1)


def test_a_run_that_gets_far_too_few_updates_says_so_and_fails(tmp_path, cli):
    rig = Rig(tmp_path, CENTRAL | {"training.min_examples": 8}, rehearsal=False).enrol()
    joined = [rig.join(name) for name in rig.names]
    outcome = cli(*rig.serve_command)
    assert outcome.status == 1 and "got 3 updates, and its plan expects 9" in outcome.err
    assert "got 3 updates" in rig.summary["notes"][0] and all(one.result(WAIT) for one in joined)


@pytest.mark.parametrize(
    ("settings", "value", "weight", "logged"),
    [(LOCAL, 1e9, 1, "skipped"), (DP_SGD, 1e28, 1, "skipped"), ({}, 0.0, 2**40, "max_weight")],
    ids=["local", "dp-sgd", "weight"],
)
def test_one_client_cannot_ruin_the_model_unnoticed(tmp_path, settings, value, weight, logged):
    settings = settings | {"training.rounds": 2, "deployment.max_weight": 10}
    rig = Rig(tmp_path, settings).enrol()
    served, joined = rig.serve(), [rig.join(name) for name in "01"]
    with rig.puppet("2") as puppet:
        task, first = puppet.until_training()
        puppet.send(wire.Update(task.turn, weight), np.full(15, value, "<f4").tobytes())
        task, second = puppet.until_training()
        assert logged in rig.get("/status", rig.token)[1]
        assert rig.metric("hushfed_uploads_faulty_total") == 1
        puppet.send(wire.Decline(task.turn))
        puppet.decline_the_rest()
    rig.finish(served, joined)
    assert 1e-3 < abs(np.frombuffer(second, "<f4") - np.frombuffer(first, "<f4")).max() < 2


def test_a_wrong_clock_and_a_damaged_file_are_named(tmp_path, monkeypatch):
    class Tomorrow(datetime):
        now = staticmethod(lambda zone: datetime.now(zone) + timedelta(days=30))

    (tmp_path / "ahead").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(tls, "datetime", Tomorrow)
        ahead = Rig(tmp_path / "ahead", CHECK_IN).enrol()
    joined = ahead.join("0")
    served = ahead.serve(observe=lambda _: until(joined.done) and 1 / 0)
    assert "The clock is behind" in str(joined.exception(WAIT))
    assert served.exception(WAIT)

    rig = Rig(tmp_path, CHECK_IN | {"training.rounds": 1}).enrol()
    served = rig.serve()
    rig.once("0")
    whole = (file := rig.state("0") / "terms.json").read_bytes()
    for damaged in (whole[:100], whole.replace(b"trial", b"trail")):
        file.write_bytes(damaged)
        assert "terms.json is damaged" in str(rig.join("0").exception(WAIT))
    file.write_bytes(whole)
    rig.take_turns(served)


def test_a_client_that_is_revoked_or_slept_through_the_end_ends_without_an_error(tmp_path, cli):
    rig = Rig(tmp_path, CHECK_IN | {"training.rounds": 1, "training.cohort": 2}).enrol()
    served = rig.serve()
    assert cli("enrol", rig.out, "--revoke", "2").status == 0
    outcome = cli(*rig.join_command("2"), "--json")
    assert (outcome.status, json.loads(outcome.out)["stopped"]) == (0, "revoked")
    assert [rig.once(name)["come_back_seconds"] > 0 for name in "01"] == [True] * 2
    served.result(WAIT)
    assert cli(*rig.join_command("0")).status == 0

    (rig.home / "ended").unlink()  # As on another machine, where an end looks like an outage.
    command = [*rig.join_command("1"), "--patience", 0]
    assert (cli(*command).status, cli(*command, "--once").status) == (1, 0)
    os.utime(rig.state("1") / "silent", (0, 0))
    assert cli(*command).status == 0


def test_a_client_waits_through_any_outage_and_takes_a_silent_week_as_the_end(
    tmp_path, monkeypatch
):
    rig = Rig(tmp_path, CHECK_IN | {"training.rounds": 1, "training.cohort": 2}).enrol()
    served, told = rig.serve(), {name: [] for name in "01"}
    assert [rig.once(name)["reason"] for name in told] == ["counted"] * 2
    served.result(WAIT)
    (rig.home / "ended").unlink()  # As on another machine.
    monkeypatch.setattr(api, "PATIENCE", 0.0)
    monkeypatch.setattr(session, "BETWEEN_RUNS", 0.05)
    assert "has not answered" in str(rig.join("2", patience=None).exception(WAIT))  # Not joined.

    first, second = (rig.join(name, patience=None, tell=told[name].append) for name in told)
    until(lambda: all(session.STILL_SILENT in lines for lines in told.values()))
    os.utime(rig.state("0") / "silent", (0, 0))
    assert first.result(WAIT)["stopped"] == "finished"
    assert told["0"].count(session.STILL_SILENT) == 1
    with monkeypatch.context() as patch:
        patch.setattr(Invitation, "finds", lambda *_: False)
        served = rig.serve(stay=(stop := Event()))
        assert second.result(WAIT)["final"]
    stop.set()
    served.result(WAIT)


def test_a_client_of_protocol_1_is_told_to_upgrade(tmp_path):
    rig = Rig(tmp_path, CHECK_IN | {"training.rounds": 1}).enrol()
    served, header = rig.serve(), b'{"type":"alive"}'
    frame = wire.PREFIX.pack(b"HUSH", 1, len(header), 0) + header
    answer = rig.post(wire.ROUTE, frame, f"Bearer {bytes(32).hex()}")[1]
    assert answer[:6] == b"HUSH\0\1" and json.loads(answer[16:]).keys() == {"type", "reason"}
    assert b"Upgrade hushfed" in answer
    rig.take_turns(served)
