"""The one refusal for an optional package that is not installed."""

from importlib.util import find_spec

from hushfed.errors import SpecError


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    """`modules` are the extra's top-level modules, where they are not named as it is."""
    if not all(map(find_spec, modules or [extra])):
        raise SpecError(
            f'{needed_by} needs the `{extra}` extra. Install it: pip install "hushfed[{extra}]"'
        )
