"""The exported graphs under ONNX's reference evaluator, beside the loop engine."""

import json

import numpy as np
import onnx
import pytest
import torch
from learning.exported_models import MODELS, graphs_of, layers, problem_of
from learning.problems import Problem
from onnx.reference import ReferenceEvaluator
from torch import nn

from hushfed.learning.dropout import Site, draw_masks
from hushfed.learning.exported.graphs import FORWARD, STEP, UnexportableError
from hushfed.learning.loop import LoopEngine
from hushfed.spec.schema import Training

SEED = np.array([5], np.uint64)
LOSSES = ("mse", "mae", "huber", "poisson", "multi_label")


def evaluated(program, *inputs):
    content = program.to_onnx()
    assert len(content) <= program.most_bytes
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    feeds = {
        name: np.asarray(values, np.float32).reshape(shape)
        for (name, shape), values in zip(program.inputs, inputs, strict=True)
    }
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize(
    ("name", "loss"), [*((name, None) for name in MODELS), *(("mlp", loss) for loss in LOSSES)]
)
def test_a_padded_step_and_the_forward_pass_are_the_loops(name, loss):
    problem = problem_of(name, loss)
    learner, x, y = problem.learner, problem.block.x, problem.block.y
    graphs, params = graphs_of(problem), learner.layout.read(learner.module)
    params += torch.randn(len(params)) / 20
    sites = zip(graphs[STEP].inputs[4:], json.loads(graphs[STEP].metadata["dropout"]), strict=True)
    masks = [
        draw_masks(SEED, number, Site(mask.shape, threshold / 2**32, scale, torch.float32))
        for number, (mask, (threshold, scale)) in enumerate(sites)
    ]
    rows = [*range(7), 0]
    (gradient,) = evaluated(graphs[STEP], params, x[rows], y[rows], np.arange(8) < 7, *masks)
    loop = LoopEngine(learner, Training(batch_size=8, lr=1.0))
    expected = -loop.train(params, problem.block, SEED).matrix()[0].numpy()
    assert np.linalg.norm(gradient - expected) < 1e-4 * np.linalg.norm(expected)

    outputs, predictions = evaluated(graphs[FORWARD], params, x[rows * 2])
    expected = learner.outputs_of(params, x[rows * 2])
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    np.testing.assert_allclose(predictions, learner.loss.prediction(expected), atol=1e-5)


def test_the_file_is_the_same_for_any_sample_and_weights():
    one, other = problem_of("layer norm"), problem_of("layer norm")
    other.sample = other.sample[0] + 1, other.sample[1][::-1].copy()
    layout = other.learner.layout
    layout.write(other.learner.module, torch.randn(layout.size))
    for name in (STEP, FORWARD):
        assert graphs_of(one)[name].to_onnx() == graphs_of(other)[name].to_onnx()


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("middle", "training", "message"),
    [
        (nn.ConvTranspose1d(2, 2, 3), {}, r"the layer '1' \(ConvTranspose1d\) uses convolution"),
        (nn.BatchNorm1d(2), {}, "changes the buffer '1.running_mean'"),
        (Branches(), {}, "reads a tensor's values"),
        (nn.Dropout(), {"batch_size": "full"}, 'training.batch_size is "full"'),
        (nn.Linear(4, 400).requires_grad_(False), {}, "bytes, over the limit of 8,000"),
    ],
)
def test_what_is_in_the_way_is_named(middle, training, message, monkeypatch):
    monkeypatch.setattr(
        "hushfed.learning.exported.graphs.LIMITS", dict.fromkeys(["bytes", *"abc"], 8000)
    )
    module = layers(nn.Linear(4, 4), middle)
    module(torch.zeros(2, 2, 4))
    with pytest.raises(UnexportableError, match=message):
        graphs_of(Problem(module, (2, 4), 3, dtype=torch.float32), **training)
