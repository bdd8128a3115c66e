"""What clients keep from one round to the next."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Array, Indices
from hushfed.errors import ModelError


def checked_state(state: object, whose: str) -> dict[str, Tensor]:
    """A state is stored as tensors, by name."""
    if isinstance(state, Mapping) and all(
        isinstance(name, str) and name.isidentifier() and isinstance(value, Tensor)
        for name, value in state.items()
    ):
        return dict(state)
    raise ModelError(f'{whose} must be a dictionary of tensors, with names such as "total".')


class Memory:
    """A row for each client under each name. It comes from their data unnoised: never send it.

    Threads may use it at once for different clients.
    """

    def __init__(self) -> None:
        self._rows: dict[str, dict[int, Tensor]] = {}

    def read(self, name: str, members: Indices, first: Tensor) -> Tensor:
        """A copy of the members' rows, with `first` for those who have none yet."""
        rows = self._rows.get(name, {})
        return torch.stack([rows.get(member, first) for member in members.tolist()])

    def write(self, name: str, members: Indices, rows: Tensor, updates: Tensor) -> None:
        """A client whose row or update is not finite keeps what it had, and so can recover."""
        kept = self._rows.setdefault(name, {})
        for member, row, update in zip(members.tolist(), rows, updates, strict=True):
            if np.isfinite(row.numpy()).all() and np.isfinite(update.numpy()).all():
                kept[member] = row.clone()

    def state_of(self, member: int) -> dict[str, Tensor]:
        """A copy of all that an algorithm keeps on this client."""
        return {n: rows[member].clone() for n, rows in list(self._rows.items()) if member in rows}

    def keep_state(self, member: int, state: Mapping[str, Tensor]) -> None:
        for rows in list(self._rows.values()):
            rows.pop(member, None)
        for name, tensor in checked_state(state, "A client's state").items():
            self._rows.setdefault(name, {})[member] = tensor.detach().cpu().clone()

    def arrays(self) -> dict[str, Array]:
        """A copy of it all, for `restore`."""
        arrays: dict[str, Array] = {}
        for name, rows in self._rows.items():
            if members := sorted(rows):
                arrays[f"{name}/members"] = np.array(members)
                if len({rows[member].shape for member in members}) > 1:
                    raise ModelError(f"The clients' {name!r} differ in shape. Give them all one.")
                arrays[f"{name}/rows"] = np.stack([rows[member].numpy() for member in members])
        return arrays

    def restore(self, arrays: Mapping[str, Array]) -> None:
        self._rows = {}
        for name in {key.partition("/")[0] for key in arrays}:
            members, rows = arrays[f"{name}/members"].tolist(), arrays[f"{name}/rows"]
            self._rows[name] = dict(zip(members, map(torch.tensor, rows), strict=True))
