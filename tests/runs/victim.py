"""Real processes that are killed, signalled or stripped of rights. They fork from a warm one."""

import hashlib
import itertools
import multiprocessing
import os
import signal
import sqlite3
import sys

from runs.small_run import train

import hushfed
from hushfed.privacy import mechanism
from hushfed.runs.population import BudgetSpentError, Population

WRITES = ("BEGIN", "COMMIT", "INSERT", "PRAGMA journal_mode")
WARM = ["hushfed.simulation.api", "dp_accounting", "prv_accountant", "torch.fx", "torch._dynamo"]
WARM += ["hushfed.runs.verification", "hushfed.cli", "pytest"]


def exit_code(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(WARM)
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def noting_releases(record, then=lambda: None):
    """An `add_noise` that adds a line to the file `record` for each release."""
    add_noise = mechanism.add_noise

    def noting(*arguments):
        noised = add_noise(*arguments)
        with record.open("a") as file:
            print(hashlib.sha256(noised.numpy().tobytes()).hexdigest(), file=file)
        then()
        return noised

    return noting


def die_at_write(fatal, out, settings, record):
    """Before each write to the ledger, after each release, and around each file's rename."""
    moments, connect, replace = itertools.count(), sqlite3.connect, os.replace

    def moment(*_):
        if next(moments) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def connecting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(lambda text: text.startswith(WRITES) and moment())
        return connection

    def replacing(*arguments, **options):
        moment()
        replace(*arguments, **options)
        moment()

    sqlite3.connect, os.replace = connecting, replacing
    mechanism.add_noise = noting_releases(record, moment)
    train(out, settings)


def signal_in_round(number, signals, out, settings):
    """The signals arrive between the round's charge and its release."""
    rounds, add_noise = itertools.count(1), mechanism.add_noise

    def signalling(*arguments):
        for sent in signals if next(rounds) == number else ():
            signal.raise_signal(sent)
        return add_noise(*arguments)

    mechanism.add_noise = signalling
    try:
        train(out, settings, resume=True)
    except KeyboardInterrupt:
        sys.exit(130)


def die_before_closing(out):
    from hushfed.runs.ledger import Ledger

    Ledger.close = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    train(out)


def verify_without_rights(original, read_only):
    hushfed.verify(original)  # Imports all that it needs while it still may.
    if os.getuid() == 0:
        os.setuid(65534)
    assert not os.access(read_only, os.W_OK)
    assert hushfed.verify(read_only).problems == []


def expect_a_lock(out):
    for attempt in (lambda: train(out, resume=True), lambda: hushfed.verify(out)):
        try:
            attempt()
        except hushfed.InputError as error:
            assert "Another process is running" in str(error)
        else:
            sys.exit("The ledger was not locked.")


def side_by_side(function, each):
    """The exit codes of processes that are given one barrier and their own arguments."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(WARM)
    barrier = context.Barrier(len(each))
    processes = [context.Process(target=function, args=(barrier, *own)) for own in each]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def race_for_the_budget(barrier, out, settings):
    """Every process has seen the whole budget free before any of them writes."""
    append, calls = Population.append, itertools.count()

    def appending(*arguments):
        if not next(calls):
            barrier.wait(100)
        return append(*arguments)

    Population.append = appending
    try:
        train(out, settings)
    except BudgetSpentError:
        sys.exit(2)
