"""The settings that an audit tries, and the work that each gets.

Work follows from the model's size and never from a clock, so that a seeded audit repeats. Its
unit is about a second of one core.
"""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from torch.utils.flop_counter import FlopCounterMode

from hushfed.data.clients import Indices
from hushfed.leakage.knowledge import Attacker
from hushfed.leakage.unrolled_training import UnrolledTraining, staging
from hushfed.learning.inputs import call
from hushfed.rounds.plan import Plan
from hushfed.runs.audit_record import ABLATIONS, Setting

SEARCH_WORK, OBSERVING_WORK = 100.0, 35.0  # Of a whole audit at effort 1.
OVERDRAFT = 3  # A setting that needs more than so many shares for the least attack is left out.
FEWEST_TRIALS, FEWEST_ITERATIONS = 3, 20
MOST_VALUES = 1 << 27
MOST_ROWS = 2048  # Of one reconstruction. Matching guesses to rows takes the cube of their count.


def ablation_settings(least_batch: int) -> dict[Setting, tuple[str, ...]]:
    """Each setting, with the ablations whose curves it lies on."""
    settings: dict[Setting, tuple[str, ...]] = {}
    for ablation, sizes in ABLATIONS.items():
        for size in sizes:
            setting = replace(Setting(), **{ablation: size})
            setting = replace(setting, batch=max(setting.batch, least_batch))
            settings[setting] = (*settings.get(setting, ()), ablation)
    return settings


def own_setting(plan: Plan, sizes: Indices, least_batch: int) -> Setting:
    """The spec's, for the median client and whole batches. DP-SGD's is that of the least client.

    With a helper the cohort is one client, since the coordinator can invent the rest of a batch.
    """
    spec, training = plan.spec, plan.spec.training
    by_example = spec.privacy and spec.privacy.is_within_clients
    planned = int(sizes.min()) if training.batch_size == "full" else training.min_examples
    rows = max(planned if by_example else int(np.median(sizes)), least_batch)
    batch = rows if training.batch_size == "full" else min(training.batch_size, rows)
    return Setting(
        batch=batch,
        steps=rows // batch * training.local_epochs,
        epochs=training.local_epochs,
        cohort=max(plan.group_size, 1) if spec.secure_aggregation and not spec.uses_helper else 1,
    )


@dataclass(frozen=True, kw_only=True)
class Search:
    trials: int
    iterations: int
    restarts: int
    stages: int  # The most that the local steps are unrolled in.


@dataclass(frozen=True, kw_only=True)
class Budget:
    effort: float
    shares: int  # The settings that the work is divided between.
    weights: int
    row: float  # The work of one forward pass over one row.

    @staticmethod
    def of(attacker: Attacker, effort: float, shares: int) -> "Budget":
        with FlopCounterMode(display=False) as counter:
            call(attacker.module, attacker.x[[0, 0]])
        weights = attacker.learner.layout.size
        # Some layers' products go uncounted, but no model does less than use each weight once.
        flops = max(counter.get_total_flops() / 2, 2 * weights) + 300 * attacker.x[0].numel()
        return Budget(effort=effort, shares=shares, weights=weights, row=flops * 2.5e-11)

    def trials(self, setting: Setting, secure: bool) -> int:
        """How many updates to observe, or 0 where even the fewest would cost too much."""
        per_weight = 2e-7 if secure else 3e-8 if setting.noise else 3e-9
        client = 1e-3 * secure + 2e-4 * setting.steps + per_weight * self.weights
        work = setting.cohort * (client + (2e-6 + 4 * self.row) * setting.batch * setting.steps)
        work += 64 * self.row + 3e-10 * self.weights * min(setting.rows + 50, 600)
        share = OBSERVING_WORK * self.effort / self.shares
        if FEWEST_TRIALS * work > 2 * OVERDRAFT * share and setting.rows > 2:
            return 0
        most = min(share / work, 20 * self.effort, MOST_VALUES / self.weights)
        return max(FEWEST_TRIALS, int(most))

    def inversion(self, setting: Setting) -> tuple[int, int]:
        """The trials and iterations for inverting the layers before the first dense one."""
        share, root = SEARCH_WORK * self.effort / self.shares, math.sqrt(self.effort)
        affordable = share / FEWEST_TRIALS / (5e-4 + 3 * self.row)
        iterations = max(FEWEST_ITERATIONS * 3, int(min(affordable, 150 * root)))
        return max(FEWEST_TRIALS, round(5 * root)), 0 if setting.noise else iterations

    def search(
        self, unrolled: UnrolledTraining, setting: Setting, priors: int, seen: int
    ) -> Search | None:
        """Gradient matching's work on so many `seen` updates, unless it would cost too much."""
        if setting.rows > MOST_ROWS:
            return None
        root, share = math.sqrt(self.effort), SEARCH_WORK * self.effort / self.shares
        mixes = unrolled.attacker.learner.smallest_batch > 1  # Merged batches would differ.
        stages = max(ABLATIONS["steps"]) if mixes else max(2, round(2 * self.effort))
        depth = staging(setting, stages)[1]

        def iteration(trials: int, restarts: int) -> float:
            guesses = trials * restarts * priors
            passes = 3 * depth * (1 if unrolled.vectorised else guesses * setting.cohort)
            rows = guesses * setting.rows * depth / staging(setting, stages)[0]
            products = 1e-10 * rows * min(setting.rows, 500) * math.sqrt(self.weights)
            own = guesses * depth * (setting.cohort if depth > 1 or mixes else 1)
            followed = 16 * self.row * rows + 2e-4 * own if unrolled.others else 0
            memory = 2e-9 * self.weights * (2 * depth + trials)
            return 1.5e-3 * passes + memory + 7 * self.row * rows + products + followed

        most = max(FEWEST_ITERATIONS, round(100 * root))
        if setting.rows <= 2 and not setting.noise:  # The control is such, and must not starve.
            most, share = 3 * most, 2 * share
        trials = min(seen, max(FEWEST_TRIALS, round(4 * root)))
        if 2 * FEWEST_ITERATIONS * iteration(trials, 1) > share:
            trials = FEWEST_TRIALS
        if FEWEST_ITERATIONS * iteration(trials, 1) > OVERDRAFT * share and setting.rows > 2:
            return None
        counts = range(1, 1 + round(3 * root))
        restarts = max((n for n in counts if most * iteration(trials, n) <= share), default=1)
        iterations = min(max(int(share / iteration(trials, restarts)), FEWEST_ITERATIONS), most)
        return Search(trials=trials, iterations=iterations, restarts=restarts, stages=stages)
