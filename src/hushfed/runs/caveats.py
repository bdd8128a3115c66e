"""What a run's ε does not cover, although its records agree."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors

from hushfed.privacy.aborts import allows_for_aborts
from hushfed.privacy.claim import Claim
from hushfed.privacy.statement import rounded_up
from hushfed.runs.audit_record import Audit, AuditFiles
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.folder import RunFolder, read_record
from hushfed.runs.ledger import Chain
from hushfed.runs.stored_plans import plans_of_format_1
from hushfed.runs.summary import read_published, read_summary
from hushfed.spec.privacy_rules import delta_exposes_a_unit
from hushfed.spec.schema import CODE_KEYS, Spec

ABORTED = (
    "Rounds aborted, and amplification by sampling assumes that they almost never do, so "
    "only the ε for known cohorts holds. State the real population.dropout, or set "
    "privacy.amplification = false, and train again."
)
CHANGED_LENGTH = (
    "The number of rounds was changed during the run. ε is that of the longest plan, and no ε "
    "covers the choice of the round at which the run stopped."
)
REWOUND = (
    "The operator went back to an earlier model during the run. ε includes the rounds that were "
    "discarded, and no ε covers the choice of which to discard."
)
TUNED = "Settings were chosen by exact scores on the private data, and no ε covers that choice."
FROM_PYTHON = (
    "The run's {} came from Python, so its code is not stored here. As for any code, ε assumes "
    "that it holds nothing that was learnt from the clients' data, and passes nothing between them."
)
GIVEN_WEIGHTS = (
    "The model came from the user's own code. ε covers this run's training, not the starting "
    "weights: they must not have been learnt from the clients' data."
)
MADE_UP = (
    "[data.partition] made the clients up, so one person's rows decide which client gets "
    "everyone else's, and ε covers no real person. Name the real clients with data.client."
)
INHERITED = "For a run that this model descends from: "
AGAIN = "An earlier release began this run: train it again."
CUT_SHORT = (
    "The run was cut short, and that choice could rest on exact scores. Its ε is the plan's {}, "
    "and no ε covers the round at which it stopped."
)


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
    plans = chain.plans or (plans_of_format_1(chain, spec, folder) if folder else [])
    if chain.opened.format == 1:
        yield from (Caveat(f"{fault} {AGAIN}") for fault in _format_1(chain, claim, spec, folder))
        # A run that ended below its last spec's length was stopped by a budget, or is interrupted.
        cut = (plan.charges for plan in plans if plan.rounds > spec.training.rounds)
        longest = max([chain.priced, *cut])
        if (planned := claim.epsilon(longest)) > claim.epsilon(chain.priced):
            yield Caveat(f"{CUT_SHORT.format(rounded_up(planned))} {AGAIN}")
    # A rehearsal claims nothing for real persons.
    partition = None if chain.opened.rehearsal else spec.data.partition
    if partition and (partition.scheme, claim.unit) != ("iid", "example"):
        yield Caveat(MADE_UP)
    if folder and operators and _is_refuted(folder):
        yield Caveat(
            "The canaries in audit.json showed a higher ε than the run claims. Look for model "
            "code that keeps data between clients. To rule chance out, audit again with a higher "
            "--effort."
        )
    live = [role for role in CODE_KEYS if role in spec.references.keys() - spec.code.keys()]
    # A copy that format 1 published lists none, and `verify` must not miss any in it.
    listed = not (folder and folder.is_published and chain.opened.format == 1) or _judged(folder)
    own = {
        FROM_PYTHON.format(" and ".join(live)): bool(live),
        CHANGED_LENGTH: listed and len({plan.rounds for plan in plans}) > 1,
        REWOUND: bool(chain.rewinds),
        TUNED: spec.tuned_on_data,
        GIVEN_WEIGHTS: listed
        and not (spec.model.kind or spec.model.init or spec.task_is_statistics),
    }
    yield from (Caveat(text, grave=False) for text, applies in own.items() if applies)
    for text in parent.caveats if parent else ():
        if not own.get(text):
            yield Caveat(INHERITED + text, grave=False)


def inherited_caveats(chain: Chain, spec: Spec, folder: RunFolder) -> tuple[str, ...]:
    """To build on an interrupted run is to choose the round at which it stops."""
    texts = [c.text.removeprefix(INHERITED) for c in caveats(chain, spec, folder) if not c.grave]
    if not folder.is_published and read_summary(folder.summary).stopped == "interrupted":
        texts.append(CHANGED_LENGTH)
    return tuple(dict.fromkeys(texts))


def _judged(folder: RunFolder | None) -> bool:
    """By `publish`, which could see more than the copy holds."""
    return bool(
        folder and folder.is_published and read_published(folder.published).caveats is not None
    )


def _is_refuted(folder: RunFolder) -> bool:
    """Whatever spec the audit names: a resume changes the spec's hash, and mends nothing."""
    path = AuditFiles(folder.path).record
    return path.exists() and read_record(path, Audit).refutes_claim


def _format_1(chain: Chain, claim: Claim, spec: Spec, folder: RunFolder | None) -> Iterator[str]:
    unit = claim.unit
    judged = _judged(folder)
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
