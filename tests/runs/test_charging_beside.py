"""A round trains while its charge and the last checkpoint are written."""

import signal
import threading
import time

import pytest
from runs.small_run import UNSEEDED, charges, train
from toys import round_log

from hushfed import RunError
from hushfed.privacy import mechanism
from hushfed.rounds.client import ClientSide
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.ledger import Charged, Ledger
from hushfed.simulation.fleet import SimulatedFleet
from hushfed.updates.clipping import Clipper


@pytest.fixture(params=["loop", "fused"])
def beside(request):
    """`fused` trains in a kernel where there is one."""
    return UNSEEDED | {"run.threads": 2, "training.sampling": "all", "run.engine": request.param}


@pytest.fixture
def slow_ledger(monkeypatch):
    """Each charge is held back until the round has trained, or has failed to."""

    def call(before_writing=lambda: None, training=ClientSide.partial_sum):
        append, trained, events = Ledger._write, threading.Event(), []

        def appending(ledger, entry):
            if isinstance(entry, Charged):
                assert trained.wait(60)
                time.sleep(0.05)
                before_writing()
            append(ledger, entry)
            events.extend(["charge"] * isinstance(entry, Charged))

        def noting(*arguments):
            trained.set()
            return training(*arguments)

        add_noise = mechanism.add_noise
        monkeypatch.setattr(Ledger, "_write", appending)
        monkeypatch.setattr(ClientSide, "partial_sum", noting)
        monkeypatch.setattr(
            mechanism, "add_noise", lambda *a: events.append("noise") or add_noise(*a)
        )
        return events

    return call


def raising(error):
    def call(*_):
        raise error

    return call


def test_each_release_waits_for_its_charge(slow_ledger, beside, tmp_path):
    events = slow_ledger()
    train(tmp_path, beside)
    assert events == ["charge", "noise"] * 3


def test_the_charge_is_written_while_the_round_trains(beside, tmp_path, monkeypatch):
    append, partial_sum, written = Ledger._write, Clipper.partial_sum, threading.Semaphore(0)

    def appending(ledger, entry):
        append(ledger, entry)
        if isinstance(entry, Charged):
            written.release()

    def outlasting_the_charge(*arguments):
        found = partial_sum(*arguments)
        assert written.acquire(timeout=60)
        return found

    monkeypatch.setattr(Ledger, "_write", appending)
    monkeypatch.setattr(Clipper, "partial_sum", outlasting_the_charge)
    monkeypatch.setattr(SimulatedFleet, "blocks", lambda _, members, length: [members])
    assert train(tmp_path, beside)["privacy"]["charges"] == 3


def test_a_round_that_nobody_trains_in_is_charged(beside, tmp_path):
    train(tmp_path, beside | {"population.dropout": 0.99, "seed": 0})
    assert [line["completing"] for line in round_log(tmp_path)] == [0] * 3
    assert charges(tmp_path) == 3


def test_a_charge_that_fails_releases_nothing(slow_ledger, beside, tmp_path):
    events = slow_ledger(raising(RunError("The disk is full.")))
    with pytest.raises(RunError, match="full"):
        train(tmp_path, beside)
    assert events == []


def test_an_error_in_training_gets_out_only_after_the_charge(slow_ledger, beside, tmp_path):
    slow_ledger(training=raising(ZeroDivisionError()))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, beside)
    assert charges(tmp_path) == 1


def test_a_second_ctrl_c_lets_the_charge_end(slow_ledger, beside, tmp_path, request):
    handled, main = threading.Semaphore(0), threading.main_thread().ident
    before = signal.signal(signal.SIGUSR1, lambda *_: None)  # It only wakes the main thread.
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))

    def watch_signals(_):
        handle = signal.getsignal(signal.SIGINT)

        def handling(*arguments):
            try:
                handle(*arguments)
            finally:
                handled.release()

        signal.signal(signal.SIGINT, handling)  # The run puts the first handler back.

    def interrupt_twice():
        """Two signals that are pending together count as one."""
        for _ in range(2):
            signal.pthread_kill(main, signal.SIGINT)
            while not handled.acquire(timeout=0.05):  # It may come just before a wait begins.
                signal.pthread_kill(main, signal.SIGUSR1)

    events = slow_ledger(interrupt_twice)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, beside, observe=watch_signals)
    assert (events, charges(tmp_path)) == (["charge"], 1)


def saved_round(folder):
    return read_checkpoint(folder / "checkpoint.safetensors")[0].round


def test_a_round_is_saved_while_the_next_one_trains(beside, tmp_path):
    saved = []
    train(tmp_path, beside, observe=lambda _: saved.append(saved_round(tmp_path)))
    assert len(saved) == 4 and all(found >= number - 1 for number, found in enumerate(saved))


def test_a_round_that_has_ended_is_saved_though_an_error_follows(beside, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, beside, observe=lambda progress: 1 / (2 - progress.round))
    assert (saved_round(tmp_path), charges(tmp_path)) == (2, 2)
