"""The built-in losses against torch's own, and what a user's loss makes fit."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close
from toys import flat

import hushfed

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
CLIENT = torch.arange(6).repeat_interleave(torch.tensor([3, 5, 8, 8, 11, 13]))
CLASS, COUNT, LABELS = (X[:, 0] > 0).long(), (X[:, 0].exp() * 2).long(), (X[:, :3] > 0).long()
COUNTED = {"examples", "clients", "segments", "baseline"}


def one_step(model, y, settings=None, x=X, **hooks):
    """One full-batch step on each client, weighted by its rows, is one step on all rows."""
    spec = {"seed": 0, "training": {"rounds": 1, "batch_size": "full", "lr": 0.1}}
    data = hushfed.Federation.from_tensors(x, y, CLIENT, test=(x, y))
    return hushfed.simulate(hushfed.load_spec(spec, settings), model, data, **hooks)


def near(value, rel=1e-5):
    return pytest.approx(float(value), rel)


def by_hand(model, loss):
    before = flat(model)
    gradients = torch.autograd.grad(loss(model(X)), list(model.parameters()))
    return before - 0.1 * torch.cat([gradient.flatten() for gradient in gradients])


def measures(result):
    return set(result.summary["quality"]) - COUNTED


def pinball(output, target, levels=(0.1, 0.5, 0.9)):
    error, levels = target[:, None] - output, torch.tensor(levels)
    return torch.maximum(levels * error, (levels - 1) * error).mean()


def deviance(output):
    at_best = (COUNT - COUNT.xlogy(COUNT)).mean()
    return functional.poisson_nll_loss(output[:, 0], COUNT) - at_best


def weighted(output):
    return functional.cross_entropy(output, CLASS, torch.tensor([1.0, 5.0]), reduction="sum") / 48


BUILT_IN = {
    "weights": ({"class_weights": [1, 5]}, 2, CLASS, weighted),
    "huber": (
        {"loss": "huber", "huber_delta": 0.5},
        1,
        X[:, 1],
        lambda output: functional.huber_loss(output[:, 0], X[:, 1], delta=0.5),
    ),
    "pinball": ({"loss": "pinball"}, 3, X[:, 1], lambda output: pinball(output, X[:, 1])),
    "poisson": ({"loss": "poisson"}, 1, COUNT, deviance),
    "multi_label": (
        {"loss": "multi_label"},
        3,
        LABELS,
        lambda output: functional.binary_cross_entropy_with_logits(output, LABELS.float()),
    ),
}


@pytest.mark.parametrize("engine", ["auto", "batched", "loop"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_loss_is_torchs(name, engine):
    options, width, y, reference = BUILT_IN[name]
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, width))
    result = one_step(model, y, {"model": options, "run.engine": engine})
    assert (result.summary["engine"] == "loop") == (engine == "loop")
    assert_close(flat(result.model), by_hand(model, reference))
    with torch.no_grad():
        assert result.summary["quality"]["loss"] == near(reference(result.model(X)), 1e-4)


def test_each_built_in_loss_is_measured_by_what_it_predicts():
    def run(name, **more):
        options, _, y, _ = BUILT_IN[name]
        result = one_step(None, y, {"model": options | more})
        return result.summary["quality"], result.model(X).detach()

    quality, output = run("poisson")
    assert quality["mae"] == near((output[:, 0].exp() - COUNT).abs().mean(), 1e-5)
    quality, output = run("pinball")
    assert quality["mae"] == near((output[:, 1] - X[:, 1]).abs().mean(), 1e-5)
    assert quality["coverage"]["0.9"] == near((X[:, 1] <= output[:, 2]).float().mean())
    assert "mae" not in run("pinball", quantiles=[0.9])[0]
    quality, output = run("multi_label")
    assert quality["accuracy"] == near(((output > 0) == LABELS).float().mean())
    assert "mae" not in quality


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"class_weights": [1, 2, 3]}, CLASS, "3 weights, and there are 2 classes"),
        ({"loss": "poisson"}, X[:, 0], "counts from 0 up"),
        ({"loss": "multi_label"}, LABELS * 2, "labels of 0 or 1"),
    ],
)
def test_a_built_in_loss_refuses_what_does_not_fit(options, y, message):
    with pytest.raises(hushfed.InputError, match=message):
        one_step(None, y, {"model": options})


def with_logits(output, target):
    return functional.binary_cross_entropy_with_logits(output, target.float())


OWN = {
    "survival": (
        1,
        X[:, :2].abs(),
        lambda o, t: (o[:, 0].exp() * t[:, 0] - o[:, 0] * t[:, 1]).mean(),
    ),
    "quantiles": (3, X[:, 0], pinball),
    "whole labels": (3, LABELS, with_logits),
    "float labels": (3, LABELS.float(), with_logits),
    "log rate": (1, COUNT.float(), lambda o, t: functional.poisson_nll_loss(o[:, 0], t)),
}


@pytest.mark.parametrize("name", OWN)
def test_an_own_loss_decides_what_fits_and_no_error_of_logits_is_reported(name, tmp_path):
    (width, y, loss), model = OWN[name], nn.Linear(4, OWN[name][0])
    result = one_step(model, y, loss=loss, out=tmp_path)
    assert result.model(X).shape == (48, width)
    assert_close(flat(result.model), by_hand(model, lambda output: loss(output, y)))
    assert measures(result) == {"loss"}


def test_outputs_without_a_meaning_are_judged_by_their_loss_everywhere(tmp_path):
    settings = {"data.holdout": 0.3, "data.holdout_by": "rows", "evaluation": {}}
    settings |= {"personalisation.epochs": 1}
    summary = one_step(nn.Linear(4, 3), X[:, 0], settings, loss=pinball, out=tmp_path).summary
    assert "mae" not in str(summary) and "MAE" not in (tmp_path / "report.html").read_text()
    assert summary["client_quality"]["loss"] > 0


def test_an_own_loss_that_aims_at_the_target_keeps_its_errors():
    assert {"mae", "rmse"} < measures(one_step(nn.Linear(4, 1), X[:, 0], loss=nn.SmoothL1Loss()))


@dataclass
class Record:
    logits: torch.Tensor
    penalty: torch.Tensor


class Wrapping(nn.Linear):
    def forward(self, x):
        return self.wrap(super().forward(x), self.weight.square().sum())


@pytest.mark.parametrize(
    ("wrap", "unwrap", "is_read"),
    [
        (lambda *both: both, lambda output: output, False),
        (lambda a, b: {"logits": a, "penalty": b}, lambda output: output.values(), True),
        (Record, lambda output: (output.logits, output.penalty), True),
    ],
)
def test_a_structured_output_reaches_the_loss_whole(wrap, unwrap, is_read):
    def loss(output, target):
        logits, penalty = unwrap(output)
        return functional.cross_entropy(logits, target) + penalty

    model = Wrapping(4, 2)
    model.wrap = wrap
    result = one_step(model, CLASS, loss=loss)
    assert_close(flat(result.model), by_hand(model, lambda output: loss(output, CLASS)))
    assert result.summary["quality"]["loss"] == near(loss(result.model(X), CLASS).item())
    assert ("accuracy" in measures(result)) == is_read


def test_a_loss_of_one_tensor_still_gets_the_logits():
    model = Wrapping(4, 2)
    model.wrap = Record
    result = one_step(model, CLASS, loss=functional.cross_entropy)
    assert_close(
        flat(result.model), by_hand(model, lambda o: functional.cross_entropy(o.logits, CLASS))
    )


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "altered", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_computed_weight_trains(altered):
    model = altered(nn.Linear(4, 2))
    result = one_step(model, CLASS)
    assert_close(flat(result.model), by_hand(model, lambda o: functional.cross_entropy(o, CLASS)))


def test_a_loss_module_carries_nothing_from_one_batch_to_the_next():
    class Remembering(nn.Module):
        seen = 0

        def forward(self, output, target):
            self.seen += 1
            return functional.cross_entropy(output, target) * self.seen

    model = nn.Linear(4, 2)
    result = one_step(copy.deepcopy(model), CLASS, loss=Remembering())
    assert_close(flat(result.model), by_hand(model, lambda o: functional.cross_entropy(o, CLASS)))


def test_labels_from_one_are_told_of_the_classes_key():
    with pytest.raises(hushfed.ModelError, match=r"data\.encoding\.classes"):
        one_step(nn.Linear(4, 2), CLASS + 1)
