"""V_c and U_c of a round's clipped updates. Both are means over the coordinates."""

import math
from typing import NamedTuple

from torch import Tensor

from hushfed.updates.bounding import Tally


class Disagreement(NamedTuple):
    v_c: float  # The variance between clients.
    u_c: float  # The squared mean update.


def exact(tally: Tally) -> Disagreement | None:
    """Outside any guarantee: it must steer nothing."""
    if not tally.weight or math.isnan(tally.squares):
        return None
    found = estimated(tally.total, 0.0, tally.weight, tally.squares / tally.weight)
    return found._replace(v_c=max(found.v_c, 0.0)) if math.isfinite(found.v_c) else None


def estimated(total: Tensor, deviation: float, count: float, mean_square: float) -> Disagreement:
    """From a sum whose noise has this deviation. Unbiased, and so at times negative."""
    u_c = (float(total @ total) / len(total) - deviation**2) / count**2
    return Disagreement(v_c=mean_square / len(total) - u_c, u_c=u_c)
