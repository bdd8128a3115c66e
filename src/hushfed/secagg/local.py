"""Secure aggregation within one process: with masks, or as a twin that skips them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from hushfed.secagg.client import Client
from hushfed.secagg.coordinator import aggregate
from hushfed.secagg.group import Group, SumConfig, bitmap_size, form_group
from hushfed.secagg.keys import Identity, new_identities
from hushfed.secagg.messages import (
    HASH_BYTES,
    KEY_BYTES,
    SEALED_BYTES,
    SIGNATURE_BYTES,
    Confirm,
    Inbox,
    Invite,
    Keys,
    PeerError,
    Phase,
    Reply,
    Request,
    Revealed,
    Roster,
    Shares,
    Signature,
    Unmask,
    Upload,
    encoded_size,
    framed_size,
)
from hushfed.secagg.outcome import (
    Aborted,
    Bytes,
    Outcome,
    Summed,
    Traffic,
    reason_to_stop,
    too_small,
)
from hushfed.secagg.shamir import SECRET_BYTES
from hushfed.secagg.vectors import Vector

Inputs = Callable[[list[int]], Iterable[tuple[int, Vector]]]
"""Yields the vectors of these members, one at a time. A member left out has dropped out."""

Drops = Mapping[int, Phase]
"""The first phase that a member does not answer."""


class LocalClients:
    """An `Exchange`. It asks for the inputs once, at the upload phase."""

    def __init__(
        self,
        config: SumConfig,
        members: Iterable[int],
        inputs: Inputs,
        drops: Drops,
        identities: Mapping[int, Identity],
    ) -> None:
        self.clients = {
            member: Client(config, member, identities.get(member)) for member in members
        }
        self._inputs, self._drops = inputs, drops

    def __call__(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Reply]]:
        phase = next(iter(requests.values())).phase
        awake = answering(requests, phase, self._drops)
        turns = self._inputs(awake) if phase == Phase.UPLOAD else dict.fromkeys(awake).items()
        for member, vector in turns:
            with suppress(PeerError):
                yield member, self.clients[member].answer(requests[member], vector)


def aggregate_locally(config: SumConfig, invite: Invite, inputs: Inputs, drops: Drops) -> Outcome:
    """Run the whole protocol in this process."""
    identities = new_identities(list(invite.members)) if config.policy.signed else {}
    peers = {member: identity.peers[member] for member, identity in identities.items()}
    clients = LocalClients(config, invite.members, inputs, drops, identities)
    return aggregate(config, invite, clients, peers)


def answering(members: Iterable[int], phase: Phase, drops: Drops) -> list[int]:
    return sorted(member for member in members if member not in drops or phase < drops[member])


def aggregate_unmasked(config: SumConfig, invite: Invite, inputs: Inputs, drops: Drops) -> Outcome:
    """What `aggregate_locally` gives, at the cost of a plain sum."""
    group = form_group(config, invite)
    if group is None:
        return too_small(len(invite.members))
    traffic: Traffic = {}
    total, included = config.shape.zeros(), []
    asked = shared = group.everyone()
    for phase in config.phases:
        awake = answering(group.members_at(asked), phase, drops)
        if phase == Phase.UPLOAD:
            shared = asked
            for member, vector in inputs(awake):
                total.add(config.shape.check(vector))
                included.append(member)
            awake = included
        answered = ~group.everyone()
        answered[[group.seats[member] for member in awake]] = True
        holders = group.count_holders(shared if phase == Phase.UNMASK else asked)
        sizes = {
            count: _exchanged(group, invite, phase, count, signers=int(asked.sum()))
            for count in np.unique(holders[asked]).tolist()
        }
        traffic[phase] = Bytes(
            sum(sizes[count].down for count in holders[asked].tolist()),
            sum(sizes[count].up for count in holders[answered].tolist()),
        )
        if reason := reason_to_stop(group, phase, answered, shared):
            return Aborted(phase, reason, traffic)
        asked = answered
    return Summed(total, tuple(sorted(included)), traffic)


def client_traffic(config: SumConfig, invite: Invite) -> Traffic:
    """One client's bytes if nobody drops out. With dropouts no message is longer."""
    group = form_group(config, invite)
    if group is None:
        return {}
    holders, signers = len(group.holders(0, group.everyone())), group.sizing.clients
    return {phase: _exchanged(group, invite, phase, holders, signers) for phase in config.phases}


def _exchanged(group: Group, invite: Invite, phase: Phase, holders: int, signers: int) -> Bytes:
    """The sizes of one client's request and reply."""
    config, bitmap = group.config, bitmap_size(group.sizing.clients)
    sealed = SEALED_BYTES * (holders - group.sizing.complete)
    match phase:
        case Phase.KEYS:
            reply = framed_size(Keys, HASH_BYTES, KEY_BYTES, KEY_BYTES, config.signature_size)
            return Bytes(encoded_size(invite), reply)
        case Phase.SHARES:
            request = framed_size(Roster, bitmap, holders * config.record_size)
            return Bytes(request, framed_size(Shares, HASH_BYTES, sealed))
        case Phase.UPLOAD:
            return Bytes(framed_size(Inbox, bitmap, sealed), framed_size(Upload, config.shape.size))
        case Phase.CONFIRM:
            return Bytes(framed_size(Confirm, bitmap), framed_size(Signature, SIGNATURE_BYTES))
        case Phase.UNMASK:
            proof = (bitmap, signers * SIGNATURE_BYTES) if config.policy.signed else (0, 0)
            reply = framed_size(Revealed, holders * SECRET_BYTES)
            return Bytes(framed_size(Unmask, bitmap, *proof), reply)
