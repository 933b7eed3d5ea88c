"""Keeps Python's cyclic garbage collector out of planning.

Planning makes millions of small objects and no cycles. The collector would go through them again and again, for a
third of the time, and free nothing.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Only a caller that finds the collector running stops and restarts it, so threads need no lock."""
    if not gc.isenabled():
        yield
        return
    _pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _after_fork() -> None:
    """The thread that would have restarted the collector does not exist in the child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
