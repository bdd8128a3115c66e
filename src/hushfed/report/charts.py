"""Charts as inline SVG. They hold numbers and our own words, never a user's text."""

import io
import re
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

# Drawn in two stand-in colours, which the page's light and dark styles replace.
INK, ACCENT = "#010101", "#020202"
STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def by_round(
    points: Sequence[tuple[int, float]],
    label: str,
    *,
    share: bool = False,
    limit: float | None = None,
    log: bool = False,
) -> Markup:
    # The salt makes the SVG's ids repeatable, and distinct between the charts of one page.
    with rc_context(STYLE | {"svg.hashsalt": label}):
        figure = Figure(figsize=(4.8, 3), layout="constrained")
        axes = figure.subplots()
        axes.plot(
            *zip(*points, strict=True), color=ACCENT, marker="o" if len(points) < 50 else "", ms=3
        )
        axes.set(xlabel="round", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlim(left=0)
        if share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if limit is not None:
            axes.axhline(limit, color=INK, linestyle="--", linewidth=0.8)
        if log:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:.2g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
        elif limit is not None:
            axes.set_ylim(bottom=0)
        return svg(figure)


def svg(figure: Figure) -> Markup:
    """Call it under `STYLE`, with an `svg.hashsalt` of the chart's own."""
    buffer = io.StringIO()
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", transparent=True, metadata=unsigned)
    text = buffer.getvalue()
    text = re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :])
    return Markup(text.replace(INK, "var(--muted)").replace(ACCENT, "var(--accent)"))
