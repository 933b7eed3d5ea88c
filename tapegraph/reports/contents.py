"""What a tape holds: its tensors, its programs, and their commands disassembled."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.sizes import Size
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.reports.table import Table, terminal_text
from tapegraph.reports.text import byte_size, counted, printable, shape_text
from tapegraph.runtime.verifier import Command, decoded

_UNLIMITED = 1 << 30
_ASSIGNMENTS = {Role.READ: "=", Role.WRITE: "->", Role.ACCUMULATE: "+>", Role.UPDATE: "<>"}


def describe_tape(data: TapeData, programs: Sequence[Program]) -> dict[str, Any]:
    """Plain data for JSON. A size that is free is text, such as ``"2*batch"``."""
    return {
        "seed": data.seed,
        "tensors": [
            _tensor(tensor.ref) | {"kind": tensor.kind.value, "bytes": _bytes(tensor.ref)}
            for tensor in data.tensors.values()
        ],
        "programs": [_program(data, program) for program in programs],
    }


def _bytes(ref: Ref) -> int:
    return ref.count * ref.dtype.itemsize


def _plain(value: Any) -> Any:
    if isinstance(value, Ref):
        return value.id
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    # JSON has no NaN and no infinity.
    return str(value) if isinstance(value, Size) or (isinstance(value, float) and not math.isfinite(value)) else value


def _tensor(ref: Ref) -> dict[str, Any]:
    return {"id": ref.id, "dtype": ref.dtype.name, "shape": _plain(ref.shape)}


def _program(data: TapeData, program: Program) -> dict[str, Any]:
    return {
        "name": program.name,
        "inputs": [_tensor(tensor.ref) for tensor in program.inputs.values()],
        "outputs": [{"name": name} | _tensor(ref) for name, ref in decoded(data, program).outputs.items()],
        "commands": [
            {
                "index": command.position,
                "offset": command.offset,
                "opcode": command.instruction.number,
                "name": command.instruction.name,
                "phase": command.phase.value,
                "scope": command.scope,
                "operands": {name: _plain(getattr(command.instruction, name)) for name in command.instruction.wires},
                "writes": [_tensor(ref) for ref in command.instruction.writes],
            }
            for command in decoded(data, program).commands
        ],
    }


def tape_listing(data: TapeData, programs: Sequence[Program], width: int, styled: bool) -> Iterator[str]:
    """Blocks of text. No id is cut short, since people copy ids from here."""

    def drawn(table: Table) -> str:
        return terminal_text([table], _UNLIMITED, styled)

    tensors = data.tensors.values()
    size = byte_size(sum(_bytes(tensor.ref) for tensor in tensors))
    rows = [[each.id, each.kind, *_type_cells(each.ref), byte_size(_bytes(each.ref))] for each in tensors]
    title = f"{counted(len(data.programs), 'program')}, {counted(len(rows), 'tensor')} ({size}), seed {data.seed}"
    yield drawn(Table(title, "llllr", ["Id", "Kind", "Type", "Shape", "Bytes"] if rows else [], rows))
    for program in programs:
        commands = decoded(data, program).commands
        rows = [["input", name, *_type_cells(tensor.ref), ""] for name, tensor in program.inputs.items()]
        rows += [
            ["output", name, *_type_cells(ref), f"from {ref.id}"]
            for name, ref in decoded(data, program).outputs.items()
        ]
        yield drawn(Table(f"Program {program.name!r}: {counted(len(commands), 'command')}", "lllll", [], rows))
        if commands:
            yield "\n".join(_disassembly(commands, width))


def _type_cells(ref: Ref) -> list[str]:
    return [ref.dtype.name, shape_text(ref.shape)]


def _disassembly(commands: Sequence[Command], width: int) -> Iterator[str]:
    digits, section = len(str(len(commands) - 1)), None
    for command in commands:
        if section != (section := (command.phase, command.scope)):
            yield printable(f"# {command.phase}" + (f", in {command.scope}" if command.scope else ""))
        line = f"{command.position:>{digits}}  {command.instruction.name}"
        for operand in map(printable, _operands(command)):
            if len(line) + 1 + len(operand) > width:
                yield line
                line = " " * (digits + 5)
            line += " " + operand
        yield line


def _operands(command: Command) -> Iterator[str]:
    instruction = command.instruction
    for name, wire in instruction.wires.items():
        value = getattr(instruction, name)
        if wire.role is None:
            yield f"{name}={shape_text(value) if wire.counted else value}"
        elif value is not None:
            for ref in value if wire.counted else [value]:
                shape = "" if wire.role is Role.READ else shape_text(ref.shape)
                yield f"{name}{_ASSIGNMENTS[wire.role]}{ref.id}{shape}"
