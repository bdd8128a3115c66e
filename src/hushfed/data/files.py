"""Which files a path stands for, and of which kind they are."""

from pathlib import Path

from hushfed.errors import DataError

TEXT, PARQUET, WORKBOOKS = (".csv", ".tsv", ".txt"), (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls")
STATISTICAL = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")
TABLES = (*TEXT, *PARQUET, *WORKBOOKS, *STATISTICAL)
KINDS = "a .csv, .tsv, .xlsx, .parquet or .npz file"
MAX_FILES = 100_000
# How one file is spelled. Other files of the same run may be spelled otherwise.
READING_KEYS = (
    "data.decimal",
    "data.missing",
    "data.charset",
    "data.sheet",
    "data.time_format",
    "data.totals",
    "data.columns",
    "data.marked",
)


def existing(file: str | Path) -> Path:
    if not ((path := Path(file)).is_file() or path.is_dir()):
        problem = "is not a plain file" if path.exists() else "does not exist"
        raise DataError(f"{path} {problem}. Give the path of {KINDS}, or of a folder of them.")
    return path


def is_npz(path: Path) -> bool:
    return (files_in(path)[0][0] if path.is_dir() else path).suffix.lower() == ".npz"


def files_in(folder: Path) -> tuple[list[Path], list[str]]:
    """The data files in order of name, and a note on what else is there."""
    try:
        # A name such as ~$a.xlsx is the lock of a workbook that is open.
        entries = sorted(e for e in folder.iterdir() if not e.name.startswith((".", "~$")))
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    known = (*TABLES, ".npz")
    files = [entry for entry in entries if entry.suffix.lower() in known and entry.is_file()]
    if not files:
        raise DataError(f"The folder {folder} has no data. Put {KINDS} in it for each client.")
    if len(files) > MAX_FILES:
        raise DataError(
            f"{folder} has {len(files):,} files, over the limit of {MAX_FILES:,}. "
            "Join them into Parquet files with a client column."
        )
    if len({file.suffix.lower() == ".npz" for file in files}) > 1:
        raise DataError(f"{folder} has both tables and .npz files. Keep one kind there.")
    others = sorted(set(entries) - set(files))
    more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
    return files, [f"{name_of(folder)}: did not read {e.name!r}{more}." for e in others[:1]]


def name_of(folder: Path) -> str:
    return f"{folder.resolve().name}/"


def client_ids(files: list[Path]) -> list[str]:
    """Of files that each hold one client: the file's name, less its suffix."""
    seen: dict[str, Path] = {}
    for file in files:
        if (twin := seen.setdefault(file.stem, file)) != file:
            raise DataError(
                f"{twin} and {file.name} would both be the client {file.stem!r}. Remove one."
            )
    return list(seen)
