"""Factored answers against written-out ones, and queries that are made to fail."""

import numpy as np
import pytest
import torch
from scipy import sparse

from hushfed.algorithms.tables.answers import Answers, cells
from hushfed.algorithms.tables.method import OnTables, Question
from hushfed.data.clients import Block, Groups
from hushfed.data.tags import NUMBERS
from hushfed.rounds.algorithm import Request
from hushfed.updates.clipping import Clipper


@pytest.mark.parametrize("sizes", [[1, 1, 1, 1], [3, 0, 1, 2]])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_norms_and_sums_are_those_of_the_written_out_vectors(sizes, is_sparse):
    rng, rows = np.random.default_rng(0), sum(sizes)
    indices = rng.integers(-1, 7, (rows, 4))  # Some repeat, and some lie outside.
    dense = np.zeros((rows, 5))
    np.add.at(dense, (np.arange(rows)[:, None], indices.clip(0, 4)), 0.5)
    factors, extra = rng.normal(size=(rows, 2)), rng.normal(size=(4, 1))
    weights = np.repeat(np.eye(4), sizes, axis=1) / np.maximum(sizes, 1)[:, None]
    features = cells(indices, 0.5, 5) if is_sparse else dense
    answers = Answers(sparse.csr_array(weights), features, factors, extra)

    vectors = np.c_[np.einsum("ur,rf,rk->ufk", weights, dense, factors).reshape(4, -1), extra]
    shares = rng.random(4)
    assert answers.matrix().numpy() == pytest.approx(vectors)
    assert answers.norms().numpy() == pytest.approx(np.linalg.norm(vectors, axis=1))
    assert answers.weighted_sum(torch.tensor(shares)).numpy() == pytest.approx(shares @ vectors)


class Trap:
    """It looks each value up in a table that is too short for one of them."""

    def start(self):
        return {"table": np.array([0.1, 0.2, 0.4])}

    def query(self, state):
        return Question(state, 1, 1.0)

    def answer(self, query, block):
        found = query.arrays["table"][block.values[:, :1].astype(int)]
        return Answers(block.members, found, np.ones_like(found))


def test_a_unit_on_which_a_query_fails_takes_nobody_with_it():
    algorithm = OnTables(lambda _: Trap(), {})
    x = np.array([[0.0, -1], [9, -1], [2, -1]])
    block = Block(x, np.zeros(3), Groups.consecutive(np.ones(3, int)))
    request = Request(1, algorithm.query(algorithm.start()), b"")
    work = algorithm.client_work(NUMBERS, None)

    total = Clipper(clip=1.0).partial_sum(*work.updates(request, block, np.arange(3)))

    assert (total.included, total.total.item()) == (2, pytest.approx(0.5))
