"""What a folder shows. The page's words follow from this, and from nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import Struct

from hushfed.errors import RunError
from hushfed.privacy.claim import Hiding
from hushfed.privacy.statement import Statement
from hushfed.report.wording import headline_of
from hushfed.runs.audit_record import Audit, AuditFiles
from hushfed.runs.caveats import ABORTED
from hushfed.runs.comparison_record import Comparison, comparison_file
from hushfed.runs.folder import RunFolder, read_record
from hushfed.runs.round_log import read_round_log
from hushfed.runs.stored_spec import read_stored_spec, spec_hash
from hushfed.runs.summary import Summary, read_published, read_summary
from hushfed.runs.verification import Verification
from hushfed.spec.schema import Spec

Line = dict[str, Any]
Study = TypeVar("Study", Audit, Comparison)


class Statistics(Struct, frozen=True, kw_only=True):
    """statistics.json. Each segment has its own "columns"."""

    columns: dict[str, Any]
    segments: dict[str, Any] = {}


@dataclass(frozen=True, kw_only=True)
class Records:
    """All that a published copy shows."""

    spec: Spec
    check: Verification
    stated: Statement | None
    ledger_head: str
    setting: Literal["simulated", "deployed", "published"]
    private_quality: Mapping[str, Any] | None = None
    statistics: Statistics | None = None
    refuted: bool = False  # By the audit's canaries.
    belied: bool = False  # By aborts, so that only the ε for known cohorts is left.
    rounds_colluders_down: bool = False  # As runs of format 1 did.

    @property
    def failed(self) -> bool:
        return self.check.status == "failed"

    @property
    def privacy(self) -> Statement | None:
        """The statement, unless the records or the audit contradict it."""
        return None if self.failed or self.refuted else self.stated

    @property
    def result(self) -> str:
        """What the run gives, as the subject of a verb in the singular."""
        return "the table of statistics" if self.spec.task_is_statistics else "the model"

    @property
    def hiding(self) -> Hiding | None:
        """From the spec, since the ledger vouches for that. None unless the masks were on."""
        terms = Hiding.of(self.spec, self.rounds_colluders_down)
        return terms if terms and terms.masks and not self.failed else None

    @property
    def has_derived_encoding(self) -> bool:
        return bool(self.spec.data.encoding and self.spec.data.encoding.is_derived)

    def epsilon(self, cohorts_known: bool = False) -> float:
        """The one that can be relied on."""
        privacy = self.privacy
        assert privacy
        needs_secrecy = privacy.amplified or privacy.inherits_amplification
        weaker = needs_secrecy and (cohorts_known or self.belied)
        return privacy.epsilon_cohort_known if weaker else privacy.epsilon


@dataclass(frozen=True, kw_only=True)
class Evidence(Records):
    """All that the operator's folder shows."""

    folder: RunFolder
    summary: Summary
    log: Sequence[Line]
    audit: Audit | None
    comparison: Comparison | None
    set_aside: Mapping[str, str]  # Why a file is not used.

    @property
    def population(self) -> Mapping[str, Any]:
        """Empty for a real run, and for one that an early release stored."""
        return self.summary.population or {}

    @property
    def quality(self) -> Mapping[str, Any]:
        return self.summary.quality or {}

    @property
    def metric(self) -> str:
        if measured := self.quality or self.summary.client_quality:
            return headline_of(measured)
        return "accuracy" if self.spec.data.task == "classification" else "mae"

    @property
    def clip_rate(self) -> float | None:
        """None where nothing is clipped, or noise or masks keep the norms from the log."""
        if self.population:
            return self.population["clip_rate"]  # type: ignore[no-any-return]
        spec, included = self.spec, sum(line["included"] or 0 for line in self.log)
        hidden = self.setting == "deployed" and (spec.privacy or spec.secure_aggregation)
        noised = self.stated and self.stated.trust == "local"
        if hidden or noised or not (spec.aggregation.clip and included):
            return None
        return float(sum(line["clipped"] for line in self.log) / included)

    @property
    def round_seconds(self) -> list[float]:
        """Measured in a real run, and modelled in a simulation that has devices."""
        name = "seconds" if self.setting == "deployed" else "round_seconds"
        return [line[name] for line in self.log if line.get(name) is not None]


def _rounds_down(stored: Hiding | None) -> bool:
    return stored is None or stored.rounds_down


def read_statistics(folder: RunFolder) -> Statistics | None:
    return read_record(folder.statistics, Statistics) if folder.statistics.exists() else None


def read_copy(folder: RunFolder, check: Verification) -> Records:
    published = read_published(folder.published)
    hiding = published.privacy.secure_aggregation if published.privacy else None
    return Records(
        spec=read_stored_spec(folder.spec),
        check=check,
        stated=published.privacy,
        ledger_head=published.ledger_head,
        setting="published",
        private_quality=published.private_quality,
        statistics=read_statistics(folder),
        rounds_colluders_down=_rounds_down(hiding),
    )


def read_evidence(folder: RunFolder, check: Verification) -> Evidence:
    summary, spec = read_summary(folder.summary), read_stored_spec(folder.spec)
    own_hash = spec_hash(folder.spec.read_bytes())
    set_aside: dict[str, str] = {}
    refutations: list[bool] = []

    def study(name: str, path: Path, kind: type[Study]) -> Study | None:
        try:
            record = read_record(path, kind) if path.exists() else None
        except RunError as error:
            set_aside[name] = str(error)
            return None
        # Whatever spec it names: a resume changes the spec's hash, and mends nothing.
        refutations.append(isinstance(record, Audit) and record.refutes_claim)
        if record and record.spec_hash != own_hash:
            set_aside[name] = f"{path.name} was not made for this spec, and is left out."
            if refutations[-1]:
                set_aside[name] += " It refuted the ε of the spec that it was made for."
            return None
        return record

    audit = study("audit", AuditFiles(folder.path).record, Audit)
    return Evidence(
        spec=spec,
        check=check,
        stated=summary.privacy,
        ledger_head=summary.ledger_head,
        setting="simulated" if summary.deployment is None else "deployed",
        private_quality=summary.private_quality,
        statistics=read_statistics(folder),
        refuted=any(refutations),
        belied=ABORTED in check.caveats,
        rounds_colluders_down=_rounds_down(summary.secure_aggregation),
        folder=folder,
        summary=summary,
        log=read_round_log(folder.rounds),
        audit=audit,
        comparison=study("comparison", comparison_file(folder.path), Comparison),
        set_aside=set_aside,
    )
