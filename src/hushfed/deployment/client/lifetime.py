"""A client's total over the runs that it has joined.

Each run may be planned after the last one's results, so the total is a filter. The first run
fixes its kind: Gaussian DP if that run is one Gaussian release, and else Rényi DP at one order.
"""

import math
from collections.abc import Sequence

from hushfed.deployment.client.state import Spent
from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.calibration import order_for_lineage
from hushfed.privacy.costs import FixedOrder, is_gaussian
from hushfed.runs.population import composes


def lifetime_epsilon(runs: Sequence[Spent], delta: float) -> float:
    """Against those who know the cohorts. Infinite where the runs give no joint guarantee."""
    runs = [run for run in runs if run.cost != ()]
    if not runs:
        return 0.0
    first, total = runs[0], tuple(part for run in runs for part in run.cost or ())
    if first.cost is None or not all(_compose(first, run) for run in runs):
        return math.inf
    if is_gaussian(first.cost):
        return float(epsilon_of(total, delta)) if is_gaussian(total) else math.inf
    return float(epsilon_of((FixedOrder(order_for_lineage(first.cost, delta)), *total), delta))


def _compose(first: Spent, other: Spent) -> bool:
    if other.cost is None or first.adjacency is None or other.adjacency is None:
        return False
    return first.unit == other.unit and composes(first.adjacency, other.adjacency)
