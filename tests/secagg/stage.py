"""A round whose every message crosses the wire, is recorded, and may be tampered with."""

from collections import defaultdict
from unittest import mock

import numpy as np

from hushfed.secagg import shamir
from hushfed.secagg.client import Client
from hushfed.secagg.coordinator import aggregate
from hushfed.secagg.group import SumConfig, form_group
from hushfed.secagg.keys import new_identities
from hushfed.secagg.messages import Invite, PeerError, Phase, decode_request, encode
from hushfed.secagg.sizing import Policy
from hushfed.secagg.vectors import Shape, Vector

SHAPE = Shape(5, 32, 1)


def config_for(clients, dropout=0.34, corrupt=0.0, signed=False, shape=SHAPE):
    policy = Policy(dropout, corrupt, signers=clients if signed else 0)
    return SumConfig(policy=policy, shape=shape, run="run", round=1, context=b"model")


def invite_for(members):
    return Invite(0, tuple(members), bytes(32))


def random_vector(shape, member):
    return shape.read(np.random.default_rng(member).bytes(shape.size))


def integer_sum(shape, members):
    """In Python's integers, so that it shares no arithmetic with the package."""
    vectors = [random_vector(shape, member) for member in members]
    return [
        [sum(column) % 2**bits for column in zip(*(part.tolist() for part in parts), strict=True)]
        for parts, bits in zip(zip(*vectors, strict=True), (shape.bits, 64), strict=True)
    ]


def as_lists(vector):
    return [part.tolist() for part in vector]


def writable(vector):
    return Vector(*(part.copy() for part in vector))


def flip(data, at=0):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


class Stage:
    """`down` and `up` take a member and a message, and give what arrives: None if nothing does."""

    def __init__(self, clients, *, down=None, up=None, drops=None, **options):
        self.config = config_for(clients, **options)
        self.invite = invite_for(range(clients))
        self.group = form_group(self.config, self.invite)
        signed = self.config.policy.signed
        self.identities = new_identities(list(range(clients))) if signed else {}
        self.clients = {m: Client(self.config, m, self.identities.get(m)) for m in range(clients)}
        self.inputs = {m: random_vector(self.config.shape, m) for m in range(clients)}
        self.down, self.up = down or (lambda _, sent: sent), up or (lambda _, sent: sent)
        self.drops = drops or {}
        self.requests, self.replies = defaultdict(dict), defaultdict(dict)  # By phase and member.
        self.refusals = {}
        self.secrets = defaultdict(list)  # A member's seed, masking key and sealing key.

    def run(self):
        peers = self.identities[0].peers if self.identities else None
        return aggregate(self.config, self.invite, self.exchange, peers)

    def exchange(self, requests):
        for member, request in requests.items():
            phase = request.phase
            self.requests[phase][member] = request
            if phase >= self.drops.get(member, len(Phase)):
                continue
            if (arrived := self.down(member, request)) is None:
                continue
            try:
                reply = self.answer(member, arrived)
            except PeerError as error:
                self.refusals[member] = str(error)
                continue
            self.replies[phase][member] = reply
            if (sent := self.up(member, reply)) is not None:
                yield member, sent if isinstance(sent, bytes) else encode(sent)

    def answer(self, member, request):
        def noted(draw=shamir.new_secret):
            self.secrets[member].append(draw())
            return self.secrets[member][-1]

        with mock.patch.object(shamir, "new_secret", noted):
            request = decode_request(encode(request))
            return self.clients[member].answer(request, self.inputs[member])

    def without(self, *members):
        """The bitmap of everyone else."""
        return self.group.pack(~np.isin(self.group.members, members))


def in_phase(phase, change, only=None):
    """A `down` or `up` that changes one phase's messages, or only one member's."""

    def tamper(member, message):
        chosen = message.phase == phase and only in (None, member)
        return change(member, message) if chosen else message

    return tamper
