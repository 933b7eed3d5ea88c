"""Where a plan's memory goes: what stays, what is temporary, and what is alive at the peak."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from tapegraph.opcodes.primitives.nodes import Compute
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.opcodes.tape_data import Kind, TapeData
from tapegraph.runtime.plan import Plan, buffer_uses

PARAMETER_KINDS = (Kind.PARAMETER, Kind.FROZEN)


@dataclass(frozen=True)
class LiveTensor:
    """Only an input or a command's result has an id. The others are a command's partial results and workspaces."""

    kind: str
    id: str | None
    command: int | None
    shape: list[int]
    bytes: int


class Life(NamedTuple):
    """A temporary, from one time up to another. Time 0 is before the first step."""

    buffer: Buffer
    start: int
    end: int
    kind: str
    id: str | None
    command: int | None


@dataclass(frozen=True)
class Moment:
    """The temporaries in use while a kernel runs. ``command`` is the costliest that the kernel serves."""

    command: int | None
    bytes: int


@dataclass(frozen=True)
class Memory:
    parameter_bytes: int
    optimizer_bytes: int
    state_bytes: int
    packed_bytes: int
    launch_bytes: int
    # A session holds the whole tape, also the tensors that only other programs use.
    unused_bytes: int
    session_bytes: int
    peak: Moment
    alive_at_peak: list[LiveTensor]
    timeline: list[Moment]


def session_bytes(data: TapeData, plan: Plan) -> int:
    """All that a fresh session allocates to run the plan."""
    return data.tensor_bytes + plan.own_bytes


def temporary_lives(plan: Plan, flops: Sequence[int]) -> list[Life]:
    """``flops`` has each command's count. A result that overwrites another tensor takes its memory over."""
    labels, lives = _labels(plan, flops), []
    for owner, history in buffer_uses(plan.graph, plan.steps).items():
        if owner in plan.offsets:
            starts = [next(uses) for _, uses in groupby(history, key=itemgetter(1))]
            for (start, buffer), (end, _) in pairwise([*starts, (history[-1][0] + 1, owner)]):
                lives.append(Life(buffer, start, end, *labels[buffer]))
    return lives


def most_held(lives: Sequence[Life], groups_of: Callable[[int], Iterable[str]]) -> dict[str, int]:
    """For each group of commands, the most bytes that the temporaries which they make take at one time."""
    changes: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for life in lives:
        for group in () if life.command is None else groups_of(life.command):
            changes[group][life.start] += life.buffer.nbytes
            changes[group][life.end] -= life.buffer.nbytes
    return {group: max(accumulate(each[time] for time in sorted(each))) for group, each in changes.items()}


def describe_memory(data: TapeData, plan: Plan, flops: Sequence[int], lives: Sequence[Life]) -> Memory:
    def held(*kinds: Kind) -> int:
        return sum(buffer.nbytes for name, buffer in plan.graph.persistent.items() if data.tensors[name].kind in kinds)

    changes = [0] * (len(plan.steps) + 3)
    for life in lives:
        changes[life.start] += life.buffer.nbytes
        changes[life.end] -= life.buffer.nbytes
    commands = [None, *(_costliest(step.commands, flops) for step in plan.steps), None]
    moments = list(map(Moment, commands, accumulate(changes)))
    peak = max(range(len(moments)), key=lambda time: moments[time].bytes)
    alive = [life for life in lives if life.start <= peak < life.end and life.buffer.nbytes]
    return Memory(
        parameter_bytes=held(*PARAMETER_KINDS),
        optimizer_bytes=held(Kind.OPTIMIZER),
        state_bytes=held(Kind.STATE, Kind.COUNTER),
        packed_bytes=plan.packed_bytes,
        launch_bytes=plan.argument_bytes,
        unused_bytes=data.tensor_bytes - held(*Kind),
        session_bytes=session_bytes(data, plan),
        peak=moments[peak],
        alive_at_peak=sorted(_described(plan, alive), key=lambda each: -each.bytes),
        timeline=moments[1:-1],
    )


def _costliest(commands: Sequence[int], flops: Sequence[int]) -> int | None:
    """The command that fused ones go by."""
    return max(commands, key=flops.__getitem__, default=None)


def _labels(plan: Plan, flops: Sequence[int]) -> dict[Buffer, tuple[str, str | None, int | None]]:
    """Each buffer's kind and id, and the command that makes it."""
    graph = plan.graph
    labels: dict[Buffer, tuple[str, str | None, int | None]] = {
        buffer: ("workspace", None, _costliest(step.commands, flops))
        for step in reversed(plan.steps)
        for buffer in (*step.reads, *step.writes)
    }
    # No step or node writes a result that has no elements.
    labels |= {buffer: ("result", buffer.label, None) for buffer in graph.returned if not buffer.count}
    for node in graph.nodes:
        writers = {ref.id: at for at in node.commands for ref in graph.commands[at].instruction.writes}
        for buffer in node.writes:
            if buffer.label in writers:
                labels[buffer] = "result", buffer.label, writers[buffer.label]
            else:
                labels[buffer] = "partial", None, _costliest(node.commands, flops)
    return labels | {view.buffer: ("input", name, None) for name, view in graph.inputs.items()}


def _described(plan: Plan, lives: Sequence[Life]) -> Iterator[LiveTensor]:
    """A buffer is flat. Its shape is that of its tensor, or else of the view through which a node fills it."""
    graph, wanted = plan.graph, {life.buffer for life in lives}
    makers = [node for node in graph.nodes if isinstance(node, Compute) and not wanted.isdisjoint(node.writes)]
    views = [*(view for node in makers for view in node.map.outputs), *plan.inputs]
    shapes = {view.buffer: view.shape for view in views if view.count == view.buffer.count}
    for buffer, _, _, kind, name, command in lives:
        written = () if command is None else graph.commands[command].instruction.writes
        named = (ref.sizes for ref in written if ref.id == name and ref.count == buffer.count)
        yield LiveTensor(kind, name, command, list(next(named, shapes.get(buffer, [buffer.count]))), buffer.nbytes)
