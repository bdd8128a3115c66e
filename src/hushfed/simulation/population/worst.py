"""Quality client by client, and for the tenth whom a model serves worst."""

import math

import numpy as np
from torch import Tensor

from hushfed.data.clients import Array, Block, Codes, Groups, Indices
from hushfed.data.dataset import Dataset
from hushfed.learning.learner import Learner
from hushfed.learning.scores import score_clients


def quality_by_client(learner: Learner, params: Tensor, dataset: Dataset) -> Array | None:
    """The headline metric of each client that has test rows, where those name their clients."""
    test = dataset.test
    if test is None or test.client is None:
        return None
    clients = Codes.of(test.client)
    block = Block(test.x, test.y, Groups.by_code(clients.codes, len(clients.names)))
    scores = score_clients(learner, params, block, encoding=dataset.encoding)
    return np.asarray((scores.hits if learner.classifies else scores.absolute) / scores.rows)


def headline(learner: Learner) -> str:
    return "accuracy" if learner.classifies else "mae"


def worst_of(values: Array, metric: str, least: int | None) -> Indices:
    """A tenth of the clients, and at least `least`. What is no number counts as the worst."""
    badness = np.nan_to_num(-values if metric == "accuracy" else values, nan=np.inf)
    return np.argsort(-badness, kind="stable")[: max(math.ceil(len(values) / 10), least or 1)]


def worst_tenth(values: Array, metric: str, least: int | None) -> dict[str, float | None]:
    worst = values[worst_of(values, metric, least)]
    return {"clients": len(worst), "of": len(values), metric: finite(worst.mean())}


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
