"""What a reviewer ticks off. An open item has the command that meets it."""

from collections.abc import Iterator
from dataclasses import dataclass

from hushfed.report import audit_wording, commands
from hushfed.report.commands import STAND_IN, again
from hushfed.report.evidence import Evidence
from hushfed.report.promises import BELIED, REFUTED
from hushfed.report.wording import count, trust_in_words
from hushfed.runs.audit_record import MOST_EFFORT
from hushfed.runs.comparison_record import CENTRALIZED, IID, SPEC

DEVICES = {
    "examples_per_second": 100,
    "download_mbps": 10,
    "upload_mbps": 2,
    "compute_watts": 3,
    "radio_watts": 1,
}


@dataclass(frozen=True)
class Item:
    title: str
    text: str
    command: str | None = None

    @property
    def is_met(self) -> bool:
        return self.command is None


def checklist(run: Evidence) -> dict[str, Item]:
    """In the order in which to meet them: a changed spec sets earlier studies aside."""
    if run.failed:
        text = "No other item can be met until they do. Restore the files that this names."
        return {"records": Item("The records agree", text, commands.verify(run))}
    return dict(_items(run))


def _items(run: Evidence) -> Iterator[tuple[str, Item]]:
    if run.summary.stopped == "interrupted":
        yield (
            "finished",
            Item("The run is finished", "It was interrupted.", commands.resume(run, {})),
        )
    yield "population", _population(run)
    yield "unit", _unit(run)
    yield "boundary", _boundary(run)
    yield "authorization", _authorization(run)
    if not run.spec.task_is_statistics:
        yield "reference", _reference(run)
    yield "clipping", _clipping(run)
    yield "recomputed", _recomputed(run)
    yield "collusion", _collusion(run)
    yield "costs", _costs(run)
    if not run.spec.works_on_cells:  # The audit's attacks are on a network's gradients.
        yield "audit", _audit(run)


def _population(run: Evidence) -> Item:
    title, size = "The population is stated", run.spec.population.size
    counted = run.summary.clients.training
    what = [] if size else ["its size"]
    settings: dict[str, object] = {} if size else {"population.size": counted}
    if run.has_derived_encoding:
        what.append("the ranges, categories and classes of its rows")
        settings["data.encoding.source"] = "public"
    if run.stated and what:
        text = f"Taken from the data: {', and '.join(what)}. If that may be known, declare it."
        return Item(title, text, commands.resume(run, settings))
    how = "as the spec declares" if size else "as counted"
    how += f"; the run had {counted:,}" if size not in (None, counted) else ""
    made_up = " They are made up from one table." if run.spec.data.partition else ""
    return Item(title, f"A population of {size or counted:,}, {how}.{made_up}")


def _unit(run: Evidence) -> Item:
    title = "The protected unit is stated"
    if stated := run.stated:
        adjacency = "zero-out" if stated.unit == "example" else stated.adjacency
        return Item(title, f"One {stated.unit}, under {adjacency} adjacency.")
    return Item(title, "No unit is protected. Choose a budget and a clip.", _with_privacy(run))


def _boundary(run: Evidence) -> Item:
    title, stated = "The threat boundary is drawn", run.stated
    if stated is None:
        return Item(title, f"Everyone who sees {run.result} must be trusted.", _with_privacy(run))
    bare = stated.trust == "distributed" and not run.hiding
    faults: list[tuple[bool, str, commands.Settings]] = [
        (run.refuted, f"{REFUTED} Find the fault before you train again.", {}),
        (stated.rehearsal, "The seed gives the noise away.", {"seed": None}),
        (run.belied, BELIED, {"privacy.amplification": False}),
        (not (run.check.reliable or run.belied or run.refuted), " ".join(run.check.caveats), {}),
        (bare, "No masks hid the shares of the noise.", {"secure_aggregation.masks": True}),
    ]
    if found := [(text, mend) for applies, text, mend in faults if applies]:
        settings = {key: value for _, mend in found for key, value in mend.items()}
        return Item(title, " ".join(text for text, _ in found), again(run, "bounded", settings))
    trusted = ", and must be trusted" if stated.trust == "central" else ""
    operator = " The simulation's operator held all the data." if run.setting == "simulated" else ""
    return Item(title, f"{trust_in_words(stated).capitalize()}{trusted}.{operator}")


def _authorization(run: Evidence) -> Item:
    title = "Authorization is on record"
    blanks = {"purpose": "WHAT THE MODEL IS FOR", "authorization": "WHY THE DATA MAY BE USED"}
    if missing := {key: text for key, text in blanks.items() if not getattr(run.spec, key)}:
        text = f"The spec has no {' and no '.join(missing)}."
        return Item(title, text, again(run, "authorized", missing))
    return Item(title, "The spec states a purpose and an authorization. hushfed cannot check them.")


def _reference(run: Evidence) -> Item:
    title = "Training is compared with a baseline"
    if run.comparison:
        done = {row.name for row in run.comparison.rows if not row.failure}
        if lacks := [name for name in (SPEC, CENTRALIZED, IID) if name not in done]:
            text = f"No result for: {', '.join(lacks)}. compare.html says what to mend first."
            return Item(title, text, commands.compare(run))
        seeds = count(len(run.comparison.seeds), "seed")
        return Item(
            title, f"A centralized model and an IID baseline, over {seeds}{_stood_in(run)}."
        )
    if commands.given_in_python(run):
        text = "A comparison reads files, and Python fed this run. Train from files first."
        return Item(title, text, commands.from_files(run))
    if run.setting == "simulated" and not run.quality:
        text = "A comparison needs test data. Hold some out first."
        return Item(title, text, again(run, "tested", {"data.holdout": 0.2}))
    text = run.set_aside.get("comparison", "There is no centralized reference and no IID baseline.")
    return Item(title, text + _needs_stand_in(run), commands.compare(run))


def _clipping(run: Evidence) -> Item:
    title, clip, rate = "Clipping is stated", run.spec.aggregation.clip, run.clip_rate
    if run.spec.works_on_cells:
        return Item(title, "Each query has a clip of its own, which bounds one unit's answer.")
    if clip is None:
        command = again(run, "clipped", {"aggregation.clip": 1.0})
        return Item(title, "Nothing bounds one client's update. Choose a clip.", command)
    bound = "The clip is adaptive" if clip == "adaptive" else f"The clip is {clip:g}"
    if rate is None:
        return Item(title, f"{bound}. How often it cut is not in this run's records.")
    return Item(title, f"{bound}, and it shortened {rate:.1%} of the updates.")


def _recomputed(run: Evidence) -> Item:
    title, check = "The privacy cost is recomputed", run.check
    if run.stated is None:
        return Item(title, "No privacy is claimed, so there is none to check.", _with_privacy(run))
    if check.status == "unchecked":
        text = f"{' '.join(check.problems)} Train with settings it supports, and check that run."
        return Item(title, text, commands.verify(run))
    return Item(title, f"A second accountant ({check.second_accountant}) agrees with the ledger.")


def _collusion(run: Evidence) -> Item:
    title, group = "Dropout and collusion are bounded", run.summary.secure_aggregation
    if run.hiding and group:
        return Item(title, f"A group of {group.clients:,} withstands {group.withstood}.")
    text = "The masks were skipped." if group else "No secure aggregation hid the updates."
    return Item(title, text, again(run, "masked", {"secure_aggregation.masks": True}))


def _costs(run: Evidence) -> Item:
    title, real = "Quality and costs are known", run.setting == "deployed"
    if run.spec.task_is_statistics:
        title = "The costs are known"
    lacks: list[str] = []
    settings: dict[str, object] = {}
    scored = run.quality or run.summary.client_quality or run.private_quality
    if not (scored or run.spec.task_is_statistics):
        lacks.append("quality")
        settings |= {"data.test_path": STAND_IN} if real else {"data.holdout": 0.2}
    timed = any(run.round_seconds)
    if not (real or (timed and run.population.get("modelled_watt_hours"))):
        lacks += ["energy"] if timed else ["latency", "energy"]
        unset = [key for key in DEVICES if not any(run.spec.population.stated(key))]
        settings |= {f"population.devices.all.{key}": DEVICES[key] for key in unset}
    if lacks:
        text = f"Not known: {', '.join(lacks)}. Put your own values in."
        return Item(title, text, again(run, "costed", settings))
    if real:
        known = "Quality, round" if scored else "Round"
        return Item(title, f"{known} times and traffic are measured. Energy is not.")
    known = "Quality and traffic are" if scored else "Traffic is"
    return Item(title, f"{known} of this run. Latency and energy are modelled.")


def _audit(run: Evidence) -> Item:
    title, audit, rounds = "Leakage is measured", run.audit, run.summary.rounds
    if audit is None:
        text = run.set_aside.get("audit", "The run has not been audited.")
        return Item(title, text + _needs_stand_in(run), commands.audit(run))
    if run.refuted:
        return Item(title, f"{REFUTED} Audit again when the fault is mended.", commands.audit(run))
    if audit.rounds != rounds.completed + rounds.aborted:
        return Item(title, "The run has trained on since its audit.", commands.audit(run))
    verdict = audit_wording.VERDICTS[audit.verdict].removesuffix(".") + f"{_stood_in(run)}."
    if audit.verdict in ("leaks", "degraded"):
        return Item(title, verdict)
    return Item(title, verdict, commands.audit(run, min(max(4 * audit.effort, 1), MOST_EFFORT)))


def _with_privacy(run: Evidence) -> str:
    options, digits = run.spec.aggregation, len(str(run.summary.clients.training))
    delta = float(f"1e-{max(5, digits + 1)}")
    settings: dict[str, object] = {"privacy.epsilon": 1.0, "privacy.delta": delta}
    settings |= {} if options.clip or run.spec.works_on_cells else {"aggregation.clip": 1.0}
    settings |= {"aggregation.weighting": "equal"} if options.weighting == "examples" else {}
    settings |= {} if run.spec.seed is None else {"seed": None}
    return again(run, "private", settings)


def _needs_stand_in(run: Evidence) -> str:
    lacks_data = run.setting == "deployed" and not run.spec.data.path
    return f" A coordinator has no data: name stand-in rows as {STAND_IN}." if lacks_data else ""


def _stood_in(run: Evidence) -> str:
    return " (simulated on stand-in data)" if run.setting == "deployed" else ""
