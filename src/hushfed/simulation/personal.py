"""Personal models on their clients' held-out rows, beside the shared one and training alone."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from hushfed.algorithms.personalisation import OwnLayers, Tuner
from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Array, Indices
from hushfed.learning.scores import score_clients
from hushfed.randomness import Randomness
from hushfed.rounds.memory import Memory

MOST_JUDGED = 1000
LEAST_ALONE_EPOCHS = 10


def personal_figures(
    setup: LocalSetup, memory: Memory, params: Tensor, clients: Indices, updates: int
) -> dict[str, Any] | None:
    """For a run in which `clients` were honest and so many updates arrived. All are exact."""
    spec, dataset, held = setup.plan.spec, setup.dataset, setup.dataset.own_test
    if held is None or not len(members := clients[held.sizes[clients] > 0]):
        return None
    assert spec.personalisation
    options, order = spec.personalisation, Randomness(spec.setup_seed).generator("judged")
    members = np.sort(order.permutation(members)[:MOST_JUDGED])
    whole = replace(setup.learner, layout=setup.choice.engine.learner.layout)
    layers = OwnLayers.of(spec, whole, memory)
    passes = round(updates * spec.training.local_epochs / (setup.clients.eligible or 1))
    epochs = options.alone_epochs or max(passes + options.epochs, LEAST_ALONE_EPOCHS)

    def judge(models: Tensor, block: Indices) -> Array:
        scores = score_clients(whole, models, held.select(block), encoding=dataset.encoding)
        second = scores.hits if whole.classifies else scores.absolute
        return np.asarray(np.stack([scores.loss, second]) / scores.rows)

    found = {name: np.empty((2, len(members))) for name in ("personal", "shared", "alone")}
    found["shared"] = judge(layers.whole(params), members)
    tuner = Tuner.of(spec, whole, dataset, options.epochs, options.lr)
    for block in tuner.blocks(members):
        models = tuner.tuned(layers.starts(params, block), block)
        found["personal"][:, members.searchsorted(block)] = judge(models, block)
    tuner = Tuner.of(spec, whole, dataset, epochs, None)
    for block in tuner.blocks(members):
        models = tuner.tuned(layers.first.repeat(len(block), 1), block)
        found["alone"][:, members.searchsorted(block)] = judge(models, block)

    figures: dict[str, Any] = {"clients": len(members), "alone_epochs": epochs}
    for line, measure in enumerate(("loss", "accuracy" if whole.classifies else "mae")):
        values = {name: lines[line] for name, lines in found.items()}
        figures[measure] = _compared(values, higher_is_better=measure == "accuracy")
    return figures


def _compared(values: dict[str, Array], higher_is_better: bool) -> dict[str, float]:
    """The means over the clients, and the shares for whom the personal model wins or loses."""
    sign = 1 if higher_is_better else -1
    personal, shared, alone = (np.nan_to_num(sign * v, nan=-np.inf) for v in values.values())
    shares = {
        "beats_shared": personal > shared,
        "beats_alone": personal > alone,
        "beats_both": personal > np.maximum(shared, alone),
        "beaten": personal < np.maximum(shared, alone),
    }
    return {name: float(each.mean()) for name, each in (values | shares).items()}
