"""An update on the wire: what a client lets out, and what the coordinator makes of it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hushfed.deployment.protocol.wire import Buffer, Turn, Update
from hushfed.privacy.mechanism import ExampleLevel, LocalNoise
from hushfed.rounds.fleet import Train
from hushfed.rounds.plan import Plan
from hushfed.updates.bounding import Bound, Tally, Uploads
from hushfed.updates.codec import Codec
from hushfed.updates.updates import DenseUpdates

ROUNDING = 1 + 1e-4  # An update within this of the clip was clipped by its sender.


def raw(values: Tensor) -> memoryview:
    """Little-endian, and without a copy where the machine is."""
    array = values.contiguous().numpy()
    return array.astype(array.dtype.newbyteorder("<"), copy=False).data.cast("B")


def tensor(payload: bytearray, dtype: torch.dtype) -> Tensor:
    little = np.frombuffer(payload, f"<f{dtype.itemsize}")
    return torch.from_numpy(little.astype(little.dtype.newbyteorder("="), copy=False))


@dataclass(frozen=True)
class Serializer:
    plan: Plan
    request: Train
    codec: Codec

    def packed(self, turn: Turn, own: Uploads) -> tuple[Update, Buffer]:
        spec, row, weight = self.plan.spec, own.rows[0], float(own.weights[0])
        if self._hides_weights:
            row, weight = row * weight, 1.0
        steers = spec.privacy is None or spec.aggregation.clip == "adaptive"
        header = Update(
            turn=turn,
            weight=weight,
            counted=self._hides_weights or bool(own.counted[0]),
            clipped=steers and bool(own.clipped[0]),
            scores=None if own.scores is None else tuple(own.scores[0].tolist()),
        )
        row = row.to(self.codec.dtype)
        return header, self.codec.encode(row) if spec.compression else raw(row)

    def tally(self, header: Update, payload: bytearray) -> Tally:
        """Clipped again, so no sender moves the sum by more than the plan allows."""
        tally = self._bound.tally(self._updates(header, payload), self._weights(header))
        return replace(
            tally,
            clipped=tally.included and int(self._was_clipped(header, tally.norms[0])),
            squares=math.nan if isinstance(self.plan.mechanism, LocalNoise) else tally.squares,
            scores=self._scores(header),
            norms=np.empty(0),
        )

    def uploads(self, member: int, header: Update, payload: bytearray) -> Uploads:
        updates = self._updates(header, payload)
        found = self._bound.uploads(np.array([member]), updates, self._weights(header))
        assert found.norms is not None
        clipped, scores = self._was_clipped(header, found.norms[0]), self._scores(header)
        return replace(
            found,
            clipped=found.counted & clipped,
            scores=None if scores is None else scores[None],
            norms=None,
        )

    @property
    def _hides_weights(self) -> bool:
        """A count of rows, or a failed training, is public only where the example is the unit."""
        return bool(self.plan.claim) and not isinstance(self.plan.mechanism, ExampleLevel)

    @property
    def _bound(self) -> Bound:
        """It takes each weight as it is given. A client's own noise is not clipped."""
        noised = isinstance(self.plan.mechanism, LocalNoise | ExampleLevel)
        return Bound(clip=None if noised else self.request.clip, weighting="examples")

    def _updates(self, header: Update, payload: bytearray) -> DenseUpdates:
        """What cannot be used is not finite, and so is rejected."""
        with suppress(ValueError):
            if header.counted and self.plan.spec.compression:
                return DenseUpdates(self.codec.decode(bytes(payload))[None])
            if header.counted:
                return DenseUpdates(tensor(payload, self.codec.dtype)[None])
        return DenseUpdates(torch.full_like(self.request.params, math.nan)[None])

    def _weights(self, header: Update) -> np.typing.NDArray[np.int64]:
        weighting = self.plan.spec.aggregation.weighting
        if self._hides_weights or weighting == "equal":
            return np.array([1.0])
        return np.array([header.weight if weighting == "examples" else min(header.weight, 1.0)])

    def _was_clipped(self, header: Update, norm: float) -> bool:
        clip = self._bound.clip
        return clip is not None and (header.clipped or bool(norm > clip * ROUNDING))

    def _scores(self, header: Update) -> Tensor | None:
        if self.plan.spec.evaluation is None:
            return None
        scores = torch.tensor(header.scores or (0, 0, 0), dtype=torch.float64).clamp(-1e12, 1e12)
        noised = isinstance(self.plan.mechanism, LocalNoise | ExampleLevel)
        return scores if noised else scores / max(float(scores.norm()), 1.0)
