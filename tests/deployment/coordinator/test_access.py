"""Who is let in, and what a request may cost the coordinator."""

import base64
import copy
import gc
import json
import os
import pickle
import socket
import ssl
import stat
from contextlib import closing, contextmanager, suppress
from threading import Event

import numpy as np
import pytest
from deployment.rig import CENTRAL, CHECK_IN, WAIT, Rig, until, weights

import hushfed
from hushfed.deployment.coordinator import exchange, server
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import parse_address, read_invitation

ONE_ROUND = {"training.rounds": 1}


def dial(rig, tls=None):
    plain = socket.create_connection(("127.0.0.1", parse_address(rig.address).port), WAIT)
    return (tls or rig.tls).wrap_socket(plain)


def post(rig, credential, body, declared=None):
    """The status, or None where the connection is closed instead."""
    head = f"POST {wire.ROUTE} HTTP/1.1\r\nHost: x\r\nContent-Length: {declared or len(body)}\r\n"
    with dial(rig) as line:
        line.sendall(f"{head}Authorization: Bearer {credential.hex()}\r\n\r\n".encode() + body)
        return int(answer.split()[1]) if (answer := line.recv(4096)) else None


def refusal(future):
    return str(future.exception(WAIT))


def test_strangers_and_spent_invitations_are_refused_while_the_run_goes_on(tmp_path, cli):
    rig = Rig(tmp_path, ONE_ROUND, clients=2, rehearsal=False).enrol().enrol("gone", "other")
    served, data = rig.serve(wait_for=2), tmp_path / "0.npz"
    poll = wire.head_of(wire.Poll(wire.Turn(0, 0, 0)))
    assert [post(rig, credential, poll) for credential in (b"", os.urandom(32))] == [403, 403]

    told = []
    first = rig.join("0", tell=told.append)
    until(lambda: "Joined as 0." in told)
    assert "has been used" in refusal(rig.join("0", state=tmp_path / "thief"))
    assert "Another client is running" in refusal(rig.join("0"))
    assert "belongs to another invitation" in refusal(rig.join("1", state=rig.state("0")))

    with rig.puppet("gone") as puppet:
        one, other = (read_invitation(rig.invitation(name)) for name in ("gone", "other"))
        for join, why in [
            (wire.Join("1", one.secret, bytes(32)), "not valid"),
            (wire.Join("other", other.secret, bytes(32)), "another client's"),
        ]:
            with pytest.raises(hushfed.RunError, match=why):
                puppet.send(join)
        assert cli("enrol", rig.out, "--revoke", "gone").status == 0
        with pytest.raises(hushfed.RunError, match="revoked"):
            puppet.task()
    assert cli("enrol", rig.out, "--revoke", "other").status == 0
    assert rig.join("other", data).result(WAIT)["stopped"] == "revoked"

    rig.finish(served, [first, rig.join("1")])
    assert rig.log[0]["included"] == 2
    assert rig.summary["deployment"]["clients"] == {"joined": 2, "revoked": 2}

    home, kept = rig.out / "coordinator", json.loads((rig.state("0") / "secrets.json").read_text())
    stored = b"".join(file.read_bytes() for file in rig.out.rglob("*") if file.is_file())
    for secret in (one.secret, base64.b64decode(kept["credential"])):
        for spelling in (secret, secret.hex().encode(), base64.b64encode(secret)):
            assert spelling not in stored
    private = [
        home,
        *home.iterdir(),
        rig.invitation("0"),
        rig.state("0"),
        *rig.state("0").iterdir(),
    ]
    assert [p.name for p in private if stat.S_IMODE(p.stat().st_mode) & 0o77] in ([], ["address"])


def test_a_client_sends_nothing_to_the_wrong_certificate_and_old_tls_is_refused(tmp_path):
    rig = Rig(tmp_path, ONE_ROUND, clients=1).enrol()
    served = rig.serve()
    (tmp_path / "elsewhere").mkdir()
    elsewhere = Rig(tmp_path / "elsewhere", clients=1).enrol(address=rig.address)
    assert "does not vouch for" in refusal(elsewhere.join("0"))
    assert rig.metric('hushfed_refusals_total{status="403"}') == 0

    old = rig.tls
    old.minimum_version = old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        dial(rig, old)
    rig.finish(served, [rig.join("0")])


def test_bad_requests_are_refused_in_the_middle_of_a_round(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "HEAD_SECONDS", WAIT)
    monkeypatch.setattr(server, "HEAD_SECONDS", WAIT)
    rig = Rig(tmp_path, ONE_ROUND).enrol()
    served, joined = rig.serve(), [rig.join(name) for name in "01"]
    with rig.puppet("2") as puppet:
        task, model = puppet.until_training()
        whole, own = wire.head_of(wire.Update(task.turn), len(model)) + model, puppet.credential
        huge = wire.head_of(wire.Update(task.turn), 1 << 40)
        assert post(rig, own, pickle.dumps(model)) == 400
        assert post(rig, own, whole[:9]) == post(rig, own, whole[:-1]) == 400
        assert post(rig, own, huge) == 400
        assert post(rig, own, huge, declared=len(huge) + (1 << 40)) == 413
        assert post(rig, own, wire.head_of(wire.Alive(), 5) + bytes(5)) == 400
        assert post(rig, os.urandom(32), whole[: -len(model)], declared=len(whole)) == 403
        with dial(rig) as garbled:
            garbled.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * 5000 + b"\r\n\r\n")
            assert b" 400 " in garbled.recv(100)
        with monkeypatch.context() as patch:
            patch.setattr(exchange, "HEAD_SECONDS", 0.2)
            assert post(rig, own, whole[:9], declared=len(whole)) == 408
        assert rig.log == []
        puppet.send(wire.Update(task.turn, weight=0.0), bytes(len(model)))
        puppet.decline_the_rest()
    rig.finish(served, joined)
    assert rig.log[0]["included"] == 3


@contextmanager
def listening(root):
    """A coordinator without a round, which ends with the block."""
    rig, over = Rig(root, CHECK_IN | {"deployment.idle_seconds": 1e4}), Event()
    served = rig.serve(observe=lambda _: over.wait(WAIT) and 1 / 0)
    yield rig
    over.set()
    assert isinstance(served.exception(WAIT), ZeroDivisionError)


def test_a_connection_that_stays_silent_or_never_ends_its_headers_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "HEAD_SECONDS", 0.5)
    with listening(tmp_path) as rig:
        for sent in (b"", b"POST /exchange HTTP/1.1\r\nHost"):
            with suppress(ConnectionError, ssl.SSLEOFError), dial(rig) as line:
                line.sendall(sent)
                assert line.recv(1) == b""


def test_a_coordinator_that_ends_hangs_up_on_a_client_in_its_handshake(tmp_path):
    gc.disable()  # Or a collection would close the connection by chance.
    try:
        with listening(tmp_path) as rig:
            line = socket.create_connection(("127.0.0.1", parse_address(rig.address).port), WAIT)
            assert rig.get("/health")[0] == 200  # So the earlier connection has been accepted.
        with line, suppress(ConnectionError):
            assert line.recv(1) == b""
    finally:
        gc.enable()


def test_an_upload_that_trickles_or_has_another_size_is_refused(tmp_path, monkeypatch):
    def impatient(self, *arguments, read=exchange.Exchange._read):
        own = copy.copy(self)
        own._idle = 0.2
        return read(own, *arguments)

    rig = Rig(tmp_path, ONE_ROUND, clients=2).enrol()
    served, other = rig.serve(), rig.join("0")
    with rig.puppet("1") as puppet:
        task, model = puppet.until_training()
        head = wire.head_of(wire.Update(task.turn), len(model))
        with monkeypatch.context() as patch:
            patch.setattr(exchange.Exchange, "_read", impatient)
            assert post(rig, puppet.credential, head + b"x", len(head) + len(model)) == 408
        with pytest.raises(hushfed.RunError, match="expects no Update of 64 bytes"):
            puppet.send(wire.Update(task.turn), model + bytes(4))
        puppet.decline_the_rest()
    rig.finish(served, [other])
    assert (rig.log[0]["participating"], rig.log[0]["included"]) == (2, 1)


def test_the_coordinator_bounds_whatever_a_client_sends(tmp_path):
    quiet = {"privacy.noise_multiplier": 1e-3, "training.lr": 0.0, "training.rounds": 2}
    scored = {"evaluation": {}, "data.holdout": 0.3, "data.holdout_by": "rows"}
    rig, models = Rig(tmp_path, CENTRAL | quiet | scored, clients=1).enrol(), []
    served = rig.serve()
    with rig.puppet("0") as puppet:
        for value in (1e30, np.nan):
            task, model = puppet.until_training()
            models.append(np.frombuffer(model, "<f4"))
            header = wire.Update(task.turn, weight=1e9, scores=(1e9, 1e9, 0.0))
            puppet.send(header, np.full(15, value, "<f4").tobytes())
        puppet.decline_the_rest()
    served.result(WAIT)
    assert np.linalg.norm(models[1] - models[0]) == pytest.approx(0.1, rel=0.02)
    assert np.linalg.norm(np.sort(weights(rig.out)) - np.sort(models[1])) < 0.002
    assert [line["included"] for line in rig.log] == [1, 1]
    assert rig.summary["client_quality"]["loss"] <= 4


def test_status_and_metrics_are_for_the_operator_alone(tmp_path):
    rig = Rig(tmp_path, CENTRAL | {"name": "<b>x</b>"}, clients=2)
    rig.enrol("0", segment="<script>north</script>").enrol("1")
    served, first = rig.serve(), rig.join("0")
    with rig.puppet("1") as puppet:
        puppet.send(wire.Decline(puppet.task()[0].turn))
        second = puppet.task()[0]
        assert rig.get("/health") == (200, '{"ok": true}')
        for path in ("/status", "/metrics"):
            for given in ("", f"Bearer {puppet.credential.hex()}", "Basic é", "Basic eDp5"):
                assert rig.get(path, given)[0] == 401
        password = base64.b64encode(f"me:{rig.token.split()[1]}".encode()).decode()
        page = rig.get("/status", f"Basic {password}")[1]
        assert "Round 1 of 3" in page and "at most ε = " in page and "rehearsal" in page
        assert "&lt;script&gt;north" in page and "<script>" not in page and "<b>" not in page
        assert (rig.metric("hushfed_round"), rig.metric("hushfed_updates_total")) == (1, 1)
        assert rig.metric('hushfed_clients{status="connected"}') == 2
        puppet.send(wire.Decline(second.turn))
        puppet.decline_the_rest()
    rig.finish(served, [first])


def test_an_answer_that_is_no_hushfed_message_is_named(tmp_path):
    rig = Rig(tmp_path, ONE_ROUND, clients=1).enrol()
    served = rig.serve()
    rig.enrol("lost", address=f"{rig.address}/wrong/path")
    assert "HTTP status 404" in refusal(rig.join("lost", tmp_path / "0.npz"))
    with closing(Registry(rig.out)) as registry:
        registry.remove("lost", "revoked")
    rig.finish(served, [rig.join("0")])
