"""A summary's `remedies`, as labelled lines for a person."""

from collections.abc import Iterator, Mapping
from typing import Any

from hushfed.report.wording import METRICS, count, figure, headline_quality, size

ATTACKS = {
    "huge": "sent huge updates",
    "flipped_sign": "flipped their updates' signs",
    "flipped_labels": "trained on flipped labels",
    "non_finite": "sent updates that were not finite",
}


def remedy_lines(remedies: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
    """Quality and spread are exact, and so outside the guarantee."""
    remedies = remedies or {}
    if hostile := remedies.get("hostile"):
        yield "Hostile", f"{count(hostile['clients'], 'client')} {ATTACKS[hostile['attack']]}"
    if sent := remedies.get("compression"):
        ratio = f"{sent['ratio']:,.1f} times less than the whole"
        yield "Uploads", f"{size(sent['upload_bytes'])} an update, {ratio}"
    if personal := remedies.get("personalisation"):
        clients = count(personal["clients"], "client")
        yield "Personal", f"means over {clients}, each on its own held-out rows"
        for name in (name for name in METRICS if name in personal):
            found = personal[name]
            own, shared, alone = (figure(name, found[k]) for k in ("personal", "shared", "alone"))
            means = f"{METRICS[name]} {own}, against {shared} shared and {alone} alone"
            wins = f"beats both for {found['beats_both']:.0%}, beaten for {found['beaten']:.0%}"
            yield "", f"{means}; {wins}"
    if gossip := remedies.get("gossip"):
        own = f", and have {headline_quality(q)}" if (q := gossip["node_quality"]) else ""
        yield "Gossip", f"clients' own models lie {figure('', gossip['spread'])} from the mean{own}"
