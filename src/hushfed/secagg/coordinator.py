"""The coordinator's side of one round, over any way of reaching the clients."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from hushfed.secagg import keys, shamir
from hushfed.secagg.group import Group, Seats, SumConfig, form_group
from hushfed.secagg.keys import KeyPair
from hushfed.secagg.messages import (
    SEALED_BYTES,
    Confirm,
    Inbox,
    Invite,
    Keys,
    Message,
    PeerError,
    Reply,
    Request,
    Revealed,
    Roster,
    Shares,
    Signature,
    Unmask,
    Upload,
    decode_reply,
    encoded_size,
    expect_size,
    records,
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
from hushfed.secagg.vectors import Mask, apply_masks

Exchange = Callable[[Mapping[int, Request]], Iterable[tuple[int, Reply | bytes]]]
"""Sends each member its request, and yields the replies that come in time, encoded or not."""

R = TypeVar("R", bound=Reply)


def aggregate(
    config: SumConfig,
    invite: Invite,
    exchange: Exchange,
    peers: Mapping[int, Ed25519PublicKey] | None = None,
) -> Outcome:
    """Sum the vectors of the members who upload. Memory is one upload and the running sum.

    A member's first sound reply in a phase counts, and a member with none has dropped out. The
    signed mode needs the members' public identities, so that a bad signature is a dropout too.
    """
    if config.policy.signed and peers is None:
        raise ValueError("The signed mode needs the members' public identities.")
    group = form_group(config, invite)
    if group is None:
        return too_small(len(invite.members))
    coordinator = _Coordinator(group, exchange, peers or {})
    try:
        return coordinator.run(invite)
    except _Stop as stop:
        return Aborted(max(coordinator.traffic), str(stop), coordinator.traffic)


class _Stop(Exception):
    pass


class _Coordinator:
    def __init__(
        self, group: Group, exchange: Exchange, peers: Mapping[int, Ed25519PublicKey]
    ) -> None:
        self.group, self.exchange, self.peers = group, exchange, peers
        self.traffic: Traffic = {}
        self.present = self.shared = group.everyone()
        self.keys: dict[int, Keys] = {}
        self.commitments: dict[int, bytes] = {}
        self.sealed: dict[int, dict[int, bytes]] = {}  # By sender, then recipient.
        self.revealed: dict[int, dict[int, bytes]] = {}  # By holder, then owner.
        self.total = group.config.shape.zeros()
        self.probe = KeyPair(shamir.new_secret(), group.session, 0)

    def run(self, invite: Invite) -> Summed:
        self._ask(lambda _: invite, Keys, self._take_keys)
        self._ask(self._roster, Shares, self._take_shares)
        self.shared = self.present
        self._ask(self._inbox, Upload, self._take_upload)
        survivors = self.present
        signed = self.group.config.policy.signed
        unmask = self._confirmed() if signed else Unmask(self.group.pack(survivors))
        self._ask(lambda _: unmask, Revealed, self._take_revealed)
        liars: set[int] = set()
        for seat in np.flatnonzero(self.shared).tolist():
            apply_masks(self.total, self._leftover_masks(seat, survivors, liars))
        return Summed(self.total, self.group.members_at(survivors), self.traffic)

    def _ask(
        self, request_for: Callable[[int], Request], kind: type[R], take: Callable[[int, R], None]
    ) -> None:
        """One phase. `take` raises `PeerError` before it changes anything."""
        group, up = self.group, 0
        asked = np.flatnonzero(self.present).tolist()
        requests = {group.members[seat]: request_for(seat) for seat in asked}
        answered = ~group.everyone()
        for member, sent in self.exchange(requests):
            if member not in requests or answered[seat := group.seats[member]]:
                continue
            try:
                reply = sent if isinstance(sent, Message) else decode_reply(sent)
                if not isinstance(reply, kind):
                    continue
                take(seat, reply)
            except PeerError:
                continue
            answered[seat] = True
            up += encoded_size(reply)
        self.traffic[kind.phase] = Bytes(sum(map(encoded_size, requests.values())), up)
        if reason := reason_to_stop(group, kind.phase, answered, self.shared):
            raise _Stop(reason)
        self.present = answered

    def _take_keys(self, seat: int, reply: Keys) -> None:
        group = self.group
        if reply.session != group.session:
            raise PeerError("The client has another model, plan or policy.")
        expect_size(reply.signature, group.config.signature_size, "The signature")
        if group.config.policy.signed:
            statement = keys.keys_statement(group.session, seat, reply.sealing + reply.masking)
            keys.verify(self.peers, group.members[seat], reply.signature, statement)
        # A key of low order would make all its neighbours refuse.
        self.probe.exchange(reply.sealing)
        self.probe.exchange(reply.masking)
        self.keys[seat] = reply

    def _roster(self, seat: int) -> Roster:
        holders = self.group.holders(seat, self.present)
        joined = b"".join(self.keys[holder].record for holder in holders)
        return Roster(self.group.pack(self.present), joined)

    def _take_shares(self, seat: int, reply: Shares) -> None:
        recipients = self.group.neighbours(seat, self.present)
        self.sealed[seat] = records(reply.sealed, recipients, SEALED_BYTES)
        self.commitments[seat] = reply.commitment

    def _inbox(self, seat: int) -> Inbox:
        senders = self.group.neighbours(seat, self.shared)
        joined = b"".join(self.sealed[sender].pop(seat) for sender in senders)
        return Inbox(self.group.pack(self.shared), joined)

    def _take_upload(self, seat: int, reply: Upload) -> None:
        self.total.add(self.group.config.shape.read(reply.masked))

    def _confirmed(self) -> Unmask:
        """Gather signatures on the list of survivors."""
        group, listed = self.group, self.group.pack(self.present)
        roster = b"".join(self.keys[seat].record for seat in sorted(self.keys))
        statement = keys.survivors_statement(group.session, roster, listed)
        signatures = {}

        def take(seat: int, reply: Signature) -> None:
            keys.verify(self.peers, group.members[seat], reply.signature, statement)
            signatures[seat] = reply.signature

        self._ask(lambda _: Confirm(listed), Signature, take)
        joined = b"".join(signatures[seat] for seat in sorted(signatures))
        return Unmask(listed, group.pack(self.present), joined)

    def _take_revealed(self, seat: int, reply: Revealed) -> None:
        owners = self.group.holders(seat, self.shared)
        self.revealed[seat] = records(reply.shares, owners, shamir.SECRET_BYTES)

    def _leftover_masks(self, seat: int, survivors: Seats, liars: set[int]) -> list[Mask]:
        """What cancels a survivor's own mask, or the masks that others share with a dropout."""
        group, session = self.group, self.group.session

        def genuine(secret: bytes) -> bool:
            if survivors[seat]:
                return keys.commitment(secret, session, seat) == self.commitments[seat]
            return KeyPair(secret, session, seat).public == self.keys[seat].masking

        shares = {at: self.revealed[at][seat] for at in group.holders(seat, self.present)}
        secret = shamir.rebuild(shares, group.sizing.threshold, genuine, liars)
        if secret is None:
            raise _Stop(f"too few sound shares of client {group.members[seat]}'s secret came back")
        if survivors[seat]:
            return [keys.self_mask(secret, session, seat, added=False)]
        masking = KeyPair(secret, session, seat)
        return [masking.mask(at, self.keys[at].masking) for at in group.neighbours(seat, survivors)]
