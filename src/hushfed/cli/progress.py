"""A progress bar on a terminal, and a few plain lines where standard error is piped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

from hushfed.cli.output import printable
from hushfed.privacy.statement import rounded_up
from hushfed.report.wording import headline_quality

if TYPE_CHECKING:
    from hushfed.coordination.progress import Observer, Progress

PIPED_LINES = 5


@contextmanager
def progress_bar(name: str) -> Iterator["Observer"]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(bar_width=16),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[figures]}", markup=False),
    )
    live = console.is_interactive
    bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = bar.add_task("planning", total=None, figures="")
    begun = False

    def observe(now: "Progress") -> None:
        nonlocal begun
        if not begun:  # No sooner, so that a refusal is all that is printed.
            console.print(printable(f"Training {name}".replace("\n", r"\n")))
            begun = True
        position, figures = f"round {now.round}/{now.planned}", _figures(now)
        if live:
            bar.update(
                task, completed=now.round, total=now.planned, description=position, figures=figures
            )
        elif _gets_a_line(now):
            console.print(f"{position}  {figures}".rstrip())

    if not live:
        yield observe
        return
    with bar:
        yield observe


def _gets_a_line(now: "Progress") -> bool:
    every = -(-now.planned // PIPED_LINES)
    return now.round > 0 and (now.round == now.planned or now.round % every == 0)


def _figures(now: "Progress") -> str:
    """One metric, so that the bar fits 80 columns."""
    quality = headline_quality(now.quality, most=1) if now.quality else ""
    spent = "" if now.epsilon is None else f"ε ≤ {rounded_up(now.epsilon)}"
    return f"{quality}  {spent}".strip()
