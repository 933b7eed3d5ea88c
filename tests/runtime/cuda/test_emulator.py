"""The emulator and the stand-in driver catch the faults that the other tests rely on them to catch."""

import numpy as np
import pytest

import tapegraph as tg
from tests.emulated.decoder import Program
from tests.emulated.machine import KernelError, Region, launch

PROLOGUE = """
.visible .entry test(.param .u64 cells) {
.shared .align 16 .b8 tile[256];
.reg .b32 %thread, %value, %own, %next; .reg .b64 %first, %cell; .reg .pred %odd;
ld.param.u64 %first, [cells]; mov.u32 %thread, %tid.x; mad.wide.s32 %cell, %thread, 4, %first;
mad.lo.s32 %own, %thread, 4, tile; xor.b32 %next, %own, 128;
and.b32 %value, %thread, 1; setp.eq.s32 %odd, %value, 1;
"""
SWAP = "st.shared.u32 [%own], %thread; {} ld.shared.u32 %value, [%next]; st.global.u32 [%cell], %value;"


def run(body, blocks=1, threads=64):
    room = np.zeros(68, np.int32)
    cells = room[-room.ctypes.data % 16 // 4 :][:64]
    parameters = [cells.ctypes.data.to_bytes(8, "little")]
    launch(Program(PROLOGUE + body + "ret; }"), (blocks, 1), threads, parameters, [Region(cells)])
    return list(cells)


def test_paths_part_and_rejoin(stand_in):
    assert run(SWAP.format("bar.sync 0;")) == [thread ^ 32 for thread in range(64)]
    detour = "@%odd bra $far; $back: shfl.sync.bfly.b32 %value, %thread, 1, 31, -1; st.global.u32 [%cell], %value; ret;"
    found = run(detour + "$far: add.s32 %thread, %thread, 100; bra $back;")
    assert found == [thread - 1 if thread % 2 else thread + 101 for thread in range(64)]


def test_a_launch_does_not_race_with_the_wider_one_before_it(stand_in):
    run("st.shared.u32 [%own], %thread;")
    run("st.shared.u32 [%next], %thread;", threads=32)


@pytest.mark.parametrize(
    ("kind", "nan", "expected"), [("f32", "0f7FC00000", 0), ("f64", "0d7FF8000000000000", -(2**31))]
)
def test_nan_converts_as_the_ptx_manual_says(stand_in, kind, nan, expected):
    assert set(run(f"cvt.rzi.s32.{kind} %value, {nan}; st.global.u32 [%cell], %value;")) == {expected}


@pytest.mark.parametrize(
    ("upper", "lower", "expected"),
    [("3F808000", "3F818000", 0x3F803F82), ("3F808001", "BF807FFF", 0x3F81BF80), ("7F800001", "7F7FFFFF", 0x7FFF7F80)],
    ids=["ties", "nearest", "NaN and overflow"],
)
def test_a_pair_of_bfloat16_has_the_first_operand_in_its_upper_half(stand_in, upper, lower, expected):
    assert set(run(f"cvt.rn.bf16x2.f32 %value, 0f{upper}, 0f{lower}; st.global.u32 [%cell], %value;")) == {expected}


@pytest.mark.parametrize(
    ("body", "blocks", "fault"),
    [
        ("ld.global.u32 %value, [%cell+4];", 1, "global access out of bounds"),
        ("ld.global.v2.u32 {%value, %own}, [%first+4];", 1, "misaligned"),
        ("st.global.u32 [%cell], %thread;", 2, "global memory race"),
        ("ld.global.u32 %value, [%first]; st.global.u32 [%cell], %value;", 1, "global memory race"),
        ("st.shared.u32 [%own+4], %thread;", 1, "shared access out of bounds"),
        ("ld.shared.u32 %value, [%own];", 1, "undefined shared memory"),
        ("st.shared.u32 [%own], %thread; bar.sync 0;" + SWAP.format(""), 1, "shared memory race"),
        ("ld.param.u32 %value, [cells+8];", 1, "parameter access out of bounds"),
        ("@%odd ret; bar.sync 0;", 1, "barrier without"),
        ("@%odd bar.sync 0; @!%odd bar.sync 0;", 1, "barrier without"),
        ("@%odd shfl.sync.bfly.b32 %value, %thread, 1, 31, -1;", 1, "warp-wide instruction without"),
    ],
)
def test_a_fault_is_reported(stand_in, body, blocks, fault):
    with pytest.raises(KernelError, match=fault):
        run(body, blocks)


@pytest.mark.parametrize(
    "statement",
    [
        "popc.b32 %value, %thread;",
        "add.sat.s32 %value, %own, 1;",
        "ld.volatile.global.u32 %value, [%cell];",
        "mov.u32 %value, %clock;",
    ],
)
def test_an_unknown_instruction_is_an_error_even_if_it_never_runs(statement):
    with pytest.raises(NotImplementedError, match="does not know"):
        Program(f"{PROLOGUE} ret; {statement} }}")


@pytest.fixture
def stream(stand_in):
    from tapegraph.runtime.cuda.driver.context import context_of
    from tapegraph.runtime.cuda.driver.stream import Stream

    stream = Stream(context_of(0))
    yield stream
    stream.close()


def test_the_driver_needs_a_context_and_is_as_late_as_it_may_be(stream):
    block, found = stream.allocate(8), np.zeros(2, np.int32)
    block.write(np.int32([1, 2]))
    with pytest.raises(tg.DeviceError, match="INVALID_CONTEXT"):
        stream.synchronize()
    with stream.context:
        with pytest.raises(tg.DeviceError, match="INVALID_VALUE"):
            stream.download(found, block.address + 4)
        stream.download(found, block.address)
        assert list(found) == [0, 0]
        stream.synchronize()
    assert list(found) == [1, 2]
    block.free()


def test_a_capture_allows_no_waiting_and_no_pageable_memory(stream):
    block = stream.allocate(8)
    with stream.context:
        for work in (stream.synchronize, lambda: stream.upload(block.address, np.zeros(1))):
            with pytest.raises(tg.DeviceError, match="STREAM_CAPTURE_INVALIDATED") as raised:
                stream._capture_once([work])
            assert "STREAM_CAPTURE_UNSUPPORTED" in str(raised.value.__context__)
        stream.synchronize()
    block.free()
