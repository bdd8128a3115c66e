"""The files of a search, and of a comparison."""

from dataclasses import dataclass
from pathlib import Path

from hushfed.errors import InputError
from hushfed.runs.comparison_record import comparison_file
from hushfed.runs.folder import RunFolder


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    def make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {self.path}: {error.strerror}. Change --out.") from None


class CompareFolder(StudyFolder):
    @property
    def table(self) -> Path:
        return self.path / "compare.csv"

    @property
    def page(self) -> Path:
        return self.path / "compare.html"

    @property
    def record(self) -> Path:
        return comparison_file(self.path)

    @property
    def run(self) -> RunFolder | None:
        return run if (run := RunFolder(self.path)).ledger.exists() else None

    def refuse_overwrite(self) -> None:
        """A run's own comparison may be renewed, since the run may have gone on."""
        if self.run and self.run.is_published:
            raise InputError(
                f"{self.path} is a published copy, and a comparison is outside the guarantee. "
                "Choose another --out."
            )
        for file in () if self.run else (self.record, self.table, self.page):
            if file.exists():
                raise InputError(f"{self.path} already has a {file.name}. Choose another --out.")


class SweepFolder(StudyFolder):
    @property
    def journal(self) -> Path:
        return self.path / "trials.sqlite"

    @property
    def scratch(self) -> Path:
        return self.path / ".running-trials"

    @property
    def table(self) -> Path:
        return self.path / "results.csv"

    @property
    def best(self) -> Path:
        return self.path / "best.toml"

    @property
    def record(self) -> Path:
        return self.path / "sweep.json"

    def refuse_overwrite(self, resume: bool) -> None:
        if self.journal.exists():
            if not resume:
                raise InputError(
                    f"{self.path} already holds a search. "
                    "Continue it with --resume, or choose another --out."
                )
            return
        for file in (self.table, self.best, self.record, self.scratch):
            if file.exists():
                raise InputError(
                    f"{self.path} has a {file.name} and no {self.journal.name}, so there is no "
                    "search to resume and a file to lose. Choose another --out."
                )
