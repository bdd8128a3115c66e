"""checkpoint.safetensors: where a run stands, for `--resume`."""

import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from msgspec import Struct
from numpy.typing import NDArray

from hushfed.errors import RunError, first_line
from hushfed.runs.folder import require_known_format, write_atomically
from hushfed.runs.summary import Cost

FORMAT = 2
Arrays = dict[str, NDArray[Any]]
# Whose each array is: the algorithm's, the mechanism's or the fleet's.
SERVER, MECHANISM, FLEET = "server/", "mechanism/", "fleet/"


class Position(Struct, frozen=True, kw_only=True):
    round: int
    aborted: int
    steps: int
    skipped: int = 0
    rejected: int = 0
    rewinds: int = 0  # Of those in the ledger, the number that this state has been through.
    best: tuple[int, float] | None = None
    cost: Cost
    ledger_head: str
    data_fingerprint: int
    model_fingerprint: int
    fixed_weights: float | None = None


def write_checkpoint(path: Path, position: Position, arrays: Arrays) -> None:
    text = msgspec.json.encode(position).decode()
    metadata = {"format": str(FORMAT), "position": text, "checksum": checksum_of(arrays, text)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata), secret=True)


def under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def checksum_of(arrays: Arrays, text: str = "") -> str:
    """Against damage, not forgery. It is taken in each round, so it has to be quick."""
    value = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        value = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), value)
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"


def read_checkpoint(path: Path) -> tuple[Position, Arrays]:
    try:
        stored = path.read_bytes()  # Once, since a run may replace the file meanwhile.
        arrays = safetensors.numpy.load(stored)
        header = stored[8 : 8 + int.from_bytes(stored[:8], "little")]
        metadata = msgspec.json.decode(header).get("__metadata__") or {}
        require_known_format(path, metadata.get("format"), FORMAT)
        position = msgspec.json.decode(metadata.get("position", ""), type=Position)
        found = checksum_of(arrays, metadata["position"])
        old = metadata["format"] == "1"
        if metadata.get("checksum", found if old else None) != found or (
            old and "params" not in arrays
        ):
            raise ValueError("its checksum shows that it is damaged")
        return position, _from_format_1(metadata["position"], arrays) if old else arrays
    except (
        OSError,
        ValueError,
        LookupError,
        safetensors.SafetensorError,
        msgspec.DecodeError,
    ) as error:
        raise RunError(
            f"{path.name} cannot be read ({first_line(error)}). Restore it, or remove it to train "
            "from the start; what was charged stays charged."
        ) from None


def _from_format_1(position: str, arrays: Arrays) -> Arrays:
    """It knew FedAvg alone, and kept the small parts of a state beside the position."""
    old, rest = msgspec.json.decode(position), {n: a for n, a in arrays.items() if "/" not in n}
    server: Arrays = {
        name: rest.pop(name) for name in ("params", "moment0", "moment1") if name in rest
    }
    server |= {"steps": np.array([old["steps"]])}
    server |= {"scores": np.array(old["scores"])} if old.get("scores") else {}
    rest |= {name: np.array([old.get(name, 0)]) for name in ("spent", "noise_position")}
    rest |= {n: np.array([*old[n].values()], float) for n in ("clip", "controller") if old.get(n)}
    return (
        prefixed(SERVER, server) | prefixed(MECHANISM, rest) | prefixed(FLEET, under(FLEET, arrays))
    )
