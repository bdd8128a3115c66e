"""A plan or a summary as lines for a person."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hushfed.privacy.claim import SecureFigures
from hushfed.privacy.statement import Statement, rounded_up
from hushfed.report.estimates import column_in_words, described, doubt, listed
from hushfed.report.evidence import read_statistics
from hushfed.report.wording import (
    NO_GUARANTEE,
    STOPS,
    baseline_in_words,
    count,
    extension_lines,
    headline_quality,
    noise_in_words,
    size,
)
from hushfed.runs.folder import RunFolder
from hushfed.runs.summary import Summary
from hushfed.simulation.population.wording import population_lines

if TYPE_CHECKING:
    from hushfed.simulation.planning import PlanSummary

INDENT, WIDEST, MOST_COLUMNS = 9, 100, 20


def plan_lines(plan: "PlanSummary") -> Iterator[str]:
    limit = ", where the budget stops it" if plan.rounds.limited_by_budget else ""
    yield line("Plan", f"{plan.name}: {count(plan.rounds.planned, 'round')}{limit}")
    cohort = "all" if plan.cohort == plan.population else f"{plan.cohort:,} of"
    yield line("Clients", f"{cohort} {plan.population:,} in each round")
    if plan.parameters is not None:
        yield line("Model", count(plan.parameters, "trained parameter"))
        yield line("Engine", f"{plan.engine}: {plan.engine_reason}")
    if plan.method:
        yield line("Method", plan.method)
    if plan.chosen:
        settings = (f"{key} = {json.dumps(value)}" for key, value in plan.chosen.items())
        yield line("Chosen", ", ".join(settings))
    if plan.cost.bytes_up is not None and plan.cost.bytes_down is not None:
        costs, data = [plan.cost, *(plan.stage_costs or {}).values()], plan.cost.bytes_of_data or 1
        up, down = sum(c.bytes_up or 0 for c in costs), sum(c.bytes_down or 0 for c in costs)
        yield line(
            "Traffic",
            f"{size(up)} up, {size(down)} down: {(up + down) / data:,.1f} times the {size(data)} "
            "of shipping the data once",
        )
    yield from (line(*pair) for pair in population_lines(plan.turnout))
    if level := plan.noise:
        ratio = f"the noise is at least {level.noise_to_signal:.3g} times a round's mean update"
        needs = (
            f"; bringing that down to 1 takes a cohort of {level.cohort_needed:,}, and at this ε a "
            f"population of {level.population_needed:,}"
        )
        yield line("Signal", ratio + (needs if level.noise_to_signal > 1 else ""))
    yield from secure_lines(plan.secure_aggregation)
    yield from privacy_lines(plan.privacy)
    if budget := plan.budget:
        yield line(
            "Budget",
            f"the population has spent ε = {rounded_up(budget.spent)} of {budget.cap:g} at δ = "
            f"{budget.delta:g}; the rest pays for {count(budget.rounds_left, 'round')} of this "
            f"run, which would take it to {rounded_up(budget.after)}",
        )
    yield line("Devices", plan.javascript.sentence())
    yield from note_lines(plan.notes)


def summary_lines(
    summary: Summary, folder: RunFolder, compared: Iterable[str] = ()
) -> Iterator[str]:
    """The lines in `compared` stand below the quality and its baseline."""
    rounds, cost = summary.rounds, summary.cost
    aborted = f" and {rounds.aborted:,} aborted" if rounds.aborted else ""
    done = f"{count(rounds.completed, 'round')}{aborted}; {STOPS[summary.stopped]}"
    yield line("Run", f"{summary.name}: {done}")
    updates = count(cost.client_updates, "client update")
    yield line("Cost", f"{updates} in {cost.train_seconds:.1f} s")
    exact = "; exact, and outside the guarantee" if summary.privacy and summary.quality else ""
    statistics = read_statistics(folder)
    if summary.quality or not (summary.client_quality or summary.private_quality or statistics):
        yield quality_line("Quality", summary.quality, exact)
    if constant := baseline_in_words(summary.quality or {}):
        yield line("Baseline", constant)
    yield from compared
    yield from _private_quality_lines(summary)
    if statistics:
        yield from _column_lines(statistics.columns, summary, folder)
    if summary.client_quality:
        noised = ", noised and charged" if summary.privacy else ""
        yield quality_line("Scores", summary.client_quality, f"; from the clients{noised}")
    yield from (line(*pair) for pair in population_lines(summary.population))
    yield from (line(*pair) for pair in extension_lines(summary.remedies))
    yield from secure_lines(summary.secure_aggregation)
    yield from privacy_lines(summary.privacy)
    yield from note_lines(summary.notes)
    yield line("Report", str(folder.report))


def _private_quality_lines(summary: Summary) -> Iterator[str]:
    if not (quality := summary.private_quality):
        return
    how = f"measured through noise, with 95% intervals, and {_covered(summary)}"
    yield line("Held out", f"{listed(quality)}; {how}")
    yield line("", f"a constant guess has {listed(quality['baseline'])}")
    if sentence := doubt(quality):
        yield line("", sentence)


def _covered(summary: Summary) -> str:
    if summary.privacy is None:
        return "under no guarantee"
    return "covered by ε only without a seed" if summary.privacy.rehearsal else "covered by ε"


def _column_lines(columns: dict[str, Any], summary: Summary, folder: RunFolder) -> Iterator[str]:
    where = f"{len(columns):,} in {folder.statistics}, {_covered(summary)}"
    yield line("Columns", f"{where}. {described(columns)}")
    for name, figures in list(columns.items())[:MOST_COLUMNS]:
        yield line("", f"{name}: {column_in_words(figures)}")


def quality_line(label: str, quality: dict[str, Any] | None, mark: str = "") -> str:
    return line(
        label, headline_quality(quality) + mark if quality else "not measured: no test data"
    )


def secure_lines(figures: SecureFigures | None) -> Iterator[str]:
    if figures is None:
        return
    for i, sentence in enumerate(figures.sentences()):
        yield line("" if i else "SecAgg", sentence)
    if figures.client_bytes_up and figures.client_bytes_down:
        yield line(
            "",
            f"A client sends {size(figures.client_bytes_up)} a round, and gets "
            f"{size(figures.client_bytes_down)} beside the model. Values are {figures.bits}-bit "
            f"words, in steps of {figures.step:.2g}.",
        )


def note_lines(notes: Iterable[str]) -> Iterator[str]:
    return (line("Note", note) for note in notes)


def privacy_lines(privacy: Statement | None) -> Iterator[str]:
    if privacy is None:
        yield line("Privacy", NO_GUARANTEE)
        return
    yield line("Noise", noise_in_words(privacy))
    for i, sentence in enumerate(privacy.sentences()):
        yield line("" if i else "Privacy", sentence)


def line(label: str, text: str) -> str:
    """Wrapped for a terminal, and left whole for a pipe."""
    whole = f"{label:<{INDENT}}{text}".replace("\n", r"\n")  # A name cannot forge a line.
    if not sys.stdout.isatty():
        return whole
    return textwrap.fill(
        whole,
        min(shutil.get_terminal_size().columns, WIDEST),
        subsequent_indent=" " * INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
