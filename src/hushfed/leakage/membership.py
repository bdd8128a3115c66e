"""Whether a model shows who trained it: its members have lower losses than other clients."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Array, Block, Clients, Groups, Indices
from hushfed.learning.metrics import area_under_curve
from hushfed.learning.scores import score_clients
from hushfed.randomness import Randomness
from hushfed.runs.audit_record import Membership
from hushfed.simulation.runner import open_fleet
from hushfed.simulation.unrecorded import next_state, undisturbed

FEWEST, MOST = 3, 1_000  # Clients on each side.
LEFT_OUT = 1 / 3
# Work is counted as weights times input values' rows, and a client's overhead as so much of it.
WORK, CLIENT, ROUND = 1.5e11, 5e5, 1e7


@dataclass(frozen=True)
class _Without:
    """Some clients have no rows, so they never train."""

    clients: Clients
    sizes: Indices

    def select(self, clients: Indices) -> Block:
        return self.clients.select(clients)

    def fingerprint(self) -> int:
        return self.clients.fingerprint()


def audit_membership(
    setup: LocalSetup, trained: tuple[Tensor, int] | None, effort: float
) -> Membership | None:
    """None where there are too few clients to tell."""
    spec, clients = setup.plan.spec, setup.dataset.clients
    rng = Randomness(spec.setup_seed).generator("membership")
    members = rng.permutation(
        np.flatnonzero(setup.dataset.unit_counts >= spec.training.min_examples)
    )
    outsiders = _held_out(setup)
    if outsiders is None:
        left, members = np.split(members, [min(int(len(members) * LEFT_OUT), MOST)])
        if len(left) < FEWEST:
            return None
        sizes = clients.sizes.copy()
        sizes[left], outsiders, trained = 0, clients.select(np.sort(left)), None
        setup = replace(setup, dataset=replace(setup.dataset, clients=_Without(clients, sizes)))
    params, rounds = trained or _train(setup, effort)
    inside = _losses(setup, params, clients.select(np.sort(members[:MOST])))
    outside = _losses(setup, params, outsiders)
    auc = area_under_curve(
        -np.r_[inside, outside], np.arange(len(inside) + len(outside)) < len(inside)
    )
    assert auc is not None
    # The widest that an AUC's variance can be, from Birnbaum and Klose.
    error = 1.96 * math.sqrt(max(auc * (1 - auc), 0.01) / min(len(inside), len(outside)))
    claim, limit = setup.plan.claim, None
    if claim and not claim.is_within_clients:
        limit = min(1 / (1 + math.exp(-claim.epsilon(rounds))) + claim.delta, 1.0)
    return Membership(
        auc=auc,
        low=max(auc - error, 0.0),
        high=min(auc + error, 1.0),
        limit=limit,
        members=len(inside),
        outsiders=len(outside),
        rounds=rounds,
        retrained=trained is None,
    )


def _held_out(setup: LocalSetup) -> Block | None:
    """Whole clients that the run drew at random. A test file's may differ in other ways."""
    test, options = setup.dataset.test, setup.dataset.options
    if (
        test is None
        or test.client is None
        or not options.holdout
        or options.holdout_by != "clients"
    ):
        return None
    names, codes = np.unique(test.client, return_inverse=True)
    block = Block(test.x, test.y, Groups.by_code(codes, len(names)))
    return block.select(slice(MOST)) if len(names) >= FEWEST else None


def _train(setup: LocalSetup, effort: float) -> tuple[Tensor, int]:
    plan = undisturbed(setup.plan)
    training, sizes = plan.spec.training, setup.dataset.clients.sizes
    weights = sum(p.numel() for p in setup.learner.module.parameters())
    each = CLIENT + sizes.mean() * training.local_epochs * weights
    affordable = int(WORK * effort / (ROUND + each * plan.mechanism.sampler.rate * len(sizes)))
    state = (setup := replace(setup, plan=plan)).first_state(len(sizes))
    with open_fleet(setup, plan) as fleet:
        for _ in range(min(max(affordable, 1), plan.affordable(training.rounds))):
            state = next_state(setup, fleet, state) or state
    return state.params, state.round


def _losses(setup: LocalSetup, params: Tensor, block: Block) -> Array:
    scores = score_clients(setup.learner, params, block, ceiling=1e30)
    return np.asarray(scores.loss / scores.rows)
