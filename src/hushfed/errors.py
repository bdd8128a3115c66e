"""Every error that hushfed raises on purpose. Each message names the cause and the fix."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import wraps
from typing import Any

_SWITCHES = "once|follow|stay|resume|rehearsal|trust-code|accept-rehearsal|require-[a-z-]+"
_VALUED = (
    "out|run|effort|code|peers|state|grid|vary|folds|metric|seeds|host|port|wait-for|certificate|key|"
    "max-epsilon|max-delta|min-group|helper|federation"
)
# How a message advises a flag, and what that is in Python. Any other command stays as it is.
_KEYWORDS: dict[str, Callable[[re.Match[str]], str]] = {
    r"`hushfed simulate ([^`]+?) --out ([^`]+?) --resume(?: --set ([\w.]+)=([^`]+))?`": lambda m: (
        f"`simulate(load_spec({m[1]!r}{f', {{{m[3]!r}: {_value(m[4])}}}' if m[3] else ''}), "
        f"out={m[2]!r}, resume=True)`"
    ),
    r"`simulate --(out|resume)`": lambda m: f"`simulate({m[1]}=...)`",
    r"--(grid|vary) section\.key=A,B,C": lambda m: f'{m[1]}={{"section.key": [A, B, C]}}',
    r"--set ([\w.]+)=([\w.]*\w)": lambda m: f"overrides={{{m[1]!r}: {_value(m[2])}}}",
    r"--set\b": lambda _: "`overrides`",
    rf"--({_SWITCHES})\b": lambda m: f"{m[1].replace('-', '_')}=True",
    rf"--({_VALUED})\b": lambda m: f"`{m[1].replace('-', '_')}`",
}


class HushfedError(Exception):
    """The base of all hushfed errors."""


class InputError(HushfedError):
    """A bad spec, file, model or flag. Nothing was trained or charged."""


class SpecError(InputError):
    """The spec is malformed, or asks for a combination that is refused."""


class DataError(InputError):
    """The data cannot be read as the spec describes it."""


class ModelError(InputError):
    """The model or the loss cannot be built, or does not fit the data."""


class RunError(HushfedError):
    """A run failed, or its stored records do not agree."""


class DivergedError(RunError):
    """A weight of the model is no longer finite."""


def advising_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """Messages are written for the command line. A Python caller is told of keywords instead."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except HushfedError as error:
            error.args = (in_keywords(str(error)),)
            raise

    return call


def in_keywords(message: str) -> str:
    def reworded(found: re.Match[str]) -> str:
        matches = ((re.fullmatch(pattern, found[0]), say) for pattern, say in _KEYWORDS.items())
        return next((say(match) for match, say in matches if match), found[0])

    return re.sub(rf"(?<![^\s(])(?:{'|'.join(_KEYWORDS)}|`hushfed [^`]*`)", reworded, message)


def _value(text: str) -> str:
    return text if re.fullmatch(r"[\d.e-]+|[A-Z]", text) else repr(text)


def suggestion(name: str, known: Iterable[str], noun: str) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    more = ", ..." if len(names) > 20 else ""
    return f"The {noun} are: {', '.join(map(repr, names[:20]))}{more}."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.')}" if lines else repr(error)
