import io
import struct
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageOps

import tapegraph as tg
from tapegraph.files.pixels import read_pixels
from tests.tapegraph.files.pictures import png16, tiff

RAMP = np.arange(16).reshape(4, 4)
DEEP = np.random.default_rng(0).integers(65536, size=(4, 4, 4)).astype(np.uint16)
COLOURS = (DEEP >> 8).astype(np.uint8)
LUMA = [0.299, 0.587, 0.114]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def over_white(values):
    return values[..., :-1] * values[..., -1:] + 1 - values[..., -1:]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, channels=1, size=(4, 4)):
        (tmp_path / "picture").write_bytes(content)
        return read_pixels(tmp_path / "picture", channels, *size)

    return write_and_read


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("L", "RGB", "CMYK")]
    + [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")]
    + [("GIF", "P"), ("BMP", "RGB"), ("WEBP", "RGB"), ("TIFF", "RGB"), ("TIFF", "L"), ("TIFF", "I"), ("TIFF", "F")],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_an_opaque_picture_of_8_bits_has_exactly_pillow_s_values(read, kind, mode, channels):
    picture = Image.fromarray(np.random.default_rng(1).integers(256, size=(40, 61, 3), dtype=np.uint8))
    content = saved((picture.convert("L") if mode == "F" else picture).convert(mode), kind)
    converted = Image.open(io.BytesIO(content)).convert("L" if channels == 1 else "RGB")
    expected = np.atleast_3d(ImageOps.fit(converted, (7, 5), Image.Resampling.BILINEAR)).astype(np.float32) / 255

    np.testing.assert_array_equal(read(content, channels, (5, 7)).astype(np.float32), expected)


DEEP_PICTURES = {
    "dim uint16": (tiff((68 * RAMP).astype("<u2")), 68 * RAMP / 65535),
    "big-endian": (tiff((68 * RAMP).astype(">u2")), 68 * RAMP / 65535),
    "compressed": (tiff((68 * RAMP).astype(">u2"), deflate=True), 68 * RAMP / 65535),
    "white is zero": (tiff((68 * RAMP).astype("<u2"), t262=0), 1 - 68 * RAMP / 65535),
    "12 bits": (tiff(np.tile(np.uint8([0x12, 0x31, 0x23]), (4, 2)), t256=4, t258=12), np.full((4, 4), 0x123 / 4095)),
    "float": (tiff((RAMP / 15).astype("<f4")), RAMP / 15),
    "big-endian float": (tiff((RAMP / 15).astype(">f4")), RAMP / 15),
    "compressed big-endian float": (tiff((RAMP / 16).astype(">f4"), deflate=True), RAMP / 16),
    "compressed big-endian int16": (tiff(RAMP.astype(">i2"), deflate=True), RAMP / 255),
    "compressed big-endian int32": (tiff(RAMP.astype(">i4"), deflate=True), RAMP / 255),
    "float, white is zero": (tiff((RAMP * 17).astype("<f4"), t262=0), 1 - RAMP / 15),
    "turned TIFF": (tiff(DEEP[..., :3], t274=6), np.rot90(DEEP[..., :3], -1) / 65535),
    "colour TIFF": (tiff(DEEP[..., :3]), DEEP[..., :3] / 65535),
    "compressed colour": (tiff(DEEP[..., :3].astype(">u2"), deflate=True), DEEP[..., :3] / 65535),
    "TIFF with alpha": (tiff(DEEP), over_white(DEEP / 65535)),
    "grey PNG": (png16(68 * RAMP), 68 * RAMP / 65535),
    "colour PNG": (png16(DEEP[..., :3]), DEEP[..., :3] / 65535),
    "PNG with alpha": (png16(DEEP), over_white(DEEP / 65535)),
    "grey with alpha": (png16(DEEP[..., :2]), over_white(DEEP[..., :2] / 65535)),
    "a transparent grey": (png16(RAMP, 5), np.where(RAMP == 5, 1, RAMP / 65535)),
    "a transparent colour": (
        png16(DEEP[..., :3], DEEP[1, 1, :3]),
        np.where(RAMP[..., None] == 5, 1, DEEP[..., :3] / 65535),
    ),
}


@pytest.mark.parametrize(("content", "expected"), DEEP_PICTURES.values(), ids=DEEP_PICTURES)
def test_more_than_8_bits_keep_their_precision(read, content, expected):
    colour = np.broadcast_to(np.atleast_3d(expected), (4, 4, 3))

    np.testing.assert_allclose(read(content, 3), colour, atol=3e-7)
    np.testing.assert_allclose(read(content, 1)[..., 0], colour @ LUMA, atol=3e-7)


def test_16_bits_are_resized_as_8_are(read):
    picture = np.random.default_rng(2).integers(256, size=(30, 41, 3), dtype=np.uint8)

    expected = read(saved(Image.fromarray(picture), "PNG"), 3)

    np.testing.assert_allclose(read(png16(picture.astype(np.uint16) * 257), 3), expected, atol=1 / 255)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ((4000 * RAMP).astype("<i4"), "int32, from 0 to 60000"),
        ((2000 * RAMP).astype("<i2"), "int16, from 0 to 30000"),
        ((RAMP - 8).astype(">i2"), "int16, from -8 to 7"),
        ((RAMP - 8).astype("i1"), "int8, from -8 to 7"),
        ((RAMP << 28).astype("<u4"), r"uint32, from 0 to 4.02653e\+09"),
        ((RAMP / 2).astype("<f4"), "float32, from 0 to 7.5"),
        ((RAMP / 15 - 0.5).astype("<f4"), "float32, from -0.5 to 0.5"),
        (np.where(RAMP, 0.5, np.nan).astype("<f4"), "float32, from nan"),
        (RAMP / 15, "float64 in grey"),
        (np.dstack([RAMP / 15] * 3).astype("<f4"), "float32 in several channels"),
    ],
)
def test_an_unknown_range_is_refused_by_file_and_type(read, samples, message):
    with pytest.raises(tg.InputError, match=f"picture: its pixels are {message}"):
        read(tiff(samples))


def test_16_bit_planes_that_pillow_would_misread_are_refused(read):
    with pytest.raises(tg.InputError, match="separate planes"):
        read(tiff(DEEP[..., :3], t284=2))


@pytest.mark.parametrize("hidden", [0, 128])
@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("TIFF", "RGBA"), ("WEBP", "RGBA"), ("GIF", "P"), ("PNG", "P")]
)
def test_a_black_stroke_on_nothing_shows_on_white(read, kind, mode, hidden):
    stroke = np.eye(4, dtype=np.uint8)
    if mode == "P":
        image, options = Image.fromarray(stroke), {"transparency": 0}
        image.putpalette([hidden] * 3 + [0, 0, 1])
    else:
        image = Image.fromarray(np.dstack([hidden * (1 - stroke)] * (len(mode) - 1) + [255 * stroke]))
        options = {"lossless": True}

    np.testing.assert_array_equal(read(saved(image, kind, **options))[..., 0], 1 - stroke)


def test_partial_transparency_is_blended(read):
    found = read(saved(Image.fromarray(COLOURS), "PNG"), 3)

    np.testing.assert_allclose(found, over_white(COLOURS / 255), atol=0.51 / 255)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_undone_once(read, kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = saved(Image.fromarray(COLOURS[..., :3]), kind, exif=exif)

    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content)))) / 255

    np.testing.assert_array_equal(read(content, 3), expected)


def test_a_malformed_tag_beside_the_orientation_does_no_harm(read):
    entries = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II" + struct.pack("<HIH", 42, 8, 2) + entries + bytes(4)
    image = Image.fromarray(COLOURS[..., 0])

    np.testing.assert_array_equal(read(saved(image, "JPEG", exif=exif)), np.rot90(read(saved(image, "JPEG")), -1))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "deep"])
def test_a_damaged_file_raises_nothing_foreign(read, kind):
    exif = Image.Exif()
    exif[274] = 6
    whole = tiff(DEEP) if kind == "deep" else saved(Image.fromarray(COLOURS[..., :3]), kind, exif=exif)

    with pytest.raises(tg.FormatError, match="picture: cannot read the photograph"):
        read(whole[: len(whole) // 2])
    for at in range(min(len(whole), 260)):
        with suppress(tg.TapeError):
            assert read(whole[:at] + bytes([whole[at] ^ 1 << at % 3]) + whole[at + 1 :]).shape == (4, 4, 1)
