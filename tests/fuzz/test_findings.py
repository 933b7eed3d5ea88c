"""Hostile content that once got through, or that is aimed at one promise."""

import io
import math
import zipfile
from itertools import product

import msgpack
import numpy as np
import pytest

import tapegraph as tg
from tapegraph.files.arrays import read_arrays, write_npz
from tapegraph.files.header import pack_header
from tapegraph.opcodes.primitives.nodes import Compute, Reduce
from tapegraph.opcodes.primitives.windows import WindowAxis
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.fuzz.targets import open_header, small_tape
from tests.robustness.support import output_of, start_python, tape_of_function


def plan_of(function, shape, device="cpu", batch=1):
    data = data_of(tape_of_function(function, shape))
    return make_plan(data, data.programs["main"], {"batch": batch}, choose_target(device))


def test_an_absurd_tensor_is_not_cut_into_millions_of_launches():
    with pytest.raises(tg.DeviceError, match="TAPEGRAPH_MAX_MEMORY_BYTES"):
        plan_of(tg.relu, (2**55,), "cuda")


def test_a_batch_cannot_overflow_the_strides():
    with pytest.raises(tg.InputError, match=r"more than 2\*\*56 elements"):
        plan_of(tg.relu, (0, "batch", "batch", "batch"), batch=2**22)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_huge_window_takes_few_steps(device):
    assert len(plan_of(lambda x: tg.avg_pool2d(x, (2**27, 1), (2, 1)), (1, 1, 2**27 + 8, 1), device).steps) < 20


def test_the_taps_that_meet_a_cell_are_those_that_a_search_finds():
    for taps, stride, dilation, before, phase in product(range(1, 8), range(1, 7), range(1, 7), (-3, 0, 4), range(6)):
        cells = [(tap, phase + before - tap * dilation) for tap in range(taps)]
        expected = [(tap, cell // stride) for tap, cell in cells if cell % stride == 0]
        assert list(WindowAxis(9, 9, taps, stride, dilation, before).taps_of_phase(phase)) == expected


def test_going_back_through_long_uneven_bins_is_not_quadratic():
    nodes = plan_of(lambda x: tg.adaptive_avg_pool2d(x, (5, 1)), (1, 1, 2**20, 1)).graph.nodes
    maps = [node.core.source if isinstance(node.core, Reduce) else node.map for node in nodes if type(node) is Compute]
    assert sum(math.prod(each.shape) for each in maps) < 10 * 2**20


def test_hundreds_of_operands_stay_within_a_kernels_table(device):
    def added(x):
        parts = tg.split(x, 1)
        return tg.cat([sum(parts[1:], parts[0]), *parts])

    with tg.Session(tape_of_function(added, (200,)), device) as session:
        returned = session.run("main", {"x": np.arange(200)})
    assert (returned["y"].tolist(), returned["dx"].tolist()) == ([19900, *range(200)], [2] * 200)


@pytest.mark.parametrize(("depth", "loads"), [(30, True), (600, False)])
def test_metadata_that_could_not_be_saved_again_is_not_loaded(depth, loads):
    header = msgpack.packb(pack_header(small_tape()) | {"metadata": {"deep": None}})
    assert open_header(header[:-1] + b"\x91" * depth + b"\0") == loads


@pytest.mark.parametrize("name", ["../../.profile", "a\\..\\b", "x" * 65535], ids=["up", "backslash", "long"])
def test_an_id_cannot_lead_out_of_an_archive(tmp_path, name):
    with pytest.raises(tg.FormatError, match=r"cannot be a name in a \.npz file"):
        write_npz(tmp_path / "out.npz", {name: np.ones(1)})
    assert list(tmp_path.iterdir()) == []


def test_an_archive_that_claims_a_petabyte_is_refused(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "u1", "fortran_order": False, "shape": (2**50,)}
    )
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(tg.FormatError, match=r"x\.npz"):
        read_arrays(tmp_path / "x.npz")


def test_a_view_cannot_leave_its_buffer_when_python_drops_asserts():
    script = """
from tapegraph.opcodes.dtypes import FLOAT32
from tapegraph.opcodes.primitives.view import allocate
view = allocate((4,), FLOAT32)
for mistake in (lambda: view.slice(0, 2, 3), lambda: view.broadcast((5,)), lambda: view.windows(0, 3, 3, 1)):
    try:
        mistake()
    except AssertionError:
        print("stopped")
"""
    assert output_of(start_python(script, PYTHONOPTIMIZE=1)) == "stopped\n" * 3
