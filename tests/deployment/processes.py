"""The command line in real processes, which may kill themselves. They fork from a warm one."""

import multiprocessing
import os
import signal
import sqlite3
from contextlib import contextmanager
from pathlib import Path

import torch
from deployment.rig import until
from runs import victim

from hushfed.cli import run
from hushfed.deployment.client import link, trainer, visit
from hushfed.deployment.coordinator import api, exchange, fleet, hub, places
from hushfed.deployment.helper.link import HelperLink
from hushfed.deployment.protocol import wire
from hushfed.privacy import mechanism
from hushfed.runs.folder import digest

WARM = [
    *victim.WARM,
    "hushfed.deployment.coordinator.api",
    "hushfed.deployment.client.api",
    "hushfed.deployment.helper.server",
]
WARM += ["hushfed.cli.progress", "hushfed.cli.lines", "typer._adapters"]


def start(*arguments, fatal=None, releases=None):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(WARM)
    process = context.Process(target=_command, args=(arguments, fatal, releases), daemon=True)
    process.start()
    return process


def status(process):
    process.join(180)
    process.kill()
    return process.exitcode


@contextmanager
def helping(rig):
    rig.helper = rig.root / "helper"
    process = start("helper", rig.helper, "--port", 0)
    try:
        until((rig.helper / "helper.json").exists)
        yield
    finally:
        process.kill()


def _command(arguments, fatal, releases):
    torch.set_num_threads(1)
    api.write_report, visit.slot_for = lambda _: None, lambda seconds: seconds
    if isinstance(fatal, Path):
        _plant_writes(lambda moment: _passing(moment, fatal))
        _note_releases(releases)
    elif releases:
        mechanism.add_noise = victim.noting_releases(releases, lambda: _passing("noised", fatal))
    _plant(lambda moment: _passing(moment, fatal))
    raise SystemExit(run([str(argument) for argument in arguments]))


def _passing(moment, fatal):
    """`fatal` is a moment, or a file of those that have been fatal once, and are no more."""
    if isinstance(fatal, Path) and moment and "None" not in moment:
        if moment in fatal.read_text().splitlines():
            return
        with fatal.open("a") as file:
            print(fatal := moment, file=file)
    if moment == fatal:
        os.kill(os.getpid(), signal.SIGKILL)


def _plant_writes(passing):
    """Before each write to a database and its commit, and before each acknowledgement."""
    connect, send = sqlite3.connect, exchange.Exchange._send

    def connecting(*arguments, **options):
        connection, last = connect(*arguments, **options), []

        def trace(statement):
            if statement.startswith(("INSERT", "REPLACE", "DELETE", "UPDATE")):
                last[:] = [" ".join(statement.split()[:3])]
                passing(last[0])
            elif statement == "COMMIT" and last:
                passing(f"COMMIT of {last.pop()}")

        connection.set_trace_callback(trace)
        return connection

    def sending(self, request, message, *rest, **options):
        if isinstance(message, wire.Place) or getattr(message, "reason", "") == "counted":
            passing(f"before sending {type(message).__name__}")
        return send(self, request, message, *rest, **options)

    sqlite3.connect, exchange.Exchange._send = connecting, sending


def _note_releases(record):
    """A line for each model that clients can get, and for each answer of the helper."""
    show, ask = places.Places.show, HelperLink.ask

    def note(*line):
        with record.open("a") as file:
            print(*line, file=file)

    def showing(self, now):
        if now:
            note("model", now.place.round, digest(now.payload))
        show(self, now)

    def asking(self, batch):
        note("masks", batch.round.number, digest((reply := ask(self, batch)).total))
        return reply

    places.Places.show, HelperLink.ask = showing, asking


def _plant(passing):
    def around(owner, name, moment):
        real = getattr(owner, name)

        def marked(*arguments, **options):
            passing(f"before {moment(*arguments)}")
            result = real(*arguments, **options)
            passing(f"after {moment(*arguments)}")
            return result

        setattr(owner, name, marked)

    def asking(self, step, ask=hub.Hub.ask):
        for answer in ask(self, step):
            passing(f"in step {step.turn.step}")
            yield answer

    def sent(_, message, *__):
        if isinstance(message, wire.Answer):
            return "sending the answer"
        answers = isinstance(message, wire.Reply) and message.turn.round != wire.LAST
        return f"answer {message.turn.step}" if answers else None

    hub.Hub.ask = asking
    around(fleet.RemoteFleet, "call", lambda *_: "the call")
    around(fleet.RemoteCall, "close", lambda *_: "the close")
    around(fleet.RemoteFleet, "dismiss", lambda *_: "the goodbye")
    around(os, "replace", lambda _, target: f"saving {Path(target).name}")
    around(link.Link, "send", sent)
    around(trainer.LocalTrainer, "uploads", lambda *_: "training")
