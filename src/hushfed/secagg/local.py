"""Clients that live in the coordinator's process, for simulations and tests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from hushfed.secagg.client import Client
from hushfed.secagg.coordinator import aggregate
from hushfed.secagg.group import SumConfig
from hushfed.secagg.keys import Identity, new_identities
from hushfed.secagg.messages import Invite, PeerError, Phase, Reply, Request
from hushfed.secagg.outcome import Outcome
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
