"""Lowers a verified program to primitives in single assignment.

Commands overwrite tensors, but here every write defines a new buffer. What a persistent tensor holds at the end is its
"new value", and a later pass decides whether that can be written in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from tapegraph.opcodes.errors import InputError, TapeError
from tapegraph.opcodes.limits import UNROLLED_STEPS
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.primitives.lowering import IndexCheck, Lowering
from tapegraph.opcodes.primitives.nodes import Node
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer, View, allocate, whole
from tapegraph.opcodes.sizes import Sizes
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX, Program, TapeData
from tapegraph.runtime.verifier import Command, DecodedProgram, verify_program


@dataclass
class Graph:
    """A pure function from inputs and persistent tensors to results and new values, each a whole buffer in C order."""

    program: str
    commands: Sequence[Command]
    nodes: list[Node]
    inputs: dict[str, View]
    results: dict[str, View]
    checks: list[IndexCheck]
    persistent: dict[str, PersistentBuffer]
    new_values: dict[str, View]
    # For each buffer that shares another's memory, the one that owns it. The last pass fills it in.
    owners: dict[Buffer, Buffer] = field(default_factory=dict)
    # The buffers that hold a value for the second time, under a memory limit.
    recomputed: frozenset[Buffer] = frozenset()

    @property
    def returned(self) -> list[Buffer]:
        """What the host may read once the run is over."""
        checked = [view for check in self.checks for view in (check.failed, check.indices)]
        return [view.buffer for view in (*self.results.values(), *checked)]

    @property
    def roots(self) -> set[Buffer]:
        return {*self.returned, *(view.buffer for view in self.new_values.values())}


def lower_program(data: TapeData, program: Program, sizes: Sizes, keep: Sequence[str] = ()) -> Graph:
    verified = verify_program(data, program, sizes)
    commands, scope, wanted = verified.commands, verified.scope, wanted_results(verified, keep)
    if (steps := sum(command.form.instruction.unrolled_steps() for command in commands)) > UNROLLED_STEPS.value:
        raise UNROLLED_STEPS.refusal(f"program {program.name!r}: its sequences take {steps:,} steps in all")
    counter = [] if program.counter is None else [scope.resolve(program.counter)]
    named = verified.last_readers | verified.last_writers
    ids = (*named, *(ref.id for ref in (*wanted.values(), *counter)))
    used = {tensor_id: scope.resolve(tensor_id) for tensor_id in ids if tensor_id not in program.tensors}
    trained = {tensor_id for tensor_id in used if tensor_id + GRADIENT_SUFFIX in named}
    persistent = {
        ref.id: PersistentBuffer(ref.dtype, ref.count, ref.id, ref.id in trained, label=ref.id) for ref in used.values()
    }
    before = {ref.id: whole(persistent[ref.id], ref.sizes) for ref in used.values()}
    inputs = {ref.id: allocate(ref.sizes, ref.dtype) for ref in map(scope.resolve, program.inputs)}
    for name, view in inputs.items():
        view.buffer.label = name

    emit = Lowering(before | inputs, data.seed, before[counter[0].id] if counter else None)
    for command in commands:
        emit.commands = (command.position,)
        try:
            emit.command(command.form, command.ids, partial(_lower, command, emit))
        except TapeError as error:
            raise type(error)(f"program {program.name!r}: {command}: {error}") from None
    for ref in counter:
        emit.commands = ()
        emit.command("count", [ref.id], partial(emit.write, ref, emit.run_count + 1))

    def last_writer(tensor_id: str) -> tuple[int, ...]:
        return (verified.last_writers[tensor_id],) if tensor_id in verified.last_writers else ()

    results = {}
    for name, ref in wanted.items():
        emit.commands = last_writer(ref.id)
        results[name] = emit.own_copy(emit.read(ref))
        results[name].buffer.label = results[name].buffer.label or ref.id
    failed, new_values = _any_failed(emit), {}
    for tensor_id, old in before.items():
        if (new := emit.values[tensor_id]) != old:
            emit.commands, persistent[tensor_id].changes = last_writer(tensor_id), True
            new_values[tensor_id] = emit.new_value(new, old, failed)
            new_values[tensor_id].buffer.label = tensor_id
    return Graph(program.name, commands, emit.nodes, inputs, results, emit.checks, persistent, new_values)


def _lower(command: Command, emit: Lowering) -> None:
    command.instruction.lower(emit)


def wanted_results(verified: DecodedProgram, keep: Sequence[str]) -> dict[str, Ref]:
    """The program's outputs, and the ids to keep."""
    results = verified.outputs
    for tensor_id in keep:
        if tensor_id not in results:
            if tensor_id not in verified.scope:
                name = verified.program.name
                raise InputError(f"cannot keep {tensor_id!r}: program {name!r} has no tensor with that id")
            results[tensor_id] = verified.scope.resolve(tensor_id)
    return results


def _any_failed(emit: Lowering) -> View | None:
    """Not zero if a check failed. New values depend on it, so a failed run changes nothing on any device."""
    if not emit.checks:
        return None
    emit.commands = ()
    return reduce(lambda a, b: emit.compute(a | b), (check.failed for check in emit.checks))
