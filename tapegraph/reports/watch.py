"""Shows what each command of a run reads and writes, on a copy of the tensors.

An id may be written many times, so values are known by their version: the id, and the command that wrote it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import INT64, Array
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, allocate
from tapegraph.opcodes.tape_data import Declaration, Kind, Phase, Program, Section, TapeData
from tapegraph.runtime.arrays import convert_inputs, input_sizes
from tapegraph.runtime.devices import Target, choose_target
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.verifier import Command, verify_program

# How much is fetched from one run. A program that writes more runs once for each such part.
WINDOW_BYTES = 512 << 20
BEFORE_THE_RUN = -1


class Version(NamedTuple):
    id: str
    writer: int


class Seen(NamedTuple):
    command: Command
    reads: dict[str, Array]
    writes: dict[str, Array]


def place_of(command: Command) -> str:
    scope = f", in scope {command.scope!r}" if command.scope else ""
    return f"command {command.position} ({command.instruction.name}, {command.phase}{scope})"


def with_values(data: TapeData, values: Mapping[str, object]) -> TapeData:
    """A copy of the tape in which these persistent tensors have new values, checked as a session checks them."""
    if not values:
        return data
    with closing(Executor(data, choose_target("reference"))) as executor:
        for tensor_id, value in values.items():
            executor.pool.write(tensor_id, value)
        return executor.snapshot()


class WatchedRun:
    """One run of a program on given inputs. Every method starts afresh from the tape's values."""

    def __init__(self, data: TapeData, name: str, inputs: Mapping[str, object]) -> None:
        self.data, self.program = data, data.program(name)
        declared = self.program.inputs
        self.inputs = dict(zip(declared, convert_inputs(self.program, declared, inputs), strict=True))
        sizes = input_sizes(self.program, [array.shape for array in self.inputs.values()])
        self.commands = verify_program(data, self.program, sizes).commands
        visible = {name: value for name, value in data.values.items() if name not in self.program.tensors}
        self.start = visible | self.inputs
        latest: dict[str, Version] = {}
        self._operands: list[list[Ref]] = []
        self.reads: list[list[Version]] = []
        self.writes: list[list[Version]] = []
        for command in self.commands:
            instruction = command.instruction
            replaces = any(ref.id in latest or ref.id in visible for ref in instruction.refs(Role.WRITE))
            operands = [*instruction.reads, *(_partly_overwritten(instruction) if replaces else ())]
            self._operands.append(operands)
            self.reads.append([latest.get(ref.id, Version(ref.id, BEFORE_THE_RUN)) for ref in operands])
            self.writes.append([Version(ref.id, command.position) for ref in instruction.writes])
            latest.update((version.id, version) for version in self.writes[-1])
        outputs = set(self.program.outputs.values())
        # What the run leaves behind: its outputs, and the persistent tensors that it writes.
        self.results = [version for name, version in latest.items() if name in visible or name in outputs]

    def replay(self, target: Target, start: Mapping[str, Array] | None = None) -> dict[Version, Array]:
        """The results of the program itself, fused and placed as in any session."""
        start = self.start if start is None else start
        data = replace(self.data, values=self.data.values | {name: start[name] for name in start.keys() - self.inputs})
        with closing(Executor(data, target)) as executor:
            returned = executor.run(self.program.name, {name: start[name] for name in self.inputs})
            outputs = {tensor_id: returned[name] for name, tensor_id in self.program.outputs.items()}
            return {
                version: outputs[version.id] if version.id in outputs else executor.pool.read(version.id)
                for version in self.results
            }

    def watch(self, target: Target) -> Iterator[Seen]:
        for window in self._windows():
            operands = {version for position in window for version in (*self.reads[position], *self.writes[position])}
            values = self.run_until(window.stop, operands, target, self.start)
            for position in window:
                command = self.commands[position]
                reads = {
                    # Only a gradient can be read before it has a value, and gradients start at zero.
                    ref.id: values[version] if version in values else self.start.get(ref.id, _zeros(ref))
                    for ref, version in zip(self._operands[position], self.reads[position], strict=True)
                }
                yield Seen(command, reads, {version.id: values[version] for version in self.writes[position]})

    def run_until(
        self, stop: int, wanted: Collection[Version], target: Target, start: Mapping[str, Array]
    ) -> dict[Version, Array]:
        """Run the commands before ``stop``, and return those of the wanted versions that they write."""
        return self._run(self.commands[:stop], wanted, target, start, self.inputs)

    def run_alone(self, command: Command, reads: Mapping[str, Array], target: Target) -> dict[str, Array]:
        written = self._run([command], self.writes[command.position], target, reads, ())
        return {version.id: value for version, value in written.items()}

    def _windows(self) -> Iterator[range]:
        start = size = 0
        for command in self.commands:
            size += sum(ref.count * ref.dtype.itemsize for ref in command.instruction.writes)
            if size >= WINDOW_BYTES or command is self.commands[-1]:
                yield range(start, command.position + 1)
                start, size = command.position + 1, 0

    def _run(
        self,
        commands: Sequence[Command],
        wanted: Collection[Version],
        target: Target,
        start: Mapping[str, Array],
        inputs: Collection[str],
    ) -> dict[Version, Array]:
        """A new program: these commands, each followed by copies of its wanted results to ids of their own."""
        refs = {ref.id: ref for command in commands for ref in command.instruction.refs(*Role)}
        if (counter := self.program.counter) is not None:
            refs[counter], start = self.data.tensors[counter].ref, {counter: self.start[counter], **start}
        prefix = "copy"
        while any(name.startswith(prefix) for name in refs):
            prefix += "_"
        copies: dict[Version, str] = {}
        pieces: list[tuple[bytes, Phase]] = []
        for command in commands:
            pieces.append((encode(command.instruction), command.phase))
            for ref in command.instruction.writes:
                if (version := Version(ref.id, command.position)) in wanted and version not in copies:
                    name = copies[version] = f"{prefix}{len(copies)}"
                    refs[name] = Ref(name, ref.shape, ref.dtype)
                    pieces.append((encode(Copy(x=ref, y=refs[name])), command.phase))

        data, own = TapeData(self.data.seed), {}
        for name, ref in refs.items():
            if name in start and name not in inputs:
                data.tensors[name] = Declaration(name, ref.shape, ref.dtype, Kind.STATE)
                data.values[name] = start[name]
            else:
                own[name] = Declaration(name, ref.shape, ref.dtype, Kind.INPUT if name in start else Kind.TEMPORARY)
        program = data.programs[self.program.name] = Program(
            self.program.name,
            b"".join(encoded for encoded, _ in pieces),
            tuple(Section(len(encoded), phase, "") for encoded, phase in pieces),
            own,
            outputs={name: name for name in copies.values()},
            counter=counter,
        )
        with closing(Executor(data, target)) as executor:
            returned = executor.run(program.name, {name: start[name] for name in program.inputs})
        return {version: returned[name] for version, name in copies.items()}


def _zeros(ref: Ref) -> Array:
    return np.broadcast_to(np.zeros((), ref.dtype), ref.sizes)


def _partly_overwritten(instruction: Instruction) -> list[Ref]:
    """Some of Dart's opcodes leave part of an output as it was, which only their lowering shows."""
    read = set()

    class Recording(Lowering):
        def read(self, ref: Ref) -> View:
            read.add(ref.id)
            return allocate(ref.sizes, ref.dtype)

    emit = Recording({}, 0, allocate((), INT64))
    emit.commands = (0,)
    instruction.lower(emit)
    return [ref for ref in instruction.refs(Role.WRITE) if ref.id in read]
