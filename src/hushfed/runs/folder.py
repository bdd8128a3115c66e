"""The files of a run, and the one way in which they are written and read."""

import hashlib
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from hushfed.errors import InputError, RunError, first_line
from hushfed.spec.stages import StageName

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def existing(path: str | os.PathLike[str]) -> "RunFolder":
        folder = RunFolder(Path(path))
        if not any(file.exists() for file in (folder.ledger, folder.summary, folder.model)):
            raise InputError(f"{path} holds no run. Give the folder that `simulate --out` wrote.")
        return folder

    @property
    def spec(self) -> Path:
        return self.path / "spec.toml"

    @property
    def ledger(self) -> Path:
        return self.path / "ledger.sqlite"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def rounds(self) -> Path:
        return self.path / "rounds.jsonl"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    def stage_checkpoint(self, name: str) -> Path:
        return self.path / f"checkpoint-{name}.safetensors"

    @property
    def checkpoints(self) -> tuple[Path, ...]:
        return self.checkpoint, *map(self.stage_checkpoint, get_args(StageName))

    @property
    def earlier(self) -> Path:
        return self.path / "earlier"

    @property
    def statistics(self) -> Path:
        return self.path / "statistics.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def init(self) -> Path:
        return self.path / "init.safetensors"

    @property
    def published(self) -> Path:
        return self.path / "published.json"

    @property
    def is_published(self) -> bool:
        return self.published.exists()

    def code(self, role: str) -> Path:
        return self.path / "stored-code" / f"{role}.py"

    def present(self) -> list[Path]:
        files = (self.spec, self.model, self.summary, self.rounds, *self.checkpoints, self.report)
        return [file for file in (*files, self.init, self.statistics) if file.exists()]


def write_atomically(path: Path, content: bytes, secret: bool = False) -> None:
    """After a crash at any moment the file is whole: the old content or the new."""
    draft = path.with_name(f".{path.name}.partial")
    with open(draft, "wb", opener=partial(os.open, mode=0o600 if secret else 0o666)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_output(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def require_known_format(path: Path, found: object, latest: int = FORMAT) -> None:
    if str(found) not in map(str, range(1, latest + 1)):
        raise RunError(
            f"{path.name} has format {found!r}, and this hushfed reads format {latest}. "
            "Upgrade hushfed, or restore the file."
        )


Record = TypeVar("Record", bound=msgspec.Struct)


def write_record(path: Path, record: msgspec.Struct) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def as_json_object(record: object) -> dict[str, Any]:
    """What a command's --json prints, for its Python call to return."""
    return msgspec.json.decode(msgspec.json.encode(record), type=dict[str, Any])


def read_record(path: Path, kind: type[Record]) -> Record:
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        require_known_format(path, fields.get("format"))
        return msgspec.convert(fields, kind)
    except (OSError, RecursionError, msgspec.DecodeError) as error:
        raise RunError(f"{path.name} cannot be read ({first_line(error)}).") from None
