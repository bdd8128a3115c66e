"""The privacy unit of a spec that states none: the widest that its data names."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from hushfed.data.federation import Federation, GivenArrays
from hushfed.data.files import files_in, is_npz
from hushfed.data.images import is_images
from hushfed.data.npz import read_headers
from hushfed.data.units import OWNERS
from hushfed.spec.schema import Spec


def with_unit(spec: Spec, given: Federation | None = None, format_1: bool = False) -> Spec:
    """In format 1 it was always the client."""
    if spec.privacy is None or spec.privacy.unit is not None:
        return spec
    arrays = () if format_1 else _array_names(spec, given)
    unit = next((owner for owner in OWNERS if owner in arrays), "client")
    return replace(spec, privacy=replace(spec.privacy, unit=unit))


def _array_names(spec: Spec, given: Federation | None) -> Collection[str]:
    if given is not None:
        return given._given.training if isinstance(given._given, GivenArrays) else ()
    if spec.data.path is None or not (path := Path(spec.data.path)).exists():
        return ()
    if is_images(path) or not is_npz(path):
        return ()
    return read_headers(files_in(path)[0][0] if path.is_dir() else path)
