from hushfed.cli.options import AsJson, Settings, SpecFile, read_spec
from hushfed.cli.output import prints_to_stderr, show


def plan(spec: SpecFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """Check a spec, and give its noise, rounds, ε and traffic."""
    from hushfed.spec.rules import refuse_oversized

    refuse_oversized(loaded := read_spec(spec, settings))  # Before the wait for torch.

    from hushfed.cli.lines import plan_lines
    from hushfed.simulation.planning import plan_summary

    with prints_to_stderr():
        planned = plan_summary(loaded)
    show(planned, plan_lines(planned), as_json)
