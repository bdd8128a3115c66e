"""The stages before and after a run's own rounds: their specs, and what they cannot go with."""

from typing import Literal

from msgspec.structs import replace

from hushfed.spec.facts import Rule
from hushfed.spec.schema import Aggregation, Model, Population, Run, Spec

StageName = Literal["scale", "evaluate"]


def stage_rounds(spec: Spec) -> dict[StageName, int]:
    """Of a settled spec. Evaluation takes a third round where no scale gives the constant guess."""
    rounds: dict[StageName, int] = {}
    if spec.scaling:
        rounds["scale"] = spec.scaling.rounds or 1
    if spec.privacy and spec.privacy.evaluate:
        rounds["evaluate"] = 2 if spec.boosts_trees else 3
    return rounds


def stage_spec(spec: Spec, name: StageName, population: int) -> Spec:
    """A stage is a small run of statistics, with the run's own unit, trust and hiding."""
    privacy, inside = spec.privacy, bool(spec.privacy and spec.privacy.is_within_clients)
    training = replace(spec.training, rounds=stage_rounds(spec)[name], algorithm=None)
    people = replace(spec.population, size=population)
    if name == "evaluate":  # Every held-out unit is invited.
        training = replace(
            training, sampling="all", cohort=None, max_participations=None, min_cohort=0
        )
        held = max(round(population * spec.data.holdout / (1 - spec.data.holdout)), 1)
        people = Population(size=population if inside else held, dropout=people.dropout)
        training = replace(training, min_examples=1) if inside else training
        if spec.checks_in:  # Some never wake, so it cannot wait for all.
            places = spec.training.cohort if inside else max(held // 2, 1)
            training = replace(training, sampling="check-in", cohort=places)
    return Spec(
        seed=spec.seed,
        data=replace(spec.data, task="statistics", target=None),
        model=Model(),
        training=training,
        aggregation=Aggregation(clip=1.0, weighting="examples" if inside else "equal"),
        privacy=privacy and replace(privacy, noise="independent", min_separation=1, evaluate=None),
        secure_aggregation=spec.secure_aggregation,
        population=people,
        deployment=spec.deployment,
        run=Run(threads=spec.run.threads),
    )


def allows_evaluation(spec: Spec) -> bool:
    """Whether the held-out units can score this run's model at no further ε."""
    data, training, privacy = spec.data, spec.training, spec.privacy
    assert privacy
    if not data.holdout or data.holdout_by != ("rows" if privacy.is_within_clients else "clients"):
        return False  # No whole unit is held out.
    if spec.evaluation:
        return False  # The held-out units spend their ε on each round's scores.
    if spec.task_is_statistics or training.algorithm or spec.model.has_own_loss:
        return False  # The outputs are not known to be logits or amounts.
    if spec.personalisation or spec.controller:
        return False  # There is no single model, or no fixed length.
    if privacy.trust != "central" or privacy.is_within_clients or spec.checks_in:
        return True
    # Inviting every held-out unit would give these two a weaker adjacency than the run's.
    secret = training.sampling != "all" and privacy.amplification and privacy.noise != "blt"
    return not (training.sampling == "fixed" or (secret and spec.secure_aggregation))


STAGE_RULES: tuple[Rule, ...] = (
    Rule(
        code="evaluation-needs-held-out-units",
        applies=lambda spec, facts: (
            spec.privacy
            and spec.privacy.evaluate
            and not (allows_evaluation(spec) and facts.scorable)
        ),
        why="privacy.evaluate scores one model, with one label or amount a row, on whole units "
        "that data.holdout sets aside. It does not go with a loss or algorithm of your own, "
        "[evaluation], [personalisation], [controller], fixed cohorts, or secret ones under secure "
        "aggregation.",
        fix='Set data.holdout, by "clients" (by "rows" for units inside clients), or remove '
        "privacy.evaluate.",
    ),
    Rule(
        code="section-needs-ranges",
        applies=lambda spec, _: (
            spec.reads_cells
            and any((spec.personalisation, spec.gossip, spec.evaluation, spec.controller))
        ),
        why="[personalisation], [gossip], [evaluation] and [controller] need a network whose "
        "inputs are known before the run.",
        fix='Remove those sections, or set model.kind = "mlp" and data.encoding.scale = "ranges" '
        "and give each numeric column a range.",
    ),
    Rule(
        code="trees-and-statistics-take-sums",
        applies=lambda spec, _: (
            spec.works_on_cells
            and (
                spec.aggregation.robust
                or spec.aggregation.clip == "adaptive"
                or spec.early_stopping
                or spec.training.algorithm
                or spec.model.init
                or spec.model.loss not in (None, "cross_entropy", "mse")
            )
        ),
        why="Trees and statistics come from plain sums, each with a clip of its own, over a number "
        "of rounds that is fixed in advance.",
        fix="Remove aggregation.rule, an adaptive aggregation.clip, [early_stopping], "
        'training.algorithm, model.init and model.loss, or set model.kind = "mlp".',
    ),
    Rule(
        code="trees-and-statistics-count-units-once",
        applies=lambda spec, _: (
            spec.works_on_cells
            and "aggregation.weighting" not in (spec.automatic or ())
            and spec.aggregation.weighting
            != ("examples" if spec.privacy and spec.privacy.is_within_clients else "equal")
        ),
        why="In trees and statistics each privacy unit counts once.",
        fix="Remove aggregation.weighting.",
    ),
    Rule(
        code="statistics-have-their-rounds",
        applies=lambda spec, _: (
            spec.task_is_statistics
            and not spec.data.target
            and "training.rounds" not in (spec.automatic or ())
            and spec.training.rounds
            != (2 if spec.data.encoding and 0 in spec.data.encoding.category_counts else 1)
        ),
        why="Statistics take one round for the histograms, and one more for any numeric columns.",
        fix="Remove training.rounds.",
    ),
)
