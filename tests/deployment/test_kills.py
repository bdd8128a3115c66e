import signal

import numpy as np
import pytest
from deployment.processes import start, status
from deployment.rig import CENTRAL, DISTRIBUTED, SECURE, WAIT, Rig, until, weights

import hushfed
from hushfed.deployment.coordinator import fleet
from hushfed.runs.ledger import read_chain
from hushfed.runs.receipt import read_receipt, receipt_problems

KILLED = -signal.SIGKILL
PATIENT = {"deployment.idle_seconds": 120.0}
SAVES = [
    "before saving checkpoint.safetensors",
    "before saving model.safetensors",
    "after saving model.safetensors",
    "before the goodbye",
]


def serve_through_kills(rig, moments, releases=None):
    """Each life of the coordinator ends at the next of these moments, and the last one is whole."""
    joined = [rig.enrol(name).join(name) for name in rig.names]
    for moment in moments:
        assert status(start(*rig.serve_command, fatal=moment, releases=releases)) == KILLED, moment
        yield
    assert status(start(*rig.serve_command, releases=releases)) == 0
    assert [one.result(WAIT)["stopped"] for one in joined] == ["finished"] * len(joined)
    assert hushfed.verify(rig.out).problems == []
    chain = read_chain(rig.out / "ledger.sqlite")
    for name in rig.names:
        assert receipt_problems(read_receipt(rig.state(name) / "receipt.json"), chain) == []


@pytest.mark.usefixtures("eager_clients")
def test_a_rehearsal_killed_in_each_phase_of_secure_aggregation_ends_as_simulated(tmp_path):
    rig = Rig(tmp_path, DISTRIBUTED | PATIENT | {"training.rounds": 2})
    phases = [f"in step {step}" for step in range(1, 6)]
    list(serve_through_kills(rig, [*phases, "before saving model.safetensors"]))
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=2e-6)
    assert rig.summary["privacy"]["charges"] == 2


@pytest.mark.usefixtures("eager_clients")
def test_a_real_run_killed_at_each_step_releases_nothing_uncharged(tmp_path):
    settings = CENTRAL | PATIENT | {"training.rounds": 9, "privacy.epsilon": 7.5}
    rig, releases = Rig(tmp_path, settings, rehearsal=False), tmp_path / "releases"
    releases.touch()
    moments = ["before the call", "in step 0", "in step 1", "after the close", "noised", *SAVES]
    for _ in serve_through_kills(rig, moments, releases):
        noised = releases.read_text().split()
        assert len(set(noised)) == len(noised) <= read_chain(rig.out / "ledger.sqlite").charges
    privacy = rig.summary["privacy"]
    assert privacy["epsilon"] <= 7.5 and not privacy["rehearsal"]
    assert privacy["charges"] == len(rig.log) + 5
    assert [line["included"] for line in rig.log] == [3] * len(rig.log)


@pytest.mark.parametrize(("settings", "steps"), [(CENTRAL, 2), (SECURE, 6)], ids=["open", "secure"])
def test_a_client_killed_in_each_phase_comes_back_and_counts_at_most_once(
    tmp_path, settings, steps
):
    moments = ["after training", *(f"before answer {step}" for step in range(steps))]
    moments.append(f"after answer {steps - 1}")
    rig = Rig(
        tmp_path, settings | PATIENT | {"training.rounds": steps + 2}, rehearsal=False
    ).enrol()
    served, joined = rig.serve(), [rig.join(name) for name in "01"]
    for moment in moments:
        assert status(start(*rig.join_command("2"), fatal=moment)) == KILLED, moment
    last = rig.join("2")
    rig.finish(served, [*joined, last])
    included = [line["included"] for line in rig.log]
    assert set(included) == {2, 3} and not any(line["aborted"] for line in rig.log)
    assert included.count(3) <= last.result()["rounds"] <= len(included)


@pytest.mark.usefixtures("eager_clients")
def test_no_client_joins_two_secure_sums_of_one_round(tmp_path, monkeypatch):
    rig, told = Rig(tmp_path, SECURE | PATIENT, rehearsal=False).enrol(), []
    joined = [rig.join(name, tell=told.append) for name in rig.names]
    with monkeypatch.context() as patch:
        patch.setattr(fleet.RemoteCall, "close", lambda _: 1 / 0)  # The sum is unmasked by then.
        assert isinstance(rig.serve().exception(WAIT), ZeroDivisionError)
    rig.finish(rig.serve(), joined)
    assert [(line["participating"], line["aborted"]) for line in rig.log] == [
        (0, True),
        (3, False),
        (3, False),
    ]
    assert sum("two sums of one round" in line for line in told) == 3


def test_clients_wait_for_a_coordinator_and_give_up_on_one_that_is_gone(tmp_path):
    rig = Rig(tmp_path, clients=2).enrol()
    early = [start(*rig.join_command(name), "--patience", 1) for name in rig.names]
    assert [status(one) for one in early] == [1, 1]

    told = []
    joined = [rig.join(name, tell=told.append, patience=WAIT) for name in rig.names]
    until(lambda: len(told) == 2)
    assert all("trying again" in line for line in told)
    coordinator = start(*rig.serve_command, "--set", "training.rounds=100000")
    until(lambda: any(line.startswith("Round 2 ") for line in told))
    for name in rig.names:
        hushfed.withdraw(rig.invitation(name))
    assert [one.result(WAIT)["stopped"] for one in joined] == ["withdrawn"] * 2

    rig.enrol("late")
    late = rig.join("late", tmp_path / "0.npz", patience=2, tell=told.append)
    until(lambda: "Joined as late." in told)
    coordinator.terminate()
    assert status(coordinator) == 130
    assert "has not answered for 2 seconds" in str(late.exception(WAIT))
    assert hushfed.verify(rig.out).ok
