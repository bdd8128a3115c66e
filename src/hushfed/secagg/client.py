"""A client's side of one round: a request goes in, a reply comes out."""

from collections.abc import Generator
from typing import TypeVar

import numpy as np

from hushfed.secagg import keys, shamir
from hushfed.secagg.group import Group, Seats, SumConfig, form_group
from hushfed.secagg.keys import Identity, KeyPair
from hushfed.secagg.messages import (
    KEY_BYTES,
    SEALED_BYTES,
    SIGNATURE_BYTES,
    Confirm,
    Inbox,
    Invite,
    Keys,
    PeerError,
    Reply,
    Request,
    Revealed,
    Roster,
    Shares,
    Signature,
    Unmask,
    Upload,
    records,
)
from hushfed.secagg.shamir import SECRET_BYTES
from hushfed.secagg.vectors import Mask, Shape, Vector, apply_masks

R = TypeVar("R", bound=Request)


class Client:
    """Answers each phase once and in order. After one refusal it refuses everything.

    Its secrets come from the operating system and live in this object alone, so a client that
    restarts is a dropout. The caller must make at most one `Client` for a run and round, also
    across restarts: two sums of the same inputs, one a client short, give that client away.
    """

    def __init__(self, config: SumConfig, member: int, identity: Identity | None = None) -> None:
        if config.policy.signed != (identity is not None):
            raise ValueError("A client has an identity in the signed mode, and only there.")
        if identity and len(identity.peers) > config.policy.signers:
            raise ValueError("The policy must count every client that has an identity.")
        self._config, self._member, self._identity = config, member, identity
        self._steps: Generator[Reply, Request, None] | None = None
        self._inputs: list[Vector] = []
        self._over = False

    def answer(self, request: Request, vector: Vector | None = None) -> Reply:
        """Reply, or raise `PeerError`. The vector comes with the `Inbox`, and is not kept."""
        if self._over:
            raise PeerError("This client has left the round, and does not answer again.")
        if isinstance(request, Inbox):
            if vector is None:
                raise ValueError("The upload phase needs the client's vector.")
            self._inputs.append(self._config.shape.check(vector))
        self._over = True
        try:
            if self._steps is None:
                self._steps = self._round(_expect(request, Invite))
                reply = next(self._steps)
            else:
                reply = self._steps.send(request)
            self._over = isinstance(reply, Revealed)
            return reply
        finally:
            self._inputs.clear()
            if self._over:
                self._steps = None  # The secrets go with it.

    def _round(self, invite: Invite) -> Generator[Reply, Request, None]:
        identity = self._identity
        group = self._join(invite)
        seat, session, threshold = group.seats[self._member], group.session, group.sizing.threshold

        seed, mask_secret = shamir.new_secret(), shamir.new_secret()
        sealing = KeyPair(shamir.new_secret(), session, seat)
        masking = KeyPair(mask_secret, session, seat)
        statement = keys.keys_statement(session, seat, sealing.public + masking.public)
        signature = identity.key.sign(statement) if identity else b""
        roster = _expect((yield Keys(session, sealing.public, masking.public, signature)), Roster)

        advertised = self._present(group, roster.present, group.everyone())
        public = self._read_roster(group, roster, advertised, sealing.public + masking.public)
        seed_shares = shamir.split(seed, threshold, public)
        key_shares = shamir.split(mask_secret, threshold, public)
        channels = {
            other: sealing.channel(other, public[other][:KEY_BYTES])
            for other in group.neighbours(seat, advertised)
        }
        sealed = b"".join(
            channel.seal(seed_shares[other] + key_shares[other])
            for other, channel in channels.items()
        )
        inbox = _expect((yield Shares(keys.commitment(seed, session, seat), sealed)), Inbox)

        shared = self._present(group, inbox.present, advertised)
        received = records(inbox.sealed, group.neighbours(seat, shared), SEALED_BYTES)
        held = {other: channels[other].open(box) for other, box in received.items()}
        masks = [masking.mask(other, public[other][KEY_BYTES:]) for other in held]
        masks.append(keys.self_mask(seed, session, seat, added=True))
        if group.sizing.complete:
            held[seat] = seed_shares[seat] + key_shares[seat]
        # No local names the upload, so a waiting client holds no vector.
        request = yield _masked(self._config.shape, self._inputs.pop(), masks)

        if identity:
            listed = _expect(request, Confirm).present
            self._present(group, listed, shared)
            statement = keys.survivors_statement(session, roster.records, listed)
            request = yield Signature(identity.key.sign(statement))
            _check_agreement(group, identity, _expect(request, Unmask), listed, statement)

        survivors = self._present(group, _expect(request, Unmask).present, shared)
        yield Revealed(
            b"".join(
                both[:SECRET_BYTES] if survivors[other] else both[SECRET_BYTES:]
                for other, both in sorted(held.items())
            )
        )

    def _join(self, invite: Invite) -> Group:
        if self._identity and not set(invite.members) <= set(self._identity.peers):
            raise PeerError("The group has a member whose identity this client does not know.")
        group = form_group(self._config, invite)
        if group is None:
            raise PeerError(f"A group of {len(invite.members)} is too small to hide a client.")
        if self._member not in group.seats:
            raise PeerError("This client is not a member of the group.")
        return group

    def _present(self, group: Group, bitmap: bytes, before: Seats) -> Seats:
        """Those said to remain, if this client may go on with them."""
        present = group.unpack(bitmap)
        if (present & ~before).any():
            raise PeerError("A client that missed an earlier phase is listed as present.")
        if not present[group.seats[self._member]]:
            raise PeerError("This client is listed as dropped.")
        if reason := group.shortfall(present):
            raise PeerError(f"This client does not go on: {reason}.")
        return present

    def _read_roster(
        self, group: Group, roster: Roster, advertised: Seats, own: bytes
    ) -> dict[int, bytes]:
        """Each holder's two public keys."""
        seat, public = group.seats[self._member], {}
        holders = group.holders(seat, advertised)
        for other, record in records(roster.records, holders, self._config.record_size).items():
            public[other], signature = record[: 2 * KEY_BYTES], record[2 * KEY_BYTES :]
            if self._identity:
                statement = keys.keys_statement(group.session, other, public[other])
                keys.verify(self._identity.peers, group.members[other], signature, statement)
        if public.get(seat, own) != own:
            raise PeerError("The roster gives this client keys that are not its own.")
        return public


def _masked(shape: Shape, vector: Vector, masks: list[Mask]) -> Upload:
    upload = Upload(vector.to_bytes())
    apply_masks(shape.read(upload.masked), masks)
    return upload


def _check_agreement(
    group: Group, identity: Identity, unmask: Unmask, listed: bytes, statement: bytes
) -> None:
    """Each honest client signs one list, so no two lists can both gather the threshold."""
    if unmask.present != listed:
        raise PeerError("The survivors are not those that this client signed.")
    signers = np.flatnonzero(group.unpack(unmask.signers) & group.unpack(listed)).tolist()
    if len(signers) < group.sizing.threshold:
        raise PeerError(f"Fewer than {group.sizing.threshold} survivors signed their list.")
    for signer, signature in records(unmask.signatures, signers, SIGNATURE_BYTES).items():
        keys.verify(identity.peers, group.members[signer], signature, statement)


def _expect(request: Request, kind: type[R]) -> R:
    if not isinstance(request, kind):
        raise PeerError(f"Expected {kind.__name__}, but got {type(request).__name__}.")
    return request
