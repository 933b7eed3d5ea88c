"""Writes the kinds of TIFF and PNG that Pillow reads but cannot write, from their specifications."""

import struct
import zlib

import numpy as np


def tiff(samples, *, deflate=False, **more):
    """One strip, of the array's type and byte order. ``more`` sets tags, as ``t262=0``."""
    samples = np.atleast_3d(samples)
    rows, columns, bands = samples.shape
    order = ">" if samples.dtype.byteorder == ">" else "<"
    strip = zlib.compress(samples.tobytes()) if deflate else samples.tobytes()
    tags = {256: columns, 257: rows, 258: 8 * samples.itemsize, 259: 8 if deflate else 1, 262: 1 if bands == 1 else 2}
    tags |= {273: 8, 277: bands, 278: rows, 279: len(strip), 339: "uif".index(samples.dtype.kind) + 1}
    tags |= ({338: 2} if bands == 4 else {}) | {int(name[1:]): value for name, value in more.items()}
    strip += bytes(len(strip) % 2)
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(tags.items())]
    start = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return start + strip + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def png16(samples, transparent=None):
    """Each row has the filter that subtracts the pixel to the left, so a wrong pixel size would show."""
    samples = np.atleast_3d(samples).astype(">u2")
    rows, columns, bands = samples.shape
    filtered = np.diff(samples.view(np.uint8), axis=1, prepend=np.uint8(0))
    chunks = {b"IHDR": struct.pack(">IIBBBBB", columns, rows, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)}
    if transparent is not None:
        chunks[b"tRNS"] = np.array(transparent, ">u2").tobytes()
    chunks |= {b"IDAT": zlib.compress(b"".join(b"\1" + row.tobytes() for row in filtered)), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
    )
