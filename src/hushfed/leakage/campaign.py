"""The attacks on updates: the control, the spec's own setting, and each lever."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_field
from torch import Tensor

from hushfed.errors import first_line
from hushfed.leakage import closed_form, scoring
from hushfed.leakage.form import Kind, kind_of
from hushfed.leakage.gallery import Exhibit
from hushfed.leakage.imitation import Imitation
from hushfed.leakage.inference import Labels
from hushfed.leakage.knowledge import ENCODED, PIXELS, Attacker, Observed
from hushfed.leakage.levers import FEWEST_TRIALS, Budget, lever_settings, own_setting
from hushfed.leakage.matching import match
from hushfed.leakage.observing import ClientPath
from hushfed.leakage.priors import Prior, priors
from hushfed.leakage.results import inferences, reconstructions
from hushfed.leakage.victims import Truth, Victims, divide
from hushfed.randomness import Randomness
from hushfed.report import audit_wording
from hushfed.runs.audit_record import PriorName, Result, Setting

Tell = Callable[[str], object]


@dataclass(kw_only=True)
class Outcome:
    own: Setting
    control: Result | None = None
    results: list[Result] = field(default_factory=list)
    exhibits: list[Exhibit] = field(default_factory=list)
    kind: Kind = "table"
    obstacle: str | None = None  # Why no row can be searched for.
    pooled: bool = False
    strangers: bool = False
    too_large: list[Setting] = field(default_factory=list)
    victims: int = 0
    full_cohort: int | None = None  # The spec's, where `own` had to be smaller.


def attack_updates(path: ClientPath, effort: float, tell: Tell) -> Outcome:
    spec, learner = path.plan.spec, path.learner
    randomness, least = Randomness(spec.seed), learner.smallest_batch
    clients, eligible = path.dataset.clients, spec.training.min_examples
    own = own_setting(path.plan, clients.sizes[clients.sizes >= eligible], least)
    outcome = Outcome(own=replace_field(own, noise=spec.privacy is not None))
    victims, x, y = divide(clients, eligible, randomness.generator("audit"))
    if x.dtype.names or learner.integer_inputs or learner.sequences:
        outcome.obstacle = "its attacks are for rows of numbers, not for tokens or named inputs"
        return outcome
    torch.default_generator.manual_seed(int(randomness.generator("attack").integers(2**63)))
    outcome.kind, outcome.victims = kind_of(spec, x.shape[1:]), len(victims.members)
    box = PIXELS if x.dtype == np.uint8 else ENCODED if spec.data.features else None
    attacker = Attacker.of(learner, spec.training, learner.inputs(x), learner.targets(y), box)
    try:
        imitation = Imitation.of(attacker)
    except Exception as error:
        imitation = None
        outcome.obstacle = f"the model's gradient has no gradient of its own ({first_line(error)})"
    settings = lever_settings(least)
    whole = own
    if own.cohort > (spared := int(victims.sizes.sum()) // own.client_rows) > 0:
        own = replace_field(own, cohort=spared)
        outcome.own, outcome.full_cohort = replace_field(outcome.own, cohort=spared), whole.cohort
    settings.setdefault(own, ())
    # Central noise comes after the coordinator has looked, so it needs no attack of its own.
    noises = (False, True) if path.noises_in_time else (False,)
    campaign = Campaign(
        attacker=attacker,
        imitation=imitation,
        labels=Labels(attacker) if attacker.names_labels else None,
        priors=priors(attacker, outcome.kind),
        victims=victims,
        budget=Budget.of(attacker, effort, len(settings) * len(noises)),
        outcome=outcome,
    )
    tell("Control: the least batch, one step of plain SGD, and nothing in the way")
    outcome.control = campaign.control(path.bare(), Setting(batch=least))
    for place, (setting, levers) in enumerate(settings.items(), 1):
        tell(f"Attack {place}/{len(settings)}: {audit_wording.setting(setting)}")
        secure = setting == whole and spec.secure_aggregation is not None
        for noise in noises:
            results = campaign.attack(path, replace_field(setting, noise=noise), secure)
            outcome.results += [replace_field(result, levers=levers) for result in results]
    if spec.privacy and not path.noises_in_time:
        outcome.results += [replace_field(result, noise=True) for result in outcome.results]
    outcome.results.sort(key=lambda result: result.attack != "reconstruction")
    return outcome


@dataclass(frozen=True, kw_only=True)
class Campaign:
    attacker: Attacker
    imitation: Imitation | None
    labels: Labels | None
    priors: dict[PriorName, Prior]
    victims: Victims
    budget: Budget
    outcome: Outcome

    def control(self, path: ClientPath, setting: Setting) -> Result | None:
        attacker = replace(self.attacker, training=path.plan.spec.training)
        imitation = self.imitation and replace(self.imitation, attacker=attacker)
        bare = replace(self, attacker=attacker, imitation=imitation, outcome=Outcome(own=setting))
        truths = self._truths(path, setting, FEWEST_TRIALS)
        observed = path.observe(setting, truths)
        results = bare._reconstruct(
            observed, self.labels(observed) if self.labels else None, truths
        )
        return max(results, key=lambda result: result.score, default=None)

    def attack(self, path: ClientPath, setting: Setting, secure: bool) -> list[Result]:
        trials = self.budget.trials(setting, secure)
        if not trials or setting.rows > self.victims.sizes.sum():
            self.outcome.too_large.append(setting)
            return []
        truths = self._truths(path, setting, trials)
        self.outcome.pooled |= any(truth.pooled for truth in truths)
        self.outcome.strangers |= any(truth.strangers for truth in truths)
        observed = closed_form.without_adam(self.attacker, path.observe(setting, truths, secure))
        labels = self.labels(observed) if self.labels else None
        found = self._reconstruct(observed, labels, truths)
        return [*found, *inferences(self.attacker, observed, labels, truths)]

    def _truths(self, path: ClientPath, setting: Setting, trials: int) -> list[Truth]:
        """A seeded audit attacks the same rows with noise and without."""
        purpose = f"audit/{setting.batch}/{setting.steps}/{setting.cohort}/{setting.epochs}"
        return self.victims.trials(
            setting, trials, Randomness(path.plan.spec.seed).generator(purpose)
        )

    def _reconstruct(
        self, observed: Observed, labels: Tensor | None, truths: list[Truth]
    ) -> list[Result]:
        attacker, setting, effort = self.attacker, observed.setting, {}
        rows, exact = closed_form.recover(attacker, observed, *self.budget.inversion(setting))
        if rows is not None and (exact or self.imitation is None):
            guesses = rows[:, None, None].expand(-1, len(self.priors), 1, *rows.shape[1:])
        elif self.imitation is None:
            return []
        elif search := self.budget.search(self.imitation, setting, len(self.priors), len(truths)):
            guesses = match(self.imitation, observed, labels, [*self.priors.values()], search, rows)
            effort = {"iterations": search.iterations, "restarts": search.restarts}
        else:
            self.outcome.too_large.append(setting)
            return []
        true_rows = [attacker.inputs(truth.x) for truth in truths[: len(guesses)]]
        likenesses = {
            prior: [
                scoring.likeness(*pair, attacker.x) for pair in zip(true_rows, own, strict=True)
            ]
            for prior, own in zip(self.priors, guesses.unbind(1), strict=True)
        }
        firsts = {prior: found[0] for prior, found in likenesses.items()}
        self.outcome.exhibits.append(Exhibit(setting, true_rows[0], firsts))
        pictures = self.outcome.kind == "image" and attacker.box == PIXELS
        return list(reconstructions(setting, attacker.x, true_rows, likenesses, pictures, **effort))
