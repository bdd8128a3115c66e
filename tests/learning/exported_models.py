"""Models of each kind that is exported, and their graphs."""

from dataclasses import replace

import numpy as np
import torch
from learning import traced_models
from learning.problems import Problem
from learning.traced_models import SHAPE, Model, chain
from torch import nn

from hushfed.learning.exported.graphs import export
from hushfed.learning.forecaster import build_forecaster
from hushfed.learning.losses import make_loss
from hushfed.learning.models import build_model
from hushfed.spec import schema
from hushfed.spec.sections.data import Window


def layers(*given):
    return nn.Sequential(*given, nn.Flatten(), nn.LazyLinear(3))


def built_in(kind, shape):
    return build_model(schema.Model(kind=kind, hidden=(5,)), None, shape, 3, 0), shape


def activations():
    kinds = (nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Softplus, nn.Tanh, nn.ReLU6, nn.Sigmoid)
    return Model(
        4, lambda x, a, *rest: sum(f(a(x)) for f in rest), nn.Linear(4, 4), *(k() for k in kinds)
    )


def frozen_batch_norm():
    norm = nn.BatchNorm1d(5).requires_grad_(False).eval()
    return Model(4, chain, nn.Linear(4, 4), norm, nn.RMSNorm(4))


def in_place(x, layer):
    found = torch.zeros(len(x), 5, 6)
    found[..., 1:5] = layer(x.mul_(2)).relu_()
    found[:, -1] += found[:, 0].clone()
    return found[:, ::2]


ALWAYS_DROPPING = ("causal attention", "in place", "stochastic depth")
MODELS = {
    "writes": lambda: (Model(6, in_place, nn.Linear(4, 4)), SHAPE),
    **{
        name: lambda make=make: (make(), SHAPE)
        for name, make in traced_models.MODELS.items()
        if name not in (*traced_models.UNPADDED, *ALWAYS_DROPPING)
    },
    "mlp": lambda: built_in("mlp", SHAPE),
    "cnn": lambda: built_in("cnn", (9,)),
    "cnn on images": lambda: built_in("cnn", (2, 4, 5)),
    "seq2point": lambda: built_in("seq2point", (15,)),
    "strides and groups": lambda: (
        layers(
            nn.Conv2d(2, 4, 1),
            nn.Conv2d(4, 6, (3, 2), (2, 1), (2, 0), (1, 2), groups=2),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        ),
        (2, 7, 6),
    ),
    "average pooling": lambda: (
        layers(nn.Conv1d(2, 3, 2, padding="same"), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(3)),
        (2, 9),
    ),
    "activations": lambda: (activations(), SHAPE),
    "frozen batch norm": lambda: (frozen_batch_norm(), SHAPE),
    "forecaster": lambda: (build_forecaster(Window(length=12, horizon=3), 7, 3), (7, 15)),
    "no features": lambda: (build_forecaster(Window(length=12, horizon=3), 6, 3), (6, 15)),
}


def problem_of(name, loss=None, sizes=(7,)):
    """`loss` is one for amounts, or else the model classifies."""
    torch.manual_seed(0)
    module, shape = MODELS[name]()
    module(torch.zeros(2, *shape))
    kind = "mse" if loss else "cross_entropy"
    problem = Problem(module, shape, 3, kind, sizes, torch.float32)
    if loss:
        problem.learner = replace(problem.learner, loss=make_loss(loss, None))
        np.abs(problem.block.y, out=problem.block.y)
    return problem


def graphs_of(problem, **training):
    training = schema.Training(**{"batch_size": 8} | training)
    return export(problem.learner, training, *problem.sample)
