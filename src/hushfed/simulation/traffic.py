"""The updates and bytes that a plan is expected to take."""

from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct

from hushfed.coordination.setup import LocalSetup
from hushfed.privacy.claim import SecureFigures
from hushfed.rounds.plan import Plan
from hushfed.simulation.remedy_notes import client_traffic


class PlannedCost(Struct, frozen=True, kw_only=True):
    """Expected values. The bytes are unknown where there is no data to size the model by."""

    client_updates: int
    bytes_up: int | None = None
    bytes_down: int | None = None
    bytes_of_data: int | None = None  # To ship the training rows once instead, as they are encoded.


def planned_cost(
    plan: Plan,
    setup: LocalSetup | None,
    rounds: int,
    hidden: SecureFigures | None,
    turnout: dict[str, Any] | None,
) -> PlannedCost:
    spec = plan.spec
    phases = spec.schedule.from_round if spec.schedule else ()
    edges = [1, *(first for first in phases if first <= rounds), rounds + 1]
    joined = sum(
        plan.mechanism.at_charge(first).sampler.rate * (end - first)
        for first, end in pairwise(edges)
    )
    joined = min(joined, spec.training.max_participations or rounds)
    sent = round(((setup and setup.clients.eligible) or plan.population) * joined)
    received = round(sent * (1 - spec.population.expected_dropout))
    if setup is None:
        return PlannedCost(client_updates=received)
    up, down = client_traffic(setup)
    if hidden:
        down, up = down + (hidden.client_bytes_down or 0), hidden.client_bytes_up or 0
    down, up = down * sent, up * received
    if turnout:  # It may have been judged by its first rounds.
        keys, stretch = ("completing", "bytes_down", "bytes_up"), rounds / turnout["rounds"]
        received, down, up = (round(turnout[key] * stretch) for key in keys)
    return PlannedCost(
        client_updates=received, bytes_up=up, bytes_down=down, bytes_of_data=_data_bytes(setup)
    )


def _data_bytes(setup: LocalSetup) -> int:
    x, y = setup.dataset.sample()
    row = x[:1].nbytes + y[:1].nbytes
    if window := setup.plan.spec.data.window:  # Windows overlap, and each reading would go once.
        row = x[:1].nbytes * min(window.stride, window.length) // window.length + y[:1].nbytes
    return int(np.sum(setup.dataset.clients.sizes)) * row
