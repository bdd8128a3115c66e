"""The attacks' parts, against the real client path and against sums worked out in full."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, one_hot
from toys import flat

import hushfed
from hushfed.leakage import closed_form, inference, scoring
from hushfed.leakage.ablations import Search
from hushfed.leakage.campaign import inferences
from hushfed.leakage.gradient_matching import Target, match
from hushfed.leakage.knowledge import PIXELS, Attacker
from hushfed.leakage.priors import priors
from hushfed.leakage.target import audited
from hushfed.leakage.unrolled_training import UnrolledTraining, step_shares
from hushfed.leakage.victims import divide
from hushfed.learning.batches import batches
from hushfed.randomness import Randomness, client_words
from hushfed.runs.audit_record import Setting

LOCAL = {"privacy": {"epsilon": 1.0, "delta": 1e-5, "trust": "local"}, "aggregation.clip": 1.0}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Scene:
    """One spec's attacker, and what it would see."""

    def __init__(self, module, settings=None, data=None, regression=False):
        if data is None:
            rng = np.random.default_rng(0)
            x = rng.normal(size=(480, 12)).astype("f4")
            y = x[:, 0] + 1 if regression else rng.integers(3, size=480)
            data = hushfed.Federation.from_tensors(x, y, np.arange(480) // 12)
        task = "regression" if regression else "classification"
        spec = hushfed.load_spec({"seed": 0, "data": {"task": task}}, settings)
        self.path = audited(spec, module, data, None, False).path
        self.victims, x, y = divide(self.path.dataset.clients, 1, np.random.default_rng(0))
        learner, box = self.path.learner, PIXELS if x.dtype == np.uint8 else None
        self.attacker = Attacker.of(
            learner, spec.training, learner.inputs(x), learner.targets(y), box
        )

    def see(self, trials=3, secure=False, **setting):
        truths = self.victims.trials(Setting(**setting), trials, np.random.default_rng(1))
        observed = self.path.observe(Setting(**setting), truths, secure)
        return closed_form.without_adam(self.attacker, observed), truths

    def rows(self, truths):
        return torch.stack([self.attacker.inputs(truth.x) for truth in truths])

    def inferred(self, trials, **setting):
        observed, truths = self.see(trials, **setting)
        labels = inference.Labels(self.attacker)(observed) if self.attacker.names_labels else None
        return {r.attack: r for r in inferences(self.attacker, observed, labels, truths)}


def dense(*between, outputs=3):
    return nn.Sequential(nn.Linear(12, 24), *between, nn.ReLU(), nn.Linear(24, outputs))


def convolutional(*between, channels=4):
    layers = nn.Unflatten(1, (1, 12)), nn.Conv1d(1, channels, 3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, *between, nn.Linear(10 * channels, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 4, 3))[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(12, 12), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.inner(x).tanh() @ self.inner.weight)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (dense, {}),
        (dense, {"training.momentum": 0.5, "training.proximal": 0.7}),
        (lambda: dense(nn.BatchNorm1d(24)), {}),
        (convolutional, {}),
        (Recurrent, {}),
        (Tied, {}),
    ],
)
def test_the_imitation_of_the_true_rows_is_the_real_update(build, settings, monkeypatch):
    monkeypatch.setattr("hushfed.leakage.unrolled_training.IGNORED_SHARE", 0)
    scene = Scene(build(), {"training.lr": 0.5} | settings)
    observed, (truth,) = scene.see(1, batch=2, steps=3)
    training = scene.path._plan_for(observed.setting).spec.training
    seeds = client_words(Randomness(0).key("audit"), np.arange(1))
    order = np.stack([b.positions[0] for b in batches(np.array([6]), seeds, training, pad=False)])
    x, y = torch.tensor(truth.x[order])[None], torch.tensor(truth.y[order])
    unrolled = UnrolledTraining.of(scene.attacker)

    def change(rows):
        def errors(outputs, step):
            return outputs.softmax(-1) - one_hot(y[step], 3)

        return unrolled.train(rows, errors, step_shares(training, 3, 3))

    real, own = scene.attacker.learner.layout.split(observed.updates[0]), change(x)
    for layer in unrolled.dense:
        a, g = own.factors[layer.weight]
        torch.testing.assert_close(g[0].T @ a[0], layer.block(real), atol=1e-4, rtol=1e-3)
    for name, moved in own.others.items():
        torch.testing.assert_close(moved[0], real[name], atol=1e-5, rtol=1e-3)
    damped = Target.of(unrolled, observed.updates, 6)
    assert damped.cosines(own, 1).item() == pytest.approx(1, abs=1e-4)

    # With one direction nothing is damped, so Gram products must give the plain cosine.
    wrong = change(x + torch.randn_like(x))
    blocks = [(g[0].T @ a[0]).flatten() for a, g in wrong.factors.values()]
    guess = torch.cat([*blocks, *(t.flatten() for t in wrong.others.values())])
    seen = [layer.block(real) for layer in unrolled.dense] + [real[n] for n in unrolled.others]
    plain = cosine_similarity(guess, torch.cat([t.flatten() for t in seen]), 0).item()
    assert Target.of(unrolled, observed.updates, 1).cosines(wrong, 1).item() == pytest.approx(
        plain, abs=1e-4
    )
    assert plain < 0.99


@pytest.mark.parametrize(
    ("build", "settings", "error"),
    [
        (dense, {}, 1e-4),
        (dense, {"aggregation.clip": 1e-3}, 1e-4),
        (lambda: dense(nn.Dropout(0.5)), {}, 1e-4),
        (convolutional, {}, 1e-3),
        (lambda: convolutional(nn.Dropout(0.3), channels=8), {}, 1e-3),
    ],
)
def test_one_row_comes_back_in_closed_form(build, settings, error):
    scene = Scene(build(), settings)
    observed, truths = scene.see()
    rows, exact = closed_form.recover(scene.attacker, observed, 3, 200)
    true = scene.rows(truths)[:, 0]
    assert exact
    assert (rows - true).norm() / true.norm() < error


def test_one_step_of_adam_gives_more_than_signs():
    scene = Scene(None, {"model.hidden": [256], "training.optimizer": "adam", "training.lr": 0.01})
    observed, truths = scene.see()
    rows, _ = closed_form.recover(scene.attacker, observed, 3, 0)
    true = scene.rows(truths)[:, 0]
    signs, found = (scoring.correlations(true, g).diagonal().mean() for g in (true.sign(), rows))
    assert found > signs + 0.05


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(24)])
def test_the_attacked_update_is_the_one_that_training_sends(layer, monkeypatch):
    module = dense(layer)
    scene, before = Scene(module), {k: v.clone() for k, v in module.state_dict().items()}
    # The one thing that an audit chooses for itself is the request's key.
    monkeypatch.setattr(Randomness, "key", lambda *_: bytes(32))
    observed, (truth,) = scene.see(1, batch=3, steps=2)
    data = hushfed.Federation.from_tensors(truth.x, truth.y, np.zeros(6, int))
    settings = {"training": {"rounds": 1, "batch_size": 3}, "data.encoding.classes": [0, 1, 2]}
    spec = hushfed.load_spec({"seed": 0, "data": {"task": "classification"}}, settings)
    trained, layout = hushfed.simulate(spec, module, data).model, scene.path.learner.layout
    torch.testing.assert_close(observed.updates[0], layout.read(trained) - layout.read(module))
    assert all(before[name].equal(value) for name, value in module.state_dict().items())
    assert flat(scene.path.learner.module).equal(flat(module))


@pytest.mark.parametrize(("trust", "secure"), [("local", False), ("distributed", True)])
def test_the_observed_noise_is_the_plans(trust, secure):
    settings = LOCAL | {"privacy.trust": trust, "training.rounds": 1}
    if secure:
        settings |= {"secure_aggregation": {"max_dropout": 0.0}, "evaluation": {}}
        settings |= {"data.holdout": 0.2, "data.holdout_by": "rows"}
    scene = Scene(dense(), settings)
    (noised, _), (exact, _) = (scene.see(8, secure, cohort=4, noise=n) for n in (True, False))
    mechanism = scene.path.plan.mechanism
    summed = mechanism.multiplier * mechanism.clipper.sensitivity * (1 if secure else 2)
    assert noised.deviation == pytest.approx(summed / 4)
    # Four clients add shares that three of them would complete.
    real = summed / 4 * (4 / 3 if secure else 1) ** 0.5
    assert (noised.updates - exact.updates).std() == pytest.approx(real, rel=0.05)
    assert abs(np.corrcoef(noised.updates[0], noised.updates[1])[0, 1]) < 0.25


def test_matching_parts_a_batch_into_its_rows():
    scene = Scene(dense())
    observed, truths = scene.see(batch=3)
    attacker, search = scene.attacker, Search(trials=3, iterations=80, restarts=3, stages=1)
    labels, known = inference.Labels(attacker)(observed), priors(attacker, "table")
    guesses = match(UnrolledTraining.of(attacker), observed, labels, [known["none"]], search)
    pairs = zip(scene.rows(truths), guesses[:, 0], strict=True)
    assert np.mean([scoring.likeness(*pair, attacker.x).recovered for pair in pairs]) > 0.6


def test_target_values_are_read_from_the_last_layer():
    scene = Scene(dense(outputs=1), {"training.lr": 0.02}, regression=True)
    observed, truths = scene.see(5)
    found = inference.mean_targets(scene.attacker, observed)[:, 0]
    np.testing.assert_allclose(found, [truth.y[0] for truth in truths], atol=1e-3)
    stepped = scene.inferred(20, batch=4, steps=3)["targets"]
    assert stepped.score > stepped.prior_only + 0.3


def test_the_span_tells_used_rows_until_it_fills_the_space():
    scene = Scene(dense(nn.Tanh()))
    assert scene.inferred(5, batch=6)["span"].score == 1
    assert scene.inferred(5, batch=64)["span"].score == 0.5


def test_a_blend_is_nobodys_row():
    common, known = torch.randn(30), torch.randn(50, 30)
    truth = common + 0.4 * torch.randn(4, 30)
    blend = scoring.likeness(truth, truth.mean(0).expand(4, -1), known)
    shuffled = scoring.likeness(truth, truth[[2, 0, 3, 1]] * 3 + 1, known)
    assert blend.correlations.mean() > 0.9 and blend.recovered == 0
    assert shuffled.correlations.min() > 0.999 and shuffled.recovered == 1
    assert scoring.likeness(truth, truth, torch.cat([known, truth[:1]])).recovered == 0.75
    assert scoring.correlations(truth, known)[1, 2] == pytest.approx(
        np.corrcoef(truth[1], known[2])[0, 1]
    )
    flat_rows = torch.tensor([[1.0, 1, 1], [0, 0, 0]])
    assert scoring.correlations(flat_rows, flat_rows).tolist() == [[1, 0], [0, 1]]


def test_no_row_is_both_known_and_attacked_or_used_twice():
    x = np.arange(60, dtype="f4")[:, None]
    data = hushfed.Federation.from_tensors(x, np.arange(60) % 3, np.arange(60) // 3)
    scene = Scene(nn.Linear(1, 3), data=data)
    for truth in scene.see(batch=4, cohort=5)[1]:
        rows = np.r_[truth.x[:, 0], truth.outsiders[:, 0]]
        assert truth.pooled and len(truth.x) == 20 and len(set(rows)) == len(rows) == 30
        assert set(rows // 3).isdisjoint(scene.attacker.x[:, 0].numpy() // 3)


def test_digits(public_data):
    with np.load(public_data("mnist.npz")) as file:
        x, y = file["x_test"], file["y_test"]
    # Twenty clients, each with 50 rows of two digits.
    shards = np.concatenate([np.flatnonzero(y == digit)[:200] for digit in range(10)])
    client = np.r_[np.arange(20), np.arange(20)].repeat(50)
    data = hushfed.Federation.from_tensors(x[shards], y[shards], client)
    wide = Scene(None, {"model.hidden": [600, 100]}, data).inferred(3, batch=64)
    assert wide["labels"].score == 1 and wide["span"].score >= 0.99

    scene = Scene(None, {"model.kind": "cnn"}, data)
    observed, truths = scene.see(7)
    rows, _ = closed_form.recover(scene.attacker, observed, 7, 80)
    pairs = zip(scene.rows(truths), rows[:, None], strict=True)
    assert np.median([scoring.likeness(*pair, scene.attacker.x).psnr for pair in pairs]) >= 30
