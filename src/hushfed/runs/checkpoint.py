"""checkpoint.safetensors: where a run stands, for `--resume`."""

from pathlib import Path
from typing import Any

import msgspec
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
    metadata = {"format": str(FORMAT), "position": msgspec.json.encode(position).decode()}
    write_atomically(path, safetensors.numpy.save(arrays, metadata), secret=True)


def read_checkpoint(path: Path) -> tuple[Position, Arrays]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
        require_known_format(path, metadata.get("format"))
        position = msgspec.json.decode(metadata.get("position", ""), type=Position)
        return position, safetensors.numpy.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError, msgspec.DecodeError) as error:
        raise RunError(
            f"{path.name} cannot be read ({first_line(error)}). Restore it, or remove it to train "
            "from the start; what was charged stays charged."
        ) from None
