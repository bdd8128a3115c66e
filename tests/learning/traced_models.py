"""Models with recurrent layers, attention, normalisation and dropout, on rows of one shape."""

import torch
from learning.problems import Problem
from torch import nn
from torch.nn import functional

SHAPE = (5, 4)


class Model(nn.Module):
    """`body(x, *layers)` gives so many values for each of a row's positions."""

    def __init__(self, width, body, *layers):
        super().__init__()
        self.body, self.layers, self.head = body, nn.ModuleList(layers), nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.body(x, *self.layers).mean(1))


def recurrent(kind, width=19, **options):
    layer = kind(4, width, batch_first=True, **options)
    outputs = (layer.proj_size or width) * (1 + layer.bidirectional)
    return Model(outputs, lambda x, layer: layer(x)[0], layer)


def from_last_states(x, first, second):
    _, (hidden, cells) = first(x.transpose(0, 1))
    return second(x.transpose(0, 1), hidden + cells)[1].transpose(0, 1)


def encoder(**options):
    return nn.TransformerEncoderLayer(4, 2, 7, 0.2, **{"batch_first": True} | options)


def masked(x, layer):
    padding = (x[..., 0] > 0.5) & (torch.arange(5) > 0)
    return layer(x, torch.ones(5, 5, dtype=torch.bool).triu(1), padding)


def causal(x, layer):
    heads = layer(x).view(len(x), 5, 4, 2).transpose(1, 2)
    query, key, value = heads.split([2, 1, 1], 1)
    options = {"dropout_p": 0.3, "is_causal": True, "enable_gqa": True}
    return functional.scaled_dot_product_attention(query, key, value, **options).mean(1)


def in_place(x, layer):
    found = torch.zeros(len(x), 5, 6, dtype=x.dtype)
    found[..., :4] = functional.relu(layer(x.mul_(2)), inplace=True)
    found[:, 0] += 1
    return functional.dropout(found, 0.2, inplace=True)


def stochastic_depth(x, layer):
    return x + layer(x) * x.new_empty(len(x), 1, 1).bernoulli_(0.7)


def look_up(x, table):
    return table((x[..., 0].abs() * 3).long().clamp(max=5))


def chain(x, *layers):
    return nn.Sequential(*layers)(x)


MODELS = {
    "gru": lambda: recurrent(nn.GRU),
    "lstm": lambda: recurrent(nn.LSTM, 32),
    "deep gru": lambda: recurrent(nn.GRU, num_layers=2, dropout=0.3, bias=False),
    "deep lstm": lambda: recurrent(nn.LSTM, num_layers=2, dropout=0.3, bidirectional=True),
    "plain rnn": lambda: recurrent(nn.RNN, num_layers=2, dropout=0.3),
    "given states": lambda: Model(6, from_last_states, nn.LSTM(4, 6), nn.GRU(4, 6)),
    "transformer": lambda: Model(4, chain, encoder(), encoder(norm_first=True)),
    "masked attention": lambda: Model(4, masked, encoder()),
    "attention weights": lambda: Model(
        4, lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(4, 2, 0.2, batch_first=True)
    ),
    "causal attention": lambda: Model(2, causal, nn.Linear(4, 8)),
    "layer norm": lambda: Model(21, chain, nn.Linear(4, 21), nn.LayerNorm(21), nn.Dropout(0.2)),
    "group norm": lambda: Model(4, chain, nn.Conv1d(5, 6, 1), nn.GroupNorm(2, 6), nn.Dropout1d()),
    "embedding": lambda: Model(3, look_up, nn.Embedding(6, 3, padding_idx=1)),
    "by frequency": lambda: Model(3, look_up, nn.Embedding(6, 3, scale_grad_by_freq=True)),
    "in place": lambda: Model(6, in_place, nn.Linear(4, 4)),
    "stochastic depth": lambda: Model(4, stochastic_depth, nn.Linear(4, 4)),
    "low rank": lambda: Model(
        4, lambda x, a, b: x @ (b.weight @ a.weight), nn.Linear(4, 2), nn.Linear(2, 4)
    ),
}
UNPADDED = {"by frequency"}


def problem_of(name, dtype=torch.float32, sizes=(9, 6, 6, 1)):
    return Problem(MODELS[name](), SHAPE, 3, "cross_entropy", sizes, dtype)
