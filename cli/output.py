"""Text for the terminal. Results go to stdout, and all else to stderr."""

import errno
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from tapegraph.opcodes.tape_data import TapeData, listing
from tapegraph.reports.text import printable


def encode_any_name() -> None:
    """Redirected results are UTF-8, as files are. Windows would use a code page, and fail on a name outside it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(result: str) -> None:
    click.echo(printable_lines(result))


def note(message: str) -> None:
    with despite_hangup():
        click.echo(printable_lines(message), err=True)


@contextmanager
def despite_hangup() -> Iterator[None]:
    """For text that is not worth the work in progress. Once the terminal is gone, all further text is dropped."""
    try:
        yield
    except OSError as error:
        gone = [number for number in (1, 2) if stat.S_ISCHR(os.fstat(number).st_mode) and not os.isatty(number)]
        if error.errno != errno.EIO or not gone:
            raise
        with open(os.devnull, "wb") as nowhere:
            for number in gone:
                os.dup2(nowhere.fileno(), number)


def summary(data: TapeData) -> str:
    return f"programs {listing(data.programs)}; persistent tensors: {len(data.tensors):,}"
