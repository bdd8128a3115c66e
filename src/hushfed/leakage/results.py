"""One setting's attacks, scored. Each sees an `Observed`, and only its answer meets a `Truth`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import asdict
from torch import Tensor

from hushfed.leakage import inference, scoring
from hushfed.leakage.knowledge import Attacker, Observed
from hushfed.leakage.scoring import Likeness
from hushfed.leakage.victims import MOST_CANDIDATES, Truth
from hushfed.learning.metrics import area_under_curve
from hushfed.runs.audit_record import Attack, PriorName, Result, Setting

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
