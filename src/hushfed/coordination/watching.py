"""The round log as it grows, for TensorBoard. Like the log, it is outside the guarantee."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any

import msgspec

from hushfed.coordination.figures import Observer, Progress
from hushfed.runs.folder import RunFolder
from hushfed.spec.extras import require_extra
from hushfed.spec.schema import Spec

OUTSIDE = "From the operator's log, which is outside the privacy guarantee. Do not publish it."


@contextmanager
def with_tensorboard(
    spec: Spec, folder: RunFolder, observe: Observer | None
) -> Iterator[Observer | None]:
    """`observe`, which under run.tensorboard also writes each round's figures."""
    if not spec.run.tensorboard:
        yield observe
        return
    require_extra("tensorboard", "run.tensorboard")
    from tensorboard.summary import Writer

    with ExitStack() as stack:

        @cache  # Opened with the first round, so that a refused run leaves no folder.
        def writer() -> Any:
            path = folder.path.absolute() / "tensorboard"
            return stack.enter_context(closing(Writer(str(path))))

        def write(now: Progress) -> None:
            for name, value in flattened(msgspec.to_builtins(now.line or {}), "/").items():
                if isinstance(value, int | float) and name != "round":
                    tag = name if "/" in name else f"round/{name}"
                    writer().add_scalar(tag, value, now.round, description=OUTSIDE)
            if now.line:
                writer().flush()
            if observe:
                observe(now)

        yield write


def flattened(figures: Mapping[str, Any], joint: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in figures.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}{joint}{key}": inner for key, inner in flattened(value, joint).items()}
        else:
            flat[name] = value
    return flat
