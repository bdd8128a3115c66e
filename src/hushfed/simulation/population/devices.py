"""Each client's device figures at a moment: from the trace, else its segment, else `all`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import asdict

from hushfed.data import labels
from hushfed.data.clients import Array, Indices
from hushfed.data.dataset import Dataset
from hushfed.errors import SpecError, suggestion
from hushfed.randomness import Randomness
from hushfed.simulation.population.segments import names_of
from hushfed.spec.schema import Spec
from hushfed.spec.sections.population import DAILY, DROPOUTS, EVERYONE, RATES, Device

if TYPE_CHECKING:
    from hushfed.simulation.population.trace import Trace

Figures = dict[str, Array]
PERFECT = {
    **dict.fromkeys((*DAILY, "battery", "battery_top"), 1.0),
    **dict.fromkeys((*RATES, "battery_wh"), math.inf),
    **dict.fromkeys((*DROPOUTS, "spread", "compute_watts", "radio_watts"), 0.0),
}


@dataclass(frozen=True)
class Devices:
    kinds: list[dict[str, tuple[float, ...]]]  # Each figure over equal parts of a day.
    kind_of: Array  # For each client.
    luck: Array | None  # Two standard normal values a client: for its speed, and for its link.
    trace: "Trace | None"

    def at(self, clients: Indices, seconds: float) -> Figures:
        day = seconds % 86_400
        now = [[v[int(day * len(v) // 86_400)] for v in kind.values()] for kind in self.kinds]
        figures = dict(zip(PERFECT, np.array(now).T.take(self.kind_of[clients], 1), strict=True))
        if self.luck is not None:
            factors = np.exp(figures["spread"] * self.luck[:, clients])
            for rate, factor in zip(RATES, factors[[1, 0, 1]], strict=True):
                figures[rate] *= factor
        for name, values in (self.trace.at(clients, seconds) if self.trace else {}).items():
            for key in (name, "battery_top") if name == "battery" else (name,):
                figures[key] = np.where(np.isnan(values), figures[key], values)
        return figures


def load_devices(spec: Spec, dataset: Dataset) -> Devices | None:
    """None where the spec models no population. The dataset has its made-up segments already."""
    population, count = spec.population, len(dataset.clients.sizes)
    if not population.is_modelled:
        return None
    stated = dict(population.devices or {})
    everyone = stated.pop(EVERYONE, Device())
    trace, luck = None, None
    if population.trace:
        from hushfed.simulation.population.trace import read_trace  # It brings polars in.

        names = np.arange(count) if dataset.names is None else dataset.names
        trace = read_trace(population.trace, names)
    if any(population.stated("spread")):
        generator = Randomness(spec.setup_seed).generator("devices")
        luck = generator.standard_normal((count, 2), np.float32).T
    kinds = [*(_figures(everyone, device) for device in stated.values()), _figures(everyone)]
    return Devices(kinds, _kind_of(list(stated), dataset), luck, trace)


def _figures(*devices: Device) -> dict[str, tuple[float, ...]]:
    stated = {k: v for device in devices for k, v in asdict(device).items() if v is not None}
    stated["battery"], stated["battery_top"] = sorted(stated.get("battery", (1.0, 1.0)))
    return {name: tuple(np.ravel(stated.get(name, v)).tolist()) for name, v in PERFECT.items()}


def _kind_of(stated: list[str], dataset: Dataset) -> Array:
    """Each client's place among the stated segments, or -1."""
    if dataset.segments is None:
        if stated:
            raise SpecError(
                f"[population.devices] names the segment {stated[0]!r}, and the data has none. "
                f"Set data.segment, give each table a share, or call the table {EVERYONE!r}."
            )
        return np.broadcast_to(np.int8(-1), dataset.clients.sizes.shape)
    names = names_of(dataset.segments)
    places = labels.positions(names, stated)
    for place, name in enumerate(stated):
        if place not in places:
            raise SpecError(
                f"[population.devices] names the segment {name!r} twice, or the data has no such "
                f"segment. {suggestion(name, names, 'segments')}"
            )
    return np.array(places, np.int32)[dataset.segments.codes]
