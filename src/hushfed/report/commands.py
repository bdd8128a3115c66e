"""Commands on a run, ready to paste. A run that Python fed gets a Python call."""

import shlex
from collections.abc import Mapping

from hushfed.report.evidence import Evidence

Settings = Mapping[str, object]  # None removes a key.
STAND_IN = "FILE"


def again(run: Evidence, suffix: str, settings: Settings) -> str:
    """A new run beside this one."""
    return _train(run, f"{_path(run)}-{suffix}", settings)


def resume(run: Evidence, settings: Settings) -> str:
    return _train(run, _path(run), settings)


def verify(run: Evidence) -> str:
    return _shell("verify", _path(run))


def audit(run: Evidence, effort: float | None = None) -> str:
    if given := given_in_python(run):
        harder = f", effort={effort:g}" if effort else ""
        return f"hushfed.audit({_spec(run)!r}, {given}, out={_path(run)!r}{harder})"
    return _study("audit", run, *(["--effort", f"{effort:g}"] if effort else []))


def compare(run: Evidence) -> str:
    return _study("compare", run)


def from_files(run: Evidence) -> str:
    """The run again, with what Python gave named in the spec."""
    given = given_in_python(run)
    settings = {"data.path": STAND_IN} if "data" in given else {}
    settings |= {"model.factory": "FILE.py:FUNCTION"} if "model" in given else {}
    return _shell("simulate", _spec(run), "--out", f"{_path(run)}-files", *_options(settings))


def show_budget(ledger: str) -> str:
    return _shell("budget", "show", ledger)


def given_in_python(run: Evidence) -> str:
    """The arguments that stand in for what the spec does not name."""
    spec = run.spec
    named = {"model": spec.model.kind or spec.model.factory, "data": spec.data.path}
    given = [f"{name}={name}" for name, value in named.items() if not value]
    return ", ".join(given) if run.setting == "simulated" else ""


def _train(run: Evidence, out: str, settings: Settings) -> str:
    resumes = out == _path(run)
    if run.setting == "deployed":  # `serve` takes up its folder unasked.
        seeded = settings.get("seed", run.spec.seed) is not None
        flags = ["--rehearsal"] if seeded else []
        return _shell("serve", _spec(run), "--out", out, *flags, *_options(settings))
    if given := given_in_python(run):
        spec = f"hushfed.load_spec({_spec(run)!r}, {dict(settings)!r})"
        return f"hushfed.simulate({spec}, {given}, out={out!r}{', resume=True' if resumes else ''})"
    flags = ["--resume"] if resumes else []
    return _shell("simulate", _spec(run), "--out", out, *flags, *_options(settings))


def _study(name: str, run: Evidence, *flags: str) -> str:
    data = run.spec.data
    stand_ins = {} if data.path else {"data.path": STAND_IN}
    if name == "compare" and not (data.holdout or data.test_path):
        stand_ins["data.test_path"] = f"TEST_{STAND_IN}"
    return _shell(name, _spec(run), "--out", _path(run), *_options(stand_ins), *flags)


def _options(settings: Settings) -> list[str]:
    def text(value: object) -> str:
        return (
            str(value).lower() if isinstance(value, bool) else "" if value is None else f"{value}"
        )

    return [word for key, value in settings.items() for word in ("--set", f"{key}={text(value)}")]


def _spec(run: Evidence) -> str:
    return str(run.folder.spec.resolve())


def _path(run: Evidence) -> str:
    return str(run.folder.path.resolve())


def _shell(*words: str) -> str:
    return shlex.join(["hushfed", *words])
