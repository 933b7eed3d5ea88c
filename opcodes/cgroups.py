"""The CPU and memory quotas that Linux puts on this process, as containers, systemd and job schedulers do.

A quota on a control group (cgroup) also binds all groups below it, so the tightest one on the way up counts.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cpu_quota() -> int | None:
    """In whole cores, and at least one."""
    pairs = _settings("cpu", v2=["cpu.max"], v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((max(1, quota // period) for quota, period in pairs), default=None)


def memory_quota() -> int | None:
    """In bytes."""
    return min((size for (size,) in _settings("memory", v2=["memory.max"], v1=["memory.limit_in_bytes"])), default=None)


def _settings(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a quota. One that sets none says "max" or -1."""
    for files, hierarchy in ((v2, ""), (v1, controller)):
        for folder in _groups(hierarchy):
            words = [word for name in files for word in _read(folder / name).split()]
            if words and all(word.isdecimal() for word in words):
                yield [int(word) for word in words]


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and its ancestors. The one hierarchy of cgroup v2 has the controller ""."""
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", _read(_PROCESS / "cgroup"), re.MULTILINE):
        group = PurePosixPath(path)
        # A group outside the process's cgroup namespace starts with "..", and no mount shows it.
        if controller not in controllers.split(",") or ".." in group.parts:
            continue
        # A mount shows the tree from ``top`` down. In a container that is the container's own group.
        for top, folder in _mounts(controller):
            if group.is_relative_to(top):
                below = group.relative_to(top)
                yield from (folder / each for each in (below, *below.parents))


def _mounts(controller: str) -> Iterator[tuple[str, Path]]:
    """Where the controller's hierarchy is mounted: the group at the top, and its folder."""
    for line in _read(_PROCESS / "mountinfo").split("\n"):
        place, _, file_system = line.partition(" - ")
        fields = file_system.split(" ")
        kind, options = fields[0], fields[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            top, folder = map(_unescaped, place.split(" ")[3:5])
            yield top, Path(folder)


def _unescaped(field: str) -> str:
    """Spaces and backslashes in mountinfo's paths are written in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
