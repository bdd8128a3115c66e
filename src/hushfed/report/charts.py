"""A matplotlib figure as inline SVG. It holds numbers and our own words, never a user's text."""

import io
import re
from typing import Any

from markupsafe import Markup
from matplotlib.figure import Figure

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


def svg(figure: Figure) -> Markup:
    """Call it under `STYLE`, with an `svg.hashsalt` of the chart's own."""
    buffer = io.StringIO()
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", transparent=True, metadata=unsigned)
    text = buffer.getvalue()
    text = re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :])
    return Markup(text.replace(INK, "var(--muted)").replace(ACCENT, "var(--accent)"))
