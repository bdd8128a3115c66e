"""`plan` and `simulate`, as Python calls."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from torch import nn

from hushfed.data.federation import Federation
from hushfed.errors import InputError
from hushfed.report.page import write_report
from hushfed.rounds.torch_settings import own_torch_settings
from hushfed.runs.folder import RunFolder
from hushfed.runs.opening import refuse_overwrite
from hushfed.runs.summary import Summary
from hushfed.simulation.planning import forecast
from hushfed.simulation.runner import Observer, run_simulation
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


def plan(
    spec: SpecSource, model: nn.Module | None = None, data: Federation | None = None
) -> Planned:
    """Check and calibrate a spec, and train nothing. `.summary` is what `plan --json` prints."""
    return Planned(_plain(forecast(load_spec(spec), model, data)))


def simulate(
    spec: SpecSource,
    model: nn.Module | None = None,
    data: Federation | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Result:
    """Train over simulated clients. `.model` is a trained copy: `model` itself is not changed.

    `model` and `data` stand in for the spec's. Without `out`, no folder is kept.
    Ctrl-C ends the round, leaves a folder that `resume` continues, and raises as usual.
    """
    if resume and out is None:
        raise InputError("resume=True continues a run's folder. Give it as out.")
    with nullcontext(out) if out is not None else TemporaryDirectory(prefix="hushfed-") as path:
        folder = RunFolder(Path(path))
        module, summary = train_in(folder, load_spec(spec), model, data, resume=resume)
        if out is not None:
            write_report(folder)
    if summary.stopped == "interrupted":
        raise KeyboardInterrupt
    return Result(module, _plain(summary))


def train_in(
    folder: RunFolder,
    spec: Spec,
    module: nn.Module | None = None,
    data: Federation | None = None,
    *,
    resume: bool = False,
    observe: Observer | None = None,
) -> tuple[nn.Module, Summary]:
    """Write all of a run's folder but the report."""
    refuse_overwrite(folder, resume)
    with own_torch_settings():
        return run_simulation(set_up(spec, module, data, folder), folder, resume, observe)


def _plain(record: msgspec.Struct) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(record), type=dict[str, Any])
