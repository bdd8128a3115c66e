"""The file that lets one client join once."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct

from hushfed.deployment.protocol.wire import Key
from hushfed.errors import InputError, RunError
from hushfed.runs.folder import read_record

ADDRESS_FILE = "address"
# Beside it, once the run is over: for good, or until a federation's next run.
ENDED_FILE, PAUSED_FILE = "ended", "paused"


class Invitation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int
    client: str
    secret: Key
    address: str | None = None
    # For a client on the coordinator's machine: where `serve` writes the address that it got.
    address_file: str | None = None
    certificate: str | None = None  # Pinned. Without it, the address's name is checked.
    authority: str | None = None  # Without it, the system's authorities are trusted.

    def current_address(self) -> str | None:
        with suppress(OSError, ValueError):
            file = Path(self.address_file or "")
            if file.name == ADDRESS_FILE and (found := file.read_text()).startswith("https://"):
                return found.strip()
        return self.address

    def finds(self, name: str) -> bool:
        return self.address_file is not None and Path(self.address_file).with_name(name).exists()


def read_invitation(path: Path) -> Invitation:
    try:
        invitation = read_record(path, Invitation)
    except RunError as error:
        raise InputError(f"{error} Give the invitation that `hushfed enrol` wrote.") from None
    file = invitation.address_file
    if not (invitation.address or (file and Path(file).parent.exists())):
        raise InputError(
            f"{path} works only on the coordinator's machine, where its folder is. "
            "Ask the operator for one that was made with `enrol --address`."
        )
    return invitation


def parse_address(address: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"https://{address}")
        plain = address.isascii() and address.isprintable() and " " not in address
        extras = parts.username or parts.query or parts.fragment
        if plain and parts.scheme == "https" and parts.hostname and parts.port != 0 and not extras:
            return parts
    raise InputError(f"{address!r} is no HTTPS address. Write it as https://host:port.")
