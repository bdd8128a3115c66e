"""`plan`, `simulate` and `predict`, as Python calls."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from torch import nn

from hushfed.coordination.progress import Observer, Progress, flattened, with_tensorboard
from hushfed.data.federation import Federation
from hushfed.errors import InputError
from hushfed.learning.hooks import NO_HOOKS, Hooks, MakeOptimizer, Update
from hushfed.learning.learner import Metric
from hushfed.learning.losses import LossFunction
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.report.page import write_report
from hushfed.rounds.algorithm import Algorithm
from hushfed.runs.folder import RunFolder, as_json_object
from hushfed.runs.opening import refuse_overwrite
from hushfed.runs.round_log import read_round_log
from hushfed.runs.summary import Summary
from hushfed.simulation.planning import plan_summary
from hushfed.simulation.prediction import Trained
from hushfed.simulation.runner import run_simulation
from hushfed.simulation.setup import set_up
from hushfed.spec.loading import SpecSource, load_spec
from hushfed.spec.schema import Spec


@dataclass(frozen=True)
class Planned:
    summary: dict[str, Any]


@dataclass(frozen=True)
class Result:
    model: nn.Module
    summary: dict[str, Any]
    _log: list[dict[str, Any]] = field(default_factory=list, repr=False)
    _trained: Trained | None = field(default=None, repr=False)

    def predict(self, data: Any) -> pl.DataFrame:
        """As `hushfed.predict(result, data)`."""
        return predict(self, data)

    @property
    def rounds(self) -> pl.DataFrame:
        """The round log, a row a round. It is the operator's, and outside the guarantee."""
        return _frame(self._log).drop("format", strict=False)

    @property
    def segments(self) -> pl.DataFrame:
        """The test quality, a row a segment. It is outside the guarantee."""
        segments = (self.summary["quality"] or {}).get("segments") or {}
        return _frame([{"segment": name, **quality} for name, quality in segments.items()])


def plan(
    spec: SpecSource,
    model: nn.Module | None = None,
    data: Federation | None = None,
    *,
    loss: LossFunction | None = None,
    metrics: Mapping[str, Metric] | None = None,
    client_optimizer: MakeOptimizer | None = None,
    server_optimizer: MakeOptimizer | None = None,
    client_update: Update | None = None,
    algorithm: Algorithm | Callable[..., Algorithm] | None = None,
) -> Planned:
    """Check and calibrate a spec, and train nothing. `.summary` is what `plan --json` prints."""
    hooks = Hooks(
        loss=loss,
        metrics=metrics,
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        client_update=client_update,
        algorithm=algorithm,
    )
    return Planned(as_json_object(plan_summary(load_spec(spec), model, data, hooks)))


def simulate(
    spec: SpecSource,
    model: nn.Module | None = None,
    data: Federation | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_round: Callable[..., object] | None = None,
    loss: LossFunction | None = None,
    metrics: Mapping[str, Metric] | None = None,
    client_optimizer: MakeOptimizer | None = None,
    server_optimizer: MakeOptimizer | None = None,
    client_update: Update | None = None,
    algorithm: Algorithm | Callable[..., Algorithm] | None = None,
) -> Result:
    """Train over simulated clients. `.model` is a trained copy: `model` itself is not changed.

    `model`, `data` and the hooks stand in for the spec's. Without `out`, no folder is kept.
    `on_round` gets each round's line of the log, which is outside the guarantee, and a copy
    of the current model too if it needs two arguments.
    Ctrl-C ends the round, leaves a folder that `resume` continues, and raises as usual.
    """
    if resume and out is None:
        raise InputError("resume=True continues a run's folder. Give it as out.")
    if not (on_round is None or callable(on_round)):
        raise InputError(
            f"on_round cannot be {on_round!r}. Give a function of one or two arguments."
        )
    hooks = Hooks(
        loss=loss,
        metrics=metrics,
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        client_update=client_update,
        algorithm=algorithm,
    )

    def observe(now: Progress) -> None:
        if on_round and now.line and now.model:
            current = [now.model()] if _needs_two(on_round) else []
            on_round(as_json_object(now.line) | {"operator_only": True}, *current)

    with nullcontext(out) if out is not None else TemporaryDirectory(prefix="hushfed-") as path:
        folder = RunFolder(Path(path))
        module, summary = train_in(
            folder, load_spec(spec), model, data, resume=resume, observe=observe, hooks=hooks
        )
        log, trained = read_round_log(folder.rounds), Trained.just_run(folder, module, algorithm)
        if out is not None:
            write_report(folder)
    if summary.stopped == "interrupted":
        raise KeyboardInterrupt
    return Result(module, as_json_object(summary), log, trained)


def predict(
    folder: str | os.PathLike[str] | Result,
    data: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
    algorithm: Algorithm | Callable[..., Algorithm] | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> pl.DataFrame:
    """Apply a run's model to new rows, with the run's encoding: the table that `predict` writes.

    `folder` may be what `simulate` returned, and `data` a path, a frame, or x as a tensor.
    A folder lacks the code of a `model` or an `algorithm` from Python, so give that again.
    """
    if isinstance(folder, Result):
        assert folder._trained
        trained = folder._trained
    else:
        trained = Trained.stored(RunFolder.existing(folder), trust_code, model, algorithm)
    found = trained.reading(overrides or {}).apply(data, None if out is None else Path(out))
    for note in found.notes:
        tell(f"Note: {note}")
    return found.table


def _needs_two(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False


def train_in(
    folder: RunFolder,
    spec: Spec,
    module: nn.Module | None = None,
    data: Federation | None = None,
    *,
    resume: bool = False,
    observe: Observer | None = None,
    hooks: Hooks = NO_HOOKS,
) -> tuple[nn.Module, Summary]:
    """Write all of a run's folder but the report."""
    refuse_overwrite(folder, resume)
    with own_torch_settings(), with_tensorboard(spec, folder, observe) as observe:
        return run_simulation(set_up(spec, module, data, folder, hooks), folder, resume, observe)


def _frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame([flattened(row, ".") for row in rows], infer_schema_length=None)
