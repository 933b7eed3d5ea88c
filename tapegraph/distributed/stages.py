"""Cuts a program into the programs that each rank runs on either side of the all-reduce.

They are ordinary programs, so every back end runs them as it does any other. No file ever holds them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tapegraph.distributed.draft import Draft, Line, Needs, leading_to
from tapegraph.distributed.independence import UnsplittableError, has_batch
from tapegraph.distributed.rewriting import Rewriter
from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import FLOAT32, DType
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.joining import Cat, Split
from tapegraph.opcodes.native.memory import Assign, Full
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.sizes import Size
from tapegraph.opcodes.tape_data import Declaration, Kind, Phase, Program, Section, TapeData
from tapegraph.runtime.graph import wanted_results
from tapegraph.runtime.verifier import Command, DecodedProgram, decoded


class Stage(NamedTuple):
    program: Program
    # For each of its commands, the one of the whole program that it came from.
    origins: list[Command]


@dataclass(frozen=True)
class Stages:
    """A stage's outputs are named after the inputs that they become, once the ranks have added them up.

    Only ``update`` changes a persistent tensor, so a step that fails before it has changed nothing.
    """

    count: Stage
    gradient: Stage
    update: Stage
    global_batch: Ref
    # One for each type that is sent. The last element of the first counts the ranks that failed.
    buffers: list[Ref]
    # By the caller's names. Those with a batch axis come from ``gradient``, and the others from ``update``.
    results: dict[str, Ref]


def trains(source: DecodedProgram) -> bool:
    """Whether the ranks run it together. Any other program is each rank's own affair."""
    return bool(source.changed) and any(each.phase is not Phase.FORWARD for each in source.commands)


def split_program(data: TapeData, program: Program, rank: int = 0, keep: Sequence[str] = ()) -> Stages:
    """The batch must be its only free size."""
    source, refusal = decoded(data, program), f"program {program.name!r} cannot be split among ranks"
    commands = source.commands
    inputs = [each.ref for each in program.inputs.values()]
    if not trains(source):
        raise InputError(f"{refusal}: it has no backward or update phase that changes a persistent tensor")
    if inputs and not any(map(has_batch, inputs)) and any(each.phase is Phase.BACKWARD for each in commands):
        raise InputError(f'{refusal}: its inputs have fixed sizes; record or import it with "batch"')
    wanted, draft = wanted_results(source, keep), Draft(data, program, commands[0])
    try:
        rewriter = Rewriter(data, program, draft, rank)
        for command in commands:
            rewriter.add(command)
    except UnsplittableError as error:
        raise InputError(f"{refusal}: {draft.origin}: {error}{_likely_cause(commands, draft.origin)}") from None
    results = {name: rewriter.whole(ref) for name, ref in wanted.items()}
    new_values = {ref: rewriter.whole(ref) for ref in source.changed.values()}
    shared = {ref.id: ref for ref in results.values() if not has_batch(ref)}
    late = leading_to(draft.lines, [*shared.values(), *new_values.values()])
    used = {*shared.values(), *new_values.values(), *(ref for line in late for ref in line.instruction.reads)}
    buffers, packing, unpacking = _flattened(
        draft, {total: part for total, part in rewriter.totals.items() if total in used}
    )

    def at_the_cut(instructions: Sequence[Instruction]) -> list[Line]:
        # In the backward phase, fusion would put off each gradient until the packing, and keep its activations.
        return [Line(each, replace(commands[-1], phase=Phase.UPDATE), Needs.TOTALS) for each in instructions]

    early = [line for line in draft.lines if Needs.TOTALS not in line.needs] + at_the_cut(packing)
    late = at_the_cut(unpacking) + late + at_the_cut([Assign(x=new, y=ref) for ref, new in new_values.items()])
    late = [line._replace(origin=replace(line.origin, phase=Phase.UPDATE)) for line in late]
    known = [*inputs, rewriter.global_batch, *rewriter.counts]
    own = {ref.id: ref for ref in (*buffers, *filter(has_batch, results.values()))}
    counts = {total.id: part for total, part in rewriter.counts.items()}
    name = f"{program.name}, keeping {list(keep)}" if keep else program.name
    taken = {other.rpartition(": ")[0] for other in data.programs}
    name += f" ({len(data.programs)})" * (name in taken)
    while name in taken:
        name += "'"
    return Stages(
        _stage(data, program, f"{name}: count", leading_to(draft.lines, counts.values()), known, counts),
        _stage(data, program, f"{name}: gradient", early, known, own),
        _stage(data, program, f"{name}: update", late, [*known, *buffers], shared, last=True),
        rewriter.global_batch,
        buffers,
        results,
    )


def _likely_cause(commands: Sequence[Command], failed: Command) -> str:
    if any(each.instruction.name.endswith(("_STEP", "_UPDATE")) for each in commands[: failed.position]):
        return "; it comes after an update, and a step can have only one update phase"
    if failed.phase is Phase.BACKWARD:
        return "; the loss must be a weighted sum of sums and means over the batch, and of terms without a batch"
    return ""


def _flattened(draft: Draft, totals: Mapping[Ref, Ref]) -> tuple[list[Ref], list[Instruction], list[Instruction]]:
    """The flat buffers, the commands that fill them with the parts, and those that take the totals from them."""
    by_type: dict[DType, list[Ref]] = {}
    for total in totals:
        by_type.setdefault(total.dtype, []).append(total)
    buffers: list[Ref] = []
    packing: list[Instruction] = []
    unpacking: list[Instruction] = []
    for dtype, members in (by_type or {FLOAT32: []}).items():
        flat = {total: draft.fresh((total.count,), dtype) for total in members}
        pieces = list(flat.values())
        if not buffers:
            pieces.append(draft.fresh((1,), dtype))
            packing.append(Full(y=pieces[-1], value=0))
        buffers.append(draft.fresh((sum(piece.count for piece in pieces),), dtype))
        packing += [Copy(x=totals[total], y=piece) for total, piece in flat.items()]
        packing.append(Cat(parts=tuple(pieces), y=buffers[-1], axis=0))
        unpacking.append(Split(x=buffers[-1], parts=tuple(pieces), axis=0))
        unpacking += [Copy(x=piece, y=total) for total, piece in flat.items()]
    return buffers, packing, unpacking


def _stage(
    data: TapeData,
    whole: Program,
    name: str,
    lines: Sequence[Line],
    available: Sequence[Ref],
    outputs: Mapping[str, Ref],
    last: bool = False,
) -> Stage:
    named = dict.fromkeys([*(ref for line in lines for ref in line.instruction.refs(*Role)), *outputs.values()])
    inputs = [ref for ref in available if ref in named]
    if any(map(has_batch, named)) and not any(map(has_batch, inputs)):
        inputs.append(next(filter(has_batch, available)))  # Nothing reads it, but it tells the batch size.
    tensors = {ref.id: Declaration(ref.id, *ref.type, Kind.INPUT) for ref in inputs}
    for ref in named:
        if ref.id not in tensors and ref.id not in data.tensors:
            tensors[ref.id] = Declaration(ref.id, *ref.type, Kind.TEMPORARY)
    table: dict[Size, int] = {}
    encoded = [encode(line.instruction, table) for line in lines]
    program = Program(
        name,
        b"".join(encoded),
        tuple(Section(len(each), line.origin.phase, "") for each, line in zip(encoded, lines, strict=True)),
        tensors,
        {output: ref.id for output, ref in outputs.items()},
        counter=whole.counter if last or any(line.instruction.counts_runs for line in lines) else None,
        sizes=tuple(table),
    )
    return Stage(program, [line.origin for line in lines])
