"""The hidden files that saves in progress write to. A lock tells them from those that a kill left behind."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

# Of the target's name, so that a long one leaves room for the rest.
_NAME_CHARACTERS = 40


@contextmanager
def partial_for(target: Path) -> Iterator[Path]:
    """An unused name beside the target, which is removed when the block ends."""
    prefix = f".{target.name[:_NAME_CHARACTERS]}."
    _remove_abandoned(target.parent, prefix)
    partial = target.parent / f"{prefix}{secrets.token_hex(4)}.partial"
    with ExitStack() as stack:
        stack.callback(_remove, partial)
        with suppress(OSError):  # A file system without locks must still take the save.
            stack.enter_context(_locked(partial, wait_seconds=10))
        yield partial


def _remove_abandoned(folder: Path, prefix: str) -> None:
    ours = re.compile(re.escape(prefix) + r"[0-9a-f]{8}\.(partial|lock)")
    with suppress(OSError):
        for partial in {(folder / name).with_suffix(".partial") for name in os.listdir(folder) if ours.fullmatch(name)}:
            with suppress(OSError):  # Above all the lock's timeout: that save is still going on.
                with _locked(partial, wait_seconds=0):
                    partial.unlink(missing_ok=True)
                _remove(partial)


def _locked(partial: Path, wait_seconds: float) -> AbstractContextManager[object]:
    """The lock is a file of its own, because Windows cannot rename a file that is held open."""
    from filelock import FileLock  # It is slow to import, and most commands save nothing.

    if not partial.parent.is_dir():  # FileLock would make the folder.
        raise FileNotFoundError
    return FileLock(partial.with_suffix(".lock"), timeout=wait_seconds)


def _remove(partial: Path) -> None:
    for path in (partial, partial.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()
