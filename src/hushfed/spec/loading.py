"""Between TOML and `Spec`."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from hushfed.errors import SpecError
from hushfed.spec.checking import problems, removal_problems
from hushfed.spec.schema import Spec

Raw = dict[str, Any]
SpecSource = Spec | str | os.PathLike[str] | Mapping[str, Any]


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
        assign(raw, key, as_raw(value) if isinstance(value, Mapping) else value)
        found += removal_problems(key) if value is None else ()
    raw = as_raw(raw)
    found += problems(raw)
    if found:
        raise SpecError("\n".join(found))
    _fill_dependent_defaults(raw)
    _anchor_paths(raw, base)
    return msgspec.convert(raw, Spec)


def parse_overrides(settings: Iterable[str]) -> Raw:
    """`section.key=value` strings. A value is TOML, a bare word a string, and nothing `None`."""
    overrides: Raw = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise SpecError(f"--set {setting!r} is not a setting. Write --set section.key=value.")
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key.strip()] = text.strip() or None
    return overrides


def dump_spec(spec: Spec) -> str:
    return tomlkit.dumps(as_raw(spec))


def as_raw(source: object) -> Raw:
    """A fresh copy as plain data, without the keys that are unset."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(entry) for key, entry in value.items() if entry is not None}
        return type(value)(map(pruned, value)) if isinstance(value, list | tuple) else value

    raw: Raw = pruned(msgspec.to_builtins(source, enc_hook=_plain, str_keys=True))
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
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SpecError(f"Cannot read the spec {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SpecError(f"The spec {path} is not UTF-8 text. Give a TOML file in UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SpecError(f"The spec {path} is not valid TOML: {error}. Mend that line.") from None


def assign(raw: Raw, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if value is None and section not in raw:
            return
        raw = raw.setdefault(section, {})
        if not isinstance(raw, dict):
            raise SpecError(f"Cannot set {key!r}: {section!r} is not a section. Check the key.")
    raw[name] = value


def _fill_dependent_defaults(raw: Raw) -> None:
    training, server = raw.setdefault("training", {}), raw.setdefault("server", {})
    if "cohort" in training:
        training.setdefault("sampling", "poisson")
    if training.get("optimizer") == "adam":
        training.setdefault("lr", 0.001)
    if server.get("optimizer", "sgd") != "sgd":
        server.setdefault("lr", 0.01)
        server.setdefault("momentum", 0.9)
    if "privacy" in raw:
        training.setdefault("min_cohort", 0)
        raw.setdefault("aggregation", {}).setdefault("weighting", "equal")


def _anchor_paths(raw: Raw, base: Path) -> None:
    data, model = raw.get("data", {}), raw.get("model", {})
    files = [
        (data, "path"),
        (data, "test_path"),
        (model, "init"),
        (raw.get("privacy", {}), "ledger"),
    ]
    for section, key in files:
        if key in section:
            section[key] = _anchored(section[key], base)
    for key in model.keys() & {"factory", "loss"}:
        file, colon, name = model[key].rpartition(":")
        if colon:
            model[key] = f"{_anchored(file, base)}:{name}"


def _anchored(file: str, base: Path) -> str:
    # Path.expanduser raises on a name such as "~draft.csv", which is nobody's home.
    return os.path.normpath(base / os.path.expanduser(file))  # noqa: PTH111
