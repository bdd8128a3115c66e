"""What a run's ε does not cover, although its records agree."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors

from hushfed.privacy.aborts import allows_for_aborts
from hushfed.privacy.claim import Claim
from hushfed.privacy.statement import rounded_up
from hushfed.runs.audit_record import Audit, AuditFiles
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.folder import RunFolder, digest, read_record
from hushfed.runs.ledger import Chain, Opened
from hushfed.runs.stored_spec import without_paths
from hushfed.runs.summary import read_published, read_summary
from hushfed.spec.privacy_rules import delta_exposes_a_unit
from hushfed.spec.schema import CODE_KEYS, Spec

ABORTED = (
    "Rounds aborted, which the credit for sampling allows for only as a rare accident, so only "
    "the ε for known cohorts holds. State the real population.dropout, or set "
    "privacy.amplification = false, and train again."
)
CHANGED_LENGTH = (
    "The number of rounds was changed during the run. ε is that of the longest plan, and no ε "
    "covers the choice of the round at which the run stopped."
)
TUNED = "Settings were chosen by exact scores on the private data, and no ε covers that choice."
FROM_PYTHON = (
    "The run's {} came from Python, so its code is not stored here. As for any code, ε assumes "
    "that it holds nothing that was learnt from the clients' data, and passes nothing between them."
)
AGAIN = "An earlier release began this run: train it again."
LONGEST_PLAN_SOUGHT = 20_000


class Caveat(NamedTuple):
    text: str
    grave: bool = True  # Nothing may be published or built on such a run.


def caveats(chain: Chain, spec: Spec, folder: RunFolder | None = None) -> Iterator[Caveat]:
    """With the `folder`, also those that its other files show."""
    if (claim := chain.claim) is None:
        return
    parent, operators = chain.opened.parent, folder and not folder.is_published
    summary = read_summary(folder.summary) if folder and operators else None
    # Format 1 entered no abort in the ledger.
    if chain.aborted or (summary and summary.aborts_belie_the_claim):
        yield Caveat(ABORTED)
    if chain.opened.format == 1:
        yield from (Caveat(f"{fault} {AGAIN}") for fault in _format_1(chain, claim, spec, folder))
    if folder and operators and _is_refuted(folder):
        yield Caveat(
            "The canaries in audit.json showed a higher ε than the run claims. Look for model "
            "code that keeps data between clients. To rule chance out, audit again with a higher "
            "--effort."
        )
    if live := [role for role in CODE_KEYS if role in spec.references.keys() - spec.code.keys()]:
        yield Caveat(FROM_PYTHON.format(" and ".join(live)), grave=False)
    own = {CHANGED_LENGTH: chain.changed_length, TUNED: spec.tuned_on_data}
    for text, applies in own.items():
        if applies:
            yield Caveat(text, grave=False)
        elif parent and text in parent.caveats:
            yield Caveat(f"For a run that this model descends from: {text}", grave=False)


def inherited_caveats(chain: Chain, spec: Spec) -> tuple[str, ...]:
    texts = [caveat.text for caveat in caveats(chain, spec)]
    return tuple(text for text in (CHANGED_LENGTH, TUNED) if any(t.endswith(text) for t in texts))


def _is_refuted(folder: RunFolder) -> bool:
    """Whatever spec the audit names: a resume changes the spec's hash, and mends nothing."""
    path = AuditFiles(folder.path).record
    return path.exists() and read_record(path, Audit).refutes_claim


def _format_1(chain: Chain, claim: Claim, spec: Spec, folder: RunFolder | None) -> Iterator[str]:
    unit = claim.unit
    # By `publish`, which could see more than the copy holds.
    judged = folder and folder.is_published and read_published(folder.published).caveats is not None
    if not judged and _split_by_position(spec, unit, folder):
        yield (
            f"The holdout went by position, so one {unit} could change which other data trained. "
            f"ε covers only a change to what one {unit} sent, with the split taken as given, and "
            "does not hide that it was in the data."
        )
    if claim.has_rate_from_data:
        yield (
            "ε is for setting one example's gradients to zero, not for adding, removing or "
            "replacing an example, and the batch rate can show the smallest client's row count."
        )
    if claim.inherited:
        yield (
            "ε holds only if this run's rate, noise and length were not chosen after seeing the "
            "starting model, and if that model's own ε held."
        )
    if not allows_for_aborts(claim, spec):
        yield "The allowance for aborts is too low, so only the ε for known cohorts holds."
    if delta_exposes_a_unit(spec):
        yield f"δ is at least 1 / the number of {unit}s, which allows one to be exposed in full."
    if folder and not judged and spec.model.kind is None and _may_hold_frozen_values(folder):
        yield (
            "ε covers the trained weights alone. A frozen weight or buffer that some input "
            "changes, as in an embedding with max_norm, would have been saved without noise."
        )
    if folder and (planned := _longer_plan(chain, claim, spec, folder)):
        yield (
            f"The run was cut short, and that choice could rest on exact scores. Its ε is the "
            f"plan's {rounded_up(planned)}, and no ε covers the round at which it stopped."
        )


def _split_by_position(spec: Spec, unit: str, folder: RunFolder | None) -> bool:
    """Latest rows, windows and a folder's files were split within each client already."""
    data = spec.data
    if not data.holdout:
        return False
    if unit == "example":
        return data.holdout_by == "time"
    if data.holdout_by == "clients":  # A real run held nobody out.
        return not (folder and (folder.path / "coordinator").exists())
    is_folder = data.path not in (None, "withheld") and not Path(data.path or "").suffix
    return data.holdout_by == "rows" and not (data.window or is_folder)


def _may_hold_frozen_values(folder: RunFolder) -> bool:
    """The folder does not say which tensors were frozen, but a checkpoint has the trained ones."""
    if not folder.checkpoint.exists():
        return True
    with safetensors.safe_open(folder.model, framework="numpy") as file:
        saved = sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return bool(saved != read_checkpoint(folder.checkpoint)[1]["server/params"].size)


def _longer_plan(chain: Chain, claim: Claim, spec: Spec, folder: RunFolder) -> float | None:
    """Format 1 kept only the hash of the spec that a run began with."""
    hashes = {entry.spec_hash for entry in chain.entries if isinstance(entry, Opened)}
    if len(hashes) == 1 or claim.filter:
        return None
    spent, budget = claim.epsilon(chain.priced), claim.budget
    if budget and spec.privacy and spec.privacy.noise_multiplier is None:
        return budget if spent < 0.999 * budget else None  # The noise was calibrated to the plan.
    before, after = re.split(
        rb"(?m)^rounds = \d+$", without_paths(folder.spec.read_bytes()), maxsplit=1
    )
    for rounds in range(LONGEST_PLAN_SOUGHT, spec.training.rounds, -1):
        if digest(b"%srounds = %d%s" % (before, rounds, after)) in hashes:
            planned = min(claim.epsilon(rounds), budget or float("inf"))
            return planned if planned > spent else None
    return None
