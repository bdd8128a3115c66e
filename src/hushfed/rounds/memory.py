"""What clients keep from one round to the next."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Array, Indices
from hushfed.errors import ModelError

OWN = "state:"  # Before the names in a client's own state, which share a memory with ours.


def checked_state(state: object, whose: str) -> dict[str, Tensor]:
    """A state is stored as tensors, by name."""
    if isinstance(state, Mapping) and all(
        isinstance(name, str) and name.isidentifier() and isinstance(value, Tensor)
        for name, value in state.items()
    ):
        return dict(state)
    raise ModelError(f'{whose} must be a dictionary of tensors, with names such as "total".')


def _is_storable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.dtype == torch.bfloat16 or tensor.is_complex()
    )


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
        """A copy of all that a user's code keeps on this client."""
        return {n: rows[member].clone() for n, rows in self._own().items() if member in rows}

    def keep_state(self, member: int, state: Mapping[str, Tensor]) -> None:
        for name, value in state.items():
            if not (isinstance(name, str) and isinstance(value, Tensor) and _is_storable(value)):
                raise ModelError(
                    f"A client's state holds {name!r}, which cannot be stored. Keep dense tensors "
                    "in it, under text keys, and in a type that NumPy has."
                )
        for rows in self._own().values():
            rows.pop(member, None)
        for name, tensor in state.items():
            kept = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            self._rows.setdefault(OWN + name, {})[member] = kept

    def _own(self) -> dict[str, dict[int, Tensor]]:
        names = [name for name in list(self._rows) if name.startswith(OWN)]
        return {name.removeprefix(OWN): self._rows[name] for name in names}

    def arrays(self) -> dict[str, Array]:
        """A copy of it all, for `restore`."""
        arrays: dict[str, Array] = {}
        for name, rows in self._rows.items():
            if members := sorted(rows):
                arrays[f"{name}/members"] = np.array(members)
                own = [rows[member].numpy() for member in members]
                if len({(row.shape, row.dtype) for row in own}) == 1:
                    arrays[f"{name}/rows"] = np.stack(own)
                else:
                    arrays |= {f"{name}/{place}": row.copy() for place, row in enumerate(own)}
        return arrays

    def restore(self, arrays: Mapping[str, Array]) -> None:
        self._rows = {}
        for name in {key.rpartition("/")[0] for key in arrays}:
            members, rows = arrays[f"{name}/members"].tolist(), arrays.get(f"{name}/rows")
            own = [arrays[f"{name}/{i}"] for i in range(len(members))] if rows is None else rows
            self._rows[name] = dict(zip(members, map(torch.tensor, own), strict=True))
