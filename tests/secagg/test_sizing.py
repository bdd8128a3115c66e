import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from secagg.stage import config_for, invite_for

from hushfed.secagg.group import form_group
from hushfed.secagg.sizing import Policy, ring, size_group


@pytest.mark.parametrize(
    ("clients", "dropout", "expected"),
    [
        (20, 0.1, (4, 2)),
        (20, 0.33, (8, 2)),
        (100, 0.1, (16, 6)),
        (100, 0.33, (40, 12)),
        (1000, 0.1, (40, 19)),
        (1000, 0.33, (82, 25)),
        (10_000, 0.1, (46, 22)),
        (10_000, 0.33, (100, 31)),
    ],
)
def test_rings_match_the_reference_values(clients, dropout, expected):
    assert ring(clients, clients // 20, int(clients * dropout)) == expected


@pytest.mark.parametrize(
    ("clients", "policy", "threshold", "floor", "honest"),
    [
        (2, Policy(0.2, 0.05), 2, 2, 2),
        (3, Policy(0.2, 0.05), 3, 3, 2),
        (4, Policy(0.2, 0.05), 3, 4, 3),
        (10, Policy(0.2, 0.05), 6, 8, 7),
        (10, Policy(0.2, 0.05, rounds_down=True), 6, 8, 8),
        (3, Policy(0.34, 0.05), 2, 2, 2),
        (3, Policy(0.34, 0.05, least=3), 3, 3, 2),
        (4, Policy(0.34, 0.05), 3, 3, 2),
        (4, Policy(0.34, 0.0), 3, 3, 3),
        (2, Policy(0.2, 0.05, signers=2), 2, 2, 2),
        (10, Policy(0.2, 0.05, least=9), 6, 9, 8),
        (10, Policy(0.7, 0.2), 4, 4, 2),
        (10, Policy(0.7, 0.2, signers=10), 7, 7, 5),
        (10, Policy(0.2, 0.2, signers=20), 8, 8, 4),
        (100, Policy(0.29, 0.0, signers=100), 51, 71, 71),
    ],
)
def test_small_and_signed_groups_use_the_complete_graph(clients, policy, threshold, floor, honest):
    sizing = size_group(clients, policy)
    assert sizing.complete
    assert (sizing.threshold, sizing.floor, sizing.honest) == (threshold, floor, honest)


@pytest.mark.parametrize(
    ("clients", "policy"),
    [
        (0, Policy(0.2, 0.05)),
        (1, Policy(0.0, 0.0, least=1)),
        (2, Policy(0.0, 0.5)),
        (4, Policy(0.2, 0.05, least=5)),
        (5, Policy(0.2, 0.2, signers=20)),
        (2, Policy(0.2, 0.05, signers=3)),  # A lying coordinator would seat its colluder in it.
    ],
)
def test_a_group_that_would_hide_nobody_has_no_sizing(clients, policy):
    assert size_group(clients, policy) is None


@pytest.mark.parametrize("share", [-0.1, 1.0, math.nan])
def test_a_share_outside_its_range_is_refused(share):
    for shares in ((share, 0.0), (0.0, share)):
        with pytest.raises(ValueError, match="below 1"):
            Policy(*shares)


def chance(total, marked, draws, hits):
    ways = sum(math.comb(marked, hit) * math.comb(total - marked, draws - hit) for hit in hits)
    return Fraction(ways, math.comb(total, draws))


@given(st.integers(2, 600), st.floats(0, 0.6), st.floats(0, 0.35), st.booleans())
def test_every_sizing_meets_its_bounds_in_exact_arithmetic(clients, dropout, corrupt, signed):
    sizing = size_group(clients, Policy(dropout, corrupt, signers=clients * signed))
    if sizing is None:
        assert clients * corrupt + 2 > clients - 1e-6
        return
    assert sizing.corrupt >= (corrupt > 0 and sizing.floor > 2)
    k, t = sizing.neighbours, sizing.threshold
    assert sizing.honest >= 2 and 2 <= t <= sizing.floor <= clients
    if sizing.complete:
        assert t > sizing.corrupt
        assert not signed or 2 * t > clients + sizing.corrupt
        return
    assert not signed
    exposed = clients * chance(clients - 1, sizing.corrupt, k, range(t, k + 1))
    cut = math.comb(clients, 2) * chance(clients, sizing.corrupt + sizing.dropouts, k, [k])
    assert exposed + cut <= 2**-40
    assert clients * chance(clients - 1, sizing.floor - 1, k, range(t)) <= 2**-30 * (1 + 1e-9)


def test_the_ring_is_regular_mutual_and_drawn_from_its_key():
    config, invite = config_for(100, 0.1, 0.05), invite_for(range(100))
    group = form_group(config, invite)
    near = [group.neighbours(seat, group.everyone()) for seat in range(100)]
    assert all(len(set(seats)) == 16 for seats in near)
    assert all(seat in near[other] for seat in range(100) for other in near[seat])
    present = np.random.default_rng(0).random(100) < 0.7
    assert group.count_holders(present).tolist() == [present[seats].sum() for seats in near]
    other = form_group(config, type(invite)(0, invite.members, bytes([1] * 32)))
    assert sorted(other.members) == sorted(group.members) and other.members != group.members
