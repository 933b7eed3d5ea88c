"""Compiled kernels and plans on disk. A cache that is missing, read-only or damaged only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if folder := os.environ.get("TAPEGRAPH_CACHE"):
        return Path(folder)
    import platformdirs  # Only now, so that a checkout runs on a host that lacks it.

    return Path(platformdirs.user_cache_dir("tapegraph"))


@cache
def source_digest(folder: Path) -> str:
    """A hash of a package's sources, so that no edit to them can meet a stale entry."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What ``build`` gave for this key before, or gives now. The key must hold all that it depends on."""
    content = load(key)
    if content is None:
        store(key, content := build())
    return content


def load(key: str, subfolder: str = "") -> bytes | None:
    path = _path(key, subfolder)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    return content if stored[:_DIGEST_BYTES] == _checksum(path, content) else None


def store(key: str, content: bytes, subfolder: str = "") -> None:
    path = _path(key, subfolder)
    with contextlib.suppress(OSError):
        # The cache's files run as machine code, so no one else may write there.
        for folder in (cache_folder(), path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
            Path(temporary, path.name).write_bytes(_checksum(path, content) + content)
            os.replace(Path(temporary, path.name), path)


def trim(subfolder: str, most_bytes: int) -> None:
    """Remove the oldest entries until the rest fit. Other processes may be doing the same."""
    entries = []
    with contextlib.suppress(OSError):
        for path in (cache_folder() / subfolder).glob("[0-9a-f]" * 2 * _DIGEST_BYTES):
            with contextlib.suppress(OSError):
                entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, nbytes, path in sorted(entries, reverse=True):
        if (most_bytes := most_bytes - nbytes) < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _path(key: str, subfolder: str) -> Path:
    return cache_folder() / subfolder / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
