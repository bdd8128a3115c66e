"""One round on the simulated clock: who takes part, how far each gets, and what that costs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hushfed.data.clients import Array, Indices
from hushfed.randomness import Randomness, client_words, unit_interval
from hushfed.simulation.population.devices import Devices, Figures
from hushfed.spec.schema import Spec
from hushfed.spec.sections.population import DROPOUTS, RATES

DOWNLOAD, TRAINING, UPLOAD, DONE = range(4)
LEFT = ("left_download", "left_training", "left_upload")
LOSSES = ("unavailable", "ineligible", *LEFT, "late")
DRAWS = ("availability", "charging", "unmetered", "battery", *DROPOUTS)


@dataclass(frozen=True, kw_only=True)
class Modelled:
    seconds: float
    losses: dict[str, int]  # Each invited client that did not complete, under its first cause.
    watt_hours: Array  # For each participating client.
    battery_shares: Array
    miss_unmasking: Array


@dataclass(frozen=True, kw_only=True)
class Turnout:
    participating: Indices
    reached: Array  # For each of them: the stage in which it left or was cut off, or DONE.
    downloads: float  # One that was broken off counts in part.
    uploads: float
    modelled: Modelled | None = None

    @cached_property
    def completing(self) -> Indices:
        return np.asarray(self.participating[self.reached == DONE])

    def details(self, began: float) -> dict[str, float]:
        """For the round's line in the log."""
        if (modelled := self.modelled) is None:
            return {}
        return {"hour": began / 3600, "round_seconds": modelled.seconds, **modelled.losses}


@dataclass(frozen=True)
class Clock:
    """A client's draws depend on the round and on that client alone."""

    spec: Spec
    sizes: Indices
    unit_counts: Indices
    devices: Devices | None
    down: int  # One client's bytes in a round.
    up: int

    def turnout(self, number: int, invited: Indices, now: float) -> Turnout:
        """`now` is in simulated seconds."""
        enough = self.unit_counts[invited] >= self.spec.training.min_examples
        if self.devices is None:
            silent = self._silent(number, participating := invited[enough])
            return Turnout(
                participating=participating,
                reached=np.where(silent, UPLOAD, DONE),
                downloads=len(participating),
                uploads=int(np.count_nonzero(~silent)),
            )
        figures, draws = self.devices.at(invited, now), self._draws(number, invited)
        online = draws["availability"] <= figures["availability"]
        takes_part = online & enough & self._eligible(figures, draws)
        participating = invited[takes_part]

        def by_stage(values: Figures, names: tuple[str, ...]) -> Array:
            return np.array([values[name][takes_part] for name in names])

        # Each of these has a line a stage, and a column a participating client.
        work = np.empty((3, len(participating)))
        work[DOWNLOAD], work[UPLOAD] = self.down * 8e-6, self.up * 8e-6
        work[TRAINING] = self.sizes[participating] * self.spec.training.local_epochs
        needed = work / by_stage(figures, RATES)
        leaves = by_stage(draws, DROPOUTS) <= by_stage(figures, DROPOUTS)
        done = np.where(leaves[:DONE], 0.5, 1.0)
        done[UPLOAD, self._silent(number, participating)] = 0
        done[1:] *= np.minimum.accumulate(done[:-1]) == 1
        done, late, seconds = self._closed(needed, done)

        reached, spent = (done == 1).sum(0), needed * done
        watts = by_stage(figures, ("radio_watts", "compute_watts", "radio_watts"))
        watt_hours = (watts * spent).sum(0) / 3600
        left = np.bincount(reached[~late], minlength=DONE)[:DONE]
        losses = [(~online).sum(), online.sum() - len(participating), *left, late.sum()]
        return Turnout(
            participating=participating,
            reached=reached,
            downloads=float(done[DOWNLOAD].sum()),
            uploads=float(done[UPLOAD].sum()),
            modelled=Modelled(
                seconds=seconds,
                losses=dict(zip(LOSSES, map(int, losses), strict=True)),
                watt_hours=watt_hours,
                battery_shares=watt_hours / figures["battery_wh"][takes_part],
                miss_unmasking=leaves[DONE],
            ),
        )

    @property
    def start(self) -> float:
        return 3600 * (self.spec.population.start_hour or 0.0)

    def after(self, now: float, turnout: Turnout) -> float:
        """When the next round starts."""
        seconds = turnout.modelled.seconds if turnout.modelled else 0.0
        return now + max(seconds, self.spec.population.least_interval)

    def _closed(self, needed: Array, done: Array) -> tuple[Array, Array, float]:
        """The share of each stage that is done when the round closes, who is late, and when."""
        deadline, ends = self.spec.population.deadline, np.cumsum(needed * done, 0)
        last = float(ends[UPLOAD].max(initial=0))
        if deadline is None:
            return done, np.zeros(done.shape[1], bool), last
        over = ends > deadline * (1 + 1e-12)  # To finish on the dot is on time, however it rounds.
        if over.any():
            remaining = (deadline - ends + needed * done).clip(min=0)
            done = np.divide(remaining, needed, out=done * ~over, where=over & (needed > 0))
        # The coordinator cannot tell who has left, so it waits for them too.
        return done, over[UPLOAD], min(last, deadline) if (done == 1).all() else deadline

    def _eligible(self, figures: Figures, draws: Figures) -> Array:
        population, lowest = self.spec.population, figures["battery"]
        level = lowest + draws["battery"] * (figures["battery_top"] - lowest)
        eligible: Array = level >= (population.min_battery or 0)
        for condition in population.require or ():
            eligible &= draws[condition] <= figures[condition]
        return eligible

    def _draws(self, number: int, clients: Indices) -> Figures:
        counters = clients * len(DRAWS) + np.arange(len(DRAWS))[:, None]
        words = client_words(Randomness(self.spec.seed).key("devices", number), counters.ravel())
        return dict(zip(DRAWS, unit_interval(words).reshape(counters.shape), strict=True))

    def _silent(self, number: int, clients: Indices) -> Array:
        """Those whom population.dropout takes. They train, and never begin to upload."""
        if not (dropout := self.spec.population.dropout):
            return np.zeros(len(clients), bool)
        key = Randomness(self.spec.seed).key("dropout", number)
        return unit_interval(client_words(key, clients)) <= dropout
