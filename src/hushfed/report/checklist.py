"""What a reviewer ticks off. An open item has the command that meets it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from hushfed.report import audit_wording
from hushfed.report.evidence import Evidence
from hushfed.report.promises import BELIED, FAILED, REFUTED
from hushfed.report.wording import TRUSTS, count
from hushfed.runs.comparison_record import CENTRALIZED, IID, SPEC

DEVICES = {
    "examples_per_second": 100,
    "download_mbps": 10,
    "upload_mbps": 2,
    "compute_watts": 3,
    "radio_watts": 1,
}
MOST_EFFORT = 100
NO_FILE = " The spec names no data, so put a table in FILE's place."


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
        text = f"{FAILED} Restore the files that this names."
        return {"records": Item("The records agree", text, _hushfed("verify", _path(run)))}
    return dict(_items(run))


def _items(run: Evidence) -> Iterator[tuple[str, Item]]:
    if run.summary.stopped == "interrupted":
        yield "finished", Item("The run is finished", "It was interrupted.", _resumed(run))
    yield "population", _population(run)
    yield "unit", _unit(run)
    yield "boundary", _boundary(run)
    yield "authorization", _authorization(run)
    yield "reference", _reference(run)
    yield "clipping", _clipping(run)
    yield "recomputed", _recomputed(run)
    yield "collusion", _collusion(run)
    yield "costs", _costs(run)
    yield "audit", _audit(run)


def _population(run: Evidence) -> Item:
    title, size, clients = "The population is stated", run.spec.population.size, run.summary.clients
    derived = {} if size else {f"population.size={clients.training}": "its size"}
    if run.has_derived_encoding:
        derived["data.encoding.source=public"] = "the ranges, categories and classes of its rows"
    if run.spec.privacy and derived:
        what = ", and ".join(derived.values())
        text = f"Taken from the data: {what}. If that may be known, declare it, at no cost."
        return Item(title, text, _resumed(run, *derived))
    made_up = " They are made up from one table." if run.spec.data.partition else ""
    how = "as the spec declares" if size else "as counted"
    return Item(title, f"{count(size or clients.training, 'client')}, {how}.{made_up}")


def _unit(run: Evidence) -> Item:
    title = "The protected unit is stated"
    if stated := run.stated:
        return Item(title, f"One {stated.unit}, under {stated.adjacency} adjacency.")
    return Item(title, "No unit is protected. Choose a budget and a clip.", _private(run))


def _boundary(run: Evidence) -> Item:
    title, stated = "The threat boundary is drawn", run.stated
    if stated is None:
        return Item(title, "Everyone who sees the model is trusted.", _private(run))
    if run.refuted:
        return Item(title, f"{REFUTED} Find the fault, then train again.", _again(run, "mended"))
    faults = {}
    if stated.rehearsal:
        faults["seed="] = "The seed gives the noise away."
    if run.belied:
        faults["privacy.amplification=false"] = BELIED
    if stated.trust == "distributed" and not run.hiding:
        faults["secure_aggregation.masks=true"] = "Without masks, each share of noise is bare."
    if faults:
        return Item(title, " ".join(faults.values()), _again(run, "bounded", *faults))
    trusted = ", and must be trusted" if stated.trust == "central" else ""
    operator = " So must the simulation's operator." if trusted else " The operator held all data."
    operator = operator if run.setting == "simulated" else ""
    return Item(title, f"{TRUSTS[stated.trust].capitalize()}{trusted}.{operator}")


def _authorization(run: Evidence) -> Item:
    title, spec = "Purpose and authorization are on record", run.spec
    blanks = {"purpose": "WHAT THE MODEL IS FOR", "authorization": "WHY THE DATA MAY BE USED"}
    if missing := [key for key in blanks if not getattr(spec, key)]:
        command = _again(run, "authorized", *(f"{key}={blanks[key]}" for key in missing))
        return Item(title, f"The spec has no {' and no '.join(missing)}.", command)
    return Item(title, "Both are in the operator's own words, which hushfed cannot check.")


def _reference(run: Evidence) -> Item:
    title = "Training is set against a reference"
    command = _hushfed("compare", *_spec(run), "--out", _path(run))
    if run.comparison:
        rows = {row.name: row for row in run.comparison.rows}
        lacks = [name for name in (SPEC, CENTRALIZED, IID) if rows[name].failure]
        if not lacks:
            seeds = count(len(run.comparison.seeds), "seed")
            return Item(title, f"Beside a centralized model and an IID twin, over {seeds}.")
        return Item(title, f"No result for: {', '.join(lacks)}. compare.html says why.", command)
    if run.spec.data.path and not run.quality:
        command = _again(run, "tested", "data.holdout=0.2")
        return Item(title, "A comparison needs test data. Hold some out first.", command)
    text = run.set_aside.get("comparison", "There is no centralized reference and no IID twin.")
    return Item(title, text + ("" if run.spec.data.path else NO_FILE), command)


def _clipping(run: Evidence) -> Item:
    title, clip, rate = "Clipping is stated", run.spec.aggregation.clip, run.clip_rate
    if clip is None:
        command = _again(run, "clipped", "aggregation.clip=1.0")
        return Item(title, "Nothing bounds one client's update. Choose a clip.", command)
    bound = "The clip is adaptive" if clip == "adaptive" else f"The clip is {clip:g}"
    if rate is None:
        return Item(title, f"{bound}. How often it cut is not in this run's records.")
    return Item(title, f"{bound}, and it shortened {rate:.1%} of the updates.")


def _recomputed(run: Evidence) -> Item:
    title, check = "The privacy cost is recomputed", run.check
    if run.stated is None:
        return Item(title, "No privacy is claimed, so there is none to check.", _private(run))
    if check.status == "unchecked":
        text = f"{' '.join(check.problems)} Train with terms that it can price, and check again."
        return Item(title, text, _hushfed("verify", _path(run)))
    return Item(title, f"A second accountant ({check.second_accountant}) bears the ledger out.")


def _collusion(run: Evidence) -> Item:
    title, group = "Dropout and collusion are bounded", run.summary.secure_aggregation
    if run.hiding and group:
        return Item(
            title,
            f"A group of {group.clients:,} withstands {group.corrupt:,} colluding and "
            f"{group.dropouts:,} dropping out.",
        )
    text = "The masks were skipped." if group else "No secure aggregation hid the updates."
    command = _again(run, "masked", "secure_aggregation.masks=true")
    return Item(title, text, command)


def _costs(run: Evidence) -> Item:
    title, real = "Quality and costs are known together", run.setting == "deployed"
    lacks, settings = [], []
    if not (run.quality or run.summary.client_quality):
        lacks.append("quality")
        settings.append("data.test_path=FILE" if real else "data.holdout=0.2")
    if not real and not (any(run.round_seconds) and run.population["modelled_watt_hours"]):
        lacks.append("energy" if any(run.round_seconds) else "latency and energy")
        unset = {k: v for k, v in DEVICES.items() if not run.spec.population.stated(k)}
        settings += [f"population.devices.all.{key}={value}" for key, value in unset.items()]
    if lacks:
        text = f"Not known: {', '.join(lacks)}. Put in your own figures."
        return Item(title, text, _again(run, "costed", *settings))
    if real:
        return Item(title, "Quality, round times and traffic are measured. Energy is not.")
    return Item(title, "Quality and traffic are of this run. Latency and energy are modelled.")


def _audit(run: Evidence) -> Item:
    title, audit, rounds = "Leakage is measured", run.audit, run.summary.rounds
    words = ("audit", *_spec(run), "--out", _path(run))
    if audit is None:
        text = run.set_aside.get("audit", "The run has not been audited.")
        return Item(title, text + ("" if run.spec.data.path else NO_FILE), _hushfed(*words))
    if run.refuted:
        return Item(title, f"{REFUTED} Audit again when the fault is mended.", _hushfed(*words))
    if audit.rounds != rounds.completed + rounds.aborted:
        return Item(title, "The run has trained on since its audit.", _hushfed(*words))
    verdict = audit_wording.VERDICTS[audit.verdict]
    if audit.verdict in ("leaks", "degraded"):
        return Item(title, verdict)
    effort = min(max(4 * audit.effort, 1), MOST_EFFORT)
    return Item(title, verdict, _hushfed(*words, "--effort", f"{effort:g}"))


def _private(run: Evidence) -> str:
    options, clients = run.spec.aggregation, run.summary.clients.training
    settings = ["privacy.epsilon=1.0", f"privacy.delta=1e-{max(5, len(str(clients)) + 1)}"]
    settings += [] if options.clip else ["aggregation.clip=1.0"]
    settings += ["aggregation.weighting=equal"] if options.weighting == "examples" else []
    settings += [] if run.spec.seed is None else ["seed="]
    return _again(run, "private", *settings)


def _again(run: Evidence, suffix: str, *settings: str) -> str:
    """A new run beside this one."""
    return _trained(run, f"{_path(run)}-{suffix}", settings)


def _resumed(run: Evidence, *settings: str) -> str:
    return _trained(run, _path(run), settings) + (" --resume" if run.setting == "simulated" else "")


def _trained(run: Evidence, out: str, settings: tuple[str, ...]) -> str:
    real = run.setting == "deployed"
    start = ["serve", _spec(run)[0]] if real else ["simulate", *_spec(run)]
    start += ["--rehearsal"] if real and run.spec.seed is not None and "seed=" not in settings else []
    return _hushfed(*start, "--out", out, *(word for s in settings for word in ("--set", s)))


def _spec(run: Evidence) -> list[str]:
    stand_in = [] if run.spec.data.path else ["--set", "data.path=FILE"]
    return [str(run.folder.spec.resolve()), *stand_in]


def _path(run: Evidence) -> str:
    return str(run.folder.path.resolve())


def _hushfed(*words: str) -> str:
    return shlex.join(["hushfed", *words])
