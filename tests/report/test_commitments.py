"""The report never says more than the records show."""

import json
import shutil

import numpy as np
import pytest
from report.reading import observers, open_items, part, source, status
from runs.small_run import write_audit
from toys import blobs, round_log, send

import hushfed
from hushfed.privacy.sampling import Poisson
from hushfed.privacy.statement import rounded_up

MASKED = {"secure_aggregation": {}, "aggregation.clip": 1.0}
NO_MASKS = {"secure_aggregation.masks": False}
NOISED = {"aggregation.clip": 1.0, "privacy": {"delta": 1e-5, "noise_multiplier": 4.0}}
PRIVATE = NOISED | {"seed": None}
SHARED = PRIVATE | MASKED | {"privacy.trust": "distributed"}
READER, INSIDER = "Anyone who gets the model", "Someone who also knows who took part"


@pytest.mark.parametrize(
    ("settings", "standing", "words"),
    [
        ({}, "Not claimed", "There was no secure aggregation"),
        (MASKED, "Simulated", "no single update, as long as it follows the protocol"),
        (MASKED | NO_MASKS, "Not claimed", "no update is hidden"),
    ],
)
def test_the_second_commitment_says_what_ran(tmp_path, settings, standing, words):
    send([0.5] * 8, settings, out=tmp_path)
    assert status(tmp_path, "hidden") == standing
    assert words in part(tmp_path, "hidden")
    assert ("no secure aggregation" in source(tmp_path)) == (not settings)
    assert ("collusion" in open_items(tmp_path)) == (standing == "Not claimed")


@pytest.mark.parametrize(
    ("settings", "holds"),
    [
        (PRIVATE, False),
        (PRIVATE | MASKED, False),
        (PRIVATE | {"privacy.trust": "local"}, True),
        (SHARED, True),
        (SHARED | NO_MASKS, False),
    ],
)
def test_epsilon_holds_against_the_coordinator_only_where_it_sees_noise(tmp_path, settings, holds):
    privacy = send([0.5] * 8, settings, out=tmp_path).summary["privacy"]
    found, bound = observers(tmp_path), f"ε = {rounded_up(privacy['epsilon'])}"
    assert found[READER] == bound
    assert found["The coordinator"] == (bound if holds else "No guarantee")
    assert found["Whoever ran this simulation"] == "No guarantee"


def test_a_rehearsal_covers_nothing(tmp_path):
    send([0.5] * 8, NOISED, out=tmp_path)
    assert all(not bound.startswith("ε") for bound in observers(tmp_path).values())
    assert "covered by ε" not in source(tmp_path)
    assert open_items(tmp_path)["boundary"].count("'seed': None") == 1


def test_many_classes_get_a_table_of_their_own(tmp_path):
    data = hushfed.Federation.from_tensors(*blobs(classes=4).values())
    spec = {"data": {"holdout": 0.5}, "training": {"rounds": 1}}
    recall = hushfed.simulate(spec, data=data, out=tmp_path).summary["quality"]["recall"]
    assert "".join(f"{value:.1%}" for value in recall.values()) in part(tmp_path, "recall")


def test_a_remedy_is_shown(tmp_path):
    send([[0.5, 0.25]] * 4, {"compression.bits": 8}, out=tmp_path)
    assert "an update" in part(tmp_path, "remedies")


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    send([0.5] * 8, PRIVATE | {"training.cohort": 2, "training.rounds": 2}, out=folder)
    return folder


@pytest.fixture
def run(sampled, tmp_path):
    return shutil.copytree(sampled, tmp_path / "run")


def change_summary(run, **fields):
    summary = json.loads((run / "summary.json").read_bytes()) | fields
    (run / "summary.json").write_text(json.dumps(summary))
    return summary


def test_aborts_leave_only_the_epsilon_for_known_cohorts(tmp_path, cli, monkeypatch):
    settings = PRIVATE | {"training.cohort": 40, "training.min_cohort": 2, "training.rounds": 2}
    send([0.5] * 100, settings, out=tmp_path / "whole")
    before, run = observers(tmp_path / "whole"), tmp_path / "aborted"
    assert before[READER] != before[INSIDER]
    monkeypatch.setattr(Poisson, "draw", lambda *_: np.zeros(0, np.int64))
    send([0.5] * 100, settings, out=run)
    assert cli("report", run, "--json").json["status"] == "verified"
    assert observers(run)[READER] == status(run, "private") == before[INSIDER]
    assert "'privacy.amplification': False" in open_items(run)["boundary"]


def test_a_real_run_shows_measured_times_and_no_count_that_it_lacks(run, cli):
    clients = {"training": 8, "eligible": None, "examples": None}
    deployment = {"clients": {"joined": 8}, "segments": {"north": 8}}
    change_summary(run, clients=clients, population=None, deployment=deployment)
    lines = [line | {"clipped": None, "seconds": 7.0 * line["round"]} for line in round_log(run)]
    (run / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert cli("report", run).status == 0
    assert status(run, "local") == "Deployed"
    assert "Whoever ran this simulation" not in observers(run)
    assert "Tail latency, measured \n  14.0" in part(run, "costs")
    assert "north" in part(run, "shares")
    assert "not in this run's records" in part(run, "item-clipping")
    assert open_items(run)["collusion"].startswith("hushfed serve ")


@pytest.mark.parametrize(
    ("fields", "met", "words"),
    [
        ({}, True, "Other runs"),
        ({"verdict": "leaks"}, True, "Updates leak"),
        ({"verdict": "inconclusive"}, False, "shows nothing"),
        ({"rounds": 1}, False, "Other runs"),
        ({"spec_hash": "0"}, False, "not made for this spec"),
        ({"spec_hash": "0", "lower_bound": 5.0}, False, "It refuted"),
        ({"own": 1}, False, "cannot be read"),
    ],
)
def test_an_audit_counts_only_if_it_is_sound_and_of_this_run(run, cli, fields, met, words):
    write_audit(run, **fields)
    cli("report", run)
    assert ("audit" not in open_items(run)) == met
    assert words in part(run, "limits")
    assert ("The finding." in source(run)) == fields.keys().isdisjoint({"spec_hash", "own"})


@pytest.mark.parametrize("amplified", [True, False])
def test_under_masks_no_credit_for_sampling_holds_against_a_client(tmp_path, amplified):
    sampled = {"training.cohort": 90, "privacy.amplification": amplified}
    send([0.5] * 100, PRIVATE | MASKED | NO_MASKS | sampled, out=tmp_path)
    assert source(tmp_path).count("own clients know its cohort") == 2 * amplified


@pytest.mark.parametrize("made_for", [{}, {"spec_hash": "0"}], ids=["this spec", "before a resume"])
def test_an_audit_that_refutes_epsilon_withdraws_it(run, cli, made_for):
    write_audit(run, lower_bound=5.0, **made_for)
    cli("report", run)
    assert status(run, "private") == "Refuted"
    assert set(observers(run).values()) == {"No guarantee"}
    assert "covered by ε" not in source(run)
    assert {"audit", "boundary"} <= open_items(run).keys()
