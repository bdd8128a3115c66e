"""`serve`, as a Python call. It names the missing extra before it imports the server."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from hushfed.errors import InputError, RunError
from hushfed.runs.folder import RunFolder, as_json_object
from hushfed.runs.summary import Summary
from hushfed.spec.extras import require_extra
from hushfed.spec.loading import SpecSource, load_spec
from hushfed.spec.schema import Spec

if TYPE_CHECKING:
    from hushfed.coordination.progress import Observer

File = str | os.PathLike[str]


def serve(
    spec: SpecSource,
    out: File,
    *,
    host: str = "127.0.0.1",
    port: int = 8443,
    wait_for: int | None = None,
    rehearsal: bool = False,
    certificate: File | None = None,
    key: File | None = None,
    federation: File | None = None,
    helper: File | None = None,
    stay: bool = False,
    overrides: Mapping[str, Any] | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Coordinate real clients until the run ends. The result is what `serve --json` prints.

    The arguments are those of the command, and the same call takes up an unfinished run.
    `tell` gets the lines that the command prints, the first of which has the address.
    """
    summary = served(
        load_spec(spec, overrides),
        RunFolder(Path(out)),
        host=host,
        port=port,
        wait_for=wait_for,
        rehearsal=rehearsal,
        certificate=None if certificate is None else Path(certificate),
        key=None if key is None else Path(key),
        federation=None if federation is None else Path(federation),
        helper=None if helper is None else Path(helper),
        stay=stay,
        tell=tell,
    )
    if summary.stopped == "interrupted":
        raise KeyboardInterrupt
    if short := shortfall_of(summary):
        raise RunError(short)
    return as_json_object(summary)


def shortfall_of(summary: Summary) -> str | None:
    return (summary.deployment or {}).get("shortfall")


def served(
    spec: Spec,
    folder: RunFolder,
    *,
    host: str,
    port: int,
    wait_for: int | None,
    rehearsal: bool,
    certificate: Path | None,
    key: Path | None,
    federation: Path | None,
    helper: Path | None,
    stay: bool,
    tell: Callable[[str], None],
    observe: "Observer | None" = None,
) -> Summary:
    require_extra("deploy", "hushfed serve", "aiohttp", "prometheus_client")
    if key and not certificate:
        raise InputError("--key belongs to a certificate. Give --certificate too.")
    if not (isinstance(port, int) and 0 <= port <= 65535):
        raise InputError(f"--port cannot be {port!r}. Give 1 to 65535, or 0 for a free one.")
    if not (wait_for is None or (isinstance(wait_for, int) and wait_for > 0)):
        raise InputError(f"--wait-for cannot be {wait_for!r}. Give a whole number of at least 1.")

    from hushfed.deployment.coordinator import api, server

    listen = server.ListenAddress(host=host, port=port, certificate=certificate, key=key)
    until = Event() if stay else None
    return api.serve(
        spec, folder, listen, wait_for, rehearsal, tell, observe, federation, until, helper
    )
