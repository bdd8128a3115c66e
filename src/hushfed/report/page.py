"""report.html: one file that makes no request."""

from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from hushfed.errors import RunError, first_line
from hushfed.report import wording
from hushfed.report.audit import audit_section
from hushfed.report.remedy_lines import remedy_lines
from hushfed.report.rendering import render
from hushfed.runs.folder import RunFolder, write_atomically
from hushfed.runs.published import read_published
from hushfed.runs.round_log import read_round_log
from hushfed.runs.stored_spec import read_stored_spec
from hushfed.runs.summary import Summary, read_summary
from hushfed.runs.verification import Verification, verify
from hushfed.spec.loading import dump_spec
from hushfed.spec.schema import Spec

MOST_SEGMENTS = 200
MOST_CLASSES = 20
MOST_POINTS = 500
Line = dict[str, Any]


def write_report(folder: RunFolder) -> Verification:
    """The page gives the verdict that is returned, and claims no ε if the check failed."""
    check = verify(folder.path)
    if folder.is_published:
        write_atomically(folder.report, _published_page(folder, check).encode())
        return check
    try:
        page = _page(folder, check)
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
        raise RunError(
            f"{folder.summary.name} or {folder.rounds.name} is not as the run wrote it "
            f"({first_line(error)}). Restore it."
        ) from error
    write_atomically(folder.report, page.encode())
    return check


def _published_page(folder: RunFolder, check: Verification) -> str:
    """From the copy alone, so it can show nothing that the copy does not hold."""
    published, spec = read_published(folder.published), read_stored_spec(folder.spec)
    return _render(
        "published.html", spec, check, privacy=published.privacy, ledger_head=published.ledger_head
    )


def _page(folder: RunFolder, check: Verification) -> str:
    summary, spec = read_summary(folder.summary), read_stored_spec(folder.spec)
    log = read_round_log(folder.rounds)
    segments = (summary.quality or {}).get("segments", {})
    largest = set(sorted(segments, key=lambda name: -segments[name]["examples"])[:MOST_SEGMENTS])
    return _render(
        "report.html",
        spec,
        check,
        summary=summary,
        ledger_head=summary.ledger_head,
        segments={name: figures for name, figures in segments.items() if name in largest},
        hidden_segments=len(segments) - len(largest),
        most_classes=MOST_CLASSES,
        counts=_counts(log),
        charts=_charts(log, spec, summary),
        remedies=list(remedy_lines(summary.remedies)),
        audit=audit_section(folder),
    )


def _render(template: str, spec: Spec, check: Verification, **values: object) -> str:
    return render(template, spec=spec, spec_text=dump_spec(spec), check=check, **values)


def _counts(log: Sequence[Line]) -> dict[str, tuple[int, float, int]]:
    """The least, the mean and the most in a round."""
    columns = {name: [line[name] for line in log] for name in wording.COUNTS if log}
    known = {name: column for name, column in columns.items() if None not in column}
    return {name: (min(c), sum(c) / len(c), max(c)) for name, c in known.items()}


def _charts(log: Sequence[Line], spec: Spec, summary: Summary) -> dict[str, Markup]:
    if log and summary.stopped == "interrupted":
        # The log has figures for some rounds only, and the last need not be one of them.
        last = {"round": log[-1]["round"]}
        last |= {"quality": summary.quality} if summary.quality else {}
        last |= {"epsilon": summary.privacy.epsilon} if summary.privacy else {}
        log = [*log[:-1], last]
    metric = "accuracy" if spec.data.task == "classification" else "mae"
    quality = [(line["round"], line["quality"].get(metric)) for line in log if "quality" in line]
    quality = [point for point in quality if point[1] is not None]
    spent = [(line["round"], line["epsilon"]) for line in log if "epsilon" in line]
    if not (quality or spent):
        return {}
    from hushfed.report.charts import by_round  # A second to import.

    def positive(name: str) -> list[tuple[int, float]]:
        points = [(line["round"], line[name]) for line in log if (line.get(name) or 0) > 0]
        return points[:: 1 + len(points) // MOST_POINTS]

    charts = {}
    if quality:
        charts["quality"] = by_round(quality, wording.METRICS[metric], share=metric == "accuracy")
    if spent and spec.privacy:
        inherited = (summary.privacy and summary.privacy.epsilon_inherited) or 0.0
        charts["epsilon"] = by_round([(0, inherited), *spent], "ε", limit=spec.privacy.epsilon)
        # Below this, the accountant's δ is its own rounding.
        if deltas := [p for p in positive("delta") if p[1] > spec.privacy.delta * 1e-5]:
            charts["delta"] = by_round(deltas, "δ", limit=spec.privacy.delta, log=True)
    adapts, grows = spec.aggregation.clip == "adaptive", spec.schedule or spec.controller
    shown = {"v_c": "V_c", "u_c": "U_c", "clip": adapts and "clip", "cohort": grows and "cohort"}
    for name, label in shown.items():
        if isinstance(label, str) and (points := positive(name)):
            charts[name] = by_round(points, label, log=name != "cohort")
    return charts
