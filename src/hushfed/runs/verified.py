"""A run that verified, read whole, for whatever builds on it."""

from dataclasses import dataclass
from pathlib import Path

from hushfed.errors import RunError
from hushfed.runs.chain import Chain
from hushfed.runs.folder import RunFolder
from hushfed.runs.model_file import ModelRecord, read_model_record
from hushfed.runs.stored_spec import read_stored_spec
from hushfed.runs.verification import verify_with_chain
from hushfed.spec.schema import CODE_KEYS, Spec


@dataclass(frozen=True, kw_only=True)
class VerifiedRun:
    folder: RunFolder
    chain: Chain
    spec: Spec
    model: ModelRecord
    files: dict[Path, bytes]  # Spec, model and code, as they were checked.

    @property
    def counted_population(self) -> bool:
        """Whether this run or an ancestor took its sampling rate or divisor from the data."""
        parent = self.chain.opened.parent
        return self.spec.population.size is None or bool(parent and parent.counted_population)


def read_verified(run: RunFolder) -> VerifiedRun:
    files = _contents(run)
    check, chain = verify_with_chain(run)
    if not check.ok or chain is None:
        raise RunError(f"The run in {run.path} does not verify. {check.problems[0]}")
    spec, model = read_stored_spec(run.spec), read_model_record(run.model)
    if files != _contents(run):
        raise RunError(f"The run in {run.path} changed while it was read. Try again.")
    return VerifiedRun(folder=run, chain=chain, spec=spec, model=model, files=files)


def _contents(run: RunFolder) -> dict[Path, bytes]:
    files = (run.spec, run.model, *map(run.code, CODE_KEYS))
    return {file: file.read_bytes() for file in files if file.is_file()}
