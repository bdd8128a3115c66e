"""An update on the wire: what a client lets out, and what the coordinator makes of it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from msgspec.structs import replace as replace_field
from torch import Tensor

from hushfed.deployment.protocol.wire import Buffer, CheatError, QueryHead, Shaped, Turn, Update
from hushfed.errors import ModelError
from hushfed.rounds.algorithm import Query, Request
from hushfed.rounds.lengths import FAR, TAIL, longest_upload
from hushfed.rounds.plan import Plan
from hushfed.spec.schema import Deployment
from hushfed.updates.clipping import Clipper, PartialSum, Uploads
from hushfed.updates.codec import Codec
from hushfed.updates.updates import DenseUpdates

ROUNDING = 1 + 1e-4  # An update within this of the clip was clipped by its sender.
OWN_STEP = 10.0  # The most that a user's optimiser is taken to move one value in one step.


def raw(values: Tensor) -> memoryview:
    """Little-endian, and without a copy where the machine is."""
    array = values.contiguous().numpy()
    return array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).view(np.uint8).data


def tensor(payload: Buffer, dtype: torch.dtype) -> Tensor:
    little = np.frombuffer(payload, np.dtype(_name(dtype)).newbyteorder("<"))
    return torch.from_numpy(little.astype(little.dtype.newbyteorder("="), copy=False))


def packed_query(query: Query) -> tuple[QueryHead, Buffer]:
    shaped = [
        {"name": n, "type": _name(t.dtype), "shape": list(t.shape)}
        for n, t in query.broadcast.items()
    ]
    try:
        head = msgspec.convert(
            {"length": query.length, "type": _name(query.dtype), "tensors": shaped}, QueryHead
        )
    except msgspec.ValidationError as error:
        raise ModelError(f"The algorithm's query cannot be sent ({error}). Change it.") from None
    return head, b"".join(raw(t.detach()) for t in query.broadcast.values())


def unpacked_query(head: QueryHead, payload: bytearray, clip: float | None) -> Query:
    def size(shaped: Shaped) -> int:
        return math.prod(shaped.shape) * np.dtype(shaped.type).itemsize

    if sum(map(size, head.tensors)) != len(payload):
        raise CheatError("sends a query whose tensors do not have the size that it names")
    broadcast, at = {}, 0
    for shaped in head.tensors:
        values = tensor(payload[at : (at := at + size(shaped))], getattr(torch, shaped.type))
        broadcast[shaped.name] = values.reshape(shaped.shape)
    return Query(head.length, broadcast, clip, getattr(torch, head.type))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Serializer:
    plan: Plan
    request: Request
    model_codec: Codec

    @property
    def codec(self) -> Codec:
        query = self.request.query
        return (
            self.model_codec
            if self.plan.spec.trains_by_fedavg
            else Codec(dimension=query.length, dtype=query.dtype)
        )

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

    def screened(self, header: Update, payload: bytearray) -> tuple[Update, str | None]:
        """Within what an honest client could have sent, and what had to be changed for that."""
        if self.plan.mechanism.noises_uploads and header.counted:
            norm = float(self._updates(header, payload).norms()[0])
            if norm > self._longest_noised:
                skipped = replace_field(header, counted=False, scores=None)
                return (
                    skipped,
                    "sent an update far longer than clip and noise allow; it was skipped",
                )
        most = (self.plan.spec.deployment or Deployment()).max_weight
        if self._weights(header)[0] > most:
            return replace_field(header, weight=most), "claimed a weight over deployment.max_weight"
        return header, None

    @property
    def _longest_noised(self) -> float:
        mechanism, request = self.plan.mechanism, self.request
        longest = longest_upload(self.plan, mechanism, request)
        inside = mechanism.with_clip(request.query.clip).dp_sgd
        if math.isfinite(longest) or not inside:
            return longest
        # The rate of a user's optimiser is not known, so allow for steps far above any usual one.
        root, least = math.sqrt(request.query.length), self.plan.spec.training.min_examples
        noise = inside.multiplier * (root + TAIL) / least
        gradient = inside.clip * (1 + noise) / inside.batch_rate
        return FAR * inside.steps * (gradient + OWN_STEP * root + float(request.params.norm()))

    def partial_sum(self, header: Update, payload: bytearray) -> PartialSum:
        """Clipped again, so no sender moves the sum by more than the plan allows."""
        total = self._clipper.partial_sum(self._updates(header, payload), self._weights(header))
        return replace(
            total,
            clipped=total.included and int(self._was_clipped(header, total.norms[0])),
            squares=total.squares if self.plan.mechanism.sends_counts else math.nan,
            scores=self._scores(header),
            norms=np.empty(0),
        )

    def uploads(self, member: int, header: Update, payload: bytearray) -> Uploads:
        updates = self._updates(header, payload)
        found = self._clipper.uploads(np.array([member]), updates, self._weights(header))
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
        return self.plan.mechanism.public_divisor

    @property
    def _clipper(self) -> Clipper:
        """It takes each weight as it is given. A client's own noise is not clipped."""
        noised = self.plan.mechanism.noises_uploads
        return Clipper(clip=None if noised else self.request.query.clip, weighting="examples")

    def _updates(self, header: Update, payload: bytearray) -> DenseUpdates:
        """What cannot be used is not finite, and so is rejected."""
        with suppress(ValueError):
            if header.counted and self.plan.spec.compression:
                return DenseUpdates(self.codec.decode(bytes(payload))[None])
            if header.counted:
                return DenseUpdates(tensor(payload, self.codec.dtype)[None])
        return DenseUpdates(torch.full((1, self.codec.dimension), math.nan, dtype=self.codec.dtype))

    def _weights(self, header: Update) -> np.typing.NDArray[np.int64]:
        weighting = self.plan.spec.aggregation.weighting
        if self._hides_weights or weighting == "equal":
            return np.array([1.0])
        return np.array([header.weight if weighting == "examples" else min(header.weight, 1.0)])

    def _was_clipped(self, header: Update, norm: float) -> bool:
        clip = self._clipper.clip
        return clip is not None and (header.clipped or bool(norm > clip * ROUNDING))

    def _scores(self, header: Update) -> Tensor | None:
        if self.plan.spec.evaluation is None:
            return None
        scores = torch.tensor(header.scores or (0, 0, 0), dtype=torch.float64).clamp(-1e12, 1e12)
        noised = self.plan.mechanism.noises_uploads
        return scores if noised else scores / max(float(scores.norm()), 1.0)
