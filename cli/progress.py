"""The progress bar of an epoch, or of a run in batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from tapegraph.cli.output import despite_hangup


@contextmanager
def progress_bar(title: str, total: int, hidden: bool = False) -> Iterator[Callable[..., None]]:
    """Gives a function of the count that is done, and of any remark. Only a terminal shows it, and no log file."""
    console = Console(stderr=True)
    columns = (title, bars.BarColumn(), bars.MofNCompleteColumn(), "{task.fields[remark]}")
    display = bars.Progress(
        *columns,
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=hidden or not console.is_terminal,
    )
    task = display.add_task(title, total=total, remark="", visible=False)
    try:
        with despite_hangup():
            display.start()
        yield lambda done, remark="": display.update(task, completed=done, remark=remark, visible=True)
    finally:
        with despite_hangup():
            display.stop()
