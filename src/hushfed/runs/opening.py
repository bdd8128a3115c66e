"""Starts a run in a folder, or takes up the one that is there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hushfed.errors import DataError, InputError, RunError, SpecError
from hushfed.privacy.claim import Claim
from hushfed.runs.checkpoint import Position, read_checkpoint
from hushfed.runs.folder import RunFolder, digest, write_atomically
from hushfed.runs.ledger import Chain, Ledger, Opened, Planned
from hushfed.runs.lineage import Start
from hushfed.runs.model_file import ModelRecord, read_model_record
from hushfed.runs.reservation import account_of, population_of
from hushfed.runs.stored_plans import plans_of_format_1
from hushfed.runs.stored_spec import read_stored_spec, spec_hash
from hushfed.runs.summary import Summary, read_summary
from hushfed.spec.loading import as_raw, dump_spec
from hushfed.spec.schema import CODE_KEYS, Spec
from hushfed.spec.sections.keys import is_live

# Files are compared by their content, so they may move.
MAY_CHANGE = ("training.rounds", "run.", "deployment.", "data.path", "data.test_path")


@dataclass(frozen=True, kw_only=True)
class Opening:
    spec: Spec
    claim: Claim | None
    code: Mapping[str, bytes]
    start: Start | None
    clients: int  # As counted in the data.


def refuse_overwrite(folder: RunFolder, resume: bool) -> None:
    if folder.is_published:
        raise InputError(
            f"{folder.path} holds a published copy, which cannot be resumed. "
            "Choose another --out; to go on from its model, name it as model.init."
        )
    if folder.ledger.exists() and not resume:
        raise InputError(
            f"{folder.path} already holds a run. "
            "Continue it with --resume, or choose another --out."
        )
    if not folder.ledger.exists() and (present := folder.present()):
        raise InputError(
            f"{folder.path} has a {present[0].name} and no {folder.ledger.name}, so there is no "
            "run to resume and a file to lose. Choose another --out, or restore the ledger."
        )


@contextmanager
def open_run(folder: RunFolder, opening: Opening, resume: bool) -> Iterator[Ledger]:
    """The run's ledger, locked. A resumed run keeps the claim that it began with."""
    refuse_overwrite(folder, resume)
    was_there, written = folder.path.exists(), []
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder.path}: {error.strerror}. Change --out.") from None
    ledger = Ledger(folder.ledger)
    is_new = not ledger.chain.entries
    try:
        with closing(ledger):
            _require_whole_ledger(folder, ledger.chain)
            if not is_new:
                refuse_overwrite(folder, resume)
                _require_same_run(folder, ledger.chain, opening)
                _enter_earlier_plans(folder, ledger, opening.spec)
            written = _enter(folder, ledger, opening)
            yield ledger
    except SpecError:
        # Another run took the last of the budget, or set its adjacency, since this one looked.
        if is_new and not ledger.chain.all_charges:
            _take_back(folder, written, was_there)
        raise


def _enter(folder: RunFolder, ledger: Ledger, opening: Opening) -> list[Path]:
    chain, text, start = ledger.chain, dump_spec(opening.spec).encode(), opening.start
    opened = Opened(
        format=chain.opened.format if chain.entries else 2,
        spec_hash=spec_hash(text),
        code_hashes={role: digest(source) for role, source in opening.code.items()},
        claim=chain.opened.claim if chain.entries else opening.claim,
        rehearsal=opening.spec.seed is not None,
        parent=chain.opened.parent if chain.entries else start.parent if start else None,
    )
    # The entry comes first, so that any spec.toml in the folder is one that the ledger knows.
    if not chain.entries or chain.opened != opened:
        ledger.append(opened)
    files = {folder.spec: text} | {folder.code(role): code for role, code in opening.code.items()}
    files |= {folder.init: start.model} if start else {}
    for path, content in files.items():
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
    return list(files)


def _enter_earlier_plans(folder: RunFolder, ledger: Ledger, spec: Spec) -> None:
    """Format 1 entered none, and they are lost once spec.toml is written anew."""
    chain = ledger.chain
    if chain.opened.format != 1 or not chain.charges or chain.plans:
        return
    population = population_of(spec)
    reserved = (
        [s.charges for s in population.history if s.token in chain.tokens] if population else []
    )
    for plan in plans_of_format_1(chain, read_stored_spec(folder.spec), folder):
        allowed = min(plan.charges, max(reserved, default=plan.charges))
        ledger.append(Planned(rounds=plan.rounds, charges=allowed))


def _take_back(folder: RunFolder, written: list[Path], keep_folder: bool) -> None:
    for file in (*written, folder.ledger):
        file.unlink()
    for made in (folder.code("factory").parent, *([] if keep_folder else [folder.path])):
        with suppress(OSError):
            made.rmdir()


def _require_whole_ledger(folder: RunFolder, chain: Chain) -> None:
    """A chain shows a cut-off tail only against a head that was kept elsewhere."""
    readers: dict[Path, Callable[[Path], Position | Summary | ModelRecord]] = {
        **dict.fromkeys(folder.checkpoints, lambda path: read_checkpoint(path)[0]),
        folder.summary: read_summary,
        folder.model: read_model_record,
    }
    for path, read in readers.items():
        if path.exists() and read(path).ledger_head not in chain.hashes:
            raise RunError(
                f"The ledger lacks rows that {path.name} has seen: its tail was cut off, or it is "
                "another run's. Resuming would lower the spend. Restore the ledger."
            )


def _require_same_run(folder: RunFolder, chain: Chain, opening: Opening) -> None:
    _require_same_spec(folder, chain, opening)
    _require_same_sampling(folder, chain.opened.claim, opening.claim)
    begun, start = chain.opened.parent, opening.start
    if (begun and begun.ledger_head) != (start and start.parent.ledger_head):
        raise SpecError(
            f"The run in {opening.spec.model.init} is no longer the one that {folder.path} began "
            f"from, and {folder.init.name} is missing. Restore either, or choose another --out."
        )
    if population := population_of(opening.spec):
        account_of(population, chain)


def _require_same_spec(folder: RunFolder, chain: Chain, opening: Opening) -> None:
    spec = opening.spec
    if not folder.spec.exists():
        same = chain.opened.spec_hash == spec_hash(dump_spec(spec).encode())
        if same and len(chain.entries) == 1:
            return
        raise RunError(f"{folder.spec} is missing. Restore it, or choose another --out.")
    stored = spec_hash(folder.spec.read_bytes())
    if all(stored != e.spec_hash for e in chain.entries if isinstance(e, Opened)):
        raise RunError(f"{folder.spec} was edited. Restore it, and make changes with --set.")
    # Through the schema, so that a key which a later release adds has its default on both sides.
    before, now = _settings(as_raw(read_stored_spec(folder.spec))), _settings(as_raw(spec))
    # Declaring public what the run took from the data changes nothing that it did.
    declared = {
        "data.encoding.source": "public",
        "population.size": opening.clients,
        "tuned_on_data": True,
    }
    undeclared = {"data.encoding.source": "data", "population.size": None, "tuned_on_data": False}
    for settings in (before, now):
        settings.setdefault("population.dropout", 0.0)
    for key, value in declared.items():
        if before.get(key) == undeclared[key] and now.get(key) == value:
            before[key] = value
    if before.get("population.size") is None and now.get("population.size") is not None:
        raise SpecError(
            f"The run in {folder.path} counted {opening.clients} units in its data, so it cannot "
            f"be declared to have {now['population.size']}. Set population.size to "
            f"{opening.clients}, or train again with another --out."
        )
    changes = [
        f"{key} was {before.get(key, 'unset')}, and is now {now.get(key, 'unset')}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    ]
    changes += [
        f"the {role}'s source differs"
        for role, source in opening.code.items()
        if chain.opened.code_hashes.get(role) not in (None, digest(source))
    ]
    if changes:
        raise SpecError(
            f"This is not the run in {folder.path}: {'; '.join(changes[:5])}. Only paths, "
            "training.rounds, [run] and [deployment] may change on --resume. Undo the rest, or "
            "choose another --out."
        )


def _require_same_sampling(folder: RunFolder, begun: Claim | None, now: Claim | None) -> None:
    """The same spec gives another rate where it counts its population in other data."""
    if begun and now and now.event.rate != begun.event.rate:
        raise DataError(
            f"The run in {folder.path} began with another number of clients, and its ε rests on "
            "that. Give the data that it began with, or choose another --out."
        )


def _without_file(reference: str) -> str:
    """A file is compared by its content. Of a hook from Python, only the name is known."""
    file, _, name = reference.rpartition(":")
    return f"file.py:{name}" if file and not is_live(reference) else reference


def _settings(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict):
            settings |= _settings(value, f"{key}.")
        elif tuple(key.split(".")) in CODE_KEYS.values():
            settings[key] = _without_file(value)
        elif key == "model.metrics":
            settings[key] = list(map(_without_file, value))
        elif key in ("model.init", "privacy.ledger"):
            settings[key] = "set"
        elif not key.startswith(MAY_CHANGE):
            settings[key] = list(value) if isinstance(value, tuple) else value
    return settings
