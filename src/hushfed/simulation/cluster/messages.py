"""What travels between the driver and the workers, as bytes and arrays."""

import copy
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from ray import cloudpickle

from hushfed.data.clients import Block, Clients, Groups, Indices
from hushfed.errors import ModelError, first_line
from hushfed.rounds.algorithm import Request
from hushfed.rounds.client import ClientSide
from hushfed.updates.clipping import PartialSum

SLICE_BYTES = 32 << 20
ON_EVERY_NODE = ("hushfed", "numpy", "ray", "torch")

Packed = dict[str, Any]


def pack_request(request: Request) -> Packed:
    broadcast = {name: tensor.numpy(force=True) for name, tensor in request.query.broadcast.items()}
    return {
        "request": replace(request, query=replace(request.query, broadcast={})),
        "broadcast": broadcast,
    }


def unpack_request(packed: Packed) -> Request:
    request: Request = packed["request"]
    broadcast = {
        name: torch.from_numpy(array.copy()) for name, array in packed["broadcast"].items()
    }
    return replace(request, query=replace(request.query, broadcast=broadcast))


def pack(record: PartialSum) -> Packed:
    """A tensor becomes an array in a list. Ray passes arrays within a node in shared memory."""
    return {
        name: [value.numpy(force=True)] if isinstance(value, torch.Tensor) else value
        for name, value in vars(record).items()
    }


def unpack(packed: Packed) -> Packed:
    """Copies, since Ray's arrays are read-only."""
    return {
        name: torch.from_numpy(value[0].copy()) if isinstance(value, list) else copy.copy(value)
        for name, value in packed.items()
    }


def pack_code(side: ClientSide) -> bytes:
    """A pickle that holds the user's own classes and functions, not just their names."""
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _own_modules() if module.__name__ not in already]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(side))
    except Exception as error:
        raise ModelError(
            f"The model or the loss cannot be sent to Ray's workers ({first_line(error)}). "
            'Make both picklable, or set run.backend = "local".'
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _own_modules() -> Iterator[ModuleType]:
    """Those that no installer put in place, so that a worker cannot be expected to have them."""
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or name.partition(".")[0] in ON_EVERY_NODE:
            continue
        file = vars(module).get("__file__") or ""
        is_source = file.endswith(".py") or name.startswith("hushfed_user_")
        if (
            is_source
            and module.__name__ == name
            and not any(map(Path(file).is_relative_to, installed))
        ):
            yield module


def slices(clients: Clients, members: Indices) -> Iterator[tuple[Indices, Block]]:
    """These clients with a copy of only their rows, about `SLICE_BYTES` or one client at a time."""
    ends = np.cumsum(clients.sizes[members])
    start, stop = 0, 1  # The first client shows how large a row is.
    while start < len(members):
        block = clients.select(members[start:stop])
        rows = block.groups.rows()
        x, y = np.asarray(block.x[rows]), np.asarray(block.y[rows])
        yield members[start:stop], Block(x, y, Groups.consecutive(block.sizes))
        limit = ends[stop - 1] + SLICE_BYTES * len(rows) // (x.nbytes + y.nbytes)
        start, stop = stop, max(stop + 1, int(np.searchsorted(ends, limit, side="right")))
