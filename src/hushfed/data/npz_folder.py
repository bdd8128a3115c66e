"""Joins a folder's .npz files in memory. A file with no array `client` is one client."""

from pathlib import Path

import numpy as np

from hushfed.data.arrays import check_arrays
from hushfed.data.fields import input_type
from hushfed.data.files import client_ids, files_in
from hushfed.data.npz import Arrays, read_npz
from hushfed.data.rows import in_memory
from hushfed.errors import DataError


def read_arrays(
    path: Path, name_clients: bool = True, same_kind: tuple[str, ...] = ()
) -> tuple[Arrays, Arrays]:
    """The training arrays and the test arrays of an .npz, or of a folder of them."""
    if not path.is_dir():
        return read_npz(path)
    files = files_in(path)[0]
    read = zip(*map(read_npz, files), strict=True)
    training, test = (
        _joined(dict(zip(files, part, strict=True)), name_clients, same_kind) for part in read
    )
    return training, test


def _joined(files: dict[Path, Arrays], name_clients: bool, same_kind: tuple[str, ...]) -> Arrays:
    files = {file: arrays for file, arrays in files.items() if arrays}
    forms = {}
    for (file, arrays), name in zip(files.items(), client_ids(list(files)), strict=True):
        check_arrays(file.name, arrays, needed=("x",))
        if name_clients:
            arrays.setdefault("client", np.full(len(arrays["x"]), name))
        # Joined, bytes would turn into numbers that are no longer scaled.
        form = {role: array.shape[1:] for role, array in arrays.items()}, arrays["x"].dtype == "u1"
        kinds = [input_type(arrays[role].dtype) for role in same_kind if role in arrays]
        forms[file] = form, kinds
        if forms[file] != forms[first := next(iter(forms))]:
            raise DataError(
                f"{file} and {first.name} differ in their arrays' names, shapes or types. "
                "Make them alike."
            )
    roles = next(iter(files.values()), {})
    return {role: np.concatenate([in_memory(a[role]) for a in files.values()]) for role in roles}
