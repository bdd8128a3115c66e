"""Figures as words, the same on the command line and in the report."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hushfed.privacy.statement import Statement
from hushfed.runs.measures import METRICS as METRICS
from hushfed.runs.measures import guess_of, is_better, leading_measure, own_measures, title_of
from hushfed.spec.sections.privacy import WITHIN_CLIENTS

NO_GUARANTEE = "No privacy is claimed: this run has no [privacy] section."
STOPS = {
    "rounds": "all planned rounds ran",
    "budget": "stopped before the budget was passed",
    "early": "stopped early, since the loss no longer fell",
    "interrupted": "interrupted; continue it with --resume",
}
VERDICTS = {
    "verified": "Verified: the ledger, the spec, the model and the summary agree.",
    "failed": "Failed: the run's records do not agree.",
    "unchecked": "Could not check: the records agree, but ε has no second opinion.",
}
COPY_ASSUMES = (
    "The ε for known cohorts grows with the number of rounds that one {unit} joined. This copy "
    "assumes the most that the spec allows, because the real number is an exact count. The "
    "operator's report uses the real number, and may show a lower figure."
)
COUNTS = {
    "invited": "invited",
    "participating": "eligible",
    "completing": "sent an update",
    "included": "included",
}
CAUSES = {
    "unavailable": "offline",
    "ineligible": "ineligible",
    "left_download": "left while downloading",
    "left_training": "left while training",
    "left_upload": "left at the upload",
    "late": "late",
}
TRUSTS = {
    "central": "the coordinator adds the noise",
    "local": "each client adds the noise",
    "distributed": "each client adds a share of the noise",
}


def headline_of(measured: Collection[str]) -> str:
    """The one measure that a run is judged by. Some outputs have a loss and nothing else."""
    return next((name for name in ("accuracy", "mae") if name in measured), "loss")


def headline_quality(quality: Mapping[str, Any], most: int | None = None) -> str:
    return _listed(quality, [*shown_measures(quality), *own_measures(quality)][:most])


def baseline_in_words(quality: Mapping[str, Any]) -> str | None:
    """Its figures are in the order of the model's."""
    baseline = quality.get("baseline") or {}
    names = [name for name in shown_measures(quality) if name in baseline]
    return f"{guess_of(baseline)} has {_listed(baseline, names)}" if names else None


def shown_measures(quality: Mapping[str, Any]) -> list[str]:
    """The leading one first, and the loss only where it is not another measure again."""
    names = [name for name in METRICS if name in quality]
    losses = [figure("", quality[name]) for name in ("log_loss", "mae") if name in names]
    if figure("", quality.get("loss")) in losses:
        names = [name for name in names if name != "loss"]
    return list(dict.fromkeys([leading_measure(quality), *names])) if names else []


def _listed(figures: Mapping[str, Any], names: list[str]) -> str:
    return ", ".join(f"{title_of(name)} {figure(name, figures[name])}" for name in names)


def is_worse_than_luck(population: Mapping[str, Any]) -> bool:
    """Whether the worst tenth of the clients did worse than they would if all were alike."""
    worst, luck = population["worst_tenth"], population.get("worst_tenth_by_luck")
    metric = headline_of(worst)
    return luck is None or worst[metric] is None or is_better(metric, luck, worst[metric])


def _has_helper_noise(privacy: Statement) -> bool:
    return privacy.secure_aggregation is not None and privacy.secure_aggregation.helper_noise


def trust_in_words(privacy: Statement) -> str:
    if _has_helper_noise(privacy):
        return "the helper and the coordinator each add the whole noise"
    return TRUSTS[privacy.trust]


def noise_in_words(privacy: Statement) -> str:
    where = "each client's update" if privacy.trust == "local" else "each round's sum"
    if privacy.trust == "distributed":
        twice = ", from the helper and again from the coordinator"
        where += twice if _has_helper_noise(privacy) else ", in shares that the clients add"
    where = "each sum that a client takes" if privacy.unit in WITHIN_CLIENTS else where
    how = ", correlated between rounds" if privacy.noise == "blt" else ""
    later = " at first, then as scheduled" if privacy.changes == "schedule" else ""
    return f"{privacy.noise_multiplier:g} times the clip{later}, on {where}{how}"


def figure(metric: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    if metric in ("accuracy", "recall"):
        return f"{value:.1%}"
    if metric == "r2" and abs(value) < 10:  # A constant's is all but zero.
        return f"{value:z.3f}"
    return f"{value:,.0f}" if 99.9 < abs(value) < 1e12 else f"{value:#.3g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:,.1f} TB"


ATTACKS = {
    "huge": "sent huge updates",
    "flipped_sign": "sent updates with flipped signs",
    "flipped_labels": "trained on flipped labels",
    "non_finite": "sent updates that were not finite",
}


def extension_lines(figures: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
    """Quality and spread are exact, and so outside the guarantee."""
    figures = figures or {}
    if hostile := figures.get("hostile"):
        yield "Hostile", f"{count(hostile['clients'], 'client')} {ATTACKS[hostile['attack']]}"
    if sent := figures.get("compression"):
        ratio = f"{sent['ratio']:,.1f} times less than the whole"
        yield "Uploads", f"{size(sent['upload_bytes'])} an update, {ratio}"
    if personal := figures.get("personalisation"):
        clients = count(personal["clients"], "client")
        yield "Personal", f"means over {clients}, each on its own held-out rows"
        for name in (name for name in METRICS if name in personal):
            found = personal[name]
            own, shared, alone = (figure(name, found[k]) for k in ("personal", "shared", "alone"))
            means = f"{METRICS[name]} {own}, against {shared} shared and {alone} alone"
            wins = f"beats both for {found['beats_both']:.0%}, beaten for {found['beaten']:.0%}"
            yield "", f"{means}; {wins}"
    if gossip := figures.get("gossip"):
        own = f", and have {headline_quality(q)}" if (q := gossip["node_quality"]) else ""
        yield "Gossip", f"clients' own models lie {figure('', gossip['spread'])} from the mean{own}"
