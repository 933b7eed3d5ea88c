"""Programs as graphs for Graphviz."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import Sizes
from tapegraph.opcodes.tape_data import Kind, Program, TapeData
from tapegraph.reports.batches import at_sizes
from tapegraph.reports.text import percent, printable, quantity, ratio, shape_text, sizes_label
from tapegraph.runtime.verifier import decoded, verify_program

_CHEAP, _COSTLY = (255, 250, 235), (244, 109, 67)
# Graphviz refuses strings of many thousand characters.
_LONGEST_LINE = 120


def dot_text(data: TapeData, programs: Sequence[Program], sizes: Sizes) -> str:
    lines = ["digraph tape {", '  graph [fontname="Helvetica", color="#bbbbbb"];']
    lines.append('  node [shape=box, style="filled,rounded", fontname="Helvetica", fontsize=11];')
    lines.append('  edge [fontname="Helvetica", fontsize=9, color="#777777"];')
    for number, program in enumerate(programs):
        lines.append(f"  subgraph cluster_{number} {{")
        lines += ("    " + statement + ";" for statement in _statements(data, program, sizes, f"p{number}"))
        lines.append("  }")
    return "\n".join([*lines, "}"])


def _label(*lines: str) -> str:
    """Graphviz reads entities such as ``&lt;`` even in a quoted string."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return 'label="' + "\\n".join(printable(line)[:_LONGEST_LINE].translate(escapes) for line in lines if line) + '"'


def _colour(share: float) -> str:
    """On a square-root scale, since a few products would otherwise leave all else blank."""
    channels = (round(low + (high - low) * math.sqrt(share)) for low, high in zip(_CHEAP, _COSTLY, strict=True))
    return "#" + bytes(channels).hex()


def _statements(data: TapeData, program: Program, given: Sizes, prefix: str) -> Iterator[str]:
    sizes, sized = at_sizes(program, given, partial(verify_program, data, program))
    counts = [instruction.flops() for instruction in sized.instructions]
    total, most = sum(counts), max(counts, default=0)
    yield _label(program.name, f"{quantity(total)} FLOPs at {sizes_label(sizes)}")
    scope = decoded(data, program).scope
    # The node that holds each id's latest value.
    holders: dict[str, str] = {}

    def edge(ref: Ref, head: str) -> Iterator[str]:
        if ref.id not in holders and (kind := scope.kind(ref.id)) is not Kind.TEMPORARY:
            holders[ref.id] = f"{prefix}_tensor{len(holders)}"
            colour = "#d5ecd9" if kind is Kind.INPUT else "#dde7f5"
            yield f'{holders[ref.id]} [{_label(ref.id, kind)}, shape=ellipse, fillcolor="{colour}"]'
        if ref.id in holders:  # Otherwise it is a gradient, which starts at zero.
            yield f"{holders[ref.id]} -> {head} [{_label(' ' + shape_text(ref.shape))}]"

    for command, count in zip(decoded(data, program).commands, counts, strict=True):
        instruction, node = command.instruction, f"{prefix}_command{command.position}"
        work = f"{quantity(count)} FLOPs, {percent(ratio(count, total))}" if count else ""
        label = _label(f"{command.position} {instruction.name}", command.scope, work)
        yield f'{node} [{label}, fillcolor="{_colour(ratio(count, most))}"]'
        for ref in dict.fromkeys(instruction.reads):
            yield from edge(ref, node)
        holders.update((ref.id, node) for ref in instruction.writes)
    for number, (name, tensor_id) in enumerate(program.outputs.items()):
        node = f"{prefix}_output{number}"
        yield f'{node} [{_label(name, "output")}, shape=ellipse, fillcolor="#d5ecd9"]'
        yield from edge(scope.resolve(tensor_id), node)
