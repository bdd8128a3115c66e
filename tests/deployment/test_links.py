"""Links that cut, swallow and stall, and clients that are slow, late or silent."""

import socket
from contextlib import closing, contextmanager, suppress
from threading import Event

import numpy as np
from deployment.rig import WAIT, Rig, in_thread, until, weights

from hushfed.deployment.client import participant
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import parse_address

WIDE = {"model.hidden": [4000], "training.rounds": 2, "training.lr": 0.01}
UPDATE = 4 * (8 * 4000 + 3)


@contextmanager
def relay(rig, passes):
    """A TCP relay to the coordinator. `passes(up, so_far)` says whether bytes go on, or cuts."""

    def pump(source, sink, up, carried):
        with suppress(OSError):
            while data := source.recv(8192):
                carried[0] += len(data) * up
                if not passes(up, carried[0]):
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept():
        while near := door.accept()[0]:
            far, carried = socket.create_connection(("127.0.0.1", port)), [0]
            in_thread(pump, near, far, True, carried), in_thread(pump, far, near, False, carried)

    port = parse_address(rig.address).port
    with closing(socket.create_server(("127.0.0.1", 0))) as door:
        in_thread(accept)
        yield f"127.0.0.1:{door.getsockname()[1]}"
        door.shutdown(socket.SHUT_RDWR)


def test_an_upload_that_is_cut_and_then_sent_twice_counts_once(tmp_path):
    rig, faults = Rig(tmp_path, WIDE).enrol("0", "1"), ["no acknowledgement", "cut"]

    def passes(up, carried):
        due = {
            "cut": up and carried > UPDATE / 2,
            "no acknowledgement": not up and carried > UPDATE,
        }
        return not (faults and due[faults[-1]] and faults.pop())

    def hold_back(line):
        until(lambda: not (faults and "sending" in line))

    served = rig.serve()
    with relay(rig, passes) as address:
        rig.enrol("2", address=address)
        # The round stays open for the second copy, since another client is still to answer.
        others = [rig.join(name, tell=hold_back) for name in "01"]
        rig.finish(served, [*others, rig.join("2")])
    assert [(line["included"], line["bytes_up"]) for line in rig.log] == [(3, 3 * UPDATE)] * 2
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=2e-6)


def test_rounds_go_on_through_a_partition_and_the_client_comes_back(tmp_path, clock):
    settings = {"deployment.idle_seconds": 1.0, "training.min_cohort": 2, "training.rounds": 4}
    rig, whole, cut = Rig(tmp_path, settings).enrol("0", "1"), Event(), Event()
    whole.set()

    def observe(now):
        if now.round == 1:
            whole.clear()
            cut.set()
        if now.round == 3:
            until(lambda: rig.metric('hushfed_clients{status="connected"}') == 3)

    served = rig.serve(observe=observe)
    with relay(rig, lambda *_: whole.wait()) as address:
        rig.enrol("2", address=address)
        joined = [rig.join(name) for name in rig.names]
        assert cut.wait(WAIT)
        clock.run_until(lambda: len(rig.log) == 3, lively="01")
        whole.set()
        until(lambda: all(one.done() for one in joined))
        clock.run_until(served.done)
        rig.finish(served, joined)
    assert [line["included"] for line in rig.log] == [3, 2, 2, 3]


def test_training_may_take_five_times_the_idle_timeout(tmp_path, monkeypatch, clock):
    def slowly(*arguments, train=participant.Participant._train):
        for _ in range(5 * 3 + 1):
            until(lambda: clock.tick(heard="0"))
        return train(*arguments)

    monkeypatch.setattr(participant.Participant, "_train", slowly)
    rig = Rig(tmp_path, {"deployment.idle_seconds": 1.0, "training.rounds": 1}, clients=1).enrol()
    served, joined = rig.serve(), rig.join("0")
    until(joined.done)
    clock.run_until(served.done)
    rig.finish(served, [joined])
    assert rig.log[0]["included"] == 1 and rig.log[0]["seconds"] >= 5


def test_a_round_closes_on_its_deadline_and_a_late_update_never_counts(tmp_path, clock):
    settings = {"training.rounds": 2, "training.min_cohort": 2, "deployment.round_seconds": 4.0}
    rig = Rig(tmp_path, settings).enrol()
    served, joined = rig.serve(), [rig.join(name) for name in "01"]
    with rig.puppet("2") as puppet:
        first, model = puppet.until_training()
        until(lambda: clock.awaited == {"2"})
        clock.now += 4.001
        until(lambda: rig.log)
        second, _ = puppet.until_training()
        assert (first.turn.round, second.turn.round) == (1, 2)
        huge = np.full(len(model) // 4, 1e6, "<f4").tobytes()
        puppet.send(wire.Update(first.turn), huge)
        puppet.send(wire.Decline(second.turn))
        puppet.decline_the_rest()
    rig.finish(served, joined)
    assert [(line["participating"], line["included"]) for line in rig.log] == [(3, 2)] * 2
    assert rig.log[0]["seconds"] >= 4 and abs(weights(rig.out)).max() < 10


def test_no_round_is_charged_while_too_few_clients_are_there(tmp_path):
    rig = Rig(tmp_path, {"training.min_cohort": 2}, clients=2).enrol()
    served, first = rig.serve(wait_for=1), rig.join("0")
    until(lambda: "Waiting for clients: 1 of 2" in rig.get("/status", rig.token)[1])
    assert rig.log == []
    rig.finish(served, [first, rig.join("1")])
    assert [line["aborted"] for line in rig.log] == [False] * 3


def test_no_round_is_charged_while_every_client_is_ineligible(tmp_path, clock):
    rig, on_mains = Rig(tmp_path, {"deployment.idle_seconds": 3.0}, clients=1).enrol(), Event()
    served, joined = rig.serve(), rig.join("0", eligible=on_mains.is_set)
    until(
        lambda: (
            rig.out.joinpath("rounds.jsonl").exists()
            and "0 of 1" in rig.get("/status", rig.token)[1]
        )
    )
    on_mains.set()
    rig.finish(served, [joined])
    assert [line["included"] for line in rig.log] == [1, 1, 1]


def test_a_client_may_declare_itself_ineligible(tmp_path):
    rig, now = Rig(tmp_path).enrol(), [0]
    served = rig.serve(observe=lambda progress: now.append(progress.round))
    on_battery = rig.join("2", eligible=lambda: now[-1] != 1)
    rig.finish(served, [rig.join("0"), rig.join("1"), on_battery])
    assert [line["participating"] for line in rig.log] == [3, 2, 3]
    assert on_battery.result(WAIT)["rounds"] == 2
