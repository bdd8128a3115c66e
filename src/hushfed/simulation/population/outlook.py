"""A population before any training: its clock, its notes, and what `plan` expects of it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_key

from hushfed.coordination.setup import LocalSetup
from hushfed.randomness import Randomness
from hushfed.rounds.secure_sum import secure_figures
from hushfed.simulation.notes import client_traffic
from hushfed.simulation.population.arrivals import Arrivals
from hushfed.simulation.population.devices import load_devices
from hushfed.simulation.population.figures import bias_notes, clock_figures
from hushfed.simulation.population.segments import small_segments, with_dealt_segments
from hushfed.simulation.population.totals import Plain, Totals
from hushfed.simulation.population.turnout import Clock
from hushfed.spec.sections.population import RATES

MOST_ROUNDS = 2_000
MOST_INVITATIONS = 5_000_000


def populated(setup: LocalSetup) -> tuple[LocalSetup, Clock]:
    """With any made-up segments. It refuses a trace or a segment that does not fit the data."""
    spec = setup.plan.spec
    dataset = with_dealt_segments(spec, setup.dataset)
    up, down = client_traffic(setup)
    if secure := secure_figures(setup.plan, setup.answer_length):
        down, up = down + (secure.client_bytes_down or 0), secure.client_bytes_up or 0
    devices = load_devices(spec, dataset)
    clock = Clock(spec, dataset.clients.sizes, dataset.unit_counts, devices, down, up)
    return replace(setup, dataset=dataset), clock


def fingerprint_of(setup: LocalSetup, clock: Clock) -> int:
    """Of the clients' rows and any trace, as a checkpoint has it."""
    rows, trace = setup.dataset.clients.fingerprint(), clock.devices and clock.devices.trace
    return trace.fingerprint(rows) if trace else rows


def device_notes(clock: Clock) -> Iterator[str]:
    population, trace = clock.spec.population, clock.devices and clock.devices.trace
    if trace and (missing := len(clock.sizes) - trace.traced):
        yield (
            f"{missing:,} of the {len(clock.sizes):,} clients are not in population.trace, and "
            "take their figures from [population.devices]."
        )

    def known(*keys: str) -> bool:
        return bool(population.stated(*keys) or (trace and trace.figures.keys() & keys))

    if population.deadline and not (known(*RATES) or clock.spec.checks_in):
        yield "population.deadline cuts nobody, since no device has a speed or a bandwidth."
    if population.min_battery and not known("battery"):
        yield "population.min_battery has no effect, since no device has a battery level."
    for condition in ("charging", "unmetered"):
        if (required := condition in (population.require or ())) != known(condition):
            lacking = "the devices' figures" if required else "population.require"
            yield f"{condition!r} has no effect, since it is not in {lacking}."


def outlook(setup: LocalSetup, rounds: int) -> tuple[Plain | None, list[str]]:
    """The clock run without training, as a summary's `population` has it, and its notes.

    A long run is judged by its first rounds.
    """
    return clock_outlook(*populated(setup), rounds)


def clock_outlook(setup: LocalSetup, clock: Clock, rounds: int) -> tuple[Plain | None, list[str]]:
    """It refuses check-in rounds that the population cannot fill."""
    if clock.devices is None and not clock.spec.checks_in:
        return None, list(device_notes(clock))
    spec, totals, now = clock.spec, Totals.empty(setup.dataset.segments), clock.start
    clock = replace(clock, spec=replace_key(spec, seed=spec.setup_seed))
    log, downloads, uploads, arrivals = [], 0.0, 0.0, Arrivals(clock)
    invitations = np.zeros(len(clock.sizes), np.int32)
    cohort = setup.plan.mechanism.at_charge(rounds).sampler.cohort
    most = max(1, MOST_INVITATIONS // (len(clock.sizes) if spec.checks_in else cohort))
    for number in range(1, min(rounds, MOST_ROUNDS, most) + 1):
        if spec.checks_in:
            turnout = arrivals.fill(number, now)
            invited = turnout.participating
        else:
            stream = Randomness(spec.setup_seed).stream("cohort", number)
            invited = setup.plan.mechanism.at_charge(number).sampler.draw(len(clock.sizes), stream)
            invited = invited[invitations[invited] < (spec.training.max_participations or rounds)]
            invitations[invited] += 1
            turnout = clock.turnout(number, invited, now)
        aborted = len(turnout.completing) < spec.training.min_cohort
        included = invited[:0] if aborted else turnout.answering
        totals = totals.after(invited, turnout, included, np.empty(0), None)
        log.append(turnout.details(now))
        now = clock.after(now, turnout)
        downloads, uploads = downloads + turnout.downloads, uploads + turnout.uploads
    merged = small_segments(spec, setup.dataset)
    figures = totals.merged(merged).figures(clock.sizes, clips=False) | {
        "clock": clock_figures(log),
        "turns": arrivals.figures(),
        "rounds": len(log),
        "bytes_down": round(downloads * clock.down),
        "bytes_up": round(uploads * clock.up),
    }
    return figures, [*device_notes(clock), *bias_notes(figures)]
