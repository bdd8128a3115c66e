import numpy as np
import pytest
import torch
from privacy.specs import private_spec
from privacy.watching import HUGE, OVERFLOWING, Spy, gaussian_mu
from scipy import stats
from torch import nn
from toys import blobs, flat, senders

import hushfed
from hushfed.privacy.statement import Statement

EXAMPLE = {"privacy.unit": "example", "seed": 0, "aggregation.clip": 0.3}


def one_client(rows):
    y = np.asarray(rows, "f4").reshape(len(rows), -1)
    return hushfed.Federation.from_tensors(np.zeros((len(y), 1), "f4"), y, np.zeros(len(y), int))


@pytest.mark.parametrize(("sent", "share"), [(HUGE, 1), (OVERFLOWING, 0)])
def test_one_example_shifts_the_upload_by_what_is_charged(sent, share, monkeypatch, tmp_path):
    settings = EXAMPLE | {"training.local_epochs": 3, "privacy.noise_multiplier": 1.7}
    one, other = (
        Spy().run(monkeypatch, tmp_path / str(y), settings, [y], one_client([-9, 0.01, 5, y]))
        for y in (sent, 0.0)
    )
    measured = np.linalg.norm(one.updates - other.updates) / one.updates[0, 1:].std()
    event = one.rounds[0].receipt.event
    assert (event.batch_rate, event.steps, event.multiplier) == (1, 3, 1.7)
    assert measured == pytest.approx(share * gaussian_mu(one.summary.privacy.epsilon), rel=0.015)


def test_batches_are_poisson_and_are_divided_by_their_expected_size(monkeypatch, tmp_path):
    settings = EXAMPLE | {
        "training.batch_size": 10,
        "training.min_examples": 40,
        "training.rounds": 8,
    }
    one, other = (
        Spy().run(monkeypatch, tmp_path / str(y[0, 0]), settings, y, one_client(y), padding=1)
        for y in (HUGE * np.eye(40), np.zeros((40, 40)))
    )
    # Row i moves weight i alone, by lr · clip / batch each time that it is drawn.
    drawn = (one.updates - other.updates)[:, :40].ravel() / (20 * 0.3 / 10)
    event = one.rounds[0].receipt.event
    assert (event.batch_rate, event.steps) == (0.25, 4)
    assert drawn == pytest.approx(drawn.round(), abs=1e-3)
    counts = np.bincount(drawn.round().astype(int).clip(max=3))
    chances = [*stats.binom.pmf(range(3), 4, 0.25), stats.binom.sf(2, 4, 0.25)]
    assert stats.chisquare(counts, len(drawn) * np.array(chances)).pvalue > 1e-3
    assert len({round(total) for total in drawn.reshape(8, 40).sum(axis=1)}) > 4


@pytest.mark.parametrize("seed", [None, 0])
def test_every_client_takes_the_charged_steps_with_noise_of_its_own(seed, monkeypatch, tmp_path):
    settings = EXAMPLE | {"seed": seed, "training.batch_size": 1, "training.min_examples": 4}
    data = senders([0.0] * 4, [4, 4, 12, 1])
    (seen,) = Spy().run(monkeypatch, tmp_path, settings | {"run.threads": 2}, [0.0], data).rounds
    assert (seen.receipt.event.batch_rate, seen.receipt.event.steps) == (0.25, 4)
    # Four steps each, empty ones too, with expected batches of 1, 1 and 3.
    deviation = 0.5 * 0.3 * np.sqrt(4 * (1 + 1 + 1 / 9))
    assert seen.partial_sum.total.std() == pytest.approx(deviation, rel=0.02)


@pytest.mark.parametrize("engine", ["loop", "batched", "fused", "factored"])
def test_with_next_to_no_noise_it_is_sgd_on_clipped_example_gradients(engine):
    torch.manual_seed(0)
    model, arrays = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)), blobs(1, rows=20)
    settings = EXAMPLE | {"run.engine": engine, "privacy.noise_multiplier": 0.001}
    settings |= {"training.local_epochs": 3, "training.momentum": 0.5, "aggregation.clip": 2.0}
    data = hushfed.Federation.from_tensors(**arrays)
    result = hushfed.simulate(private_spec(settings), model, data)

    weights, norms, velocity = list(model.parameters()), [], 0
    for _ in range(3):
        velocity = 0.5 * velocity
        for x, y in zip(torch.tensor(arrays["x"]), torch.tensor(arrays["y"]), strict=True):
            loss = nn.functional.cross_entropy(model(x), y)
            gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, weights))
            norms.append(gradient.norm().item())
            velocity += gradient * min(1, 2 / norms[-1]) / 20
        nn.utils.vector_to_parameters(flat(model) - 0.5 * velocity, model.parameters())
    assert min(norms) < 2 < max(norms)
    torch.testing.assert_close(flat(result.model), flat(model), atol=1e-3, rtol=0)


def test_rounds_add_up_like_steps_also_across_a_restart(monkeypatch, tmp_path):
    def epsilon(name, rounds, epochs):
        settings = EXAMPLE | {"seed": None, "training.batch_size": 1, "training.rounds": rounds}
        settings |= {"training.local_epochs": epochs, "training.min_examples": 10}
        spy = Spy().run(monkeypatch, tmp_path / name, settings, [0], one_client([0] * 10), 1)
        return spy.summary.privacy.epsilon

    # 50 and 100 steps at rate 0.1 and z = 1.
    assert epsilon("restarted", 1, 5) == pytest.approx(5.148, abs=1e-3)
    assert epsilon("restarted", 2, 5) == pytest.approx(7.047, abs=1e-3)
    assert epsilon("restarted", 2, 5) == epsilon("two", 2, 5) == epsilon("one", 1, 10)


def test_sampling_the_clients_earns_nothing_and_the_spec_alone_sets_the_cost():
    settings = EXAMPLE | {
        "training.batch_size": 1,
        "training.min_examples": 10,
        "training.rounds": 10,
    }
    data = senders([0.0] * 20, [17] + [30] * 19)
    for cohort in (1, None):
        spec = private_spec(settings | {"training.cohort": cohort})
        privacy = hushfed.plan(spec, data=data).summary["privacy"]
        assert privacy["epsilon"] == pytest.approx(7.047, abs=1e-3)
        assert (privacy["unit"], privacy["trust"]) == ("example", "local")
        assert privacy["adjacency"] == "zero-out"
        assert "setting one example's gradients to zero" in Statement(**privacy).sentences()[0]
