"""Makes invitations, before or while the coordinator runs."""

import secrets
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from hushfed.deployment.coordinator.certificates import made_certificate, read_certificates
from hushfed.deployment.coordinator.registry import Member, Registry
from hushfed.deployment.protocol.invitation import ADDRESS_FILE, Invitation, parse_address
from hushfed.deployment.protocol.storage import make_private_folder, write_secret
from hushfed.deployment.protocol.wire import MOST_NAME
from hushfed.errors import DataError, InputError
from hushfed.runs.folder import FORMAT
from hushfed.spec.schema import Data

SYSTEM = "system"


def enrol(
    registry: Registry,
    files: Mapping[Path, Member],
    address: str | None = None,
    authority: str | None = None,
) -> str | None:
    """All are enrolled or none. Gives the address, or None for this machine alone.

    `address` and `authority` are remembered for later invitations.
    """
    _require_open(registry)
    members, made = list(map(_checked, files.values())), made_certificate(registry)[0]
    settings = _settings(registry, address, authority)
    whereabouts, written = _whereabouts(registry, made, settings), list[Path]()
    keys = [secrets.token_bytes(32) for _ in members]
    try:
        # The files come first: a running coordinator waits for the registry, and they are slow.
        for path, member, secret in zip(files, members, keys, strict=True):
            if path.exists():
                raise InputError(f"{path} exists already. Remove it, or choose another --out.")
            make_private_folder(path.parent)
            one = Invitation(format=FORMAT, client=member.client, secret=secret, **whereabouts)
            write_secret(path, one)
            written.append(path)
        with registry.together():
            for member, secret in zip(members, keys, strict=True):
                registry.invite(member, secret)
            for name, value in settings.items():
                registry.set(name, value)
    except BaseException as error:
        for path in written:
            path.unlink()
        if isinstance(error, OSError):
            raise InputError(f"Cannot write the invitation ({error}). Change --out.") from None
        raise
    return None if whereabouts["address_file"] else whereabouts["address"]


def invitation_for(registry: Registry, member: Member) -> Invitation:
    """For the operator's route. It has the address and the authority that `enrol` was given."""
    _require_open(registry)
    settings, secret = _settings(registry, None, None), secrets.token_bytes(32)
    whereabouts = _whereabouts(registry, made_certificate(registry)[0], settings)
    with registry.together():
        registry.invite(_checked(member), secret)
        for name, value in settings.items():
            registry.set(name, value)
    return Invitation(format=FORMAT, client=member.client, secret=secret, **whereabouts)


def remember_address(registry: Registry, address: str | None, authority: str | None) -> str | None:
    """For later invitations, with none made now."""
    for name, value in (settings := _settings(registry, address, authority)).items():
        if name != "pinning":
            registry.set(name, value)
    return settings["address"] or None


def _require_open(registry: Registry) -> None:
    if registry.setting("federation") and registry.home == registry.run_home:
        raise InputError(
            f"The clients of {registry.home.parent} are in {registry.setting('federation')}. "
            "Give that folder."
        )
    if registry.setting("finished") and not registry.setting("lasting"):
        raise InputError(f"The run in {registry.home.parent} is over. Choose another folder.")


def listed_in(table_path: Path, folder: Path) -> dict[Path, Member]:
    """A file in `folder` for each row of a table with `client`, and maybe `unit` and `segment`."""
    from hushfed.data.files import existing
    from hushfed.data.sources import open_table

    table = open_table(existing(table_path), Data(client="client"))

    def cells(*names: str) -> list[str]:
        if (column := next(filter(table.has, names), None)) is None:
            return [""] * len(table)
        found = table.codes(column, missing="")
        return list(found.names.astype(str)[found.codes].tolist())

    if not len(table):
        raise DataError(f"{table.name} lists no client. Add a row for each.")
    found = table.codes("client")
    clients = found.names.astype(str)[found.codes].tolist()
    if (twice := Counter(clients).most_common(1)[0])[1] > 1:
        raise DataError(f"{table.name} lists {twice[0]!r} {twice[1]} times. Keep one row of it.")
    rows = zip(clients, cells("unit", "person", "account"), cells("segment"), strict=True)
    return {
        folder / f"{quote(client, safe='')}.invite": Member(client, unit or None, segment or None)
        for client, unit, segment in rows
    }


def _checked(member: Member) -> Member:
    for name in (member.client, member.unit, member.segment):
        if name is not None and not (0 < len(name) <= MOST_NAME and name.isprintable()):
            raise InputError(
                f"{name[:MOST_NAME]!r} cannot be a name. "
                f"Give 1 to {MOST_NAME} printable characters."
            )
    return member


def _settings(registry: Registry, address: str | None, authority: str | None) -> dict[str, str]:
    if authority and authority != SYSTEM:
        authority = "".join(read_certificates(Path(authority)))
    address = parse_address(address).geturl() if address else registry.setting("address")
    if not (authority := authority or registry.setting("authority")):
        return {"address": address or "", "pinning": "yes"}
    if not address:
        raise InputError("An authority vouches for a name, and none is known. Give --address.")
    return {"address": address, "authority": authority}


def _whereabouts(registry: Registry, made: Path, settings: dict[str, str]) -> dict[str, str | None]:
    address, authority = settings["address"] or registry.setting("bound"), settings.get("authority")
    file = registry.home.absolute() / ADDRESS_FILE
    return {
        "address": address or (file.read_text().strip() if file.exists() else None),
        "address_file": None if address else str(file),
        "certificate": None if authority else registry.setting("certificate") or made.read_text(),
        "authority": None if authority == SYSTEM else authority,
    }
