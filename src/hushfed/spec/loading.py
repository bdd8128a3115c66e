"""Between TOML and `Spec`."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
import tomlkit
from msgspec.structs import replace

from hushfed.errors import SpecError
from hushfed.spec.checking import problems, removal_problems
from hushfed.spec.kinds import entries_of, options, under
from hushfed.spec.schema import Spec
from hushfed.spec.sections.keys import LIVE, File

Raw = dict[str, Any]
SpecSource = Spec | str | os.PathLike[str] | Mapping[str, Any]
MAX_DEPTH = 32
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
LONG_KEY = re.compile(
    rf"(?:^|[\[{{,])[ \t]*+(?:{_PART}[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}", re.MULTILINE
)
# All that marked a sweep's best.toml in format 1.
TUNED = "# The best point of a search."
# Where they are unset, the plan of a run on a private scale chooses these from public facts.
AUTOMATIC = (
    "training.rounds",
    "training.batch_size",
    "aggregation.clip",
    "aggregation.weighting",
    "server.lr",
    "server.momentum",
    "server.schedule",
)


def load_spec(source: SpecSource, overrides: Mapping[str, Any] | None = None) -> Spec:
    """Read and check a spec: a TOML file, a mapping of the same shape, or another `Spec`.

    `overrides` maps dotted keys to values, as `--set` does; `None` removes a key or a section.
    Paths are relative to the file, or to the working directory where there is none.
    A `Spec` has its defaults filled in, so they no longer follow the keys that are overridden.
    """
    if isinstance(source, Spec | Mapping):
        raw, base = as_raw(source), Path.cwd()
    elif isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        raw, base = {"name": path.stem, **_read(path)}, path.parent
    else:
        raise SpecError(f"{source!r} is not a spec. Give the path of a TOML file, or a mapping.")
    found: list[str] = []
    for key, value in (overrides or {}).items():
        assign(raw, key, as_raw({key: value}).get(key))
        found += removal_problems(key) if value is None else ()
    found += problems(raw)
    if found:
        raise SpecError("\n".join(found))
    unset = tuple(key for key in AUTOMATIC if not _holds_key(raw, key))
    _fill_dependent_defaults(raw)
    spec = msgspec.convert(_with_anchored_paths(raw, Spec, base), Spec)
    chooses = spec.works_on_cells or (spec.reads_cells and spec.privacy)
    return replace(spec, automatic=(chooses and unset) or None)


def parse_overrides(settings: Iterable[str]) -> Raw:
    """`section.key=value` strings. A value is TOML, a bare word a string, and nothing `None`."""
    overrides: Raw = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise SpecError(f"--set {setting!r} is not a setting. Write --set section.key=value.")
        try:
            overrides[key.strip()] = parse_toml(f"value = {text}")["value"]
        except ValueError:
            overrides[key.strip()] = text.strip() or None
    return overrides


def parse_toml(text: str) -> Raw:
    """A ValueError for any fault. The parser's time and stack grow too fast with a key's depth."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if LONG_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None


def dump_spec(spec: Spec) -> str:
    return tomlkit.dumps(as_raw(spec))


def as_raw(source: object) -> Raw:
    """A fresh copy as plain data, without the keys that are unset."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(entry) for key, entry in value.items() if entry is not None}
        return list(map(pruned, value)) if isinstance(value, list | tuple) else value

    raw: Raw = pruned(msgspec.to_builtins(source, enc_hook=_plain, str_keys=True))
    if isinstance(source, Spec):  # What is left to the plan stays unset.
        for key in raw.pop("automatic", ()):
            assign(raw, key, None)
    return raw


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise SpecError(f"A spec cannot hold {value!r}. Use text, numbers, lists and mappings.")


def _read(path: Path) -> Raw:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return ({"tuned_on_data": True} if text.startswith(TUNED) else {}) | parse_toml(text)
    except OSError as error:
        raise SpecError(f"Cannot read the spec {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SpecError(f"The spec {path} is not UTF-8 text. Give a TOML file in UTF-8.") from None
    except ValueError as error:
        raise SpecError(f"The spec {path} is not valid TOML: {error}. Mend that line.") from None


def assign(raw: Raw, key: str, value: Any) -> None:
    """Set a dotted key, or remove it with `None`. A list's entries count from 0."""
    *path, last = key.split(".")
    holder: Any = raw
    kind: Any = Spec
    for name in path:
        place, kind = _place(holder, name, key), under(kind, name)
        if not _holds(holder, place):
            if value is None:
                return
            _put(holder, place, [] if entries_of(kind, list) else {})
        holder = holder[place]
        if not isinstance(holder, dict | list):
            raise SpecError(f"Cannot set {key!r}: {name!r} is not a section. Check the key.")
    place = _place(holder, last, key)
    if value is not None:
        _put(holder, place, value)
    elif _holds(holder, place):
        del holder[place]


def _holds_key(raw: Raw, key: str) -> bool:
    table, name = key.split(".")
    return name in raw.get(table, {})


def _place(holder: Any, name: str, key: str) -> str | int:
    if isinstance(holder, dict):
        return name
    if name not in map(str, range(len(holder) + 1)):
        raise SpecError(
            f"Cannot set {key!r}: {name!r} is no place in a list of {len(holder)}. "
            f"Count from 0; {len(holder)} adds an entry."
        )
    return int(name)


def _holds(holder: Any, place: str | int) -> bool:
    return place in (holder if isinstance(holder, dict) else range(len(holder)))


def _put(holder: Any, place: str | int, value: Any) -> None:
    if isinstance(holder, list) and place == len(holder):
        holder.append(value)
    else:
        holder[place] = value


def _fill_dependent_defaults(raw: Raw) -> None:
    training, server = raw.setdefault("training", {}), raw.setdefault("server", {})
    if (model := raw.get("model", {})).get("kind") == "auto" and "factory" in model:
        del model["kind"]  # The user has chosen.
    if "cohort" in training:
        training.setdefault("sampling", "poisson")
    if training.get("optimizer") in ("adam", "adamw"):
        training.setdefault("lr", 0.001)
    if training.get("optimizer") == "adamw":
        training.setdefault("weight_decay", 0.01)
    if server.get("optimizer") in ("adam", "yogi"):
        server.setdefault("lr", 0.01)
        server.setdefault("momentum", 0.9)
    if "privacy" in raw:
        training.setdefault("min_cohort", 0)
        raw.setdefault("aggregation", {}).setdefault("weighting", "equal")
        # Otherwise it is left open until the data is known, whose arrays may name one.
        if named := [unit for unit in ("person", "account") if unit in raw.get("data", {})]:
            raw["privacy"].setdefault("unit", named[0])


def _with_anchored_paths(value: Any, kind: Any, base: Path) -> Any:
    """A key is a path by its type: a `File`, or one whose pattern takes "file.py:name"."""
    if isinstance(value, dict):
        return {k: _with_anchored_paths(v, under(kind, k), base) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_anchored_paths(entry, entries_of(kind, list), base) for entry in value]
    if not isinstance(value, str):
        return value
    for option in options(kind):
        if option == File:
            return _anchored(value, base)
        if any(r"\.py:" in (getattr(meta, "pattern", "") or "") for meta in get_args(option)):
            file, colon, name = value.rpartition(":")
            return f"{_anchored(file, base)}:{name}" if colon and file != LIVE else value
    return value


def _anchored(file: str, base: Path) -> str:
    # Path.expanduser raises on a name such as "~draft.csv", which is nobody's home.
    return os.path.normpath(base / os.path.expanduser(file))  # noqa: PTH111
