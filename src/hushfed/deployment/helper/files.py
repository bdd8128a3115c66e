"""The two files that a helper hands out: a public one for clients, and the coordinator's."""

from pathlib import Path
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from hushfed.errors import InputError, RunError
from hushfed.runs.folder import read_record

PUBLIC_FILE, COORDINATOR_FILE = "helper.json", "coordinator.json"
BATCH_ROUTE, HEALTH_ROUTE = "/v1/batch", "/health"
MEDIA_TYPE = "application/vnd.hushfed.helper"
Key = Annotated[bytes, Meta(min_length=32, max_length=32)]


class HelperFile(Struct, frozen=True, kw_only=True):
    format: int
    address: str
    key: Key  # The X25519 key that clients seal their seeds to.
    certificate: str


class CoordinatorFile(HelperFile, frozen=True, kw_only=True):
    token: Key


def read_helper(path: Path) -> HelperFile:
    """A client must get this file from the helper's operator, and never from the coordinator."""
    return _read(path, HelperFile, PUBLIC_FILE)


def read_access(path: Path) -> CoordinatorFile:
    return _read(path, CoordinatorFile, COORDINATOR_FILE)


File = TypeVar("File", bound=HelperFile)


def _read(path: Path, kind: type[File], name: str) -> File:
    try:
        return read_record(path, kind)
    except RunError as error:
        raise InputError(f"{error} Give the {name} that `hushfed helper` wrote.") from None
