"""How long a run of format 1 set out to be. Its ledger kept only the hashes of its specs."""

import re

from hushfed.privacy.calibration import affordable_rounds
from hushfed.runs.folder import RunFolder, digest
from hushfed.runs.ledger import Chain, Opened, Planned
from hushfed.runs.stored_spec import without_paths
from hushfed.spec.schema import Spec

LONGEST_PLAN_SOUGHT = 20_000
USED_UP = 0.999  # A calibrated plan ends a hair under its budget.


def plans_of_format_1(chain: Chain, spec: Spec, folder: RunFolder) -> list[Planned]:
    """The longest first. They can be found only while spec.toml is as that release wrote it."""
    claim, rounds = chain.opened.claim, spec.training.rounds
    if claim is None or chain.opened.format != 1 or not chain.charges:
        return []
    hashes = {entry.spec_hash for entry in chain.entries if isinstance(entry, Opened)}
    lengths = {rounds, *(_lengths_in(hashes, folder) if len(hashes) > 1 else ())}
    if claim.filter:  # Its whole bound is spent by its first round.
        lengths.add(claim.filter.most_charges)
        return [Planned(rounds=n, charges=0) for n in sorted(lengths, reverse=True)]
    # Where more than the length changed, calibrated noise still tells what it was for.
    calibrated = claim.budget and spec.privacy and spec.privacy.noise_multiplier is None
    if (
        calibrated
        and len(hashes) > 1
        and claim.epsilon(max(lengths)) < USED_UP * (claim.budget or 0)
    ):
        lengths.add(affordable_rounds(claim, LONGEST_PLAN_SOUGHT))
    return [
        Planned(rounds=n, charges=affordable_rounds(claim, n))
        for n in sorted(lengths, reverse=True)
    ]


def _lengths_in(hashes: set[str], folder: RunFolder) -> list[int]:
    text = without_paths(folder.spec.read_bytes())
    before, after = re.split(rb"(?m)^rounds = \d+$", text, maxsplit=1)
    return [
        rounds
        for rounds in range(1, LONGEST_PLAN_SOUGHT + 1)
        if digest(b"%srounds = %d%s" % (before, rounds, after)) in hashes
    ]
