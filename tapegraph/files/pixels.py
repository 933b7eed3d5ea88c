"""The one place where a photograph is decoded. Pillow, from the ``images`` extra, does the work."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from tapegraph.files.atomic import PathLike, reading
from tapegraph.files.distortion import LUMA, Distortion
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import FormatError, InputError, TapeError

if TYPE_CHECKING:
    from PIL.Image import Image, Transpose
    from PIL.ImageFile import ImageFile

MODES = {1: "L", 3: "RGB"}
# Naming the formats keeps Pillow from handing a disguised file to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
# What Pillow's parsers raise for a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, LookupError, ArithmeticError, EOFError, struct.error)
_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION, _SAMPLES_PER_PIXEL, _PLANAR, _SAMPLE_FORMAT = 258, 262, 274, 277, 284, 339
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2
_SAMPLE_KINDS = {1: "uint", 2: "int", 3: "float"}
# For each EXIF orientation, the member of Image.Transpose that undoes it.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = (5, 6, 7, 8)
# Pillow keeps only the high byte of 16-bit colour. Told that the bytes are in the other order, it gives the low one.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
}
_GREY_AND_ALPHA = "LA;16B"
# libtiff unpacks into the machine's byte order, and for these types Pillow still expects the file's.
_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}
_REMEDY = "save it as uint8 or uint16, or as float32 greys from 0 to 1, or give the array in a .npy file"


class UnreadableError(FormatError):
    """A file is no photograph, or a damaged one."""

    def __init__(self, path: PathLike, reason: str) -> None:
        super().__init__(f"{os.fspath(path)}: cannot read the photograph: {reason}")
        self.reason = reason


def read_pixels(
    path: PathLike,
    channels: int,
    rows: int | None,
    columns: int | None,
    *,
    draft: bool = False,
    distortion: Distortion | None = None,
) -> Array:
    """(rows, columns, channels) from 0 to 1: upright, over white, scaled to cover that size and cropped.

    A size that is None follows the photograph: its own, or in proportion if the other is given.
    A ``draft`` decodes all of a JPEG, but at a lower resolution, which is enough to find damage.
    """
    with opened(path) as (image, file):
        from PIL import Image

        if draft and rows and columns:
            image.draft(None, (columns, rows))
        deep = _deep_samples(path, image, file)
        image.load()
        turn = _upright_turn(image)

        def placed(plane: Image.Image) -> Array:
            plane = plane if turn is None else plane.transpose(turn)
            scale = rows / plane.height if rows else columns / plane.width if columns else 1
            height, width = (max(1, round(size * scale)) for size in (plane.height, plane.width))
            return (fitted if distortion is None else distortion.placed)(plane, rows or height, columns or width)

        if deep is None:
            pixels = np.atleast_3d(placed(_over_white(image).convert(MODES[channels])) / 255)
        else:
            deep = deep @ LUMA if deep.shape[2] > channels else deep
            planes = [placed(Image.fromarray(plane)) for plane in np.moveaxis(deep, 2, 0)]
            pixels = np.stack(planes * (channels // len(planes)), 2)
    return pixels if distortion is None else distortion.recoloured(pixels)


def read_mask(path: PathLike) -> Array:
    """(rows, columns), upright: a palette's positions, or else the greys as they are stored."""
    with opened(path) as (image, _):
        image.load()
        turn = _upright_turn(image)
        upright = image if turn is None else image.transpose(turn)
        bands = np.atleast_3d(np.asarray(upright.convert("L") if image.mode == "1" else upright))
    shades = bands[..., :-1] if image.mode.endswith("A") else bands
    if (shades != shades[..., :1]).any() or (shades.dtype.kind == "f" and not (shades == shades.round()).all()):
        raise InputError(
            f"{os.fspath(path)}: a mask must hold class numbers, and this one has colours or fractions; "
            "save it as a PNG with a palette, or with each class's number as its grey"
        )
    return shades[..., 0]


def upright_size(path: PathLike) -> tuple[int, int]:
    """Rows and columns."""
    with opened(path) as (image, _):
        if image.format != "JPEG":  # Pillow turns a TIFF as it loads it, and finds a PNG's EXIF block only then.
            image.load()
        sideways = image.getexif().get(_ORIENTATION, 1) in _SIDEWAYS
        return (image.width, image.height) if sideways else (image.height, image.width)


def _upright_turn(image: Image) -> Transpose | None:
    """ImageOps.exif_transpose would also write the EXIF block anew, which fails if any other tag is malformed."""
    from PIL.Image import Transpose

    turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    return None if turn is None else Transpose[turn]


def require_pillow() -> None:
    try:
        import PIL.Image  # noqa: F401
    except ImportError:
        raise TapeError("reading photographs needs Pillow: pip install 'tapegraph[images]'") from None


@contextmanager
def opened(path: PathLike) -> Iterator[tuple[ImageFile, BinaryIO]]:
    """Pillow decodes lazily, so what it raises anywhere in the block is blamed on the file."""
    require_pillow()
    from PIL import Image, UnidentifiedImageError

    with reading(path) as file:
        try:
            yield Image.open(file, formats=_FORMATS), file
        except UnidentifiedImageError:
            _refuse_tiff_type(path, file)
            raise UnreadableError(path, "it is not JPEG, PNG, BMP, GIF, TIFF or WebP, or is damaged") from None
        except (*_DAMAGE, Image.DecompressionBombError) as error:
            raise UnreadableError(path, str(error)) from None


def fitted(image: Image, rows: int, columns: int) -> Array:
    from PIL import Image, ImageOps

    return np.asarray(ImageOps.fit(image, (columns, rows), Image.Resampling.BILINEAR))


def _over_white(image: Image) -> Image:
    from PIL import Image

    if image.mode in ("La", "LAB"):  # Pillow converts these to few other modes.
        image = image.convert("LA" if image.mode == "La" else "RGB")
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _deep_samples(path: PathLike, image: ImageFile, file: BinaryIO) -> Array | None:
    """float32 (rows, columns, 1 or 3) from 0 to 1, over white. None for 8 bits, which Pillow converts rightly."""
    tags: Any = getattr(image, "tag_v2", {})
    kind, bits = _sample_type(tags)
    layout = next((_layout(tile.args) for tile in image.tile), None)
    if layout in _NATIVE_ORDER and image.tile[0].codec_name == "libtiff":
        _set_layout(image, _NATIVE_ORDER[layout])
    if image.mode in ("I", "F") or kind == "int":
        samples = np.asarray(image).view(f"{kind}{bits}") if bits != 16 else np.asarray(image)
        white = _white_of(path, samples, f"{kind}{bits}")
        if white == 255 and tags.get(_PHOTOMETRIC) != _WHITE_IS_ZERO:
            return None
    elif image.mode.startswith("I;16"):
        samples, white = np.asarray(image), 2**bits - 1
    elif layout in _LOW_BYTES:
        low = _decoded_as(file, _LOW_BYTES[layout])
        samples, white = np.asarray(image).astype(np.uint16) << 8 | low, 65535
    elif layout == _GREY_AND_ALPHA:
        samples, white = _decoded_as(file, "RGBA").view(">u2"), 65535
    elif bits == 16 and tags.get(_PLANAR) == _SEPARATE_PLANES and image.tile[0].codec_name == "raw":
        raise InputError(f"{os.fspath(path)}: its uint16 colours lie in separate planes; save it with them interleaved")
    else:
        return None
    samples = np.atleast_3d(samples)
    scaled: Array = samples.astype(np.float32) / white
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts only 8 bits and fewer.
        scaled = 1 - scaled
    if "transparency" in image.info:
        scaled[(samples == image.info["transparency"]).all(2)] = 1
    if scaled.shape[2] in (2, 4):
        scaled = scaled[..., :-1] * scaled[..., -1:] + (1 - scaled[..., -1:])
    return scaled


def _white_of(path: PathLike, samples: Array, pixel_type: str) -> int:
    """A signed or 32-bit type does not say which value is white, so only the two usual ranges are taken."""
    lowest, highest = samples.min(), samples.max()
    if samples.dtype.kind == "f" and 0 <= lowest <= highest <= 1:
        return 1
    if 0 <= lowest <= highest <= 255 and not (samples % 1).any():
        return 255
    raise InputError(
        f"{os.fspath(path)}: its pixels are {pixel_type}, from {lowest:g} to {highest:g}, and nothing says which value "
        f"is white: {_REMEDY}"
    )


def _layout(arguments: Any) -> Any:
    """Pillow's raw mode, which is a decoder's first or only argument."""
    return arguments[0] if isinstance(arguments, tuple) else arguments


def _set_layout(image: ImageFile, layout: str) -> None:
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout) for tile in image.tile
    ]


def _decoded_as(file: BinaryIO, layout: str) -> Array:
    from PIL import Image

    image = Image.open(file, formats=_FORMATS)
    _set_layout(image, layout)
    return np.asarray(image)


def _refuse_tiff_type(path: PathLike, file: BinaryIO) -> None:
    """Pillow takes a whole TIFF of float64, or of signed or float colours, for no picture at all."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with suppress(*_DAMAGE):
        file.seek(0)
        start = file.read(16)
        tags = ImageFileDirectory_v2(start if start[2] == ord("+") else start[:8])  # BigTIFF has the longer header.
        file.seek(tags.next)
        tags.load(file)
        if (pixel_type := "{}{}".format(*_sample_type(tags))) not in ("uint8", "uint16"):
            channels = "grey" if tags.get(_SAMPLES_PER_PIXEL, 1) == 1 else "several channels"
            raise InputError(
                f"{os.fspath(path)}: its pixels are {pixel_type} in {channels}, which cannot be read: {_REMEDY}"
            )


def _sample_type(tags: Any) -> tuple[str, int]:
    """Without tags, that of a deep PNG."""
    return _SAMPLE_KINDS.get(tags.get(_SAMPLE_FORMAT, (1,))[0], "uint"), tags.get(_BITS_PER_SAMPLE, (16,))[0]
