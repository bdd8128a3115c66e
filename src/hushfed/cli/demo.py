import shlex
from importlib.resources import files

import typer

from hushfed.cli.options import AsJson, OutFolder, Settings
from hushfed.cli.output import INTERRUPTED, show
from hushfed.cli.simulate import run_with_progress
from hushfed.errors import InputError

FILES = ("doctor-visits.toml", "doctor-visits.csv")


def demo(out: OutFolder, settings: Settings = None, as_json: AsJson = False) -> None:
    """Train on real health records, with and without privacy."""
    import tomllib

    import msgspec

    from hushfed.cli.lines import line, quality_line, summary_lines
    from hushfed.runs.folder import RunFolder, write_output
    from hushfed.runs.opening import refuse_overwrite
    from hushfed.spec.loading import load_spec, parse_overrides

    private, baseline, spec = RunFolder(out), RunFolder(out / "non-private"), out / FILES[0]
    if private.ledger.exists():
        raise InputError(
            f"{out} already holds a run. Choose another --out, or continue it with "
            f"`{shlex.join(['hushfed', 'simulate', str(spec), '--out', str(out), '--resume'])}`."
        )
    for folder in (private, baseline):
        refuse_overwrite(folder, resume=False)
    overrides = parse_overrides(settings or [])
    contents = {out / name: files("hushfed").joinpath("demo", name).read_bytes() for name in FILES}
    if changed := [
        p for p, content in contents.items() if p.exists() and p.read_bytes() != content
    ]:
        raise InputError(f"{changed[0]} differs from the demo's, and would be lost. Change --out.")
    load_spec(tomllib.loads(contents[spec].decode()), overrides)  # A bad --set writes nothing.
    for path, content in contents.items():
        write_output(path, content)

    summary = run_with_progress(load_spec(spec, overrides), private)
    if summary.stopped == "interrupted":
        show(summary, summary_lines(summary, private), as_json)
        raise typer.Exit(INTERRUPTED)
    without = {"name": f"{summary.name}-non-private", "privacy": None, "aggregation.clip": None}
    plain = run_with_progress(load_spec(load_spec(spec, overrides), without), baseline)
    mark = f"; the same spec without privacy, in {baseline.path}"
    *lines, report = summary_lines(summary, private, [quality_line("No DP", plain.quality, mark)])
    lines += [line("Spec", f"{spec}, yours to copy and change"), report]
    extras = {"non_private": plain, "spec": str(spec), "report": str(private.report)}
    show(msgspec.structs.asdict(summary) | extras, lines, as_json)
    if plain.stopped == "interrupted":
        raise typer.Exit(INTERRUPTED)
