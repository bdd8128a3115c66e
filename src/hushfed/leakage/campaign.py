"""The attacks on updates: the control, the spec's own setting, and each ablation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from msgspec.structs import asdict
from msgspec.structs import replace as replace_field
from torch import Tensor

from hushfed.data.standard_form import REACH
from hushfed.errors import first_line
from hushfed.leakage import closed_form, inference, scoring
from hushfed.leakage.ablations import FEWEST_TRIALS, Budget, ablation_settings, own_setting
from hushfed.leakage.client_path import ClientPath
from hushfed.leakage.gallery import Exhibit
from hushfed.leakage.gradient_matching import match
from hushfed.leakage.inference import Labels
from hushfed.leakage.knowledge import ENCODED, PIXELS, Attacker, Observed
from hushfed.leakage.priors import Kind, Prior, kind_of, priors
from hushfed.leakage.scoring import Likeness
from hushfed.leakage.unrolled_training import UnrolledTraining
from hushfed.leakage.victims import MOST_CANDIDATES, Truth, Victims, divide
from hushfed.learning.metrics import area_under_curve
from hushfed.randomness import Randomness
from hushfed.report import audit_wording
from hushfed.runs.audit_record import Attack, PriorName, Result, Setting

Tell = Callable[[str], object]


@dataclass(kw_only=True)
class Outcome:
    own: Setting
    control: Result | None = None
    results: list[Result] = field(default_factory=list)
    exhibits: list[Exhibit] = field(default_factory=list)
    kind: Kind = "table"
    obstacle: str | None = None  # Why no row can be searched for.
    applies: bool = True  # Whether the run has a network to attack.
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
    if spec.works_on_cells:
        outcome.obstacle = "its attacks are for a network's updates, not for counts and sums"
        outcome.applies = False
        return outcome
    if spec.training.algorithm:
        outcome.obstacle = "its attacks are for FedAvg's updates, not for your algorithm's answers"
        return outcome
    victims, x, y = divide(clients, eligible, randomness.generator("audit"))
    if x.dtype.names or learner.integer_inputs or learner.sequences:
        outcome.obstacle = "its attacks are for rows of numbers, not for tokens or named inputs"
        return outcome
    if learner.loss.takes_whole:
        outcome.obstacle = "its attacks are for a loss of one tensor, not of a tuple or dictionary"
        return outcome
    torch.default_generator.manual_seed(int(randomness.generator("attack").integers(2**63)))
    outcome.kind, outcome.victims = kind_of(spec, x.shape[1:]), len(victims.members)
    box = PIXELS if x.dtype == np.uint8 else ENCODED if spec.data.features else None
    box = (-REACH, REACH) if spec.reads_cells else box
    attacker = Attacker.of(learner, spec.training, learner.inputs(x), learner.targets(y), box)
    try:
        unrolled = UnrolledTraining.of(attacker)
    except Exception as error:
        unrolled = None
        outcome.obstacle = f"the model's gradient has no gradient of its own ({first_line(error)})"
    settings = ablation_settings(least)
    whole = own
    if own.cohort > (spared := int(victims.sizes.sum()) // own.client_rows) > 0:
        own = replace_field(own, cohort=spared)
        outcome.own, outcome.full_cohort = replace_field(outcome.own, cohort=spared), whole.cohort
    settings.setdefault(own, ())
    # Central noise comes after the coordinator has looked, so it needs no attack of its own.
    noises = (False, True) if path.noises_in_time else (False,)
    campaign = Campaign(
        attacker=attacker,
        unrolled=unrolled,
        labels=Labels(attacker) if attacker.names_labels else None,
        priors=priors(attacker, outcome.kind),
        victims=victims,
        budget=Budget.of(attacker, effort, len(settings) * len(noises)),
        outcome=outcome,
    )
    tell("Control attack: the smallest batch, one step of plain SGD, and no defence")
    outcome.control = campaign.control(path.bare(), Setting(batch=least))
    for place, (setting, ablations) in enumerate(settings.items(), 1):
        tell(f"Attack {place}/{len(settings)}: {audit_wording.setting(setting)}")
        secure = setting == whole and spec.secure_aggregation is not None
        for noise in noises:
            results = campaign.attack(path, replace_field(setting, noise=noise), secure)
            outcome.results += [replace_field(result, levers=ablations) for result in results]
    if spec.privacy and not path.noises_in_time:
        outcome.results += [replace_field(result, noise=True) for result in outcome.results]
    outcome.results.sort(key=lambda result: result.attack != "reconstruction")
    return outcome


@dataclass(frozen=True, kw_only=True)
class Campaign:
    attacker: Attacker
    unrolled: UnrolledTraining | None
    labels: Labels | None
    priors: dict[PriorName, Prior]
    victims: Victims
    budget: Budget
    outcome: Outcome

    def control(self, path: ClientPath, setting: Setting) -> Result | None:
        attacker = replace(self.attacker, training=path.plan.spec.training)
        unrolled = self.unrolled and replace(self.unrolled, attacker=attacker)
        bare = replace(self, attacker=attacker, unrolled=unrolled, outcome=Outcome(own=setting))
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
        if rows is not None and (exact or self.unrolled is None):
            guesses = rows[:, None, None].expand(-1, len(self.priors), 1, *rows.shape[1:])
        elif self.unrolled is None:
            return []
        elif search := self.budget.search(self.unrolled, setting, len(self.priors), len(truths)):
            guesses = match(self.unrolled, observed, labels, [*self.priors.values()], search, rows)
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


TARGET_TOLERANCE = 0.1  # Of the deviation between rows' targets.


def inferences(
    attacker: Attacker, observed: Observed, labels: Tensor | None, truths: Sequence[Truth]
) -> Iterator[Result]:
    setting, known = observed.setting, attacker.y
    if labels is not None:
        shares = known.bincount() / len(known)
        likely = (1 - (1 - shares) ** setting.rows > 0.5).nonzero()[:, 0].tolist()
        guess, sets = set(likely or [int(shares.argmax())]), [set(t.y.tolist()) for t in truths]
        hits = [set(found.tolist()) == true for found, true in zip(labels, sets, strict=True)]
        yield _result(setting, "labels", "learnt", hits, [guess == true for true in sets])
    if attacker.names_targets:
        known = known.reshape(len(known), -1)
        true = torch.tensor(np.stack([t.y.reshape(len(t.y), -1).mean(0) for t in truths]))
        near = [
            ((guess - true).abs() <= TARGET_TOLERANCE * known.std(0, correction=0)).all(1).tolist()
            for guess in (inference.mean_targets(attacker, observed), known.mean(0))
        ]
        yield _result(setting, "targets", "learnt", *near)
    if attacker.first and all(len(truth.outsiders) for truth in truths):
        areas = []
        for trial, truth in enumerate(truths):
            used = truth.x[:: -(-len(truth.x) // MOST_CANDIDATES)]
            candidates = attacker.inputs(np.concatenate([used, truth.outsiders]))
            nearness = inference.nearness_to_span(attacker, observed, trial, candidates)
            area = area_under_curve(nearness, np.arange(len(nearness)) < len(used))
            areas.append(0.5 if area is None else area)
        yield _result(setting, "span", "none", areas, [0.5] * len(areas))


def reconstructions(
    setting: Setting,
    known: Tensor,
    true_rows: Sequence[Tensor],
    likenesses: Mapping[PriorName, Sequence[Likeness]],
    pictures: bool,
    **effort: int,
) -> Iterator[Result]:
    """The prior's own guess is the best of several, chosen with the truth in hand."""
    guesses = scoring.prior_guesses(known, setting.rows)
    alone = [[float(scoring.assigned(x, guess)[1].mean()) for x in true_rows] for guess in guesses]
    blend = [float(scoring.correlations(x, x.mean(0, keepdim=True)).mean()) for x in true_rows]
    for prior, found in likenesses.items():
        # Among many guesses some fit by luck: as many as fit the rows of another trial.
        swapped = zip(true_rows, [*found[1:], found[0]], strict=True)
        luck = np.mean(
            [scoring.likeness(x, other.matched, known).recovered for x, other in swapped]
        )
        yield _result(
            setting,
            "reconstruction",
            prior,
            [float(one.correlations.mean()) for one in found],
            max(alone, key=sum),
            batch_average=float(np.mean(blend)),
            recovered=max(float(np.mean([one.recovered for one in found]) - luck), 0.0),
            relative_error=float(np.mean([one.relative_error for one in found])),
            psnr=float(np.median([one.psnr for one in found])) if pictures else None,
            **effort,
        )


def _result(
    setting: Setting,
    attack: Attack,
    prior: PriorName,
    scores: Sequence[float],
    alone: Sequence[float],
    **more: Any,
) -> Result:
    return Result(
        **asdict(setting),
        attack=attack,
        prior=prior,
        score=float(np.mean(scores)),
        spread=float(np.std(scores, ddof=1)),
        prior_only=float(np.mean(alone)),
        prior_only_spread=float(np.std(alone, ddof=1)),
        clients=len(scores),
        **more,
    )
