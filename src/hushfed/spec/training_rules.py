"""The rows of the table of refusals on the model and its training."""

from itertools import pairwise

from hushfed.spec.facts import Rule, exceeds, is_sampled, size_of
from hushfed.spec.sections.model import LOSS_TASKS

MODEL_SOURCE_RULES: tuple[Rule, ...] = (
    Rule(
        code="kind-or-factory",
        applies=lambda spec, _: spec.model.kind and spec.model.factory,
        why="model.kind and model.factory each give the model.",
        fix="Remove one of them.",
    ),
)

TRAINING_RULES: tuple[Rule, ...] = (
    Rule(
        code="nobody-eligible",
        applies=lambda _, facts: facts.eligible == 0,
        why="No client has the {spec.training.min_examples} examples that it needs to take part.",
        fix="Lower training.min_examples, or give clients with more rows.",
    ),
    Rule(
        code="sampling-needs-cohort",
        applies=lambda spec, _: is_sampled(spec) and not spec.training.cohort,
        why='training.sampling = "{spec.training.sampling}" needs a cohort size.',
        fix='Set training.cohort, or training.sampling = "all".',
    ),
    Rule(
        code="cohort-too-large",
        applies=lambda spec, facts: (
            is_sampled(spec) and exceeds(spec.training.cohort, size_of(spec, facts))
        ),
        why="training.cohort = {spec.training.cohort} is more than the population of {size:,}, "
        "which is counted after the holdout.",
        fix='Lower training.cohort, or set training.sampling = "all".',
    ),
    Rule(
        code="fixed-needs-whole-population",
        applies=lambda spec, facts: (
            spec.training.sampling == "fixed" and exceeds(spec.population.size, facts.clients)
        ),
        why="A fixed cohort drawn from the data's {facts.clients} clients picks each more often "
        "than population.size = {spec.population.size} says.",
        fix='Set population.size = {facts.clients}, or training.sampling = "poisson".',
    ),
    Rule(
        code="min-cohort-unreachable",
        applies=lambda spec, facts: exceeds(
            spec.training.min_cohort,
            spec.training.cohort
            if spec.training.sampling in ("fixed", "check-in")
            else size_of(spec, facts),
        ),
        why="No round can reach training.min_cohort = {spec.training.min_cohort}.",
        fix="Lower training.min_cohort.",
    ),
    Rule(
        code="check-in-needs-one-message",
        applies=lambda spec, _: spec.checks_in and spec.secure_aggregation and not spec.uses_helper,
        why="SecAgg+ needs a whole cohort awake at once, and in check-in rounds each client comes "
        "and goes alone.",
        fix='Set secure_aggregation.protocol = "helper", or another training.sampling.',
    ),
    Rule(
        code="check-in-rounds-are-alike",
        applies=lambda spec, _: spec.checks_in and (spec.schedule or spec.gossip),
        why="Check-in rounds need a coordinator, and the same cohort size and noise in every "
        "round.",
        fix="Remove [schedule] and [gossip], or set another training.sampling.",
    ),
    Rule(
        code="check-in-cannot-fill",
        applies=lambda spec, facts: (
            spec.checks_in
            and spec.training.max_participations
            and "training.rounds" not in (spec.automatic or ())
            and exceeds(
                spec.training.rounds
                * (spec.training.cohort or 0)
                / spec.training.max_participations,
                size_of(spec, facts),
            )
        ),
        why="{size:,} units, each in at most {spec.training.max_participations:,} rounds, cannot "
        "fill {spec.training.rounds:,} rounds of {spec.training.cohort} places.",
        fix="Raise training.max_participations, or lower training.rounds or training.cohort.",
    ),
    Rule(
        code="momentum-needs-sgd",
        applies=lambda spec, _: spec.training.momentum and spec.training.optimizer != "sgd",
        why="training.momentum belongs to the built-in SGD; other optimisers have their own.",
        fix='Remove training.momentum, or set training.optimizer = "sgd".',
    ),
    Rule(
        code="proximal-overshoots",
        applies=lambda spec, _: (
            (training := spec.training).optimizer == "sgd"
            and training.lr * training.proximal >= 2 * (1 + training.momentum)
        ),
        why="With training.lr = {spec.training.lr:g} and training.proximal = "
        "{spec.training.proximal:g}, each step overshoots the round's starting weights by as much "
        "as it had drifted, or more.",
        fix="Lower one of them, so that their product is at most 1.",
    ),
    Rule(
        code="loss-fits-task",
        applies=lambda spec, facts: (
            (task := facts.task or spec.data.task) in ("classification", "regression")
            and LOSS_TASKS.get(spec.model.loss, task) != task
        ),
        why='model.loss = "{spec.model.loss}" is for the other task.',
        fix="Remove model.loss, or remove data.task, which the loss then settles.",
    ),
    Rule(
        code="key-of-another-loss",
        applies=lambda spec, _: (
            ((model := spec.model).class_weights and model.loss not in (None, "cross_entropy"))
            or (model.huber_delta and model.loss != "huber")
            or (model.quantiles and model.loss != "pinball")
        ),
        why='model.class_weights belongs to the loss "cross_entropy", model.huber_delta to '
        '"huber" and model.quantiles to "pinball".',
        fix="Set that model.loss, or remove the key.",
    ),
    Rule(
        code="own-optimizer-is-whole",
        applies=lambda spec, _: (
            (":" in spec.training.optimizer and spec.training.weight_decay)
            or (":" in spec.server.optimizer and (spec.server.lr != 1 or spec.server.momentum))
        ),
        why="An optimiser of your own brings its own weight decay, momentum and learning rate.",
        fix="Set those where you make it, and remove training.weight_decay, or server.lr and "
        "server.momentum.",
    ),
    Rule(
        code="own-update-is-whole",
        applies=lambda spec, _: (
            (training := spec.training).update
            and (":" in training.optimizer or training.proximal or training.algorithm)
        ),
        why="A client update of your own does all of local training, so an optimiser of your own, "
        "training.proximal or an algorithm would never run beside it.",
        fix="Move those into the update, or remove the update.",
    ),
    Rule(
        code="own-algorithm-is-whole",
        applies=lambda spec, _: (
            spec.training.algorithm and ":" in spec.training.optimizer + spec.server.optimizer
        ),
        why="An algorithm of your own takes its own steps, so an optimiser of your own would "
        "never run beside it.",
        fix="Make the optimiser inside the algorithm, or remove the algorithm.",
    ),
    Rule(
        code="own-update-needs-whole-clients",
        applies=lambda spec, _: (
            spec.training.update and spec.privacy and spec.privacy.is_within_clients
        ),
        why='With privacy.unit = "{spec.privacy.unit}", each unit\'s gradient is clipped on its '
        "own, and a client update of your own would mix the units before that clip.",
        fix="Give a loss and a client optimiser of your own in its place, or an algorithm, which "
        "answers for each unit alone.",
    ),
    Rule(
        code="schedule-in-order",
        applies=lambda spec, _: (
            spec.schedule and any(a >= b for a, b in pairwise((1, *spec.schedule.from_round)))
        ),
        why="schedule.from_round lists the rounds in which something changes.",
        fix="List them in rising order, from 2 up.",
    ),
    Rule(
        code="schedule-needs-values",
        applies=lambda spec, _: (
            (schedule := spec.schedule)
            and {len(v) for v in (schedule.cohort, schedule.noise) if v is not None}
            != {len(schedule.from_round)}
        ),
        why="[schedule] needs a value for each entry of schedule.from_round.",
        fix="Give schedule.cohort, schedule.noise or both, at that length.",
    ),
    Rule(
        code="scheduled-cohort-fits",
        applies=lambda spec, facts: (
            spec.schedule
            and (cohorts := spec.schedule.cohort)
            and (
                not is_sampled(spec)
                or exceeds(max(cohorts), size_of(spec, facts))
                or (spec.training.sampling == "fixed" and min(cohorts) < spec.training.min_cohort)
            )
        ),
        why="schedule.cohort continues training.cohort, between training.min_cohort and the "
        "population's size.",
        fix="Set training.cohort, and keep each scheduled cohort within those.",
    ),
    Rule(
        code="cuda-is-local",
        applies=lambda spec, _: spec.run.device == "cuda" and spec.run.backend == "ray",
        why="Ray's workers train only on the CPU.",
        fix='Remove run.device, or set run.backend = "local".',
    ),
)
