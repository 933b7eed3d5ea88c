"""Tapes from the Dart package's raw commands and its pool of tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tapegraph.opcodes.buffer import CommandBuffer
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.tape_data import Kind, Phase, Program, Section, TapeData
from tapegraph.recorder import run_counter
from tapegraph.runtime.arrays import as_tensor_value
from tapegraph.runtime.verifier import decoded
from tapegraph.tape import Tape, tape_of
from tapegraph.tape_builder import TapeBuilder, check_name


def from_commands(programs: Mapping[str, bytes | CommandBuffer], tensors: Mapping[str, Any]) -> Tape:
    """A tape with these programs, byte for byte, in which every tensor is persistent.

    A program whose name holds ``backward`` or ``update`` is of that phase. Adam's step and dropout's seed
    start as recorded (a step of 0 as 1), and each run of their program adds one.
    """
    for given, need in ((programs, "programs must map names to commands"), (tensors, "tensors must map ids to arrays")):
        if not isinstance(given, Mapping):
            raise FormatError(f"{need}, not be a {type(given).__name__}")
    builder = TapeBuilder(TapeData(seed=0))
    for tensor_id, value in tensors.items():
        check_name(tensor_id, "a tensor's id")
        builder.persist(tensor_id, as_tensor_value(value, f"the value of {tensor_id!r}"), Kind.STATE)
    for name, commands in programs.items():
        check_name(name, "a program's name")
        if not isinstance(commands, bytes | bytearray | memoryview | CommandBuffer):
            raise FormatError(f"program {name!r} must be bytes or a CommandBuffer, not {type(commands).__name__}")
        phase = next((phase for phase in (Phase.BACKWARD, Phase.UPDATE) if phase in name.lower()), Phase.FORWARD)
        raw = bytes(commands)
        builder.data.programs[name] = _verified(builder, Program(name, raw, (Section(len(raw), phase, ""),)))
    return tape_of(builder.data)


def _verified(builder: TapeBuilder, program: Program) -> Program:
    """Only its commands tell whether a program needs a run counter, and they verify only if it has one."""
    trial = TapeBuilder(builder.data.copy())
    trial_program = decoded(trial.data, replace(program, counter=run_counter(trial, program.name)))
    if any(instruction.counts_runs for instruction in trial_program.instructions):
        return replace(program, counter=run_counter(builder, program.name))
    decoded(builder.data, program)  # A command may have named the trial's counter.
    return program
