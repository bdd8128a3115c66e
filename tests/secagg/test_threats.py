"""What a coordinator can work out from a transcript, and what clients refuse it."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec.structs import replace as altered
from scipy.stats import chisquare
from secagg.stage import (
    Stage,
    as_lists,
    config_for,
    flip,
    in_phase,
    integer_sum,
    invite_for,
    writable,
)

from hushfed.secagg import keys, shamir
from hushfed.secagg.client import Client
from hushfed.secagg.group import form_group
from hushfed.secagg.keys import KeyPair
from hushfed.secagg.messages import (
    SEALED_BYTES,
    Confirm,
    Invite,
    PeerError,
    Phase,
    Roster,
    Unmask,
    records,
)
from hushfed.secagg.outcome import Aborted, Summed
from hushfed.secagg.vectors import Shape, apply_masks

WIDE = Shape(4096, 32, 64)
VICTIM = 0


def looks_uniform(data):
    """Each byte of a word on its own. Uniform bytes fail once in a hundred million."""
    columns = np.frombuffer(data, np.uint8).reshape(-1, 4).T
    return all(chisquare(np.bincount(bytes_, minlength=256)).pvalue > 2e-9 for bytes_ in columns)


def opened_by(stage, colluder):
    """The victim's seed share and key share, from the transcript and one colluder's secrets."""
    group = stage.group
    victim, seat = group.seats[VICTIM], group.seats[colluder]
    sent = stage.replies[Phase.SHARES][VICTIM].sealed
    box = records(sent, group.neighbours(victim, group.everyone()), SEALED_BYTES)[seat]
    sealing = KeyPair(stage.secrets[colluder][2], group.session, seat)
    both = sealing.channel(victim, stage.replies[Phase.KEYS][VICTIM].sealing).open(box)
    return both[:32], both[32:]


def revealed_of_victim(stage):
    group, shares = stage.group, {}
    for member, reply in stage.replies[Phase.UNMASK].items():
        seat = group.seats[member]
        held = records(reply.shares, group.holders(seat, group.everyone()), 32)
        if group.seats[VICTIM] in held:
            shares[seat] = held[group.seats[VICTIM]]
    return shares


def stripped(stage, mask_key=None, seed=None):
    """The victim's upload, less the masks that these secrets give."""
    group, masks = stage.group, []
    seat = group.seats[VICTIM]
    if mask_key:
        for other in group.neighbours(seat, group.everyone()):
            public = stage.replies[Phase.KEYS][group.members[other]].masking
            mask = KeyPair(mask_key, group.session, seat).mask(other, public)
            masks.append(mask._replace(added=not mask.added))
    if seed:
        masks.append(keys.self_mask(seed, group.session, seat, added=False))
    vector = writable(stage.config.shape.read(stage.replies[Phase.UPLOAD][VICTIM].masked))
    apply_masks(vector, masks)
    return vector.to_bytes()


@pytest.mark.parametrize(("clients", "dropout"), [(7, 0.3), (70, 0.05)])
def test_it_takes_a_threshold_of_colluders_to_read_an_upload(clients, dropout):
    stage = Stage(clients, dropout=dropout, corrupt=0.05, shape=WIDE)
    stage.inputs[VICTIM] = WIDE.zeros()
    assert isinstance(stage.run(), Summed)
    group = stage.group
    neighbours = group.neighbours(group.seats[VICTIM], group.everyone())[: group.sizing.threshold]
    opened = {seat: opened_by(stage, group.members[seat]) for seat in neighbours}
    seed = shamir.combine(revealed_of_victim(stage))  # A survivor's seed is no secret.

    def pooled(seats):
        return [shamir.combine({seat: opened[seat][kind] for seat in seats}) for kind in (0, 1)]

    assert pooled(neighbours) == stage.secrets[VICTIM][:2]
    assert stripped(stage, pooled(neighbours)[1], seed) == bytes(WIDE.size)
    assert not set(pooled(neighbours[1:])) & set(stage.secrets[VICTIM])
    assert looks_uniform(stripped(stage, pooled(neighbours[1:])[1], seed))


@pytest.mark.parametrize("byte", [0, 1, 255])
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_an_upload_is_uniform_whatever_the_input(byte, bits):
    shape, uploads = Shape(WIDE.words * 32 // bits, bits, 2048), []
    for _ in range(2):
        stage = Stage(2, shape=shape)
        stage.inputs[VICTIM] = shape.read(bytes([byte]) * shape.size)
        stage.run()
        uploads.append(shape.read(stage.replies[Phase.UPLOAD][VICTIM].masked))
    assert not looks_uniform(stage.inputs[VICTIM].to_bytes())
    for first, second in zip(*uploads, strict=True):
        assert looks_uniform(first.tobytes())
        assert looks_uniform((first - second).tobytes())  # No mask comes twice.
    assert uploads[0].words.tobytes()[:16] != uploads[0].scalars.tobytes()[:16]


def test_a_late_upload_stays_hidden():
    stage = Stage(5, shape=WIDE, up=in_phase(Phase.UPLOAD, lambda *_: None, only=VICTIM))
    stage.inputs[VICTIM] = WIDE.zeros()
    assert VICTIM not in stage.run().included
    seed, mask_key, _ = stage.secrets[VICTIM]
    assert shamir.combine(revealed_of_victim(stage)) == mask_key
    assert looks_uniform(stripped(stage, mask_key))
    assert stripped(stage, mask_key, seed) == bytes(WIDE.size)  # The seed is all that is missing.
    for member in stage.clients:  # And to ask for it now is too late.
        if member != VICTIM:
            with pytest.raises(PeerError, match="does not answer again"):
                stage.answer(member, Unmask(stage.without()))


@pytest.mark.parametrize("dropped", [False, True])
def test_a_client_gives_one_share_of_each_neighbour_and_never_the_other(dropped):
    stage = Stage(4, drops={VICTIM: Phase.UPLOAD} if dropped else {})
    stage.run()
    for member in (1, 2, 3):
        shown = stage.replies[Phase.UNMASK][member].shares
        assert [share in shown for share in opened_by(stage, member)] == [not dropped, dropped]
        with pytest.raises(PeerError, match="does not answer again"):
            stage.answer(member, Unmask(stage.without() if dropped else stage.without(VICTIM)))


@pytest.mark.parametrize("phase", list(Phase))
def test_a_client_answers_no_phase_twice_and_then_nothing(phase):
    stage = Stage(3, signed=True, drops={VICTIM: phase + 1})
    stage.run()
    with pytest.raises(PeerError, match=r"Expected|does not answer again"):
        stage.answer(VICTIM, stage.requests[phase][VICTIM])
    with pytest.raises(PeerError, match="does not answer again"):
        stage.answer(VICTIM, stage.requests[Phase.UNMASK][1])


@pytest.mark.parametrize("phase", [Phase.SHARES, Phase.UPLOAD, Phase.UNMASK])
def test_a_restarted_client_cannot_go_on(phase):
    stage = Stage(3)
    stage.run()
    with pytest.raises(PeerError, match="Expected Invite"):
        Client(stage.config, 1).answer(stage.requests[phase][1], stage.inputs[1])


@pytest.mark.parametrize(("clients", "dropout"), [(10, 0.2), (70, 0.03)])
def test_a_client_does_not_unmask_below_the_floor(clients, dropout):
    stage = Stage(clients, dropout=dropout, drops=dict.fromkeys(range(clients), Phase.UNMASK))
    stage.run()
    assert stage.group.sizing.floor == clients - 2
    assert stage.answer(5, Unmask(stage.without(0, 1))).shares
    with pytest.raises(PeerError, match=f"{clients - 3} of {clients} clients remain"):
        stage.answer(6, Unmask(stage.without(0, 1, 2)))
    with pytest.raises(PeerError, match="listed as dropped"):
        stage.answer(7, Unmask(stage.without(7)))


@pytest.mark.parametrize(
    ("gaps", "words"), [((0, 200), "cut the ring in two"), ((0, 1), "neighbours left")]
)
def test_a_client_refuses_dropouts_that_were_chosen_to_cut_the_ring(gaps, words):
    config = config_for(400, dropout=0.3, corrupt=0.05)
    group, client = form_group(config, invite_for(range(400))), Client(config, VICTIM)
    client.answer(invite_for(range(400)))
    reach, present = group.sizing.neighbours // 2, group.everyone()
    for start in (gaps[0], reach + gaps[1]):
        present[start : start + reach] = False
    present = np.roll(present, group.seats[VICTIM] + 50)  # Far from this client's neighbours.
    assert present.sum() >= group.sizing.floor
    with pytest.raises(PeerError, match=words):
        client.answer(Roster(group.pack(present), b""))


def test_a_client_that_never_shared_cannot_pad_the_survivors():
    padded = in_phase(Phase.UNMASK, lambda *_: Unmask(stage.without(1, 2)))
    stage = Stage(6, drops={0: Phase.SHARES}, down=padded)
    assert isinstance(stage.run(), Aborted)
    assert not stage.replies[Phase.UNMASK]
    assert "missed an earlier phase" in stage.refusals[3]


@pytest.mark.parametrize("trick", ["altered", "replayed", "misaddressed", "reordered", "reflected"])
def test_a_share_that_is_not_this_clients_for_this_round_is_refused(trick):
    earlier = Stage(4)
    earlier.run()

    def tamper(_, inbox):
        boxes = inbox.sealed
        forged = {
            "altered": lambda: flip(boxes, 100),
            "replayed": lambda: earlier.requests[Phase.UPLOAD][VICTIM].sealed,
            "misaddressed": someone_elses,
            "reordered": lambda: boxes[SEALED_BYTES:] + boxes[:SEALED_BYTES],
            "reflected": lambda: stage.replies[Phase.SHARES][VICTIM].sealed,
        }
        return altered(inbox, sealed=forged[trick]())

    def someone_elses():
        group, boxes = stage.group, []
        for sender in group.neighbours(group.seats[VICTIM], group.everyone()):
            sent = stage.replies[Phase.SHARES][group.members[sender]].sealed
            by_seat = records(sent, group.neighbours(sender, group.everyone()), SEALED_BYTES)
            boxes.append(next(box for at, box in by_seat.items() if group.members[at] != VICTIM))
        return b"".join(boxes)

    stage = Stage(4, down=in_phase(Phase.UPLOAD, tamper, only=VICTIM))
    outcome = stage.run()
    assert "A share was altered, replayed" in stage.refusals[VICTIM]
    assert VICTIM not in stage.replies[Phase.UPLOAD]
    assert as_lists(outcome.total) == integer_sum(stage.config.shape, [1, 2, 3])


@pytest.mark.parametrize("change", [{"context": b"another model"}, {"round": 2}, {"run": "other"}])
def test_clients_with_different_models_give_no_sum(change):
    def stage_with(**options):
        stage = Stage(4, **options)
        stage.clients[VICTIM] = Client(replace(stage.config, **change), VICTIM)
        return stage

    assert stage_with().run().included == (1, 2, 3)  # An honest coordinator leaves it out.
    hidden = in_phase(Phase.KEYS, lambda _, sent: altered(sent, session=lying.group.session))
    lying = stage_with(up=hidden)
    assert isinstance(lying.run(), Aborted)
    assert len(lying.refusals) == 4 and not lying.replies[Phase.UPLOAD]


def test_masks_cancel_only_within_one_session():
    first, second = shamir.new_secret(), shamir.new_secret()
    for session, cancel in [(b"one", True), (b"two", False)]:
        mine, theirs, total = KeyPair(first, b"one", 0), KeyPair(second, session, 1), WIDE.zeros()
        apply_masks(total, [mine.mask(1, theirs.public), theirs.mask(0, mine.public)])
        assert total.to_bytes() == bytes(WIDE.size) if cancel else looks_uniform(total.to_bytes())


def test_a_client_sizes_the_group_by_its_own_policy():
    config = config_for(3)
    strict = replace(config, policy=replace(config.policy, least=4))
    for pinned, members, words in [
        (config, [0], "too small"),
        (strict, [0, 1, 2], "too small"),
        (config, [1, 2], "not a member"),
    ]:
        with pytest.raises(PeerError, match=words):
            Client(pinned, 0).answer(invite_for(members))


@pytest.mark.parametrize("signed", [False, True])
def test_a_swapped_key_stops_the_signed_round_before_any_share_leaves(signed):
    forged = KeyPair(shamir.new_secret(), b"", 0).public

    def swap(member, roster):
        at = stage.config.record_size * (stage.group.seats[member] == 0)
        return altered(roster, records=roster.records[:at] + forged + roster.records[at + 32 :])

    stage = Stage(4, signed=signed, down=in_phase(Phase.SHARES, swap))
    assert isinstance(stage.run(), Aborted)
    # Without signatures, each client has sealed a share to the coordinator's key.
    assert len(stage.replies[Phase.SHARES]) == (0 if signed else 4)
    assert not signed or all("did not sign" in refusal for refusal in stage.refusals.values())


def test_a_signed_client_joins_no_group_with_a_stranger():
    stage = Stage(3, signed=True)
    with pytest.raises(PeerError, match="identity this client does not know"):
        stage.answer(0, Invite(0, (0, 1, 99), bytes(32)))


def split_round(signed):
    """Half are told that the victim uploaded, and half that it did not."""
    stage = Stage(6, signed=signed, drops=dict.fromkeys(range(6), Phase.CONFIRM))
    stage.run()
    return stage, {m: stage.without() if m < 3 else stage.without(VICTIM) for m in range(6)}


def test_without_signatures_a_split_list_draws_both_kinds_of_share():
    stage, lists = split_round(signed=False)
    for member, listed in lists.items():
        if member != VICTIM:
            shown = stage.answer(member, Unmask(listed)).shares
            assert opened_by(stage, member)[member >= 3] in shown


@pytest.mark.parametrize(
    ("offered", "words"),
    [("own side", "Fewer than 4"), ("all", "did not sign"), ("other list", "not those")],
)
def test_a_split_survivor_list_stops_the_signed_round(offered, words):
    stage, lists = split_round(signed=True)
    signatures = {m: stage.answer(m, Confirm(listed)).signature for m, listed in lists.items()}
    for member, listed in lists.items():
        if offered == "other list":
            listed = lists[5 - member]
        signers = [
            m
            for m in stage.group.members
            if lists[m] == listed or (offered == "all" and m != VICTIM)
        ]
        unmask = Unmask(
            listed,
            stage.without(*set(lists) - set(signers)),
            b"".join(signatures[signer] for signer in signers),
        )
        with pytest.raises(PeerError, match=words):
            stage.answer(member, unmask)


def test_signatures_from_an_earlier_attempt_confirm_nothing():
    earlier = Stage(3, signed=True)
    earlier.run()
    replay = in_phase(Phase.UNMASK, lambda member, _: earlier.requests[Phase.UNMASK][member])
    stage = Stage(3, signed=True, down=replay)
    stage.identities = earlier.identities
    stage.clients = {m: Client(stage.config, m, earlier.identities[m]) for m in range(3)}
    assert stage.run().phase == Phase.UNMASK
    assert len(stage.refusals) == 3 and not stage.replies[Phase.UNMASK]
