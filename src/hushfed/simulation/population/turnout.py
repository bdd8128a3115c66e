"""One round on the simulated clock: who takes part, how far each gets, and what that costs."""

from dataclasses import dataclass, field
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
    idle: Indices = field(default_factory=lambda: np.arange(0))  # They complete by sending zeros.
    overran: int = 0  # Those of them whose training would not have ended by the deadline.

    @cached_property
    def completing(self) -> Indices:
        return np.asarray(self.participating[self.reached == DONE])

    @cached_property
    def answering(self) -> Indices:
        """Those who complete with an answer of their own."""
        return np.setdiff1d(self.completing, self.idle) if len(self.idle) else self.completing

    def details(self, began: float) -> dict[str, float]:
        """For the round's line in the log."""
        if (modelled := self.modelled) is None:
            return {}
        times = {"hour": began / 3600, "round_seconds": modelled.seconds}
        return times | modelled.losses | ({"overran": self.overran} if self.overran else {})


def energy(figures: Figures, seconds: Array) -> Array:
    """Each client's watt-hours, from the seconds that it spent on each stage."""
    watts = [figures[name] for name in ("radio_watts", "compute_watts", "radio_watts")]
    return np.asarray((seconds * watts).sum(0) / 3600)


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
        figures, draws = self.devices.at(invited, now), self.draws("devices", number, invited)
        online = draws["availability"] <= figures["availability"]
        takes_part = online & enough & self._eligible(figures, draws)
        participating = invited[takes_part]

        figures, draws = ({n: v[takes_part] for n, v in each.items()} for each in (figures, draws))
        needed = self.seconds_needed(participating, figures)
        done, late, seconds = self.closed(
            needed, self.staying(self._silent(number, participating), figures, draws)
        )
        reached, watt_hours = (done == 1).sum(0), energy(figures, needed * done)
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
                battery_shares=watt_hours / figures["battery_wh"],
                miss_unmasking=draws["dropout_unmasking"] <= figures["dropout_unmasking"],
            ),
        )

    def seconds_needed(self, clients: Indices, figures: Figures) -> Array:
        """A line for each of download, training and upload, and a column a client."""
        work = np.empty((3, len(clients)))
        work[DOWNLOAD], work[UPLOAD] = self.down * 8e-6, self.up * 8e-6
        work[TRAINING] = self.sizes[clients] * self.spec.training.local_epochs
        return work / [figures[name] for name in RATES]

    def staying(self, silent: Array, figures: Figures, draws: Figures) -> Array:
        """Likewise, the share of each stage that a client does before it drops out."""
        done = np.where([draws[name] <= figures[name] for name in DROPOUTS[:DONE]], 0.5, 1.0)
        done[UPLOAD, silent] = 0
        done[1:] *= np.minimum.accumulate(done[:-1]) == 1
        return done

    @property
    def start(self) -> float:
        return 3600 * (self.spec.population.start_hour or 0.0)

    def after(self, now: float, turnout: Turnout) -> float:
        """When the next round starts."""
        seconds = turnout.modelled.seconds if turnout.modelled else 0.0
        return now + max(seconds, self.spec.population.least_interval)

    def closed(self, needed: Array, done: Array) -> tuple[Array, Array, float]:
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

    def draws(self, purpose: str, number: int, clients: Indices) -> Figures:
        counters = clients * len(DRAWS) + np.arange(len(DRAWS))[:, None]
        words = client_words(Randomness(self.spec.seed).key(purpose, number), counters.ravel())
        return dict(zip(DRAWS, unit_interval(words).reshape(counters.shape), strict=True))

    def _silent(self, number: int, clients: Indices) -> Array:
        """Those whom population.dropout takes. They train, and never begin to upload."""
        if not (dropout := self.spec.population.dropout):
            return np.zeros(len(clients), bool)
        key = Randomness(self.spec.seed).key("dropout", number)
        return unit_interval(client_words(key, clients)) <= dropout
