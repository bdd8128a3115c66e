"""The audit as a section of a run's report, and as a page of its own."""

import math
from collections.abc import Callable, Sequence

from markupsafe import Markup

from hushfed.report import audit_wording
from hushfed.report.curves import Curve, Places
from hushfed.report.rendering import render
from hushfed.runs.audit_record import ABLATIONS, Audit, Result

LINES = {"none": "no-prior", "smooth": "smooth-prior", "learnt": "learnt-prior"}  # Weakest first.


def audit_page(audit: Audit) -> str:
    return render("audit_page.html", spec=audit, section=audit_section(audit))


def audit_section(audit: Audit) -> Markup:
    rebuilt = [r for r in audit.results if r.attack == "reconstruction"]
    charts = {
        (ablation, noise): _curve(ablation, points)
        for noise in (False, True)
        for ablation in ABLATIONS
        if (points := [r for r in rebuilt if r.noise == noise and ablation in r.levers])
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


def _curve(setting: str, results: Sequence[Result]) -> Curve:
    """The sizes lie on a logarithmic axis."""
    results = sorted(results, key=lambda r: getattr(r, setting))
    sizes = sorted({getattr(r, setting) for r in results})
    floor = min(0, math.floor(4 * min(min(r.score, r.prior_only) for r in results)) / 4)

    def across(size: int) -> float:
        return round(100 * math.log(size / sizes[0], sizes[-1] / sizes[0]), 2) if sizes[1:] else 50

    def height(score: float) -> float:
        return round(100 * (1 - min(max(score, floor), 1)) / (1 - floor), 2)

    def line(own: Sequence[Result], score: Callable[[Result], float]) -> Places:
        return [(across(getattr(r, setting)), height(score(r))) for r in own]

    by_prior = {kind: [r for r in results if r.prior == prior] for prior, kind in LINES.items()}
    *weaker, (_, best) = ((kind, own) for kind, own in by_prior.items() if own)
    others = {kind: line(own, lambda r: r.score) for kind, own in weaker}
    others["prior-alone"] = line(best, lambda r: r.prior_only)
    if batches := [r for r in best if r.rows > 1]:
        others["batch-average"] = line(batches, lambda r: r.batch_average or 0.0)
    return Curve(
        caption=f"Correlation with the true rows, by {audit_wording.ABLATIONS[setting]}",
        exact=True,
        points=line(best, lambda r: r.score),
        ticks=[(across(size), str(size)) for size in sizes],
        levels=[(height(n / 4), f"{n / 4:g}") for n in range(int(4 * floor), 5)],
        others=others,
        band=line(best, lambda r: r.score + r.spread)
        + line(best[::-1], lambda r: r.score - r.spread),
    )
