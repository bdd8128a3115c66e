"""model.safetensors, with the header that ties it to the ledger. Reading it needs no torch."""

import hashlib
import json
from pathlib import Path

import msgspec
import safetensors
from msgspec import Struct

from hushfed.data.standard_form import Scale
from hushfed.errors import RunError, first_line
from hushfed.runs.folder import FORMAT, require_known_format


class Interface(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What it takes to rebuild the model and feed it."""

    input_shape: tuple[int, ...] | dict[str, tuple[int, ...]]  # The latter for named inputs.
    outputs: int  # 0 for sequences whose classes the spec does not list.
    integer_inputs: bool
    classes_first: bool = False  # In the output for a sequence or an image, before the positions.
    scale: Scale = ()  # Where a network takes privately scaled columns.


class ModelRecord(Struct, frozen=True, kw_only=True):
    interface: Interface
    model_hash: str
    ledger_head: str
    rehearsal: bool


def model_hash(serialized: bytes, interface: Interface) -> str:
    """Over the interface and each tensor's name, type, shape and bytes."""
    return _hash(serialized, msgspec.json.encode(interface))


def _hash(serialized: bytes, interface: bytes) -> str:
    hasher = hashlib.sha256(interface)
    for name, tensor in sorted(safetensors.deserialize(serialized), key=lambda item: item[0]):
        hasher.update(msgspec.json.encode([name, tensor["dtype"], tensor["shape"]]))
        hasher.update(tensor["data"])
    return hasher.hexdigest()


def with_header(
    serialized: bytes, interface: Interface, ledger_head: str, rehearsal: bool
) -> bytes:
    """Add the metadata in a fixed order; the library's is random, and a rehearsal must repeat."""
    end = 8 + int.from_bytes(serialized[:8], "little")
    metadata = {
        "format": str(FORMAT),
        "interface": msgspec.json.encode(interface).decode(),
        "ledger_head": ledger_head,
    }
    if rehearsal:  # The file may travel without its folder.
        metadata["rehearsal"] = "true"
    header = json.dumps({"__metadata__": metadata, **json.loads(serialized[8:end])}).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + serialized[end:]


def read_model_record(path: Path) -> ModelRecord:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
        if "ledger_head" not in metadata:
            raise RunError(f"The model {path.name} was changed: it names no ledger.")
        require_known_format(path, metadata.get("format"))
        # Hashed as stored: an interface that has since gained a field would encode differently.
        stored = metadata.get("interface", "").encode()
        interface = msgspec.json.decode(stored, type=Interface)
        found = _hash(path.read_bytes(), stored)
    except (OSError, safetensors.SafetensorError, msgspec.DecodeError) as error:
        raise RunError(f"The model {path.name} cannot be read ({first_line(error)}).") from None
    return ModelRecord(
        interface=interface,
        model_hash=found,
        ledger_head=metadata["ledger_head"],
        rehearsal="rehearsal" in metadata,
    )
