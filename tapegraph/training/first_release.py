"""A folder as version 0.1.0 saw it. Only the fingerprints in the runs that it saved need this, so it never changes."""

from pathlib import Path

import numpy as np

from tapegraph.files.atomic import PathLike
from tapegraph.files.photographs import PhotographReader
from tapegraph.files.pixels import MODES, fitted, opened
from tapegraph.opcodes.dtypes import Array
from tapegraph.training.class_folders import in_name_order

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def files_by_suffix(root: Path) -> dict[str, list[Path]]:
    """It went by names, and followed no link to a folder within a class."""

    def files(folder: Path) -> list[Path]:
        found = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
        return in_name_order(path for path in found if not any(part[0] == "." for part in path.relative_to(root).parts))

    folders = in_name_order(root.iterdir())
    return {each.name: files(each) for each in folders if each.is_dir() and each.name[0] != "."}


def read_at_8_bits(reader: PhotographReader, path: PathLike) -> Array:
    """It dropped transparency and the low byte, and clipped other pixel types."""
    with opened(path) as (stored, _):
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = fitted(
            image.convert(MODES[reader.channels]), reader.rows or image.height, reader.columns or image.width
        )
    return reader.normalised(np.atleast_3d(pixels) / 255)
