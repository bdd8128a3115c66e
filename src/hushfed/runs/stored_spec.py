"""spec.toml as a run stored it: whole, with nothing left to fill in or to anchor."""

import re
from pathlib import Path

import msgspec

from hushfed.errors import RunError, first_line
from hushfed.runs.folder import digest, require_known_format
from hushfed.spec.loading import parse_toml
from hushfed.spec.schema import CODE_KEYS, METRIC, Spec
from hushfed.spec.sections.keys import LIVE

# Keys that name a place on the operator's machine or network, by section.
PLACES = {
    b"[data]": (b"path", b"test_path"),
    b"[model]": (b"init",),
    b"[privacy]": (b"ledger",),
    b"[population]": (b"trace",),
    b"[run]": (b"address",),
}
_ROLES = {(f"[{t}]".encode(), key.encode()): role.encode() for role, (t, key) in CODE_KEYS.items()}
_QUOTED = rb'"((?:[^"\\]|\\.)*)"'
_TEXT = re.compile(rb"(\w+) = " + _QUOTED)


def read_stored_spec(path: Path) -> Spec:
    try:
        raw = parse_toml(path.read_text(encoding="utf-8"))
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
        elif section == b"[model]" and line.startswith(b"metrics = ["):
            named = enumerate(re.findall(_QUOTED, line))
            listed = (_stored(b"%s%d" % (METRIC.encode(), n), value) for n, value in named)
            lines[i] = b"metrics = [%s]" % b", ".join(listed)
        elif found := _TEXT.fullmatch(line):
            if (key := found[1]) in PLACES.get(section, ()):
                lines[i] = b'%s = "withheld"' % key
            elif role := _ROLES.get((section, key)):
                lines[i] = b"%s = %s" % (key, _stored(role, found[2]))
    return b"\n".join(lines)


def _stored(role: bytes, value: bytes) -> bytes:
    """In quotes. A file is named by the run's own copy of it."""
    file, _, function = value.rpartition(b":")
    is_file = file not in (b"", LIVE.encode())
    return b'"stored-code/%s.py:%s"' % (role, function) if is_file else b'"%s"' % value
