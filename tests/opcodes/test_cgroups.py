"""Quotas in made-up control group trees, laid out as Linux lays them out."""

import os

import pytest

from tapegraph.opcodes import cgroups, limits
from tapegraph.runtime.devices import usable_cores

MIB = 2**20
# What cgroup v1 gives as the memory quota of a group that has none.
V1_UNLIMITED = 2**63 - 4096


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Takes the lines of /proc/self/cgroup, each mount's top group, folder, type and options, and the groups' files."""
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)

    def make(groups, mounts, files):
        (tmp_path / "cgroup").write_bytes("".join(f"{line}\n" for line in groups).encode())
        lines = ["21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"]
        for top, folder, kind, options in mounts:
            top, place = (str(path).replace("\\", r"\134").replace(" ", r"\040") for path in (top, tmp_path / folder))
            lines.append(f"30 21 0:26 {top} {place} rw,nosuid shared:4 - {kind} {kind} {options}\n")
        (tmp_path / "mountinfo").write_bytes(os.fsencode("".join(lines)))
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    return make


@pytest.fixture(params=["v1", "v2", "v1 beside an idle v2"])
def quotas(request, tree):
    """Takes the process's group, and the (cores, MiB) of each folder under the mount, with None for no quota."""

    def make(group, settings, top="/"):
        files = {}
        for name, (cores, mebibytes) in settings.items():
            time, size = cores and round(cores * 50_000), mebibytes and mebibytes * MIB
            if request.param == "v2":
                files[f"unified/{name}/cpu.max"] = f"{time or 'max'} 50000"
                files[f"unified/{name}/memory.max"] = size or "max"
            else:
                files[f"cpu,cpuacct/{name}/cpu.cfs_quota_us"] = time or -1
                files[f"cpu,cpuacct/{name}/cpu.cfs_period_us"] = 50_000
                files[f"memory/{name}/memory.limit_in_bytes"] = size or V1_UNLIMITED
        v1 = [] if request.param == "v2" else ["cpuset", "cpu,cpuacct", "memory"]
        groups = [f"{number}:{controllers}:{group}" for number, controllers in enumerate(v1, 1)]
        mounts = [(top, controllers, "cgroup", f"rw,{controllers}") for controllers in v1]
        if request.param != "v1":
            groups.append(f"0::{group}")
            mounts.append((top, "unified", "cgroup2", "rw,nsdelegate"))
        tree(groups, mounts, files)
        memory = cgroups.memory_quota()
        return cgroups.cpu_quota(), None if memory in (None, V1_UNLIMITED) else memory / MIB

    return make


NONE = (None, None)


@pytest.mark.parametrize(
    ("slice_", "job", "step", "expected"),
    [
        (NONE, NONE, NONE, NONE),
        (NONE, NONE, (3, 500), (3, 500)),
        (NONE, (3, 500), NONE, (3, 500)),
        ((3, 500), NONE, NONE, (3, 500)),
        ((2, 900), (4, 300), (8, 700), (2, 300)),
        (NONE, (2.9, None), NONE, (2, None)),
        (NONE, (0.2, None), NONE, (1, None)),
    ],
)
def test_the_tightest_quota_on_the_way_up_counts(quotas, slice_, job, step, expected):
    others = {"slurm/other": (1, 1), "slurm/job/step/child": (1, 1)}
    assert quotas("/slurm/job/step", {"slurm": slice_, "slurm/job": job, "slurm/job/step": step} | others) == expected


@pytest.mark.parametrize(("top", "group"), [("/", "/"), ("/docker/a b", "/docker/a b"), ("/a:b", "/a:b/inner")])
def test_a_container_s_own_group_is_the_top_of_its_mount(quotas, top, group):
    assert quotas(group, {".": (2, 64), "inner": NONE}, top) == (2, 64)


@pytest.mark.parametrize(("top", "group"), [("/docker/a", "/docker/ab"), ("/", "/../outside")])
def test_a_mount_of_another_part_of_the_tree_does_not_count(quotas, top, group):
    assert quotas(group, {".": (2, 64)}, top) == NONE


def test_each_v1_controller_has_a_group_of_its_own(tree):
    mounts = [("/", name, "cgroup", f"rw,{name}") for name in ("cpu", "memory")]
    files = {"memory/a/memory.limit_in_bytes": 1, "memory/b/memory.limit_in_bytes": MIB}
    for group, time in (("a", 400), ("b", 100)):
        files |= {f"cpu/{group}/cpu.cfs_quota_us": time, f"cpu/{group}/cpu.cfs_period_us": 100}
    tree(["3:cpuacct:/b", "2:cpu:/a", "1:memory:/b"], mounts, files)
    assert (cgroups.cpu_quota(), cgroups.memory_quota()) == (4, MIB)


@pytest.mark.usefixtures("tree")
def test_a_system_without_control_groups_has_no_quota():
    assert (cgroups.cpu_quota(), cgroups.memory_quota()) == NONE


def test_a_parent_s_quota_bounds_the_threads_and_the_memory(quotas):
    quotas("/job/step", {"job": (1, 64), "job/step": NONE})
    assert (usable_cores(), limits._host_memory()) == (1, 64 * MIB)
