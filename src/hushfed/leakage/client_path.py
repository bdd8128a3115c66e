"""What the coordinator sees of some rows, from the code that real clients run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_key

from hushfed.coordination.setup import LocalSetup, with_rows
from hushfed.data.dataset import Dataset
from hushfed.data.tags import NUMBERS
from hushfed.leakage.knowledge import Observed
from hushfed.leakage.victims import Truth
from hushfed.learning.batches import step_seed
from hushfed.learning.learner import Learner
from hushfed.privacy.noise import add_noise
from hushfed.randomness import client_words
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import secure_sum
from hushfed.runs.audit_record import Setting
from hushfed.secagg.messages import Invite
from hushfed.secagg.outcome import Summed
from hushfed.spec.schema import Spec, Training
from hushfed.updates.clipping import SCORES, PartialSum, Uploads


@dataclass(frozen=True)
class ClientPath:
    setup: LocalSetup  # Its module has the weights under audit.

    @property
    def plan(self) -> Plan:
        return self.setup.plan

    @property
    def dataset(self) -> Dataset:
        return self.setup.dataset

    @property
    def learner(self) -> Learner:
        return self.setup.learner

    @property
    def whole(self) -> Learner:
        return self.setup.whole

    @property
    def noises_in_time(self) -> bool:
        """Whether the spec's noise is there before the coordinator looks. Central noise is not."""
        return self.plan.mechanism.noises_uploads or self.plan.mechanism.shared_multiplier > 0

    def bare(self) -> "ClientPath":
        """Plain SGD, with nothing between a gradient and the coordinator."""
        own = self.plan.spec
        spec = Spec(
            seed=own.seed,
            training=Training(lr=1.0),
            personalisation=own.personalisation,
            run=own.run,
        )
        return ClientPath(replace(self.setup, plan=replace(self.plan, spec=spec, claim=None)))

    def observe(self, setting: Setting, truths: list[Truth], secure: bool = False) -> Observed:
        """Unless it is `secure`, a cohort's sum is taken without the protocol's rounding."""
        plan, members = self._plan_for(setting), np.arange(setting.cohort)
        mechanism, params = plan.mechanism, self.learner.layout.read(self.learner.module)
        # Each victim's row stands for a person of its own, which leaks the most.
        dataset = replace(
            self.dataset, devices=None, persons=None, tags=NUMBERS, own_test_rows=None
        )
        setup = with_rows(replace(self.setup, plan=plan), dataset, setting.client_rows)
        key, means, deviation = mechanism.randomness.key("audit"), [], 0.0
        if not mechanism.sends_counts:
            # Not the noise that the coordinator adds itself.
            multiplier = mechanism.shared_multiplier or mechanism.noise_on_sum(setting.cohort)
            deviation = multiplier * mechanism.clipper.sensitivity
        secure = secure and not plan.spec.uses_helper
        for trial, truth in enumerate(truths):
            # Each trial of each setting is a round of its own, and so has noise of its own.
            number = 1 + hash((trial, setting.batch, setting.steps, setting.cohort)) % 2**31
            request, clients = (
                Request.to_train(number, params, key),
                setup.choice.feeding(truth.block()),
            )
            side = setup.client_side()
            size = side.block_size(setting.client_rows, len(params))
            blocks = np.split(members, members[::size][1:])
            if secure:
                uploads = (side.uploads(request, clients, block) for block in blocks)
                summed = _secure_sum(plan, request, tuple(members.tolist()), uploads)
            else:
                summed = PartialSum.of(
                    len(params), (side.partial_sum(request, clients, b) for b in blocks)
                )
            total = summed.total
            if mechanism.shared_multiplier and not secure:
                # A helper's noise, or the least that the clients' shares put on any sum.
                total = add_noise(
                    total, deviation, mechanism.randomness.stream("audit-noise", number)
                )
            means.append((total / (summed.weight or 1)).to(params.dtype))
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
            # The coordinator knows the rate and the decay, so neither hides anything from it.
            schedule="constant",
            warmup_rounds=0,
            weight_decay=0.0,
        )
        spec = replace_key(spec, training=training, run=replace_key(spec.run, device="cpu"))
        if setting.noise:
            return replace(self.plan, spec=spec)
        return replace(self.plan, spec=replace_key(spec, privacy=None), claim=None)


def _secure_sum(
    plan: Plan, request: Request, members: tuple[int, ...], blocks: Iterable[Uploads]
) -> PartialSum:
    """The masks cancel in the sum, so they are left out."""
    hidden = secure_sum(plan, request, Invite(0, members, bytes(32)))
    total = hidden.config.shape.zeros()
    for uploads in blocks:
        count = len(uploads.members)
        if (
            hidden.clipper.score_share
        ):  # Scores take their room in the vector, and are not attacked.
            uploads = replace(uploads, scores=torch.zeros(count, SCORES, dtype=torch.float64))
        for place in range(count):
            if (vector := hidden.vector(uploads, place)) is not None:
                total.add(vector)
    return hidden.decoded(Summed(total, members, {}))
