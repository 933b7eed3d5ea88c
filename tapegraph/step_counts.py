"""Gives each parameter the number of its own updates, which Adam's bias correction and SGD's first step need.

Parameters that are always updated together share one tensor. So an optimizer whose every step updates them all has
only ``step``, and nothing is counted or corrected for each parameter. A new program may part them, and the programs
that were recorded before it are then rewritten to advance both counts.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.native.optimizers import CountStep, Update
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.tape_data import Kind, Phase, Program, TapeData
from tapegraph.runtime.verifier import Command, decoded
from tapegraph.tape_builder import TapeBuilder

# In the metadata of a parameter's optimizer state: the id of its count, unless that is the optimizer's own step.
COUNT_KEY = "count"
_COUNTED_STATES = {"Adam": ["exp_avg"], "AdamW": ["exp_avg"], "SGD": ["momentum_buffer"]}


@dataclass(eq=False)
class _Step:
    """One recorded ``optimizer.step()``."""

    program: str
    # The optimizer's own count comes first, and is the only one whose metadata names the optimizer.
    counting: list[Command] = field(default_factory=list)
    # Those that depend on a count, by the id of the state that they update.
    updates: dict[str, Command] = field(default_factory=dict)


def assign_step_counts(builder: TapeBuilder, recorded: str, before: TapeData) -> None:
    """Bring the counts in line with a program that was just recorded. ``before`` is the tape without it."""
    data = builder.data
    if not (own := _steps_of(data, data.programs[recorded])):
        return
    found = [own if name == recorded else _steps_of(data, program) for name, program in data.programs.items()]
    edits: defaultdict[str, dict[int, tuple[int, bytes]]] = defaultdict(dict)
    updated = {
        state for by_optimizer in found for steps in by_optimizer.values() for step in steps for state in step.updates
    }
    for total in own:
        steps = [step for by_optimizer in found for step in by_optimizer.get(total, ())]
        counts = _assign(builder, total, steps, _idle_states(data, total, updated), recorded, before)
        for step in steps:
            edits[step.program] |= _edits(step, total, counts)
    for name, changes in edits.items():
        data.programs[name] = edited(data.programs[name], changes)


def _steps_of(data: TapeData, program: Program) -> dict[Ref, list[_Step]]:
    """A program's steps, by their optimizer's ``step`` tensor."""
    steps: defaultdict[Ref, list[_Step]] = defaultdict(list)
    updates = any(section.phase is Phase.UPDATE for section in program.sections)
    step = None
    for command in decoded(data, program).commands if updates else ():
        match instruction := command.instruction:
            case CountStep() if instruction.step.id in data.tensors:
                if step is None or "optimizer" in data.tensors[instruction.step.id].metadata:
                    steps[instruction.step].append(step := _Step(program.name))
                step.counting.append(command)
            case Update() if step is not None:
                if (state := instruction.counted_state) is not None and state.id in data.tensors:
                    step.updates[state.id] = command
            case Copy():  # It saves a value that an output or a gradient holds, and that the step overwrites.
                pass
            case _:
                step = None
    return steps


def _assign(
    builder: TapeBuilder, total: Ref, steps: list[_Step], idle: list[str], recorded: str, before: TapeData
) -> dict[str, Ref]:
    """The count of each state. Two share one if they did so far, and the same steps update them from now on."""
    data = builder.data
    updated_by: dict[str, list[_Step]] = defaultdict(list)
    for step in steps:
        for state in step.updates:
            updated_by[state].append(step)
    updated_by |= {state: [] for state in idle}

    def count_so_far(state: str) -> Ref | None:
        """None stands for a count of 0."""
        if state not in before.tensors:
            return None if data.values[total.id] else total
        stored = data.tensors.get(str(data.tensors[state].metadata.get(COUNT_KEY)))
        if stored is not None and stored.ref.type == total.type:
            return stored.ref
        # Tapes of version 0.1 have only the total. State of theirs that is still zero has sat out those steps.
        sat_out = any(step.program != recorded and state not in step.updates for step in steps)
        return None if sat_out and not data.values[state].any() else total

    groups: defaultdict[tuple[Ref | None, tuple[_Step, ...]], list[str]] = defaultdict(list)
    for state, own_steps in updated_by.items():
        groups[count_so_far(state), tuple(own_steps)].append(state)
    counts: dict[str, Ref] = {}
    taken = {total}
    for (ref, group_steps), states in groups.items():
        if ref is None or (ref in taken and (ref != total or len(group_steps) < len(steps))):
            names = (f"{states[0]}.step" + "_" * attempt for attempt in count())
            name = next(name for name in names if not _is_taken(data, name))
            ref = builder.persist(name, data.values[ref.id] if ref else np.zeros((), total.dtype), Kind.OPTIMIZER)
        taken.add(ref)
        for state in states:
            counts[state] = ref
            if ref != total:
                declared = data.tensors[state]
                data.tensors[state] = replace(declared, metadata=declared.metadata | {COUNT_KEY: ref.id})
    return counts


def _idle_states(data: TapeData, total: Ref, updated: set[str]) -> list[str]:
    """An optimizer's counted state that no program updates any more. One that is recorded later may."""
    prefix, kind = total.id.removesuffix("step"), data.tensors[total.id].metadata.get("optimizer")
    ids = (f"{prefix}{parameter}.{name}" for parameter in data.tensors for name in _COUNTED_STATES.get(str(kind), ()))
    states = (data.tensors[each] for each in ids if each in data.tensors and each not in updated)
    return [state.id for state in states if state.metadata.get("optimizer") == kind]


def _is_taken(data: TapeData, tensor_id: str) -> bool:
    return tensor_id in data.tensors or any(tensor_id in program.tensors for program in data.programs.values())


def _edits(step: _Step, total: Ref, counts: dict[str, Ref]) -> dict[int, tuple[int, bytes]]:
    """By a command's offset: its length, and the bytes that take its place."""
    advanced = dict.fromkeys([total, *(counts[state] for state in step.updates)])
    counting = b"".join(encode(CountStep(step=ref)) for ref in advanced)
    new = [(command, b"" if position else counting) for position, command in enumerate(step.counting)]
    for state, command in step.updates.items():
        new.append((command, encode(command.instruction.replace(step=counts[state]))))
    return {command.offset: (len(encode(command.instruction)), encoded) for command, encoded in new}


def edited(program: Program, edits: dict[int, tuple[int, bytes]]) -> Program:
    """``edits`` gives, by an offset, how many bytes to take out there and what to put in."""
    offsets = sorted(edits, reverse=True)
    pieces, sections, done, end = [], [], 0, 0
    for section in program.sections:
        end, length = end + section.length, section.length
        while offsets and offsets[-1] < end:
            old_length, encoded = edits[offset := offsets.pop()]
            pieces += [program.commands[done:offset], encoded]
            done, length = offset + old_length, length + len(encoded) - old_length
        sections.append(section._replace(length=length))
    return replace(program, commands=b"".join([*pieces, program.commands[done:]]), sections=tuple(sections))
