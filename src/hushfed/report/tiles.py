"""Single figures, each with a line that says what it is."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hushfed.report.estimates import described, doubt, measures_in, parts_of
from hushfed.report.evidence import Evidence, Records
from hushfed.report.tables import spread_in_words
from hushfed.report.wording import (
    CAUSES,
    METRICS,
    STOPS,
    count,
    figure,
    headline_of,
    is_worse_than_luck,
    size,
)
from hushfed.runs.comparison_record import CENTRALIZED, SPEC
from hushfed.runs.measures import CONSTANT, SEASONAL_NAIVE, guess_of, leading_measure, shortfall
from hushfed.spec.schema import Spec

HOW_GOOD = "How good it is"
MEANINGS = {
    "accuracy": "The share of predictions that are right",
    "auc": "How well it ranks the cases, where 0.5 is chance and 1 is perfect",
    "mae": "The mean absolute error, in the target's units",
    "r2": "The share of the target's variance that it explains",
}
MODELS = {
    "linear": "A linear model",
    "trees": "Boosted trees",
    "mlp": "A neural network",
    "cnn": "A convolutional network",
    "forecast": "A seasonal forecaster",
    "seq2point": "A sequence-to-point network",
}


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    note: str = ""
    exact: bool = True
    warning: str | None = None
    finding: str | None = None  # In favour of the model.


def tiles(run: Evidence) -> dict[str, list[Tile]]:
    return {
        "trained": [_trained(run)],
        "headline": [_headline(run)],
        "evenness": list(_evenness(run)),
        "turnout": list(_turnout(run)),
        "costs": [_latency(run), *_traffic(run), _energy(run)],
    }


def model_in_words(spec: Spec) -> str:
    model = MODELS.get(spec.model.kind or "", "A model of the operator's own")
    verb = "predict" if spec.boosts_trees else "predicts"
    return model + (f" that {verb} {spec.data.target}" if spec.data.target else "")


def published_tiles(copy: Records) -> list[Tile]:
    assert copy.privacy
    rounds = copy.privacy.charges + sum(stage.rounds for stage in copy.privacy.stages)
    charged = f"{count(rounds, 'round')} charged"
    if copy.spec.task_is_statistics:
        asked = Tile("What was asked", charged, "Statistics of each column.", False)
        return [asked, _described(copy)]
    trained = Tile("What was trained", charged, f"{model_in_words(copy.spec)}.", False)
    if copy.private_quality:
        return [trained, _private_headline(copy.private_quality)]
    note = "Test results are exact, so they stay with the operator."
    return [trained, Tile(HOW_GOOD, "Not in this copy", note)]


def _described(records: Records) -> Tile:
    columns = records.statistics.columns if records.statistics else {}
    return Tile("What it found", count(len(columns), "column"), described(columns), False)


def _private_headline(quality: Mapping[str, Any]) -> Tile:
    name = measures_in(quality)[0]
    (value, interval), constant = parts_of(quality[name]), parts_of(quality["baseline"][name])[0]
    note = f"{_meaning(name)} The held-out units measured it through noise, with a 95% interval of "
    note += f"{interval}. A constant guess has {constant}."
    warning = doubt(quality)
    finding = None if warning else f"The model beats {CONSTANT} by more than the noise explains."
    return Tile(HOW_GOOD, f"{value} {METRICS[name]}", note, False, warning, finding)


def _meaning(metric: str) -> str:
    return f"{MEANINGS[metric]}." if metric in MEANINGS else "Lower is better."


def _trained(run: Evidence) -> Tile:
    summary = run.summary
    clients, rounds = summary.clients, summary.rounds
    rows = "" if clients.examples is None else f" on {count(clients.examples, 'example')}"
    aborted = f" {count(rounds.aborted, 'more round')} aborted." if rounds.aborted else ""
    where = "by real clients" if run.setting == "deployed" else "in simulation"
    note = f"{model_in_words(run.spec)}, trained{rows} {where}: {STOPS[summary.stopped]}.{aborted}"
    value = f"{count(clients.training, 'client')}, {count(rounds.completed, 'round')}"
    if run.spec.task_is_statistics:
        note = f"Statistics of each column, gathered {where}: {STOPS[summary.stopped]}.{aborted}"
        return Tile("What was asked", value, note)
    return Tile("What was trained", value, note)


def _headline(run: Evidence) -> Tile:
    if run.spec.task_is_statistics:
        return _described(run)
    if run.private_quality and not run.quality:
        return _private_headline(run.private_quality)
    label, quality = HOW_GOOD, run.quality or run.summary.client_quality
    if not quality:
        return Tile(label, "Not measured", "The spec has no test data.")
    metric = leading_measure(quality)
    value = f"{figure(metric, quality[metric])} {METRICS[metric]}"
    if not run.quality:
        noised = ", with noise" if run.stated else ""
        return Tile(label, value, f"As the clients scored their held-out rows{noised}.", False)
    note = f"{_meaning(metric)} It was measured on {count(run.quality['examples'], 'test example')}"
    parts = [own[metric] for own in run.quality.get("segments", {}).values()]
    if len(parts := [part for part in parts if part is not None]) > 1:
        low, high = figure(metric, min(parts)), figure(metric, max(parts))
        note += f", and ranges from {low} to {high} by segment"
    note, warning, finding = f"{note}.", shortfall(quality), None
    if (baseline := run.quality.get("baseline") or {}).get(metric) is not None:
        guess = guess_of(baseline)
        repeats = ", which repeats the period before," if guess == SEASONAL_NAIVE else ""
        note += f" {guess.capitalize()}{repeats} has {figure(metric, baseline[metric])}."
        finding = None if warning else _lead(metric, quality[metric], baseline[metric], guess)
    rows = run.comparison.rows if run.comparison and run.setting == "simulated" else ()
    found = {row.name: row.figures.get(metric) for row in rows}
    if (central := found.get(CENTRALIZED)) and (own := found.get(SPEC)):
        note += (
            f" In a comparison, pooling all rows gave {spread_in_words(metric, central)}, and "
            f"this spec {spread_in_words(metric, own)}."
        )
    return Tile(label, value, note, warning=warning, finding=finding)


def _lead(metric: str, value: float, baseline: float, guess: str) -> str:
    beats = f"On these examples the model beats {guess}"
    if metric == "mae":
        return f"{beats}, with an error that is {1 - value / baseline:.1%} lower."
    return f"{beats}."


def _evenness(run: Evidence) -> Iterator[Tile]:
    population = run.population
    luck = population.get("worst_tenth_by_luck")
    if (worst := population.get("worst_tenth")) and worst["of"] > 1 and luck is not None:
        metric = headline_of(worst)
        score = f"{figure(metric, worst[metric])} {METRICS[metric]}"
        yield Tile(
            "The worst tenth",
            score if is_worse_than_luck(population) else "No worse than luck",
            f"The {worst['clients']:,} of {count(worst['of'], 'tested client')} with the worst "
            f"scores average {score}. If all clients were alike, luck alone would give "
            f"{figure(metric, luck)}, so only a gap from that shows unequal service.",
        )
    if (rate := run.clip_rate) is not None:
        note = "This share of the updates was scaled down, which lessens those clients' influence."
        yield Tile("Clipped", f"{rate:.1%}", note)
    if drift := population.get("drift"):
        note = (
            "The mean distance from a client's own optimum to the shared one, over "
            f"{count(drift['clients'], 'client')}. The largest is {figure('', drift['most'])}."
        )
        yield Tile("Drift", figure("", drift["mean"]), note)
    if (share := population.get("disagreement")) is not None and not run.spec.works_on_cells:
        note = (
            "Client updates point in different directions: this share of their squared length "
            "cancels when they are averaged."
        )
        yield Tile("Disagreement", f"{share:.1%}", note)
    if run.quality and (scored := run.summary.client_quality):
        metric = next(name for name in METRICS if name in scored)
        value = f"{figure(metric, scored[metric])} {METRICS[metric]}"
        noised = " It is noised, and may be far off." if run.stated else ""
        yield Tile("The clients' score", value, f"On their held-out rows.{noised}", exact=False)


def _turnout(run: Evidence) -> Iterator[Tile]:
    if (bias := run.population.get("bias")) is not None:
        note = (
            "This share of the updates would have come from other segments, if each took part in "
            "proportion to its size."
        )
        yield Tile("Participation bias", f"{bias:.1%}", note)
    if turns := run.population.get("turns"):
        note = (
            f"This share of the places in check-in rounds went to them. "
            f"A unit had {turns['mean']:.3g} on average and at "
            f"most {turns['most']:,}, and {turns['never']:,} of {turns['units']:,} had none."
        )
        yield Tile("The busiest tenth", f"{turns['busiest_tenth']:.0%}", note)
    if clock := run.population.get("clock"):
        lost = ", ".join(f"{n:,} {CAUSES[cause]}" for cause, n in clock["lost"].items() if n)
        note = f"{lost or 'Every invited client answered in time'}, as modelled."
        yield Tile("Invitations lost", f"{sum(clock['lost'].values()):,}", note)
    if members := (run.summary.deployment or {}).get("clients"):
        note = ", ".join(f"{n:,} {status}" for status, n in members.items())
        yield Tile("Enrolled", f"{sum(members.values()):,}", f"{note}.")
    aborted, rounds = run.summary.rounds.aborted, len(run.log)
    yield Tile("Aborted rounds", f"{aborted:,}", f"Of {count(rounds, 'round')}.")
    if skipped := run.summary.rounds.skipped:
        note = "Each was far longer than the clip and the noise allow, and was not used."
        yield Tile("Skipped sums", f"{skipped:,}", note)


def _latency(run: Evidence) -> Tile:
    if not any(seconds := sorted(run.round_seconds)):
        return Tile("Tail latency", "Not modelled", "The spec gives no speeds for its devices.")
    places = (math.ceil(len(seconds) * percent / 100) - 1 for percent in (50, 95, 99))
    median, p95, p99 = (f"{figure('', seconds[place])}\N{NO-BREAK SPACE}s" for place in places)
    label = f"Tail latency, {'measured' if run.setting == 'deployed' else 'modelled'}"
    note = f"95% of the rounds took no longer. The median is {median}, and p99 is {p99}."
    return Tile(label, p95, note)


def _traffic(run: Evidence) -> Iterator[Tile]:
    cost = run.summary.cost
    each = f", {size(cost.bytes_up / cost.client_updates)} each" if cost.client_updates else ""
    note = f"For {count(cost.client_updates, 'update')}{each}. {size(cost.bytes_down)} went down."
    yield Tile("Traffic", f"{size(cost.bytes_up)} up", note)
    where = "At the coordinator" if run.setting == "deployed" else "In this simulation"
    note = (
        f"{where}, on the {run.summary.engine} engine."
        if run.spec.trains_by_fedavg
        else f"{where}."
    )
    yield Tile("Training time", f"{cost.train_seconds:,.1f} s", note)


def _energy(run: Evidence) -> Tile:
    if not (energy := run.population.get("modelled_watt_hours")):
        real = run.setting == "deployed"
        note = "A real run does not report it." if real else "The spec gives no device's power."
        return Tile("Energy", "Not modelled", note)
    share = run.population["modelled_battery_share"]
    battery = f" A round takes {100 * share:.2g}% of a battery." if share else ""
    note = f"On all devices, from the spec's watts. It was not measured.{battery}"
    return Tile("Energy, modelled", f"{figure('', energy)} Wh", note)
