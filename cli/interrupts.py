"""Turns Ctrl-C, SIGTERM and a hangup into a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether a signal has come. A second Ctrl-C does not wait."""
    received: list[int] = []

    def request_stop(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Python delivers signals to the main thread only.
    numbers = _stopping_signals() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stopping_signals() -> list[int]:
    """Only POSIX has SIGHUP, which nohup ignores, and only Windows has SIGBREAK."""
    optional = [getattr(signal, name) for name in ("SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    return [signal.SIGINT, signal.SIGTERM, *(each for each in optional if signal.getsignal(each) != signal.SIG_IGN)]
