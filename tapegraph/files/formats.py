"""Tells what a file is from its first bytes, so that no reader depends on an extension."""

from enum import Enum
from typing import BinaryIO

_START_BYTES = 64


class Format(Enum):
    """Each value says what the file is and what to do with it, for when it is given in the wrong place."""

    EMPTY = "it is empty"
    TAPE = "it is a tape"
    NPY = "it is a NumPy array, which goes with -i or --data"
    ZIP = "it is a zip file, such as a NumPy archive or a PyTorch checkpoint"
    SAFETENSORS = "it is a safetensors file, which holds arrays and no program"
    PHOTOGRAPH = "it is a photograph"
    PARQUET = "it is a Parquet table, which goes with -i or --data, and without a name"
    ONNX = "it looks like an ONNX model; convert it with `tapegraph import MODEL.onnx -o FILE`"
    PICKLE = "it is a pickle, which could run code; save its arrays as .npz or .safetensors"
    LFS_POINTER = "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    WEB_PAGE = "it is a web page; download the raw file instead"
    GZIP = "it is compressed with gzip; unpack it first"
    JSON = "it looks like JSON text"


_SIGNATURES = {
    Format.TAPE: (b"\xa9tapegraph",),
    Format.NPY: (b"\x93NUMPY",),
    Format.ZIP: (b"PK\x03\x04", b"PK\x05\x06"),
    Format.PHOTOGRAPH: (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"RIFF"),
    Format.PARQUET: (b"PAR1\x15",),
    Format.PICKLE: (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
    Format.LFS_POINTER: (b"version https://git-lfs",),
    Format.WEB_PAGE: (b"<!DOCTYPE html", b"<!doctype html", b"<html"),
    Format.GZIP: (b"\x1f\x8b",),
}


def _start(file: BinaryIO) -> bytes:
    file.seek(0)
    start = file.read(_START_BYTES)
    file.seek(0)
    return start


def identify(file: BinaryIO) -> Format | None:
    """Leaves the file at its start."""
    start = _start(file)
    if not start:
        return Format.EMPTY
    # First, because it begins with a length, whose low bytes can equal any short signature.
    if start[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    for kind, signatures in _SIGNATURES.items():
        if start.lstrip(b" \r\n").startswith(signatures) if kind is Format.WEB_PAGE else start.startswith(signatures):
            return kind
    # Byte order marks and the zeros of UTF-16 may come before the brace.
    if start.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
        return Format.JSON
    # ONNX has no signature, but writers put its small IR version first, and then a field that has a length.
    if len(start) > 2 and start[0] == 0x08 and start[1] < 0x20 and start[2] in b"\x12\x1a\x22\x28\x32\x3a":
        return Format.ONNX
    return None


def describe(file: BinaryIO) -> str:
    """What a file is, for the message that refuses it."""
    kind = identify(file)
    return f"it begins with {_start(file)[:10]!r}" if kind is None else kind.value
