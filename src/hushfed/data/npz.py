"""From an .npz file to its arrays. Large inputs stay on disk."""

import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from hushfed.data import disk
from hushfed.data.disk import Descriptor, DiskRows
from hushfed.data.fields import packed
from hushfed.errors import DataError, first_line

MAX_ROWS = 200_000_000
ROLES = ("x", "y", "client", "segment", "time", "person", "account")
# By role. Each is an `Array`, except that x may be `DiskRows`.
Arrays = dict[str, Any]
Header = tuple[tuple[int, ...], np.dtype[Any]]
UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
LOCAL_HEADER = struct.Struct("<26xHH")  # The lengths of a member's name and extra field.


def read_npz(path: Path) -> tuple[Arrays, Arrays]:
    """The file's training arrays and its test arrays."""
    parts: dict[str, Arrays] = {"train": {}, "test": {}}
    named: dict[str, Arrays] = {"train": {}, "test": {}}  # From "x.name" and "x_test.name".
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            _check_rows(path, archive)
            for member in archive.infolist():
                array, _, key = member.filename.removesuffix(".npy").partition(".")
                role, _, part = array.partition("_")
                if key and role == "x" and (part := part or "train") in named:
                    with archive.open(member) as content:
                        named[part][key] = npy.read_array(content, allow_pickle=False)
                elif not key and role in ROLES and (part := part or "train") in parts:
                    with archive.open(member) as content:
                        large = _on_disk(file, member, content) if role == "x" else None
                        content.seek(0)
                        parts[part][role] = large or npy.read_array(content, allow_pickle=False)
    except UNREADABLE as error:
        raise DataError(
            f"Cannot read {path} ({first_line(error)}). "
            "Save it with numpy.savez, from arrays of numbers or strings, not objects."
        ) from None
    except MemoryError:
        raise DataError(
            f"An array in {path} does not fit in memory. Only x may stay on disk, and only in "
            "C order: save numpy.ascontiguousarray(x)."
        ) from None
    for part, inputs in named.items():
        if inputs and "x" not in parts[part]:
            parts[part]["x"] = packed(inputs, f"{path.name}: x")
    return parts["train"], parts["test"]


def read_headers(path: Path) -> dict[str, Header]:
    """The shape and type of each array, by role. No row is read."""
    headers, named = {}, {}
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                array, _, key = name.removesuffix(".npy").partition(".")
                role, _, part = array.partition("_")
                if role in ROLES and part in ("", "train", "test"):
                    with archive.open(name) as content:
                        shape, _, dtype = _header(content)
                    if not key:
                        headers[role] = shape, dtype
                    elif role == "x":
                        named[key] = key, dtype, shape[1:]
    except UNREADABLE as error:
        raise DataError(f"Cannot read {path} ({first_line(error)}). Save it again.") from None
    return ({"x": ((0,), np.dtype(sorted(named.values())))} if named else {}) | headers


def _check_rows(path: Path, archive: zipfile.ZipFile) -> None:
    """A small archive can unpack to any size, and each row costs memory even where x is on disk."""
    for name in archive.namelist():
        if name.partition(".")[0].partition("_")[0] in ROLES:
            with archive.open(name) as content:
                if (rows := math.prod(_header(content)[0][:1])) > MAX_ROWS:
                    raise DataError(
                        f"{path.name} has {rows:,} rows, over the limit of {MAX_ROWS:,}. "
                        "Give a sample, or load each client with Federation.from_callable."
                    )


def _header(content: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first_version = npy.read_magic(content) == (1, 0)
    return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(content)


def _on_disk(file: IO[bytes], member: zipfile.ZipInfo, content: IO[bytes]) -> DiskRows | None:
    """A large member where it lies, or unpacked into a temporary file if it is compressed."""
    shape, fortran, dtype = _header(content)
    if member.file_size - content.tell() < math.prod(shape) * dtype.itemsize:
        raise EOFError(f"{member.filename} is shorter than its shape says")
    if fortran or dtype.kind not in "biuf" or not disk.is_large(shape, dtype):
        return None
    if member.compress_type == zipfile.ZIP_STORED:
        file.seek(member.header_offset)
        lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
        return DiskRows(Descriptor(file), file.tell() + sum(lengths) + content.tell(), shape, dtype)
    rows = DiskRows.temporary(shape, dtype)
    step = max(1, disk.CHUNK_BYTES // rows.row_bytes)
    for start in range(0, len(rows), step):
        rows.write(start, np.frombuffer(content.read(step * rows.row_bytes), np.uint8))
    return rows
