"""Clients that send less than their whole update."""

from dataclasses import dataclass

import numpy as np
import torch

from hushfed.data.clients import Clients, Indices
from hushfed.data.tags import Tags
from hushfed.learning.layout import Layout
from hushfed.rounds.client import Trainer
from hushfed.rounds.fleet import Train
from hushfed.rounds.memory import Memory
from hushfed.spec.schema import Compression, Spec
from hushfed.updates.codec import Codec
from hushfed.updates.updates import DenseUpdates, Updates

LEFT_OUT = "left-out"


def codec_for(spec: Spec, layout: Layout) -> Codec:
    """For an update that is not masked. `layout` is of the shared part of the model."""
    options = spec.compression or Compression()
    return Codec(
        dimension=layout.size,
        dtype=layout.dtype,
        exact=layout.size - layout.trainable_size,
        top_k=options.top_k,
        bits=options.bits,
    )


@dataclass(frozen=True)
class Compressing:
    """The clip comes after this, so it bounds what is really sent, error feedback included."""

    trainer: Trainer
    codec: Codec
    memory: Memory | None  # For error feedback.
    tags: Tags

    def block_size(self, longest: int) -> int:
        return self.trainer.block_size(longest)

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        updates, examples = self.trainer.updates(request, clients, members)
        rows = updates.matrix().cpu()
        if self.memory:
            rows = self.memory.read(LEFT_OUT, members, torch.zeros_like(rows[0])).add_(rows)
        generators = map(np.random.default_rng, self.tags.seeds(request.key, members).tolist())
        parts = zip(*map(self.codec.compress, rows, generators), strict=True)
        sent, left_out = map(torch.stack, parts)
        if self.memory:
            self.memory.write(LEFT_OUT, members, left_out, sent)
        return DenseUpdates(sent), examples
