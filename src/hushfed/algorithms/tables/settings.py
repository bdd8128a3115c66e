"""Every setting of a run on a table, as a formula of public facts, and above all of its power."""

import math

import numpy as np
from msgspec.structs import replace

from hushfed.algorithms.tables.boosting import Settings
from hushfed.algorithms.tables.histograms import Zoom
from hushfed.algorithms.tables.power import (
    LEAST_EVALUATION_POWER,
    LEAST_POWER,
    NOMINAL_ROUNDS,
    SLACK,
    evaluation_power,
    power_of,
)
from hushfed.algorithms.tables.search import Search
from hushfed.spec.facts import Facts, size_of
from hushfed.spec.schema import Encoding, Scaling, Spec
from hushfed.spec.stages import allows_evaluation

TREES_PER_ROUND = 6
MOST_PARTS = 8
WIDE = 30  # columns
SEARCH_BINS = 6
PROBES = (0.25, 1.0, 4.0)


def settled(spec: Spec, facts: Facts) -> Spec:
    """With all that the user left to the plan."""
    population, privacy = size_of(spec, facts), spec.privacy
    if not population or (privacy and not (privacy.epsilon or privacy.noise_multiplier)):
        return spec  # It is about to be refused.
    power = power_of(spec, population)
    chosen: dict[str, object] = {}
    if spec.task_is_statistics:
        chosen = {"training.rounds": 2 if 0 in categories_of(spec) else 1}
    elif spec.boosts_trees:
        spec, chosen = _trees(spec, power)
    elif spec.reads_cells and spec.privacy:
        chosen = _network(spec, power)
    if spec.works_on_cells:  # Each query has a clip of its own, and each unit counts once.
        inside = spec.privacy and spec.privacy.is_within_clients
        chosen |= {"aggregation.weighting": "examples" if inside else "equal"}
        chosen |= {"training.batch_size": "full"} if inside else {}
        chosen |= {"aggregation.clip": 1.0} if spec.privacy else {}
    for key in chosen.keys() & set(spec.automatic or ()):
        table, name = key.split(".")
        spec = replace(spec, **{table: replace(getattr(spec, table), **{name: chosen[key]})})
    if privacy and spec.checks_in and spec.reads_cells:
        spec = _with_fair_turns(spec, population)
    if privacy and privacy.evaluate is None and not facts.resumes_format_1:
        able = facts.scorable and allows_evaluation(spec)
        if able and evaluation_power(spec, population) >= LEAST_EVALUATION_POWER:
            spec = replace(spec, privacy=replace(privacy, evaluate=True))
    return replace(spec, scaling=_scaling(spec, power), automatic=None)


def _with_fair_turns(spec: Spec, population: int) -> Spec:
    training = spec.training
    share = (training.cohort or population) / population * SLACK
    if not training.max_participations:
        training = replace(training, max_participations=math.ceil(training.rounds * min(share, 1)))
    elif "training.rounds" in (spec.automatic or ()) and share < 1 and not spec.task_is_statistics:
        rounds = min(training.rounds, int(training.max_participations / share))
        training = replace(training, rounds=rounds)
    return replace(spec, training=training)


def categories_of(spec: Spec) -> tuple[int, ...]:
    """Each column's number of categories, or 0 for a numeric one. Any target is the last."""
    encoding = spec.data.encoding or Encoding()
    target = () if spec.task_is_statistics else (len(encoding.classes or ()),)
    return *encoding.category_counts, *target


def zoom_of(spec: Spec, population: int) -> Zoom:
    """The scale stage of a settled spec."""
    power, scaling = power_of(spec, population), spec.scaling or Scaling()
    weights, rounds = _weights(spec, power), scaling.rounds or 1
    if _is_constant(spec, power) and not categories_of(spec)[-1]:
        bounds = (spec.data.encoding or Encoding()).target_range
        return Search(categories_of(spec), weights, rounds, SEARCH_BINS, (), bounds)
    signal = _signal(spec, power) * math.sqrt((scaling.share or 1) / rounds)
    bins = int(np.clip(0.3 * signal, 6, 48 if spec.task_is_statistics else 32))
    return Zoom(categories_of(spec), weights, rounds, bins, PROBES)


def category_parts(spec: Spec, population: int) -> int:
    """A category is worth a slot where its share is about 8 over the power."""
    return int(np.clip(power_of(spec, population) / 500, 1, MOST_PARTS)) if spec.boosts_trees else 1


def boosting_settings(spec: Spec, power: float) -> Settings:
    """`power` is that of the training rounds alone."""
    rounds, model = spec.training.rounds, spec.model
    calibration = min(_calibration_rounds(spec, power), max(rounds // 3, 2 * (rounds == 2)))
    additive = round((rounds - calibration) * (model.additive_share or 0))
    trees = rounds - calibration - additive
    return Settings(additive, trees, calibration, TREES_PER_ROUND, model.depth or 4, power)


def statistics_detail(spec: Spec, population: int) -> tuple[int, int]:
    """The bins of a histogram, and the segments that get figures: none if they would drown all."""
    left = 1 - ((spec.scaling and spec.scaling.share) or 0)
    signal = power_of(spec, population) * math.sqrt(left / 2 / len(categories_of(spec)))
    segments = len((spec.data.encoding or Encoding()).segments)
    return int(np.clip(0.1 * signal, 6, 48)), segments if signal > 100 * segments else 0


def evaluated_segments(spec: Spec, population: int) -> int:
    segments = len((spec.data.encoding or Encoding()).segments) if spec.reads_cells else 0
    return segments if evaluation_power(spec, population) > 120 * segments else 0


def _trees(spec: Spec, power: float) -> tuple[Spec, dict[str, object]]:
    """`auto` starts with an additive model, which needs less power than trees do."""
    model, scaling = spec.model, _scaling(spec, power) or Scaling()
    constant, power = power < LEAST_POWER, power * math.sqrt(1 - (scaling.share or 0))
    additive = int(np.clip(1.3 * math.sqrt(power), 12, 50))
    # Among many columns, a random split rarely meets one that matters.
    for_trees = power * min(1, WIDE / len(categories_of(spec)))
    trees = int(min(15 * math.log10(for_trees / 100), 30)) if for_trees > 400 else 0
    share = round(additive / (additive + trees), 2) if model.kind == "auto" else 0.0
    model = replace(
        model,
        kind="trees",
        depth=model.depth or (4 if power > 400 else 2),
        additive_share=share if model.additive_share is None else model.additive_share,
    )
    rounds = 2 if constant else additive + trees + _calibration_rounds(spec, power)
    return replace(spec, model=model), {"training.rounds": rounds}


def _calibration_rounds(spec: Spec, power: float) -> int:
    return 7 if power < 400 or categories_of(spec)[-1] else 5


def _network(spec: Spec, power: float) -> dict[str, object]:
    """Gradient descent with momentum, which travels further as the noise falls."""
    training, privacy = spec.training, spec.privacy
    if training.optimizer != "sgd" or not spec.trains_by_fedavg or not privacy:
        return {}
    encoding = spec.data.encoding or Encoding()
    columns = max(len(encoding.columns), 1)
    # Of a gradient. A tighter clip biases the model against rare classes and large amounts.
    clip = math.sqrt(columns) * (1.5 if encoding.classes else 3.5)
    rounds = NOMINAL_ROUNDS if "training.rounds" in (spec.automatic or ()) else training.rounds
    step = 0.02 * power / rounds / clip
    step = min(step, 1.0 if encoding.classes else 0.25)
    local = (training.lr or 1.0) * training.local_epochs
    chosen: dict[str, object] = {
        "training.rounds": NOMINAL_ROUNDS,
        "training.batch_size": "full",
        "aggregation.clip": float(f"{clip * (1 if privacy.is_within_clients else local):.3g}"),
    }
    if spec.server.optimizer == "sgd" and {"server.lr", "training.batch_size"} <= set(
        spec.automatic or ()
    ):
        chosen["server.lr"] = float(f"{step / local:.3g}")
        chosen |= {"server.momentum": 0.9, "server.schedule": "linear"}
    return chosen


def _scaling(spec: Spec, power: float) -> Scaling | None:
    """It aims at a noise of 0.02 on a bin's share, and at a third of that for statistics."""
    if not (spec.reads_cells and any(weights := _weights(spec, power))) or spec.model.init:
        return None
    signal = _signal(spec, power)
    numeric = any(w and not count for w, count in zip(weights, categories_of(spec), strict=True))
    if spec.task_is_statistics:
        rounds = 2 + int(np.digitize(signal, [50, 150, 300]))
        share = float(np.clip(rounds / (0.006 * signal) ** 2, 0.1, 0.5))
    elif _is_constant(spec, power):
        rounds, share = (5, float(np.clip(14 / power, 0.4, 0.9))) if numeric else (1, 0.9)
    else:
        rounds = 2 + int(np.digitize(signal, [50, 200, 800])) if numeric else 1
        share = float(np.clip(rounds / (0.02 * signal) ** 2, 0.04, 0.4))
    stated = spec.scaling or Scaling()
    return Scaling(rounds=stated.rounds or rounds, share=stated.share or round(share, 3))


def _weights(spec: Spec, power: float) -> tuple[float, ...]:
    """Each column's share of the scale stage."""
    encoding, categories = spec.data.encoding or Encoding(), categories_of(spec)
    if spec.task_is_statistics:  # Its own rounds count the categories.
        return tuple(float(not count) for count in categories)
    # A target that is badly placed ruins everything, so it counts as several columns.
    features = len(encoding.columns)
    target = max(3, features / 4) * (1 if encoding.classes else 1 + 100 / power)
    if spec.boosts_trees:
        return *(float(power >= LEAST_POWER),) * features, target
    known = encoding.classes or encoding.target_range or not spec.model.scales_target
    return *(float(name in encoding.numeric) for name in encoding.columns), 0 if known else target


def _signal(spec: Spec, power: float) -> float:
    weights, categories = _weights(spec, power), categories_of(spec)
    numeric = sum(w for w, count in zip(weights, categories, strict=True) if not count)
    target = weights[-1] if categories[-1] and not spec.task_is_statistics else 0
    return power / math.sqrt(max(numeric + target, 1))


def _is_constant(spec: Spec, power: float) -> bool:
    return spec.boosts_trees and power < LEAST_POWER
