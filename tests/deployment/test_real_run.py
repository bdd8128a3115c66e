"""What differs when a run is no rehearsal."""

import json
import shutil

import numpy as np
import pytest
from deployment.rig import CENTRAL, LOCAL, SECURE, WAIT, Rig, until, weights
from safetensors.numpy import load

import hushfed
from hushfed.deployment.protocol import wire
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.ledger import LedgerBudget, read_chain


def test_a_seed_keys_nothing_and_the_ledger_says_so(tmp_path, cli, real_report):
    rig = Rig(tmp_path, CENTRAL | {"training.lr": 0.0}, rehearsal=False)
    outcomes, summary = rig.run()
    assert not summary.privacy.rehearsal and any("seed is ignored" in n for n in summary.notes)
    assert "seed" not in (rig.out / "spec.toml").read_text()
    assert (rig.out / "report.html").exists()
    assert outcomes[0]["epsilon_spent"] == pytest.approx(summary.privacy.epsilon)

    (tmp_path / "again").mkdir()
    (again := Rig(tmp_path / "again", CENTRAL | {"training.lr": 0.0}, rehearsal=False)).run()
    assert abs(weights(rig.out) - weights(again.out)).min() > 0

    public = tmp_path / "public"
    assert cli("publish", rig.out, "--out", public).status == 0
    assert not (public / "coordinator").exists()
    assert cli("verify", public, "--receipt", outcomes[0]["receipt"]).status == 0
    foreign = cli("verify", public, "--receipt", again.state("0") / "receipt.json")
    assert foreign.status == 1 and "of the 4 heads" in foreign.out
    heads = json.loads((rig.state("0") / "receipt.json").read_text())["heads"]
    assert heads == read_chain(rig.out / "ledger.sqlite").hashes[2:]  # After "opened", "planned".

    before = (rig.out / "model.safetensors").read_bytes()
    outcome = cli(*rig.serve_command)
    assert outcome.status == 2 and "finished" in outcome.err
    outcome = cli(*rig.join_command("0"), "--json")
    assert (outcome.status, outcome.json["stopped"], outcome.json["rounds"]) == (0, "finished", 3)
    assert (rig.out / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("settings", [CENTRAL, LOCAL], ids=["central", "local"])
def test_a_sentinel_loss_and_the_counts_of_rows_are_stored_nowhere(tmp_path, settings):
    task = {"data.task": "regression", "data.encoding.classes": None, "model.loss": "mae"}
    scored = {"evaluation": {}, "data.holdout": 0.5, "data.holdout_by": "rows"}
    rig = Rig(tmp_path, settings | task | scored, rehearsal=False)
    np.savez(tmp_path / "0.npz", x=np.zeros((74, 4), "f4"), y=np.full(74, 1e9, "f4"))
    rig.run()

    def numbers(value):
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from numbers(inner)
        elif isinstance(value, int | float):
            yield value

    stored = list(numbers([rig.summary, rig.log]))
    assert max(stored) < 1e5 and not {37, 74} & set(stored)
    assert rig.summary["clients"] == {"training": 3} | dict.fromkeys(("eligible", "examples"))
    assert {line.get(key) for line in rig.log for key in ("v_c", "u_c", "clipped")} == {None}


@pytest.mark.parametrize("settings", [CENTRAL, CENTRAL | SECURE], ids=["open", "masked"])
def test_that_a_clients_training_failed_is_stored_nowhere(tmp_path, settings):
    rig = Rig(tmp_path, settings | {"training.lr": 1e30, "model.hidden": [4]}, rehearsal=False)
    simulated = json.loads((rig.simulated() / "summary.json").read_text())
    assert "not finite" in str(simulated["notes"])
    rig.run()
    assert {(line["included"], line["rejected"]) for line in rig.log} == {(3, None)}
    assert "not finite" not in str(rig.summary["notes"])
    assert read_checkpoint(rig.out / "checkpoint.safetensors")[0].rejected == 0


def test_correlated_noise_saves_a_grown_roster_before_it_draws_from_it(tmp_path, monkeypatch):
    settings = CENTRAL | {"privacy.noise": "blt", "population.size": 2}
    rig, saved, charge = Rig(tmp_path, settings, rehearsal=False), [], LedgerBudget.charge

    def charging(*arguments):
        stored = load((rig.out / "checkpoint.safetensors").read_bytes())
        saved.append(len(stored["mechanism/next_allowed"]))
        return charge(*arguments)

    monkeypatch.setattr(LedgerBudget, "charge", charging)
    served = rig.enrol("0", "1").serve(observe=lambda now: now.round == 1 and rig.enrol("2"))
    rig.finish(served, [rig.join(name) for name in "01"])
    assert saved == [line["invited"] for line in rig.log] == [2, 3, 3]


def test_an_empty_place_keeps_a_fixed_cohort_at_its_planned_rate(tmp_path):
    fixed = {"training.sampling": "fixed", "training.cohort": 1, "training.min_cohort": 0}
    fixed |= {"population.dropout": 0.999}  # So that one client is as many as it counts on.
    rig = Rig(tmp_path, fixed | {"population.size": 1000, "training.rounds": 6}, 1, rehearsal=False)
    rig.finish(rig.enrol().serve(wait_for=1), [rig.join("0")])
    assert sum(line["participating"] for line in rig.log) < 4


def test_a_client_that_enrols_later_joins_and_one_that_withdraws_stops(tmp_path):
    rig, late = Rig(tmp_path, {"population.size": 2}, rehearsal=False).enrol("0", "1"), []

    def observe(now):
        if now.round == 1:
            told = []
            late.append(rig.enrol("2").join("2", tell=told.append))
            until(lambda: "Joined as 2." in told)
        if now.round == 2:
            assert "does not undo" in hushfed.withdraw(rig.invitation("0"))

    joined = [rig.join(name) for name in "01"]
    rig.finish(rig.serve(observe=observe), joined)
    assert [line["included"] for line in rig.log] == [2, 3, 2]
    assert (joined[0].result()["stopped"], joined[0].result()["rounds"]) == ("withdrawn", 2)
    assert late[0].result(WAIT)["rounds"] == 2
    assert rig.join("0").result(WAIT) == joined[0].result()


def test_a_folder_is_served_once_at_a_time_and_on_the_same_terms(tmp_path, cli):
    rig = Rig(tmp_path, clients=1).enrol()
    crashing = rig.serve(observe=lambda now: 1 / (now.round - 1))
    address = rig.address
    assert "Another coordinator" in cli(*rig.serve_command).err
    with rig.puppet("0") as puppet:
        puppet.send(wire.Decline(puppet.task()[0].turn))
        assert isinstance(crashing.exception(WAIT), ZeroDivisionError)
        changed = cli(*rig.serve_command, "--set", "training.rounds=4")
        assert changed.status == 2 and "pinned another plan: training changed" in changed.err
        assert "seed changed" in cli(*rig.serve_command[:-1]).err
        rig.spec = hushfed.load_spec(rig.spec, {"deployment.round_seconds": 900})
        served = rig.serve()
        puppet.decline_the_rest()
    assert served.result(WAIT).stopped == "rounds" and rig.address == address

    shutil.rmtree(rig.out)
    rig.simulated().rename(rig.out)
    assert "holds a simulated run" in cli(*rig.serve_command).err
    assert not (rig.out / "coordinator").exists()
