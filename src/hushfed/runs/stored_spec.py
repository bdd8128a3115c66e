"""spec.toml as a run stored it: whole, with nothing left to fill in or to anchor."""

import re
import tomllib
from pathlib import Path

import msgspec

from hushfed.errors import RunError, first_line
from hushfed.runs.folder import digest, require_known_format
from hushfed.spec.schema import CODE_KEYS, Spec

# Keys that name a place on the operator's machine or network, by section.
PLACES = {
    b"[data]": (b"path", b"test_path"),
    b"[model]": (b"init",),
    b"[privacy]": (b"ledger",),
    b"[population]": (b"trace",),
    b"[run]": (b"address",),
}
_ROLES = {(f"[{t}]".encode(), key.encode()): role.encode() for role, (t, key) in CODE_KEYS.items()}
_TEXT = re.compile(rb'(\w+) = "((?:[^"\\]|\\.)*)"')


def read_stored_spec(path: Path) -> Spec:
    try:
        raw = tomllib.loads(path.read_text(encoding="utf-8"))
        require_known_format(path, raw.get("format"))
        return msgspec.convert(raw, Spec)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise RunError(f"{path.name} cannot be read ({first_line(error)}). Restore it.") from None


def spec_hash(stored: bytes) -> str:
    """Leaves the paths out: a ledger is published, and a hash would confirm a guess at them."""
    return digest(without_paths(stored))


def without_paths(stored: bytes) -> bytes:
    """The stored text as it is published. Done twice, it changes nothing more.

    It works on the text, so that a later release's TOML writer cannot change an old hash.
    """
    section, lines = b"", stored.split(b"\n")
    for i, line in enumerate(lines):
        if line.startswith(b"["):
            section = line
        elif found := _TEXT.fullmatch(line):
            key, (file, _, function) = found[1], found[2].rpartition(b":")
            if key in PLACES.get(section, ()):
                lines[i] = b'%s = "withheld"' % key
            elif file and (role := _ROLES.get((section, key))):
                lines[i] = b'%s = "stored-code/%s.py:%s"' % (key, role, function)
    return b"\n".join(lines)
