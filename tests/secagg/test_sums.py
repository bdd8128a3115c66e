"""The unmasked sum is the integer sum, whoever drops out when, and the twin agrees."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from secagg.stage import Stage, as_lists, config_for, integer_sum, invite_for, random_vector

from hushfed.randomness import Stream
from hushfed.secagg.encoding import RangeError, clipped, unclipped
from hushfed.secagg.group import form_group
from hushfed.secagg.local import aggregate_locally, aggregate_unmasked, client_traffic
from hushfed.secagg.messages import Phase, encode
from hushfed.secagg.outcome import Aborted, Bytes, Summed
from hushfed.secagg.sizing import size_group
from hushfed.secagg.vectors import STRETCH_BYTES, Shape


def both_ways(config, members, drops):
    def inputs(asked):
        return ((member, random_vector(config.shape, member)) for member in reversed(asked))

    real = aggregate_locally(config, invite_for(members), inputs, drops)
    twin = aggregate_unmasked(config, invite_for(members), inputs, drops)
    if isinstance(real, Aborted):
        assert real == twin
    else:
        assert (real.included, real.traffic) == (twin.included, twin.traffic)
        assert as_lists(real.total) == as_lists(twin.total)
        assert as_lists(real.total) == integer_sum(config.shape, real.included)
    return real


@st.composite
def rounds(draw, sizes, dropout, signed):
    members = sorted(draw(st.randoms(use_true_random=True)).sample(range(2**40), draw(sizes)))
    shape = Shape(draw(st.integers(1, 70)), draw(st.sampled_from([16, 32, 64])), len(members) % 3)
    config = config_for(len(members), dropout, 0.05, draw(signed), shape)
    most = int(len(members) * dropout) + 1
    drops = st.dictionaries(st.sampled_from(members), st.sampled_from(Phase), max_size=most)
    return config, members, draw(drops)


def check_round(config, members, drops):
    outcome = both_ways(config, members, drops)
    uploaders = tuple(m for m in members if drops.get(m, Phase.UNMASK) > Phase.UPLOAD)
    sizing = size_group(len(members), config.policy)
    if sizing is None or len(uploaders) < sizing.floor:
        assert isinstance(outcome, Aborted) and outcome.phase <= Phase.UPLOAD
    elif len(drops) <= sizing.dropouts or isinstance(outcome, Summed):
        assert outcome.included == uploaders
    else:
        assert outcome.phase > Phase.UPLOAD


@settings(max_examples=35)
@given(rounds(st.integers(1, 11), 0.4, st.booleans()))
def test_the_sum_is_exact_on_the_complete_graph(case):
    check_round(*case)


@settings(max_examples=4)
@given(rounds(st.integers(65, 72), 0.05, st.just(False)))
def test_the_sum_is_exact_on_a_ring(case):
    check_round(*case)


@pytest.mark.parametrize(("clients", "signed"), [(12, False), (12, True), (70, False)])
def test_dropouts_in_every_phase_at_once(clients, signed):
    config = config_for(clients, 5 / clients, signed=signed)
    outcome = both_ways(config, range(clients), dict(enumerate(Phase)))
    assert outcome.included == tuple(range(3, clients))
    assert size_group(clients, config.policy).complete == (clients == 12)


@pytest.mark.parametrize("bits", [16, 64])
def test_a_vector_longer_than_one_stretch(bits):
    shape = Shape(STRETCH_BYTES * 8 // bits + 3, bits, 2)
    assert both_ways(config_for(3, shape=shape), range(3), {1: Phase.UPLOAD}).included == (0, 2)


@pytest.mark.parametrize("phase", list(Phase))
@pytest.mark.parametrize("signed", [False, True])
def test_with_two_of_three_gone_the_round_aborts(phase, signed):
    config = config_for(3, signed=signed)
    assert size_group(3, config.policy).threshold == 2
    assert isinstance(both_ways(config, range(3), {0: phase}), Summed)
    outcome = both_ways(config, range(3), {0: phase, 2: phase})
    assert isinstance(outcome, Aborted)
    assert outcome.phase == min(later for later in config.phases if later >= phase)


def test_an_abort_asks_for_no_share():
    stage = Stage(3, drops={0: Phase.UPLOAD, 1: Phase.UPLOAD})
    assert stage.run().reason == "1 of 3 clients remain, and 2 are needed"
    assert Phase.UNMASK not in stage.requests


def test_a_run_of_late_dropouts_on_the_ring_aborts():
    config = config_for(70, 0.05)
    group = form_group(config, invite_for(range(70)))
    drops = dict.fromkeys(group.members[: group.sizing.neighbours], Phase.UNMASK)
    assert both_ways(config, range(70), drops).phase == Phase.UNMASK


@pytest.mark.parametrize("run", [aggregate_locally, aggregate_unmasked])
def test_inputs_are_taken_one_at_a_time_and_a_missing_one_is_a_dropout(run):
    config, made = config_for(9), []

    def inputs(asked):
        for member in asked[1:]:
            assert sum(reference() is not None for reference in made) <= 1
            vector = config.shape.zeros()
            made.append(weakref.ref(vector.words))
            yield member, vector

    assert run(config, invite_for(range(9)), inputs, {}).included == tuple(range(1, 9))


@pytest.mark.parametrize(
    ("clients", "signed", "words", "dropping"),
    [(2, False, 1, False), (7, True, 100, False), (7, True, 20_000, True), (66, False, 9, False)],
)
def test_byte_counts_are_those_of_the_encoded_messages(clients, signed, words, dropping):
    drops = {0: Phase.SHARES, 1: Phase.UPLOAD} if dropping else {}
    dropout = min(0.3, 3 / clients)
    stage = Stage(clients, dropout=dropout, signed=signed, shape=Shape(words, 32, 1), drops=drops)
    traffic, planned = stage.run().traffic, client_traffic(stage.config, stage.invite)
    for phase in stage.requests:
        down, up = (
            [len(encode(message)) for message in side[phase].values()]
            for side in (stage.requests, stage.replies)
        )
        assert traffic[phase] == Bytes(sum(down), sum(up))
        assert max(down) <= planned[phase].down and max(up) <= planned[phase].up
        assert dropping or ({*down}, {*up}) == ({planned[phase].down}, {planned[phase].up})


def weighted_mean(encoding, rows, weights, drops=None):
    def inputs(asked):
        for member in asked:
            values = np.array(rows[member], float) * weights[member]
            yield member, encoding.encode(values, [weights[member]], Stream(bytes([member] * 32)))

    config = config_for(len(rows), shape=encoding.shape)
    run = aggregate_locally if len(rows) < 10 else aggregate_unmasked
    total, (weight,) = encoding.decode(
        run(config, invite_for(range(len(rows))), inputs, drops or {}).total
    )
    return (total / weight).tolist()


def test_weights_travel_inside_the_masked_vector():
    case = unclipped(1, 3, bounds=[100]), [[1], [2], [4]], [1, 2, 5]
    assert weighted_mean(*case) == [3.125]
    assert weighted_mean(*case, drops={2: Phase.UPLOAD}) == [5 / 3]


def test_values_of_mixed_size_give_their_mean_or_a_refusal():
    case = [[0.5, 9, -100]] * 3, [1, 1, 1]
    assert weighted_mean(unclipped(3, 3, bounds=[1]), *case) == [0.5, 9, -100]
    roomy = clipped(3, 101.0, 3, bounds=[1])
    assert weighted_mean(roomy, *case) == pytest.approx([0.5, 9, -100], abs=1 / roomy.scale)
    with pytest.raises(RangeError, match="longer than the clip, 8"):
        weighted_mean(clipped(3, 8.0, 3, bounds=[1]), *case)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("clients", [63, 64])
def test_heavy_clients_at_the_limit_give_the_plain_mean(sign, clients):
    encoding = unclipped(2, clients, bounds=[60_000])
    value, weights = sign * np.floor(encoding.limit / 60_000), [60_000] * clients
    assert weighted_mean(encoding, [[value] * 2] * clients, weights) == [value] * 2
    with pytest.raises(RangeError, match="has room for"):
        weighted_mean(encoding, [[value + sign] * 2] * clients, weights)
