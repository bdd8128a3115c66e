"""Copies what the guarantee covers out of a run, and nothing else."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from hushfed.errors import InputError, RunError
from hushfed.privacy.statement import state
from hushfed.runs.caveats import caveats
from hushfed.runs.folder import RunFolder, write_atomically
from hushfed.runs.ledger import write_chain
from hushfed.runs.stored_spec import without_paths
from hushfed.runs.summary import Published, read_published, read_summary, write_published
from hushfed.runs.verification import VerifiedRun, read_verified, verify
from hushfed.spec.privacy_rules import delta_exposes_a_unit


@contextmanager
def published_copy(folder: RunFolder, out: Path) -> Iterator[RunFolder]:
    """A draft to add the report to. It becomes `out` whole when the block ends, or not at all."""
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} is not an empty folder, and what it holds would go out with the copy. "
            "Choose another --out."
        )
    run = read_verified(folder)
    if refusals := list(_refusals(run)):
        raise InputError("\n".join(refusals))
    target = out.resolve()
    draft = RunFolder(target.with_name(f".{secrets.token_hex(8)}.partial"))
    try:
        draft.path.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot make {out}: {error.strerror}. Choose another --out.") from None
    try:
        _fill(draft, run)
        if problems := verify(draft.path).problems:
            raise RunError(f"The copy does not verify, so none was made. {problems[0]}")
        yield draft
        draft.path.replace(target)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _refusals(run: VerifiedRun) -> Iterator[str]:
    folder, spec, opened = run.folder, run.spec, run.chain.opened
    if opened.claim is None:
        yield "The run has no [privacy], so no guarantee covers its model. Train it with one."
        return
    if opened.rehearsal:
        yield (
            "The run is a rehearsal: its seed gives the noise away. "
            "Remove seed, and train it again."
        )
        return
    resume = f"`hushfed simulate {folder.spec} --out {folder.path} --resume"
    summary = None if folder.is_published else read_summary(folder.summary)
    if summary and summary.stopped == "interrupted":
        way = "the `hushfed serve` command that began it" if summary.deployment else f"{resume}`"
        yield f"The run was interrupted. Finish it with {way}."
    yield from (caveat.text for caveat in caveats(run.chain, spec, folder) if caveat.grave)
    counted, inner = summary.clients if summary else None, opened.claim.is_within_clients
    units = (counted.inner_units if inner else counted.training) if counted else None
    if delta_exposes_a_unit(spec, units):
        yield (
            f"δ = {opened.claim.delta:g} is at least 1 / the number of units, which would allow "
            "one of them to be exposed in full. Lower privacy.delta, and train again."
        )
    if spec.data.encoding and spec.data.encoding.is_derived:
        yield (
            "[data.encoding] came from the data, and a range or a category can be one person's. "
            f"Review it in {folder.spec}. If it may be known, declare that, at no cost, with "
            f"{resume} --set data.encoding.source=public`."
        )
    if spec.population.size is None:
        yield (
            "The population's size was counted in the data, and the ledger's rate or the model's "
            "divisor gives it away. If it may be known, declare that, at no cost, with "
            f"{resume} --set population.size=N`, where N is clients.training in summary.json."
        )
    if opened.parent and opened.parent.counted_population:
        yield (
            "A run that this model descends from counted its population's size in the data, and "
            "its rate is in this ledger. State population.size there, then train from it again."
        )


def _fill(copy: RunFolder, run: VerifiedRun) -> None:
    chain, source = run.chain, run.folder
    claim, sealed = chain.claim, chain.sealed
    assert claim and sealed
    write_chain(copy.ledger, chain)
    write_atomically(copy.spec, without_paths(run.files[source.spec]))
    write_atomically(copy.model, run.files[source.model])
    if sealed.statistics_hash:
        write_atomically(copy.statistics, run.files[source.statistics])
    for role in chain.opened.code_hashes:
        copy.code(role).parent.mkdir(exist_ok=True)
        write_atomically(copy.code(role), run.files[source.code(role)])
    # From the ledger alone, never the summary, which counts a client's real participations.
    privacy = replace(state(claim, chain.priced, False, None), epsilon=sealed.epsilon)
    uncovered = tuple(caveat.text for caveat in caveats(chain, run.spec, source))
    scored = (
        read_published(source.published) if source.is_published else read_summary(source.summary)
    )
    published = Published(
        private_quality=scored.private_quality,
        rounds=sealed.rounds,
        privacy=privacy,
        caveats=uncovered,
        ledger_head=chain.head,
    )
    write_published(copy.published, published)
