"""How a round ends, and the rules for ending it early that the protocol and its twin share."""

from dataclasses import dataclass
from typing import NamedTuple

from hushfed.secagg.group import Group, Seats
from hushfed.secagg.messages import Phase
from hushfed.secagg.vectors import Vector


class Bytes(NamedTuple):
    down: int
    up: int


Traffic = dict[Phase, Bytes]


@dataclass(frozen=True)
class Summed:
    total: Vector
    included: tuple[int, ...]
    traffic: Traffic


@dataclass(frozen=True)
class Aborted:
    """Before `Phase.UNMASK`, no share was opened. In it, colluders may still reach the sum."""

    phase: Phase
    reason: str
    traffic: Traffic


Outcome = Summed | Aborted


def too_small(clients: int) -> Aborted:
    return Aborted(Phase.KEYS, f"a group of {clients} is too small to hide a client", {})


def reason_to_stop(group: Group, phase: Phase, answered: Seats, shared: Seats) -> str | None:
    """Up to the upload the floor must remain. After it, a threshold of each secret's holders."""
    if phase <= Phase.UPLOAD:
        return group.shortfall(answered)
    fewest, threshold = group.count_holders(answered)[shared].min(), group.sizing.threshold
    if fewest < threshold:
        return f"{fewest} holders of a client's shares remain, and {threshold} are needed"
    return None
