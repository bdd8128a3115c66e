"""The audit as a section of a run's report, and as a page of its own."""

from collections.abc import Sequence

from markupsafe import Markup

from hushfed.report import audit_wording
from hushfed.report.rendering import render
from hushfed.runs.audit_record import LEVERS, Audit, Result

LINES = {"none": ":", "smooth": "--", "learnt": "-"}


def audit_page(audit: Audit) -> str:
    return render("audit_page.html", spec=audit, section=audit_section(audit))


def audit_section(audit: Audit) -> Markup:
    rebuilt = [r for r in audit.results if r.attack == "reconstruction"]
    charts = {
        (lever, noise): _curve(lever, points)
        for noise in (False, True)
        for lever in LEVERS
        if (points := [r for r in rebuilt if r.noise == noise and lever in r.levers])
    }
    inferred = [r for r in audit.results if r.attack != "reconstruction"]
    return render(
        "audit.html",
        audit=audit,
        words=audit_wording,
        charts=charts,
        rebuilt=rebuilt,
        inferred=sorted(inferred, key=lambda r: r.attack),
    )


def _curve(lever: str, results: Sequence[Result]) -> Markup:
    from matplotlib import rc_context  # A second to import.
    from matplotlib.figure import Figure

    from hushfed.report.charts import ACCENT, INK, STYLE, svg

    results = sorted(results, key=lambda r: getattr(r, lever))
    with rc_context(STYLE | {"svg.hashsalt": f"{lever}{results[0].noise}"}):
        figure = Figure(figsize=(4, 3.5))
        figure.subplots_adjust(0.17, 0.15, 0.98, 0.77)
        axes = figure.subplots()
        for prior, line in LINES.items():
            if own := [r for r in results if r.prior == prior]:
                sizes, scores = [getattr(r, lever) for r in own], [r.score for r in own]
                label = audit_wording.PRIORS[prior]
                axes.plot(sizes, scores, line, color=ACCENT, marker="o", ms=3, label=label)
        low, high = ([r.score + sign * r.spread for r in own] for sign in (-1, 1))
        axes.fill_between(sizes, low, high, color=ACCENT, alpha=0.15, linewidth=0)
        axes.plot(sizes, [r.prior_only for r in own], color=INK, label="prior alone")
        blends = [r.batch_average if r.rows > 1 else float("nan") for r in own]
        axes.plot(sizes, blends, "x", color=INK, label="batch's average")  # type: ignore[arg-type]
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        floor = min(0, *(r.score for r in results)) - 0.03
        axes.set(xlabel=audit_wording.LEVERS[lever], ylabel="correlation", ylim=(floor, 1.03))
        figure.legend(loc="upper center", ncols=2, frameon=False, labelcolor=INK, fontsize=10)
        return svg(figure)
