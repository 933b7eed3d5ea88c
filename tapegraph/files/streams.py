"""Outputs that cannot be replaced as a file is: descriptors, pipes and devices."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_STANDARD = {0: "standard input", 1: "standard output", 2: "standard error"}
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>[0-9]+)(?:/task/[0-9]+)?)/fd/(?P<number>[0-9]+)")
_MOST_LINKS = 40


def stream_name(path: Path) -> str | None:
    """What the path leads to, for a message. None for an ordinary file, a folder, or nothing."""
    if (number := _own_descriptor(path)) is not None:
        return _STANDARD.get(number, f"the open descriptor {number}")
    if _descriptor_link(path) is not None:
        return "a descriptor of another process"
    with suppress(OSError):
        mode = path.stat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return "a pipe" if stat.S_ISFIFO(mode) else "a socket" if stat.S_ISSOCK(mode) else "a device"
    return None


def open_stream(path: Path) -> BinaryIO:
    """For writing after what the stream already holds."""
    number = _own_descriptor(path)
    # Opening the path would give a second position in the file, and the two writers would overwrite each other.
    return path.open("ab") if number is None else open(number, "wb", closefd=False)


def _own_descriptor(path: Path) -> int | None:
    if (link := _descriptor_link(path)) is not None and link["process"] in (None, str(os.getpid())):
        return int(link["number"])
    for number in (1, 2):  # As in `--log run.out >> run.out`.
        with suppress(OSError):
            found = path.stat()
            if stat.S_ISREG(found.st_mode) and os.path.samestat(found, os.fstat(number)):
                return number
    return None


def _descriptor_link(path: Path) -> re.Match[str] | None:
    """Follows one link at a time, because ``realpath`` goes on to the file behind the descriptor."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if (match := _DESCRIPTOR.fullmatch(str(path))) or not os.path.islink(path):
            return match
        path = path.parent / path.readlink()
    return None
