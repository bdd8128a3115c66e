"""The numbers that a simulation gives to clients, from their ids alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from hushfed.data.holdout import held_clients
from hushfed.spec.schema import Spec


@dataclass(frozen=True)
class Roster:
    training: tuple[str, ...]  # A client's number is its place here.
    held_out: tuple[str, ...]


def roster(spec: Spec, ids: Iterable[str]) -> Roster:
    """`ids` are those of all privacy units: of the persons or accounts, where these are."""
    options = spec.data
    ordered = _in_order(set(ids), in_table=options.target is not None and options.arrays is None)
    if not options.holdout or options.holdout_by != "clients":
        return Roster(tuple(ordered), ())
    held = set(held_clients(len(ordered), options.holdout, spec.setup_seed).tolist())
    return Roster(
        tuple(name for i, name in enumerate(ordered) if i not in held),
        tuple(name for i, name in enumerate(ordered) if i in held),
    )


def _in_order(ids: set[str], in_table: bool) -> list[str]:
    """As `Table.codes` and `Codes.of` sort them."""
    numbers = {name: int(name) for name in ids if re.fullmatch(r"[+-]?[0-9]{1,19}", name)}
    numbers = {name: number for name, number in numbers.items() if -(2**63) <= number < 2**63}
    if not in_table and any(name != str(numbers.get(name)) for name in ids):
        return sorted(ids)
    return sorted(ids, key=lambda n: (n not in numbers, numbers.get(n, 0), n.lower(), n))
