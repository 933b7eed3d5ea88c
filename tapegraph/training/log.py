"""A CSV file with a row for each epoch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeAlias

from tapegraph.files.atomic import naming_write_errors, reading, replacing
from tapegraph.files.streams import open_stream, stream_name

AddRow: TypeAlias = Callable[[int, Mapping[str, float | None]], None]


@contextmanager
def epoch_log(path: Path, epochs_done: int) -> Iterator[AddRow]:
    """An earlier log stays until the first epoch ends. Then only its rows for ``epochs_done`` are kept.

    A stream, such as standard output, keeps all that it has. It stays open, or a pipe's reader would see its end.
    """
    with naming_write_errors(path):
        stream = None if stream_name(path) is None else open_stream(path)
    started = False

    def add(epoch: int, values: Mapping[str, float | None]) -> None:
        nonlocal started
        lines = [] if started else [",".join(["epoch", *values]).encode()]
        if stream is None and not started:
            with replacing(path) as fresh:
                fresh.writelines(line + b"\n" for line in [lines.pop(), *_rows_up_to(path, epochs_done)])
        started = True
        cells = ["" if value is None else f"{value:.9g}" for value in values.values()]
        lines.append(",".join([str(epoch), *cells]).encode())
        with naming_write_errors(path), nullcontext(stream) if stream else path.open("ab") as file:
            file.writelines(line + b"\n" for line in lines)
            file.flush()

    try:
        yield add
    finally:
        if stream is not None:
            with suppress(OSError):  # Every row was flushed, so its failure has been reported.
                stream.close()


def _rows_up_to(path: Path, last_epoch: int) -> list[bytes]:
    if not (last_epoch and path.exists()):
        return []
    with reading(path) as file:
        rows = [(row.partition(b",")[0], row) for row in file.read().splitlines()]
    return [row for epoch, row in rows if epoch.isdigit() and int(epoch) <= last_epoch]
