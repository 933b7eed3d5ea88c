"""Arrays from .npy, .npz and .safetensors files. Nothing is ever unpickled."""

import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
import safetensors

from tapegraph.files.atomic import PathLike, reading, replacing
from tapegraph.files.formats import Format, describe, identify
from tapegraph.opcodes.buffer import MAX_STRING_BYTES
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import FormatError

# What NumPy, zipfile and safetensors raise for a damaged file. An encrypted member is a RuntimeError.
_DAMAGE = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)
_SAFETENSORS_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)
}


class Archive(Mapping[str, Array]):
    """Reads an array when it is asked for, so that one which nothing uses cannot spoil the file."""

    def __init__(self, path: PathLike, names: Collection[str], read: Callable[[str], Array]) -> None:
        self._path, self._names, self._read = path, dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise KeyError(name)
        with _explaining(self._path, repr(name)):
            return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextmanager
def open_arrays(path: PathLike) -> Iterator[Array | Archive]:
    """The one array of a .npy file, mapped so that it may be larger than memory, or an archive's arrays by name."""
    content: Array | Archive
    with reading(path) as file:
        with _explaining(path, "it"):
            match identify(file):
                case Format.NPY:
                    content = _map_npy(path)
                case Format.ZIP:
                    content = _open_npz(path, file)
                case Format.SAFETENSORS:
                    content = _open_safetensors(path, file)
                case _:
                    raise FormatError(f"not a .npy, .npz or .safetensors file: {describe(file)}")
        yield content


def read_arrays(path: PathLike) -> Array | dict[str, Array]:
    with open_arrays(path) as content:
        return dict(content) if isinstance(content, Archive) else content


def read_archive(path: PathLike) -> dict[str, Array]:
    """The arrays of a .npz or .safetensors file. bfloat16 is widened to float32."""
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        raise FormatError(f"{os.fspath(path)}: a .npy file has no names in it; use .npz or .safetensors")
    return arrays


def write_npz(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Unlike ``np.savez`` it takes any name, ``file`` included, and replaces the file whole or not at all."""
    for name in arrays:
        # Whoever unzips the archive would get a file outside their folder.
        if ".." in name.replace("\\", "/").split("/")[:-1] or len(f"{name}.npy".encode()) > MAX_STRING_BYTES:
            raise FormatError(
                f"{name[:80]!r} cannot be a name in a .npz file: it is too long, or has the path part '..'"
            )
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextmanager
def _explaining(path: PathLike, subject: str) -> Iterator[None]:
    """Turns the libraries' errors into ours. ``subject`` names the array that is being read."""
    try:
        yield
    except FormatError as error:
        problem = str(error)
    except MemoryError as error:
        problem = f"{subject} claims more than fits in memory: {error}"
    except _DAMAGE as error:
        problem = f"the file is damaged or cut short: {error}"
        if "object" in str(error).lower() and isinstance(error, ValueError):
            problem = (
                f"{subject} holds an array of Python objects, and loading those could run code; "
                "save numbers in rows of equal length, such as np.stack(rows).astype('float32')"
            )
    else:
        return
    raise FormatError(f"{os.fspath(path)}: {problem}")


def _map_npy(path: PathLike) -> Array:
    try:
        return np.asarray(np.lib.format.open_memmap(os.fspath(path), mode="r"))
    except OSError as error:
        # Windows answers a mapping that is longer than its file with ERROR_NOT_ENOUGH_MEMORY.
        if getattr(error, "winerror", None) == 8:
            raise EOFError("the array is longer than the file") from None
        raise


def _open_npz(path: PathLike, file: BinaryIO) -> Archive:
    members = np.load(file, allow_pickle=False)
    if any(name.rpartition("/")[2] == "data.pkl" for name in members.zip.namelist()):
        raise FormatError("it is a PyTorch pickle, which could run code; save its tensors as .safetensors")

    def read(name: str) -> Array:
        if not isinstance(array := members[name], np.ndarray):
            raise FormatError(f"it is a zip file, but its member {name!r} is not a NumPy array")
        return array

    return Archive(path, members.files, read)


def _open_safetensors(path: PathLike, file: BinaryIO) -> Archive:
    tensors = dict(safetensors.deserialize(file.read()))  # type: ignore[no-untyped-call]

    def read(name: str) -> Array:
        tensor = tensors[name]
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise FormatError(f"{name!r} has the type {tensor['dtype']}, which tapegraph cannot read")
        array = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]])
        if tensor["dtype"] == "BF16":  # It is the upper half of a float32.
            array = (array.astype(np.uint32) << 16).view(np.float32)
        return array.reshape(tensor["shape"])

    return Archive(path, sorted(tensors), read)
