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
from hushfed.privacy.adaptive_clip import Clip
from hushfed.privacy.controller import Controller
from hushfed.runs.folder import FORMAT, require_known_format, write_atomically
from hushfed.runs.summary import Cost

Arrays = dict[str, NDArray[Any]]


class Position(Struct, frozen=True, kw_only=True):
    round: int
    aborted: int
    steps: int
    rejected: int = 0
    clip: Clip | None = None
    controller: Controller | None = None
    spent: float = 0.0
    noise_position: int = 0
    scores: tuple[tuple[float, ...], ...] = ()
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


def checksum_of(arrays: Arrays, text: str = "") -> str:
    """Against damage, not forgery. It is taken in each round, so it has to be quick."""
    value = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        value = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), value)
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"


def read_checkpoint(path: Path) -> tuple[Position, Arrays]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
        require_known_format(path, metadata.get("format"))
        position = msgspec.json.decode(metadata.get("position", ""), type=Position)
        arrays = safetensors.numpy.load(path.read_bytes())
        found = checksum_of(arrays, metadata["position"])
        if metadata.get("checksum", found) != found:  # Format 1 began without one.
            raise ValueError("its checksum shows that it is damaged")
        return position, arrays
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
