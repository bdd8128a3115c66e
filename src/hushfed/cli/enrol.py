from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushfed.cli.options import AsJson
from hushfed.cli.output import show
from hushfed.errors import InputError

if TYPE_CHECKING:
    from hushfed.deployment.coordinator.registry import Member


def enrol(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder of a run or of a federation.")
    ],
    client: Annotated[
        str | None, typer.Option(metavar="ID", help="The client to invite, as the data names it.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="INVITE", help="The invitation; with --clients, their folder."),
    ] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="ID", help="The person or account behind the client.")
    ] = None,
    segment: Annotated[
        str | None, typer.Option(metavar="NAME", help="The client's segment, for the status page.")
    ] = None,
    clients: Annotated[
        Path | None,
        typer.Option(metavar="TABLE", help="Invite many: columns client, and maybe unit, segment."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where other machines reach the coordinator. Remembered."),
    ] = None,
    authority: Annotated[
        str | None,
        typer.Option(
            metavar="PEM", help='Trust this issuer, or "system", and pin nothing. Remembered.'
        ),
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the clients.")] = False,
    revoke: Annotated[
        str | None, typer.Option(metavar="ID", help="Shut this client out, at once.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Invite, list or revoke the clients of a run or a federation, also while it is served."""
    from hushfed.deployment.coordinator import enrolment
    from hushfed.deployment.coordinator.registry import Member, Registry, home_of
    from hushfed.report.wording import count
    from hushfed.runs.folder import FORMAT

    actions = sum([client is not None, clients is not None, listing, revoke is not None])
    if not actions and (address or authority) and out is None:
        with closing(Registry(folder)) as registry:
            reach = enrolment.remember_address(registry, address, authority)
        return show(
            {"format": FORMAT, "address": reach}, [f"Invitations will name {reach}."], as_json
        )
    if actions != 1:
        raise InputError("Give one of --client, --clients, --list and --revoke.")
    if client is None and (unit or segment):
        raise InputError("--unit and --segment go with --client. A table has columns for them.")
    if listing or revoke is not None:
        if not home_of(folder).is_dir():
            raise InputError(f"Nobody is enrolled in {folder}. Give the --out of `serve`.")
        with closing(Registry(folder)) as registry:
            if revoke is not None:
                registry.remove(revoke.strip(), "revoked")
            members = [
                m for m in registry.members() if listing or m.client == (revoke or "").strip()
            ]
        rows = [{key: getattr(member, key) for key in COLUMNS} for member in members]
        return show({"format": FORMAT, "clients": rows}, _table(members), as_json)
    if out is None:
        raise InputError("An invitation is a file. Name it with --out.")
    one = Member((client or "").strip(), unit and unit.strip(), segment and segment.strip())
    files = enrolment.listed_in(clients, out) if clients else {out: one}
    with closing(Registry(folder)) as registry:
        reach = enrolment.enrol(registry, files, address, authority)
    where = reach or "this machine alone; for others, give --address"
    lines = [
        f"Wrote {count(len(files), 'invitation')} to {out}, for {where}.",
        "Whoever uses an invitation first is that client, so hand it over as you would a password.",
    ]
    made = {member.client: str(path) for path, member in files.items()}
    return show({"format": FORMAT, "address": reach, "invitations": made}, lines, as_json)


COLUMNS = ("client", "unit", "segment", "status")


def _table(members: list["Member"]) -> Iterator[str]:
    rows = [COLUMNS, *([getattr(member, key) or "" for key in COLUMNS] for member in members)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
