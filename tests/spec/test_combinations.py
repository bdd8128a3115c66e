"""A combination is refused by a rule or completes a round. The product is covered pair by pair."""

import random
import re
from itertools import combinations, product

import numpy as np
import pytest
from toys import blobs, flat

import hushfed
from hushfed.spec.facts import Facts
from hushfed.spec.rules import RULES, broken

EXAMPLE = {"privacy.unit": "example", "training.min_examples": 2}
NOISE = {"privacy.delta": 1e-5, "privacy.noise_multiplier": 4.0}
SCHEDULE = {"schedule.from_round": [2], "schedule.cohort": [6]}
CONTROLLER = {"controller.max_cohort": 6, "privacy.epsilon": 8.0}
BLT = {"privacy.noise": "blt", "privacy.min_separation": 2}
SAMPLINGS = [{"training.sampling": s, "training.cohort": 4} for s in ("all", "poisson", "fixed")]
CLIPS = [{"aggregation.clip": clip} for clip in (1.0, "adaptive")]
OPTIONS = [
    [{}, {"seed": 1}],
    [{}, *({"data.holdout": 0.3, "data.holdout_by": by} for by in ("clients", "rows", "time"))],
    [{}, *({"data.partition": {"scheme": s, "clients": 12}} for s in ("shards", "dirichlet"))],
    [{"data.task": task} for task in ("classification", "regression")],
    [{}, *({"model.loss": loss} for loss in ("cross_entropy", "mae"))],
    [{"model.kind": kind} for kind in ("linear", "mlp", "cnn")],
    SAMPLINGS,
    [{}, {"training.min_cohort": 2}],
    [{}, {"training.min_examples": 3}],
    [{}, {"training.max_participations": 1}],
    [{"training.batch_size": size, "training.local_epochs": 2} for size in (2, "full")],
    [{"training.optimizer": optimizer} for optimizer in ("sgd", "adam")],
    [{}, {"training.momentum": 0.5}],
    [{"server.optimizer": optimizer} for optimizer in ("sgd", "adam", "yogi")],
    [{"server.schedule": schedule} for schedule in ("constant", "linear", "cosine")],
    [{"aggregation.weighting": w, "aggregation.cap": 3} for w in ("equal", "examples", "capped")],
    [{}, *CLIPS],
    [{}, SCHEDULE],
    [
        {},
        NOISE,
        NOISE | {"privacy.amplification": False, "privacy.epsilon": 8.0},
        {"privacy.delta": 1e-5, "privacy.amplification": False, "privacy.epsilon": 1.0},
        # These bring what they need, or too few draws would be accepted.
        NOISE | CLIPS[0] | {"schedule": None, "privacy.trust": "local"},
        NOISE | CLIPS[0] | {"schedule": None} | EXAMPLE,
        NOISE | CLIPS[0] | {"schedule": None, "training.min_cohort": 0} | BLT,
        NOISE | SAMPLINGS[1] | {"schedule": None, "training.min_cohort": 0} | CONTROLLER,
    ],
    [{}, {"population.dropout": 0.3}],
    [{"run.engine": engine} for engine in ("auto", "batched", "loop")],
]
# The options that choose the mechanism are tried in every combination.
MECHANISMS = [
    [{"privacy.unit": "client"}, {"privacy.unit": "person"}, EXAMPLE],
    [{"privacy.trust": trust} for trust in ("central", "local")],
    [{}, BLT],
    SAMPLINGS,
    CLIPS,
    [{}, SCHEDULE | {"schedule.noise": [1.5]}, CONTROLLER],
]

OWN_ROWS = {"data.holdout": 0.3, "data.holdout_by": "rows", "model.hidden": [3]}
PRIVATE = NOISE | CLIPS[0] | {"privacy.amplification": False, "privacy.unit": "client"}
BOUNDED = CLIPS[0] | {"aggregation.weighting": "equal"}
SECURE = {"secure_aggregation.max_dropout": 0.2}
HELPER = {"secure_aggregation.protocol": "helper"}
# Most of these refuse some of the others, so that draws at random would seldom be accepted.
EXTRAS = [
    [
        PRIVATE,
        PRIVATE | {"privacy.unit": "person"},
        PRIVATE | EXAMPLE,
        PRIVATE | {"privacy.trust": "local"},
        PRIVATE | {"privacy.trust": "distributed"} | SECURE,
        PRIVATE | {"privacy.noise": "blt"},
        CLIPS[1],
    ],
    [{"secure_aggregation.masks": masks} for masks in (True, False)],
    [{"secure_aggregation.bits": 16} | BOUNDED],
    [{"secure_aggregation.signed": True}],
    [
        {"aggregation.rule": "median"},
        {"aggregation.rule": "trimmed_mean", "aggregation.buckets": 3} | SECURE,
    ],
    [{"compression.bits": 2}, {"compression.top_k": 0.2}],
    [{"personalisation": {"layers": layers, "alone_epochs": 1}} for layers in ([], [-1])],
    [{"hostile": {"attack": a, "scale": 3}} for a in ("huge", "flipped_labels", "non_finite")],
    [{"gossip.graph": "random"}],
    [{"evaluation": {}}],
    [{"early_stopping.watch": "test"}, {"early_stopping.watch": "clients", "evaluation": {}}],
    [
        {"training.sampling": "fixed", "training.cohort": 9},
        {"training.sampling": "check-in", "training.cohort": 9} | HELPER,
    ],
    [{"population.dropout": 0.1}],
    [{"training.proximal": 0.1, "run.engine": "batched"}, {"run.engine": "factored"}],
]


def spec_of(picks):
    settings = {key: value for i, pick in picks for key, value in OPTIONS[i][pick].items()}
    return hushfed.load_spec({"training": {"rounds": 2}, "data": {"time": "time"}}, settings)


def covering():
    """Each pair of values among options that the table accepts, and a few that it refuses."""
    rng = random.Random(0)
    drawn = [tuple(enumerate(rng.randrange(len(o)) for o in OPTIONS)) for _ in range(1200)]
    refused = [picks for picks in drawn if broken(spec_of(picks), Facts(given_data=True))]
    pairs = {picks: set(combinations(picks, 2)) for picks in sorted(set(drawn) - set(refused))}
    uncovered = set().union(*pairs.values())
    while uncovered:
        best = max(pairs, key=lambda picks: len(pairs[picks] & uncovered))
        uncovered -= pairs[best]
        yield best
    yield from refused[:10]


def extras_spec(picks):
    settings = {key: value for i, pick in sorted(picks) for key, value in EXTRAS[i][pick].items()}
    spec = {"seed": 1, "training": {"rounds": 2}, "run": {"engine": "loop"}}
    return hushfed.load_spec(spec, OWN_ROWS | settings)


def packed_extras():
    """Each pair of extras that the table accepts, with as many more as fit beside it."""

    def fit(picks):
        distinct = len(dict(picks)) == len(picks)
        return distinct and not broken(extras_spec(picks), Facts(given_data=True, tested=True))

    values = [(i, pick) for i, group in enumerate(EXTRAS) for pick in range(len(group))]
    waiting = {pair for pair in combinations(values, 2) if fit(pair)}
    while waiting:
        picks = list(min(waiting))
        for value in sorted(values, key=lambda v: -sum(v in pair for pair in waiting)):
            if any(tuple(sorted((value, p))) in waiting for p in picks) and fit([*picks, value]):
                picks.append(value)
        waiting -= set(combinations(sorted(picks), 2))
        yield sorted(picks)


def completes(spec):
    arrays = blobs(clients=12, rows=[2, 4, 7] * 4)
    if spec.data.partition:
        del arrays["client"]
    else:
        arrays["person"] = arrays["client"].clip(max=9)
    data = hushfed.Federation.from_tensors(**arrays, time=np.arange(len(arrays["y"])))
    try:
        result = hushfed.simulate(spec, data=data)
    except hushfed.SpecError as error:
        codes = {re.search(r"\[([a-z-]+)\]$", line)[1] for line in str(error).splitlines()}
        assert codes <= {rule.code for rule in RULES}
        return False
    assert sum(result.summary["rounds"].values()) == 2
    assert (result.summary["privacy"] is None) == (spec.privacy is None)
    assert flat(result.model).isfinite().all()
    return True


def test_a_combination_is_refused_by_a_rule_or_completes_a_round(subtests: pytest.Subtests):
    outcomes = []
    for picks in covering():
        with subtests.test("".join(str(pick) for _, pick in picks)):
            outcomes.append(completes(spec_of(picks)))
    assert outcomes.count(True) >= 20
    assert outcomes.count(False) >= 10


def test_every_mechanism_with_every_other_is_refused_or_completes(subtests: pytest.Subtests):
    outcomes = []
    for picks in product(*MECHANISMS):
        settings = NOISE | {key: value for pick in picks for key, value in pick.items()}
        spec = hushfed.load_spec({"training": {"rounds": 2}, "run": {"engine": "loop"}}, settings)
        if not broken(spec, Facts(given_data=True, clients=10)):
            with subtests.test(str(settings)):
                outcomes.append(completes(spec))
    # Central noise takes 12 kinds of steering, and BLT 2 samplers, for a client or a person.
    # Local noise takes 3 samplers, as does DP-SGD under either trust.
    assert outcomes == [True] * (2 * (12 + 2) + 3 * 3)


def test_hiding_scoring_and_each_remedy_complete_with_all_that_the_table_accepts(
    subtests: pytest.Subtests,
):
    tried = list(packed_extras())
    for picks in tried:
        with subtests.test(str([EXTRAS[i][pick] for i, pick in picks])):
            assert completes(extras_spec(picks))
    assert len({value for picks in tried for value in picks}) == sum(map(len, EXTRAS))
