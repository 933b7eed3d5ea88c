"""Kernels trust the verifier, so it must refuse a hand-made spatial command whose operands do not fit."""

import contextlib
import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.dtypes import BOOL, FLOAT64
from tapegraph.opcodes.instruction import OPCODES
from tapegraph.opcodes.operands import Role
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.runtime.verifier import verify_tape
from tapegraph.tape import data_of
from tests.support import instructions

SPATIAL = [op.name for op in tg.Op if 4600 <= op < 4800]
# These take images of any height and width, and read the geometry off them.
ANY_SIZE = ("ADAPTIVE", "MAX_UNPOOL", "RESIZE", "INTERPOLATE", "BIAS")
# These are recorded only with free sizes, and have the operands of another.
LIKE = {"PAD_BY_SIZES": "PAD", "INTERPOLATE": "RESIZE"}


def recorded_tape():
    """Every window has a stride of 1 or tiles nothing, so that no two image sizes give the same result."""
    tape = tg.Tape()
    w, b = tape.parameter("w", np.ones((4, 2, 3, 2), np.float32)), tape.parameter("b", [0.0] * 4)
    with tape.record("main"):
        x = tape.input("x", (2, 4, 6, 7), requires_grad=True)
        results = [
            tg.conv2d(x, w, b, padding=1, groups=2),
            tg.conv_transpose2d(x, w, b, stride=2, output_padding=1, groups=2),
            tg.max_unpool2d(*tg.max_pool2d(x, 2, 1, return_indices=True), 2, 1),
            tg.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            tg.adaptive_avg_pool2d(x, 4),
            tg.adaptive_max_pool2d(x, 4),
            tg.fold(tg.unfold(x, 2), (6, 7), 2),
            tg.pad(x, (2, 1, 1, -1), "reflect"),
            tg.interpolate(x, scale_factor=1.5, mode="bilinear"),
        ]
        volume, kernel = (
            tape.input(*each, requires_grad=True) for each in (("v", (2, 4, 4, 5, 3)), ("k", (4, 2, 2, 3, 2)))
        )
        results += [
            tg.conv3d(volume, kernel, b, padding=1, groups=2),
            tg.conv_transpose3d(volume, kernel, b, stride=2, output_padding=1, groups=2),
            tg.max_pool3d(volume, 2, 1),
            tg.avg_pool3d(volume, 3, 1, 1, count_include_pad=False),
            tg.adaptive_avg_pool3d(volume, 2),
            tg.adaptive_max_pool3d(volume, 2),
        ]
        for result in results:
            result.backward()
    return tape


@cache
def command_named(name):
    if (forward := name.removesuffix("_BACKWARD")) in LIKE:
        return OPCODES[tg.Op[name]](**vars(command_named(name.replace(forward, LIKE[forward]))))
    return next(command for command in instructions(recorded_tape(), "main") if command.name == name)


def resized(ref, axis, size):
    return replace(ref, shape=(*ref.shape[:axis], size, *ref.shape[axis + 1 :]))


def misfits(command):
    """The command with one tensor changed in a way that cannot be right."""
    for name, ref in command.named_refs(*Role):
        axes = range(ref.rank)[: 2 if command.name.startswith(ANY_SIZE) else None]
        if command.name.startswith("BIAS") and name == "dy":
            axes = [1]
        changed = [resized(ref, axis, ref.shape[axis] + step) for axis in axes for step in (-1, 1)]
        changed += [replace(ref, shape=shape) for shape in ((), ref.shape[1:], (*ref.shape, 1))]
        changed += [replace(ref, dtype=dtype) for dtype in (FLOAT64, BOOL)]
        for other in changed:
            yield command.replace(**{name: other})


def oddities(command):
    """The command with one size or setting changed to a value that may or may not fit."""
    for name, ref in command.named_refs(*Role):
        for axis in range(ref.rank):
            yield from (command.replace(**{name: resized(ref, axis, size)}) for size in (0, 1, 9))
    for name, value in command.settings().items():
        first = next(iter(value), 0.0) if isinstance(value, tuple) else value
        numbers = {
            bool: [False, True],
            int: [-(2**63), -1, 0, 1, 2, 3, 6, 2**31, 2**63 - 1],
            float: [-1.0, 0.0, 1e-300, 1e300, math.inf, math.nan],
        }[type(first)]
        if isinstance(value, tuple):
            numbers = [(), value[1:], value * 2, *((*value[:-1], number) for number in numbers)]
        yield from (command.replace(**{name: number}) for number in numbers)


def is_refused(command):
    with contextlib.suppress(tg.ShapeError):
        command.verify()
        return False
    return True


@pytest.mark.parametrize("name", SPATIAL)
def test_a_tensor_that_does_not_fit_is_refused(name):
    assert not is_refused(command_named(name))
    accepted = [command for command in misfits(command_named(name)) if not is_refused(command)]
    assert [vars(command) for command in accepted] == []


@pytest.mark.parametrize("name", SPATIAL)
def test_whatever_is_accepted_stays_inside_its_tensors(name):
    """Lowering asserts that every view lies within its buffer."""
    for command in oddities(command_named(name)):
        if is_refused(command):
            continue
        emit = Lowering({ref.id: allocate(ref.sizes, ref.dtype) for ref in command.reads}, 0, None)
        emit.commands = (0,)
        emit.command(command, [ref.id for ref in command.writes], partial(command.lower, emit))
        assert [emit.values[ref.id].shape for ref in command.writes] == [ref.sizes for ref in command.writes]


def test_the_verifier_names_a_backward_command_that_does_not_fit():
    data = data_of(recorded_tape())
    tensors, gradient = data.programs["main"].tensors, command_named("CONV_TRANSPOSE2D_BACKWARD_DATA").dy
    tensors[gradient.id] = replace(tensors[gradient.id], shape=(2, 4, 14, 14))
    with pytest.raises(tg.ShapeError, match=r"CONV_TRANSPOSE2D_BACKWARD_DATA\) at byte \d+.*14, 15.*14, 14"):
        verify_tape(data)
