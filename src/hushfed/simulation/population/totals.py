"""Running totals for each segment, and the figures that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hushfed.data.clients import Array, Codes, Indices
from hushfed.simulation.population.segments import clients_in, merging
from hushfed.simulation.population.turnout import Turnout

COUNTS = ("invited", "participating", "completing", "included")
SUMS = (*COUNTS, "measured", "clipped", "norms", "watt_hours", "battery_shares")
FAIR_RATIO = 0.8  # A segment is flagged below four fifths of its due,
DEVIATIONS = 3  # where chance does not explain that.
Plain = dict[str, Any]


@dataclass(frozen=True)
class Totals:
    """A column for each segment, or a single one where there is none. They never change."""

    segments: Codes | None
    sums: Array

    @staticmethod
    def empty(segments: Codes | None) -> "Totals":
        return Totals(segments, np.zeros((len(SUMS), len(segments.names) if segments else 1)))

    def after(
        self,
        invited: Indices,
        turnout: Turnout,
        included: Indices,
        norms: Array,
        clip: float | None,
    ) -> "Totals":
        """`norms` has those of the included before the clip, or none where clients noise them."""
        measured, joined, modelled = included[: len(norms)], turnout.participating, turnout.modelled
        parts = [
            *map(self._sum, (invited, joined, turnout.completing, included, measured)),
            self._sum(measured[norms > (clip or np.inf)]),
            self._sum(measured, norms),
            self._sum(joined, modelled.watt_hours if modelled else np.zeros(len(joined))),
            self._sum(joined, modelled.battery_shares if modelled else np.zeros(len(joined))),
        ]
        return Totals(self.segments, self.sums + parts)

    def merged(self, names: set[str]) -> "Totals":
        if not (self.segments and names):
            return self
        places = merging(Codes(self.segments.names, np.arange(self.sums.shape[1])), names)
        sums = np.zeros((len(SUMS), len(places.names)))
        np.add.at(sums.T, places.codes, self.sums.T)
        return Totals(merging(self.segments, names), sums)

    def figures(self, sizes: Indices, clips: bool) -> Plain:
        whole = _figures(self.sums.sum(1).tolist(), clips)
        clients, segments = clients_in(self.segments, sizes), {}
        everyone = sum(clients.values())
        for (name, count), sums in zip(clients.items(), self.sums.T.tolist(), strict=False):
            if count:
                own = _figures(sums, clips)
                shares = _shares(count / everyone, own["included"], whole["included"])
                segments[name] = {"clients": count} | shares | own
        return whole | {"bias": _bias(segments), "segments": segments}

    def _sum(self, clients: Indices, values: Array | None = None) -> Array | list[float]:
        if self.segments is None:
            return [len(clients) if values is None else values.sum()]
        return np.bincount(self.segments.codes[clients], values, self.sums.shape[1])


def _figures(values: Sequence[float], clips: bool) -> Plain:
    sums = dict(zip(SUMS, values, strict=True))

    def mean(name: str, count: str) -> float | None:
        return sums[name] / sums[count] if sums[count] else None

    return {name: round(sums[name]) for name in COUNTS} | {
        "clip_rate": mean("clipped", "measured") if clips else None,
        "update_norm": mean("norms", "measured"),
        "modelled_watt_hours": sums["watt_hours"] or None,
        "modelled_battery_share": mean("battery_shares", "participating") or None,
    }


def _shares(due: float, included: int, of: int) -> Plain:
    deviation = (of * due * (1 - due)) ** 0.5
    short = included < FAIR_RATIO * due * of and due * of - included > DEVIATIONS * deviation
    return {
        "population_share": due,
        "included_share": included / of if of else None,
        "under_represented": short,
    }


def _bias(segments: Mapping[str, Plain]) -> float | None:
    """The share of the included updates that would have to come from other segments."""
    gaps = [
        abs(own["included_share"] - own["population_share"])
        for own in segments.values()
        if own["included_share"] is not None
    ]
    return sum(gaps) / 2 if gaps else None
