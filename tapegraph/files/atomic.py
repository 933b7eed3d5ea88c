"""Opens files with errors that name them, and replaces them whole or not at all."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tapegraph.files.partials import partial_for
from tapegraph.files.streams import open_stream, stream_name
from tapegraph.opcodes.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]

# Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION, and how long to wait for them to pass.
_IN_USE = (5, 32)
_ATTEMPTS, _PAUSE_SECONDS = 100, 0.1


@contextmanager
def reading(path: PathLike) -> Iterator[BufferedReader]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise FileError(f"cannot read {os.fspath(path)!r}: {error.strerror or error}") from None


def check_writable(path: PathLike) -> None:
    """Fails now as ``replacing`` would after hours of work, and changes nothing."""
    with suppress(_RehearsalError), replacing(path):
        raise _RehearsalError


class _RehearsalError(Exception):
    pass


@contextmanager
def naming_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)!r}: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    """Text may also go to a stream, where it follows what is there. A file is replaced."""
    if stream_name(path) is None:
        with replacing(path) as file:
            file.write(text.encode())
    else:
        with naming_write_errors(path), open_stream(path) as stream:
            stream.write(text.encode())


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the path's place, on disk, once the block ends without an error."""
    target = Path(os.path.realpath(path))  # A symbolic link keeps pointing at the file.
    with naming_write_errors(path):
        if (stream := stream_name(Path(path))) is not None:
            raise OSError(f"it is {stream}, not a regular file that can be replaced whole; name a file of its own")
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        if sys.platform == "win32" and target.exists() and not os.access(target, os.W_OK):
            raise OSError("it is read-only")  # Only the renaming would notice, and check_writable never gets there.
        with partial_for(target) as partial:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            _rename(partial, target)
    with suppress(OSError):  # Not every file system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _rename(partial: Path, target: Path) -> None:
    """Windows refuses while either file is open, as it briefly is in a virus scanner or a process that loads it."""
    for _ in range(_ATTEMPTS):
        try:
            os.replace(partial, target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(_PAUSE_SECONDS)
        else:
            return
    raise OSError("a program holds it open, or access to it is denied")
