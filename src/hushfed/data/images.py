"""A folder of image files, as CLIENT/CLASS/IMAGE, or as CLASS/IMAGE for one client or for tests."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hushfed.data.clients import Array
from hushfed.data.files import TABLES, name_of
from hushfed.data.lazy import Items, surveyed
from hushfed.errors import DataError, first_line
from hushfed.spec.extras import require_extra
from hushfed.spec.schema import Data

IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
DEFAULT_SHAPE = (3, 32, 32)
MAX_SIDE = 4096
MODES = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class ImageFiles:
    """Each is turned upright, scaled to cover `shape`, and cropped to it about its centre."""

    folder: Path
    files: list[str]  # Within it.
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> tuple[Any, str]:
        from PIL import Image, ImageOps

        file, (channels, height, width) = self.folder / self.files[number], self.shape
        try:
            with Image.open(file) as stored:
                stored.draft(None, (max(height, width),) * 2)  # A large JPEG decodes far faster.
                ImageOps.exif_transpose(stored, in_place=True)
                image: Image.Image = stored
                if image.mode.startswith("I;16"):  # Conversion would cut all above 255 off.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                if image.mode != MODES[channels]:
                    image = image.convert(MODES[channels])
                return ImageOps.fit(image, (width, height)), file.parent.name
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError(
                f"{file} cannot be read as an image ({first_line(error)}). Mend or remove it."
            ) from None


def is_images(path: Path) -> bool:
    """A folder that has tables or arrays is read for those, whatever else it holds."""
    if not path.is_dir() or not os.access(path, os.R_OK):
        return False
    known = (*TABLES, ".npz")
    notes = ("readme.txt", "license.txt")
    if any(e.suffix.lower() in known and e.name.lower() not in notes for e in path.iterdir()):
        return False
    return any(_images_in(path))


def read_images(folder: Path, options: Data, labelled: bool = True) -> dict[str, Any]:
    """The arrays of a source. Without labels, the files may lie at any depth."""
    require_extra("images", "A folder of images", "PIL")
    shape = options.arrays.shape if options.arrays else DEFAULT_SHAPE
    if len(shape) != 3 or shape[0] not in MODES or max(shape) > MAX_SIDE:
        raise DataError(
            f"{name_of(folder)} holds images, and data.arrays.shape is {list(shape)}. "
            f"Give [channels, height, width], with 1 or 3 channels and sides of up to {MAX_SIDE:,}."
        )
    files = list(_images_in(folder))
    depths = {len(Path(file).parts): file for file in files}
    client: Array | None = None
    if labelled and set(depths) not in ({2}, {3}):
        odd = next((file for depth, file in depths.items() if depth not in (2, 3)), depths.get(2))
        raise DataError(
            f"{name_of(folder)} has an image at {odd}. Put each image in CLIENT/CLASS/, or for "
            "one client's own images and for test images in CLASS/."
        )
    if labelled and 3 in depths:
        client = np.array([Path(file).parts[0] for file in files])
    return surveyed(Items(name_of(folder), ImageFiles(folder, files, shape)), client)


def _images_in(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (place := Path(parent)).is_symlink() and place != folder:
            above = place.parents[: len(place.relative_to(folder).parts)]
            if any(map(place.samefile, above)):
                raise DataError(f"{place} is a link to a folder that holds it. Remove the link.")
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(files):
            if name.lower().endswith(IMAGES) and not name.startswith("."):
                yield str(Path(parent, name).relative_to(folder))
