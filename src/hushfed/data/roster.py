"""The numbers that a simulation gives to clients, from their ids alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hushfed.data.holdout import Holdout
from hushfed.spec.schema import Spec


@dataclass(frozen=True)
class Roster:
    training: tuple[str, ...]  # A client's number is its place here.
    held_out: tuple[str, ...]


def roster(spec: Spec, ids: Iterable[str]) -> Roster:
    """`ids` are those of privacy units: of the persons or accounts, where these are."""
    options = spec.data
    ordered = _in_order(set(ids), in_table=options.target is not None and options.arrays is None)
    held = held_out_among(spec, ordered)
    return Roster(
        tuple(name for name in ordered if name not in held),
        tuple(name for name in ordered if name in held),
    )


def held_out_among(spec: Spec, ids: Iterable[str]) -> set[str]:
    """Each one's side is the same whoever else is there."""
    if not spec.data.holdout or spec.data.holdout_by != "clients":
        return set()
    names = np.fromiter(ids, object)
    return set(names[Holdout(spec.data.holdout, spec.setup_seed).units(names)])


def _in_order(ids: set[str], in_table: bool) -> list[str]:
    """As `Table.codes` and `Codes.of` sort them."""
    numbers = {name: int(name) for name in ids if re.fullmatch(r"[+-]?[0-9]{1,19}", name)}
    numbers = {name: number for name, number in numbers.items() if -(2**63) <= number < 2**63}
    if not in_table and any(name != str(numbers.get(name)) for name in ids):
        return sorted(ids)
    return sorted(ids, key=lambda n: (n not in numbers, numbers.get(n, 0), n.lower(), n))
