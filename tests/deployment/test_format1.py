"""Folders that the first release stored, in the middle of a run."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from deployment.rig import DISTRIBUTED, WAIT, Rig

import hushfed
from hushfed.deployment.coordinator.certificates import made_certificate
from hushfed.deployment.coordinator.registry import Registry
from hushfed.runs.summary import read_summary

SETTINGS = DISTRIBUTED | {"training.rounds": 4, "secure_aggregation.max_dropout": 0.2}


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    rig = Rig(tmp_path, SETTINGS, rehearsal=False)
    with closing(Registry(rig.out)) as registry:
        certificate = made_certificate(registry)[0].read_text()
    where = {"address_file": str(rig.out / "coordinator" / "address"), "certificate": certificate}
    for file in map(rig.invitation, rig.names):
        file.write_text(json.dumps(json.loads(file.read_text()) | where))
    return rig


def heads(rig, name):
    return json.loads((rig.state(name) / "receipt.json").read_text())["heads"]


def test_coordinator_and_clients_resume_and_say_what_the_run_withstood(stored, real_report):
    before = heads(stored, "0")
    joined = [stored.join(name, consent=lambda _: False) for name in stored.names]
    outcomes, _ = stored.finish(stored.serve(), joined)
    summary = read_summary(stored.out / "summary.json")
    assert [line["included"] for line in stored.log] == [3] * 4
    assert [outcome["rounds"] for outcome in outcomes] == [4] * 3
    assert outcomes[0]["epsilon_spent"] == pytest.approx(summary.privacy.epsilon)
    assert len(before) == 2 and heads(stored, "0")[:2] == before
    assert hushfed.verify(stored.out, [outcome["receipt"] for outcome in outcomes]).ok

    assert summary.secure_aggregation.corrupt == 0
    assert "(of fewer than 20 that is none)" in summary.privacy.sentences()[0]
    report = (stored.out / "report.html").read_text()
    assert "withstands none colluding" in report and "that is one" not in report


def test_a_stored_receipt_shows_that_its_ledger_was_rolled_back(stored):
    with closing(sqlite3.connect(stored.state("0") / "ledger.sqlite", isolation_level=None)) as db:
        db.execute("DELETE FROM rounds WHERE round = 2")
    assert "lacks 1 of the rounds" in str(stored.join("0").exception(WAIT))
    assert len(heads(stored, "0")) == 2


def test_clients_that_waited_for_the_first_round_are_asked_again(stored):
    for file in stored.out.glob("*.*"):
        file.unlink()
    for state in map(stored.state, stored.names):
        (state / "receipt.json").unlink()
        with closing(sqlite3.connect(state / "ledger.sqlite", isolation_level=None)) as db:
            db.execute("DELETE FROM rounds")
    served, shown = stored.serve(), []
    assert "not accepted" in str(stored.join("0", consent=lambda _: False).exception(WAIT))
    joined = [stored.join(name, consent=lambda t: not shown.append(t)) for name in stored.names]
    stored.finish(served, joined)
    assert [line["included"] for line in stored.log] == [3] * 4
    assert len(shown) == 3 and "withstands 1 colluding" in shown[0]
