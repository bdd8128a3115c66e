"""All that one round hands to the next: the checkpoint."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hushfed.privacy.adaptive_clip import Clip
from hushfed.privacy.controller import Controller


@dataclass(frozen=True, kw_only=True)
class Correlation:
    """Where correlated noise stands. The buffers are secret: they would undo it."""

    position: int = 0  # The charges that the noise has been through, lost rounds included.
    key: bytes  # Of the cohorts alone.
    next_allowed: NDArray[np.int32]  # For each client, the first position that it may join.
    buffers: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class State:
    round: int = 0
    aborted: int = 0
    rejected: int = 0  # Updates that were not finite.
    params: Tensor
    steps: int = 0  # Taken by the server optimiser.
    moments: tuple[Tensor, ...] = ()
    invitations: NDArray[np.unsignedinteger]  # For each client, the rounds it was invited to.
    # Rounds that were charged and then lost in a crash. Any client may have been in each.
    lost: int = 0
    clip: Clip | None = None
    controller: Controller | None = None
    spent: float = 0.0  # The share of a Rényi filter that these rounds took.
    correlation: Correlation | None = None
    scores: tuple[tuple[float, ...], ...] = ()  # As released in the latest rounds.
    best: tuple[int, float] | None = None  # For early stopping: a round and its loss.

    @property
    def next_charge(self) -> int:
        return self.round + self.lost + 1

    @property
    def most_invitations(self) -> int:
        return int(self.invitations.max(initial=0))

    def grown_to(self, roster: int) -> "State":
        """With room for the clients who have enrolled since."""
        if (more := roster - len(self.invitations)) <= 0:
            return self
        now = self.correlation
        return replace(
            self,
            invitations=np.pad(self.invitations, (0, more)),
            correlation=now and replace(now, next_allowed=np.pad(now.next_allowed, (0, more))),
        )

    def invitations_with(self, invited: NDArray[np.int64]) -> NDArray[np.unsignedinteger]:
        """The counts after one more round, in the narrowest type: they are saved each round."""
        most = int(self.invitations[invited].max(initial=0)) + 1
        counts = self.invitations.astype(
            np.promote_types(self.invitations.dtype, np.min_scalar_type(most))
        )
        counts[invited] += 1
        return counts
