"""A contest's results as Markdown."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from benchmarks.contest import Measurement, Results
from benchmarks.workloads import WORKLOADS

BASELINES = ("plain", "jax", "opacus")
HEADER = (
    "workload",
    "threads",
    "contestant",
    "updates/s",
    "range",
    "vs plain",
    "vs JAX",
    "vs Opacus",
    "of limit",
    "start-up s",
    "peak MB",
)


def render(results: Results) -> str:
    groups: dict[tuple[str, int, str], list[Measurement]] = defaultdict(list)
    for run in results.measurements:
        groups[run.workload, run.threads, run.contestant].append(run)
    rows: list[Sequence[str]] = [HEADER]
    for (workload, threads, contestant), runs in groups.items():
        rates = [run.rate for run in runs]
        limit = max(results.matmul_rates[threads].values())
        plain, *peers = (groups.get((workload, threads, name), []) for name in BASELINES)
        rows.append(
            (
                workload,
                str(threads),
                _label(runs[0]),
                f"{median(rates):,.1f}",
                f"{min(rates):,.0f}-{max(rates):,.0f}",
                _ratio(runs, plain),
                *(_ratio(runs, peer) if contestant.startswith("hushfed") else "" for peer in peers),
                f"{median(rates) * WORKLOADS[workload].operations_per_update / limit:.2%}",
                f"{median(run.startup_seconds for run in runs):.1f}",
                f"{median(run.peak_bytes for run in runs) / 1e6:,.0f}",
            )
        )
    notes = [note.splitlines()[0] for note in results.skipped + results.failures]
    return "\n".join([*_machine(results), "", *markdown_table(rows), "", *notes]).rstrip()


def markdown_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose first row is its header, padded to be read in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (rows[0], rule, *rows[1:])]


def _label(run: Measurement) -> str:
    kind = run.settings.get("engine" if run.contestant == "hushfed" else "mode")
    return f"{run.contestant} ({kind})" if kind else run.contestant


def _ratio(runs: Sequence[Measurement], baseline: Sequence[Measurement]) -> str:
    """The median of each pass's own ratio, which cancels load that both sides felt."""
    against = {run.pass_number: run.rate for run in baseline}
    ratios = [run.rate / against[run.pass_number] for run in runs if run.pass_number in against]
    return f"{median(ratios):.3g}x" if ratios else ""


def _machine(results: Results) -> list[str]:
    lines = [f"{results.cpu}; {results.cores} cores; Python {results.python}"]
    for threads, rates in results.matmul_rates.items():
        figures = ", ".join(f"{library} {rate / 1e9:.0f}" for library, rate in rates.items())
        lines.append(f"Float32 matrix products in GFLOP/s, threads {threads}: {figures}")
    return lines
