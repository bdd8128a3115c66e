"""What the coordinator sees of some rows, from the code that real clients run."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_key

from hushfed.data.clients import Clients, Indices
from hushfed.data.dataset import Dataset
from hushfed.data.tags import NUMBERS
from hushfed.leakage.knowledge import Observed
from hushfed.leakage.victims import Truth
from hushfed.learning.batches import step_seed
from hushfed.learning.choice import choose_engine
from hushfed.learning.learner import Learner
from hushfed.privacy.mechanism import ExampleLevel, LocalNoise, SharedSkellam
from hushfed.privacy.noise import add_noise
from hushfed.randomness import Randomness, client_words
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.fleet import Train
from hushfed.rounds.halves import client_half, engine_training, own_starts
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure import SCORES, secure_sum
from hushfed.runs.audit_record import Setting
from hushfed.secagg.messages import Invite
from hushfed.secagg.outcome import Summed
from hushfed.spec.schema import Aggregation, Spec, Training
from hushfed.updates.bounding import Tally


@dataclass(frozen=True, kw_only=True)
class ClientPath:
    plan: Plan
    dataset: Dataset
    learner: Learner  # Its module has the weights under audit.
    whole: Learner  # With the layers that stay on a client.

    @property
    def noises_in_time(self) -> bool:
        """Whether the spec's noise is there before the coordinator looks. Central noise is not."""
        return isinstance(self.plan.mechanism, LocalNoise | SharedSkellam | ExampleLevel)

    def bare(self) -> "ClientPath":
        """Plain SGD, with nothing between a gradient and the coordinator."""
        spec = Spec(
            seed=self.plan.spec.seed,
            training=Training(lr=1.0),
            aggregation=Aggregation(),
            personalisation=self.plan.spec.personalisation,
            run=self.plan.spec.run,
        )
        return replace(self, plan=replace(self.plan, spec=spec, claim=None))

    def observe(self, setting: Setting, truths: list[Truth], secure: bool = False) -> Observed:
        """Unless it is `secure`, a cohort's sum is taken without the protocol's rounding."""
        plan, dataset = self._plan_for(setting), replace(self.dataset, devices=None, tags=NUMBERS)
        training, mechanism = engine_training(plan.spec), plan.mechanism
        sizes = np.array([setting.client_rows if training is plan.spec.training else 1])
        choice = choose_engine(
            self.whole,
            training,
            plan.spec.run.engine,
            *dataset.sample(),
            sizes,
            own_starts=own_starts(plan.spec),
        )
        randomness, members = Randomness(plan.spec.seed), np.arange(setting.cohort)
        key, means = randomness.key("audit"), []
        params, deviation = self.learner.layout.read(self.learner.module), 0.0
        if isinstance(mechanism, LocalNoise | SharedSkellam):
            noises = setting.cohort if isinstance(mechanism, LocalNoise) else 1
            deviation = mechanism.multiplier * mechanism.bound.sensitivity * noises**0.5
        for trial, truth in enumerate(truths):
            # Each trial of each setting is a round of its own, and so has noise of its own.
            number = 1 + hash((trial, setting.batch, setting.steps, setting.cohort)) % 2**31
            request, clients = Train(number, params, key), choice.feeding(truth.block())
            half = client_half(plan, choice.engine, dataset)
            blocks = np.split(members, members[:: half.block_size(setting.client_rows)][1:])
            if secure:
                tally = _secure_tally(plan, half, request, clients, blocks)
            else:
                tally = Tally.sum(len(params), (half.train(request, clients, b) for b in blocks))
            total = tally.total
            if isinstance(mechanism, SharedSkellam) and not secure:
                # The least noise that the clients' shares put on any sum that they unmask.
                total = add_noise(total, deviation, randomness.stream("audit-noise", number))
            means.append((total / (tally.weight or 1)).to(params.dtype))
        return Observed(
            setting=setting,
            updates=torch.stack(means),
            deviation=deviation / setting.cohort,
            dropout_seed=step_seed(client_words(key, members)[0], 0),
        )

    def _plan_for(self, setting: Setting) -> Plan:
        spec = self.plan.spec
        training = replace_key(
            spec.training,
            batch_size=setting.batch,
            local_epochs=setting.epochs,
            min_examples=setting.client_rows,
        )
        plan = replace(
            self.plan,
            spec=replace_key(spec, training=training),
        )
        if setting.noise:
            return plan
        return replace(plan, spec=replace_key(plan.spec, privacy=None), claim=None)


def _secure_tally(
    plan: Plan, half: ClientHalf, request: Train, clients: Clients, blocks: list[Indices]
) -> Tally:
    """The masks cancel in the sum, so they are left out."""
    members = tuple(np.concatenate(blocks).tolist())
    hidden = secure_sum(plan, request, Invite(0, members, bytes(32)))
    total = hidden.terms.shape.zeros()
    for block in blocks:
        uploads = half.uploads(request, clients, block)
        if hidden.bound.score_share:  # Scores take their room in the vector, and are not attacked.
            uploads = replace(uploads, scores=torch.zeros(len(block), SCORES, dtype=torch.float64))
        for place in range(len(block)):
            if (vector := hidden.vector(uploads, place)) is not None:
                total.add(vector)
    return hidden.tally(Summed(total, members, {}))
