"""Models as users write them. Tests load this file as a factory, and also without hushfed."""

from types import SimpleNamespace

import torch
from torch import nn

WORDS = 7


class Named(nn.Module):
    """Takes its inputs as keyword arguments. Its padding row has a gradient, and must not move."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.words = nn.Embedding(WORDS, 4, padding_idx=0)
        self.head = nn.Linear(4 + input_shape["age"][0], outputs)

    def forward(self, tokens, mask, age):
        words = self.words(tokens)
        pooled = words.masked_fill(~mask[..., None], 0).sum(1) + words[:, -1]
        return {"logits": self.head(torch.cat([pooled, age], 1))}


class OneDictionary(Named):
    def forward(self, batch):
        return super().forward(**batch)["logits"]


class Pretrained(nn.Module):
    """A frozen backbone that takes named inputs, under a new head."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.backbone = Named(input_shape, 5).requires_grad_(False)
        self.head = nn.Linear(5, outputs)

    def forward(self, tokens, age, mask=None, unused=None):
        return self.head(self.backbone(tokens=tokens, mask=mask, age=age)["logits"].tanh())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 4, sparse=True)
        self.lstm = nn.LSTM(4, 3, batch_first=True)
        self.gru = nn.GRU(3, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(4, WORDS)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.words(x))[0])[0])


class Tied(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.middle = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Dropout(dropout))

    def forward(self, x):
        return SimpleNamespace(logits=self.head(self.middle(self.words(x)).cumsum(1)))


def Dropping():
    return Tied(dropout=0.5)
