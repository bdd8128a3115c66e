"""Shamir sharing over a prime field. Python's integers are not constant-time, so nor is this."""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations, islice

PRIME = 2**255 - 19
SECRET_BYTES = 32
MOST_TRIES = 4096


def new_secret() -> bytes:
    return secrets.randbelow(PRIME).to_bytes(SECRET_BYTES)


def split(secret: bytes, threshold: int, holders: Iterable[int]) -> dict[int, bytes]:
    """A share for each holder, counted from 0. Fewer than `threshold` say nothing of the secret."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = {}
    for holder in holders:
        value, point = 0, holder + 1
        for coefficient in coefficients:
            value = value * point + coefficient
        shares[holder] = (value % PRIME).to_bytes(SECRET_BYTES)
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Lagrange's formula at zero, summed as one fraction so that it takes one inversion."""
    numerator, denominator = 0, 1
    points = math.prod(holder + 1 for holder in shares)
    for holder, share in shares.items():
        above = int.from_bytes(share) * (points // (holder + 1))
        below = math.prod(other - holder for other in shares if other != holder)
        numerator = (numerator * below + above * denominator) % PRIME
        denominator = denominator * below % PRIME
    return (numerator * pow(denominator, -1, PRIME) % PRIME).to_bytes(SECRET_BYTES)


def rebuild(
    shares: Mapping[int, bytes], threshold: int, genuine: Callable[[bytes], bool], liars: set[int]
) -> bytes | None:
    """The secret that passes `genuine`, or None. Holders of bad shares are added to `liars`.

    Known liars are tried last. Then one share is left out, then two, up to `MOST_TRIES`.
    """
    holders = sorted(shares, key=liars.__contains__)
    choices = (
        (holders[: threshold + bad], left_out)
        for bad in range(len(holders) - threshold + 1)
        for left_out in combinations(holders[: threshold + bad - 1], bad)
    )
    for pool, left_out in islice(choices, MOST_TRIES):
        secret = combine({holder: shares[holder] for holder in pool if holder not in left_out})
        if genuine(secret):
            liars.update(left_out)
            return secret
    return None
