"""The command line in real processes, which may kill themselves. They fork from a warm one."""

import multiprocessing
import os
import signal
from pathlib import Path

import torch
from runs import victim

from hushfed.cli import run
from hushfed.deployment.client import link, trainer
from hushfed.deployment.coordinator import api, fleet, hub
from hushfed.deployment.protocol import wire
from hushfed.privacy import mechanism

WARM = [
    *victim.WARM,
    "hushfed.deployment.coordinator.api",
    "hushfed.deployment.client.api",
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


def _command(arguments, fatal, releases):
    torch.set_num_threads(1)
    api.write_report = lambda _: None
    if releases:
        mechanism.add_noise = victim.noting_releases(releases, lambda: _passing("noised", fatal))
    _plant(lambda moment: _passing(moment, fatal))
    raise SystemExit(run([str(argument) for argument in arguments]))


def _passing(moment, fatal):
    if moment == fatal:
        os.kill(os.getpid(), signal.SIGKILL)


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
        answers = isinstance(message, wire.Reply) and message.turn.round != wire.LAST
        return f"answer {message.turn.step}" if answers else None

    hub.Hub.ask = asking
    around(fleet.RemoteFleet, "call", lambda *_: "the call")
    around(fleet.RemoteCall, "close", lambda *_: "the close")
    around(fleet.RemoteFleet, "dismiss", lambda *_: "the goodbye")
    around(os, "replace", lambda _, target: f"saving {Path(target).name}")
    around(link.Link, "send", sent)
    around(trainer.LocalTrainer, "uploads", lambda *_: "training")
