"""Check-in rounds on the simulated clock: who turns up, and who takes the places.

No unit's rows decide who gets a place, or when. So training takes no time on this clock, and a unit
with too few rows, or with too many to train on by the deadline, keeps its place and sends zeros.
"""

from dataclasses import dataclass
from itertools import count

import numpy as np

from hushfed.data.clients import Array, Indices
from hushfed.errors import SpecError
from hushfed.privacy.sampling import Turns
from hushfed.randomness import Randomness, client_words, unit_interval
from hushfed.runs.checkpoint import Arrays
from hushfed.simulation.population.devices import PERFECT, Devices, Figures
from hushfed.simulation.population.totals import Plain
from hushfed.simulation.population.turnout import (
    DONE,
    DOWNLOAD,
    LOSSES,
    TRAINING,
    UPLOAD,
    Clock,
    Modelled,
    Turnout,
    energy,
)
from hushfed.spec.schema import Population

MOST_IN_VAIN = (
    1_000  # Times in a row that a round's open places are given out and none is answered.
)
NEVER = 1e12  # Simulated seconds.


@dataclass(frozen=True, kw_only=True)
class _Places:
    """Those that were given out together. Each array has a column a place."""

    units: Indices
    done: Array  # The share of each stage.
    late: Array
    overran: Array
    watt_hours: Array
    battery_shares: Array
    end: float  # When the last was answered, or lapsed.

    @property
    def answered(self) -> Indices:
        return np.asarray(self.units[self.done[UPLOAD] == 1])


class Arrivals:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._spec = clock, clock.spec
        units = len(clock.sizes) if clock.spec.checks_in else 0
        self._joined, self._last_round = np.zeros(units, np.int64), np.zeros(units, np.int64)

    def fill(self, number: int, now: float) -> Turnout:
        """The round that opens at `now`, up to its last answer.

        A place counts as its unit's turn even if it lapses, and the unit may try again.
        """
        places = self._spec.training.cohort or 0
        free = np.flatnonzero(Turns.of(self._spec).allow(self._joined, self._last_round, number))
        given: list[_Places] = []
        missing, in_vain = places, 0
        for attempt in count():
            purpose = f"arrivals/{attempt}" if attempt else "arrivals"
            units, times = self._first(
                free, missing, given[-1].end if given else now, purpose, number
            )
            if len(units) < missing:
                raise self._too_few(number, places - missing + len(units), len(free) - len(units))
            given.append(self._served(units, times, purpose, number))
            answered = given[-1].answered
            free, missing = free[~np.isin(free, answered)], missing - len(answered)
            if not missing:
                break
            if (in_vain := 0 if len(answered) else in_vain + 1) == MOST_IN_VAIN:
                raise SpecError(
                    f"Round {number} does not fill: its last {missing:,} places were given out "
                    f"{MOST_IN_VAIN:,} times and never answered. Raise population.deadline, or "
                    "lower the dropouts under [population] or training.cohort."
                )
        turnout = self._turnout(given, now)
        self._joined[turnout.participating] += 1  # Once, however often it is listed.
        self._last_round[turnout.participating] = number
        return turnout

    def figures(self) -> Plain | None:
        """How evenly the turns fell. None where there were no check-in rounds."""
        if not (total := int(self._joined.sum())):
            return None
        turns = np.sort(self._joined)
        tenth = -(-len(turns) // 10)
        return {
            "units": len(turns),
            "never": int(np.count_nonzero(turns == 0)),
            "most": int(turns[-1]),
            "mean": total / len(turns),
            "busiest_tenth": int(turns[-tenth:].sum()) / total,
        }

    def kept(self) -> Arrays:
        return {"joined": self._joined.copy(), "last_round": self._last_round.copy()}

    def restore(self, kept: Arrays) -> None:
        if "joined" in kept:
            self._joined, self._last_round = kept["joined"].copy(), kept["last_round"].copy()

    def _first(
        self, units: Indices, wanted: int, now: float, purpose: str, number: int
    ) -> tuple[Indices, Array]:
        """The first of these to turn up, and when. They are fewer if the others never do."""
        words = client_words(Randomness(self._spec.seed).key(purpose, number), units)
        times = np.full(len(units), now)
        if devices := self._clock.devices:
            patience = -np.log(unit_interval(~words))
            times = waking_times(devices, self._spec.population, units, patience, now, wanted)
        awake = np.flatnonzero(np.isfinite(times))
        first = awake[np.lexsort((words[awake], times[awake]))[:wanted]]
        return units[first], times[first]

    def _served(self, units: Indices, times: Array, purpose: str, number: int) -> _Places:
        clock, deadline = self._clock, self._spec.population.deadline
        figures: Figures = {name: np.full(len(units), value) for name, value in PERFECT.items()}
        if clock.devices:
            figures, _ = clock.devices.each_at(units, times.astype(np.int64))
        words = client_words(Randomness(self._spec.seed).key(f"{purpose}/dropout", number), units)
        silent = unit_interval(words) <= self._spec.population.expected_dropout
        staying = clock.staying(silent, figures, clock.draws(f"{purpose}/devices", number, units))

        needed = clock.seconds_needed(units, figures)
        training, needed[TRAINING] = needed[TRAINING].copy(), 0
        training[clock.unit_counts[units] < self._spec.training.min_examples] = 0
        done, late, _ = clock.closed(needed, staying)
        spent = needed * done
        held = np.where(done[UPLOAD] == 1, spent.sum(0), deadline or spent.sum(0))
        room = np.maximum((deadline or np.inf) - needed.sum(0), 0)
        spent[TRAINING] = np.minimum(training, room) * done[TRAINING]
        watt_hours = energy(figures, spent)
        return _Places(
            units=units,
            done=done,
            late=late,
            overran=(training > room * (1 + 1e-12)) & (done[UPLOAD] == 1),
            watt_hours=watt_hours,
            battery_shares=watt_hours / figures["battery_wh"],
            end=float((times + held).max()),
        )

    def _turnout(self, given: list[_Places], opened: float) -> Turnout:
        order = np.argsort(np.concatenate([places.units for places in given]), kind="stable")

        def of_all(name: str) -> Array:
            return np.concatenate([getattr(places, name) for places in given], -1)[..., order]

        units, done, late, overran = map(of_all, ("units", "done", "late", "overran"))
        reached = (done == 1).sum(0)
        short = self._clock.unit_counts[units] < self._spec.training.min_examples
        losses = [0, 0, *np.bincount(reached[~late], minlength=DONE)[:DONE], late.sum()]
        modelled = Modelled(
            seconds=given[-1].end - opened,
            losses=dict(zip(LOSSES, map(int, losses), strict=True)),
            watt_hours=of_all("watt_hours"),
            battery_shares=of_all("battery_shares"),
            miss_unmasking=np.zeros(len(units), bool),
        )
        return Turnout(
            participating=units,
            reached=reached,
            downloads=float(done[DOWNLOAD].sum()),
            uploads=float(done[UPLOAD].sum()),
            modelled=modelled if self._clock.devices else None,
            idle=units[(short | overran) & (reached == DONE)],
            overran=int(overran.sum()),
        )

    def _too_few(self, number: int, found: int, asleep: int) -> SpecError:
        turns = Turns.of(self._spec)
        spent = int(np.count_nonzero(self._joined >= turns.most))
        resting = (
            int(np.count_nonzero(~turns.allow(self._joined, self._last_round, number))) - spent
        )
        causes = (
            (asleep, "are never awake and eligible", "check the devices under [population]"),
            (spent, "have used all their turns", "raise training.max_participations"),
            (resting, "took part too recently", "lower privacy.min_separation"),
        )
        return SpecError(
            f"Round {number} can never fill: it has {self._spec.training.cohort:,} places, and "
            f"{found:,} of the {len(self._joined):,} units can take one"
            + "".join(f"; {units:,} {cause}" for units, cause, _ in causes if units)
            + ". Lower training.cohort"
            + "".join(f", or {fix}" for units, _, fix in causes if units)
            + "."
        )


def waking_times(
    devices: Devices, options: Population, units: Indices, patience: Array, now: float, wanted: int
) -> Array:
    """When each unit first turns up. It may be infinite for any but the `wanted` earliest.

    A unit turns up within one `interval` with the chance that it is online and eligible. That is a
    rate which changes with its figures, and the unit comes once that adds up to its `patience`,
    an exponential draw.
    """

    def walk(who: Indices, start: Array, left: Array, periods: int) -> Array:
        """Fills `times` in, and gives the patience that is left."""
        at, end, left = start.copy(), start + periods * devices.period, left.copy()
        active = np.arange(len(who))
        while len(active):
            began = at[active]
            figures, changes = devices.each_at(units[who[active]], began.astype(np.int64))
            at[active] = np.minimum(changes, end[active])
            with np.errstate(divide="ignore"):
                rate = np.abs(np.log1p(-_readiness(figures, options))) / options.least_interval
            passed = rate * (at[active] - began)
            comes = (passed >= left[active]) & (rate > 0)
            times[who[active[comes]]] = began[comes] + left[active[comes]] / rate[comes]
            left[active] -= passed
            enough = np.partition(times, wanted - 1)[wanted - 1] if wanted <= len(times) else np.inf
            active = active[~comes & (at[active] < end[active]) & (at[active] <= enough)]
        return left

    times = np.full(len(units), np.inf)
    left = walk(np.arange(len(units)), np.full(len(units), now), patience, 1)
    if np.count_nonzero(np.isfinite(times)) < wanted:  # All periods are alike, so whole ones pass.
        rare = np.flatnonzero(np.isinf(times) & (left < patience))
        periods, left = np.divmod(left[rare], (patience - left)[rare])
        soon = now + periods * devices.period < NEVER
        walk(rare[soon], now + (1 + periods[soon]) * devices.period, left[soon], 2)
    return times


def _readiness(figures: Figures, options: Population) -> Array:
    """The chance that each device is online and eligible."""
    chance = np.prod(
        [figures[name] for name in sorted({"availability", *(options.require or ())})], 0
    )
    least, lowest, top = options.min_battery or 0, figures["battery"], figures["battery_top"]
    above = np.divide(top - least, top - lowest, out=1.0 * (lowest >= least), where=top > lowest)
    return np.asarray(chance * above.clip(0, 1))
