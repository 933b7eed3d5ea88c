"""Files are untrusted: whatever one operand of a command is changed to, it is refused or it can be lowered."""

import math
from functools import cache, partial

import pytest

import tapegraph as tg
from tapegraph.opcodes.dtypes import DTYPES, INT64
from tapegraph.opcodes.instruction import OPCODES
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.runtime.verifier import verify_program
from tapegraph.tape import data_of
from tests.conformance.test_conformance import CASES

SETTINGS = {
    "i64": (-(2**63), -1, 0, 1, 2, 7),
    "size": (-(2**40), -1, 0, 1, 2, 7, 2**40),
    "f64": (math.nan, math.inf, -1.0, 0.0, 1.0, 1e-320, 1e308),
    "bool": (False, True),
}
# Our own opcodes, but for those on images.
GENERAL = [kind for number, kind in sorted(OPCODES.items()) if number >= 4096 and not 4600 <= number < 4800]


@cache
def examples():
    """For each opcode, the last command that the conformance cases record."""
    tapes = [data_of(case.make("float64")[0]) for case in CASES]
    commands = [
        each
        for data in tapes
        for program in data.programs.values()
        for each in verify_program(data, program, dict.fromkeys(program.size_sources, 4) | {"batch": 3}).commands
    ]
    return {type(command.instruction): command.instruction for command in commands}


def other_values(wire, value):
    if wire.role is None:
        return SETTINGS[wire.encoding]
    shape, dtype = ((3,), DTYPES[1]) if value is None else value.type
    shapes = [(), shape[1:], (1, *shape), (*shape, 2)]
    shapes += [(*shape[:axis], size, *shape[axis + 1 :]) for axis in range(len(shape)) for size in (0, 1, 11)]
    types = [*((each, dtype) for each in shapes), *((shape, each) for each in DTYPES)]
    return [*(Ref("changed", *each) for each in types), *[None] * wire.optional]


def variants(command):
    for name, wire in command.wires.items():
        value = getattr(command, name)
        if not wire.counted:
            yield from (command.replace(**{name: other}) for other in other_values(wire, value))
        elif value:
            lists = [(), value[1:], value + value[:1], *((other, *value[1:]) for other in other_values(wire, value[0]))]
            yield from (command.replace(**{name: other}) for other in lists)
    # All operands at once, which keeps them consistent with each other.
    for dtype in DTYPES:
        yield command.renamed(lambda ref, dtype=dtype: Ref(ref.id, ref.shape, dtype))
    for size in {size for ref in command.reads for size in ref.shape}:
        for new in (0, 1):
            resized = {size: new}
            yield command.renamed(
                lambda ref, to=resized: Ref(ref.id, tuple(to.get(n, n) for n in ref.shape), ref.dtype)
            )


@pytest.mark.parametrize("kind", GENERAL, ids=lambda kind: kind.name)
def test_what_is_verified_can_be_lowered(kind):
    for command in variants(examples()[kind]):
        try:
            command.verify()
        except tg.TapeError:
            continue
        emit = Lowering({ref.id: allocate(ref.sizes, ref.dtype) for ref in command.reads}, 0, allocate((), INT64))
        emit.commands = (0,)
        emit.command(command, [ref.id for ref in command.writes], partial(command.lower, emit))
        assert [(emit.read(ref).shape, emit.read(ref).dtype) for ref in command.writes] == [
            ref.type for ref in command.writes
        ], vars(command)
        assert command.flops() >= 0
