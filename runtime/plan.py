"""From a program to the steps that a back end runs, and the place of every buffer.

The program is lowered to a graph, which the passes rewrite in turn. The back end then selects its steps. Those that
depend only on weights are hoisted out of the run, and the buffers of the rest are placed in one arena. Under a
memory limit, the stages from aliasing on are repeated on variants of the graph, until one fits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

from tapegraph.opcodes.errors import DeviceError
from tapegraph.opcodes.limits import Limit
from tapegraph.opcodes.primitives.nodes import Composite, Node
from tapegraph.opcodes.primitives.patterns import Memo
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer, View
from tapegraph.opcodes.sizes import Sizes
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime import arena
from tapegraph.runtime.aliasing import choose_aliases, is_redundant
from tapegraph.runtime.collector import collector_paused
from tapegraph.runtime.dead_code import drop_dead_code
from tapegraph.runtime.devices import Target
from tapegraph.runtime.fusion import fuse
from tapegraph.runtime.graph import Graph, lower_program
from tapegraph.runtime.memory_limit import PlanSearch
from tapegraph.runtime.packing import constant_buffers
from tapegraph.runtime.protocols import Step
from tapegraph.runtime.rounding import round_operands
from tapegraph.runtime.row_fusion import fuse_rows


@dataclass(frozen=True)
class Plan:
    target: Target
    graph: Graph
    steps: Sequence[Any]
    offsets: Mapping[Buffer, int]
    arena_bytes: int
    # Steps that only depend on weights. What they write stays outside the arena, until a weight changes.
    packing: Sequence[Any]
    # How many steps each launch runs, if the back end joins them.
    launch_sizes: Sequence[int] = ()

    @cached_property
    def launches(self) -> list[range]:
        """The positions of the steps that each launch runs."""
        return list(starmap(range, pairwise(accumulate(self.launch_sizes or [1] * len(self.steps), initial=0))))

    @property
    def inputs(self) -> list[View]:
        return list(self.graph.inputs.values())

    @property
    def returned(self) -> list[View]:
        """What every run hands back: the results, then each check's flag. All are whole buffers in C order."""
        return [*self.graph.results.values(), *(check.failed for check in self.graph.checks)]

    @property
    def persistent_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.graph.persistent.values())

    @property
    def packed_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in {buffer for step in self.packing for buffer in step.writes})

    @cached_property
    def argument_bytes(self) -> int:
        return planner_of(self.target).argument_bytes(self)

    @cached_property
    def own_bytes(self) -> int:
        """All that a session allocates to run it, besides the tape's tensors."""
        return self.arena_bytes + self.packed_bytes + self.argument_bytes

    @property
    def cycles(self) -> float:
        planner = planner_of(self.target)
        return sum(planner.step_cycles(self.steps)) + planner.launch_cycles * len(self.launches)


class StepTable(NamedTuple):
    """Steps to plain values and back, with a number in place of each buffer."""

    write: Callable[[Sequence[Any], Callable[[Buffer], int]], object]
    read: Callable[[Any, Sequence[Buffer]], Sequence[Any]]


class Planner(NamedTuple):
    """A back end's part in planning, and its traits. It needs neither a compiler nor the device."""

    select_steps: Callable[[Sequence[Node], Target], Sequence[Step]]
    # Roughly how long each step takes, in the device's clock cycles.
    step_cycles: Callable[[Sequence[Any]], Iterable[float]]
    # Whether it runs a composite node whole.
    has_kernel: Callable[[Composite, Target], bool] = lambda node, target: False
    # If it has row kernels, whether one should take so many rows of such a length.
    takes_rows: Callable[[int, int], bool] | None = None
    # Whether a node's operands are rounded beforehand, where the precision is bfloat16.
    rounds: Callable[[Node, Target], bool] = lambda node, target: False
    # Whether it keeps packed copies of weights between runs.
    packs_weights: bool = False
    # Whether it reads inputs where the caller has them, so that they must not be overwritten.
    borrows_inputs: bool = False
    # If its steps grow in number with a buffer's size, a limit on that size: planning for an absurd one never ends.
    largest_buffer: Limit | None = None
    # The device memory that a bound plan takes for its steps' arguments.
    argument_bytes: Callable[[Plan], int] = lambda plan: 0
    # Joins nodes that one kernel can run together, given the buffers that share another's memory.
    join_nodes: Callable[[list[Node], Mapping[Buffer, Buffer]], list[Node]] = lambda nodes, owners: nodes
    # If steps can share a launch: the positions of those that each launch runs, in the order to run them.
    schedule: Callable[[Sequence[Any], Graph, Target], Sequence[Sequence[int]]] | None = None
    # What a launch costs besides the cycles of its steps.
    launch_cycles: float = 0
    # A result of fewer bytes does not overwrite its input, so that the input's other readers may run later.
    smallest_in_place: int = 0
    # The buffers that a step holds but may never touch, such as a library's workspace. They count as no traffic.
    reserved_buffers: Callable[[Any], Sequence[Buffer]] = lambda step: ()
    # If its plans can be cached on disk, how their steps are stored.
    step_table: StepTable | None = None


def planner_of(target: Target) -> Planner:
    planner: Planner = target.module("planning").PLANNER
    return planner


def passes(target: Target) -> list[tuple[str, Callable[[Graph], None]]]:
    """By name, in order. Each rewrites the graph in place."""
    planner = planner_of(target)
    fusion: list[tuple[str, Callable[[Graph], None]]] = [("fusion", fuse), ("dead code elimination", drop_dead_code)]
    rounding = "rounding", partial(round_operands, rounds=lambda node: planner.rounds(node, target))
    if planner.takes_rows:
        fusion.append(("row fusion", partial(fuse_rows, takes=planner.takes_rows)))
    smallest = planner.smallest_in_place if target.keeps_copies else 0
    alias = partial(choose_aliases, borrows_inputs=planner.borrows_inputs, packs_weights=_packs(target))
    return [
        ("decomposition", partial(_decompose, target=target)),
        ("dead code elimination", drop_dead_code),
        *([rounding] if target.precision == "bfloat16" else []),
        *(fusion if target.fuse else []),
        ("aliasing", partial(alias, smallest=smallest)),
    ]


def _packs(target: Target) -> bool:
    return planner_of(target).packs_weights and target.keeps_copies


@collector_paused()
def make_plan(data: TapeData, program: Program, sizes: Sizes, target: Target, keep: Sequence[str] = ()) -> Plan:
    search = _search(data, program, sizes, target, keep)
    if target.memory_limit is None:
        return search.usual
    room = target.memory_limit - data.tensor_bytes
    if search.usual.own_bytes > room and search.smallest.own_bytes > room:
        least = data.tensor_bytes + search.smallest.own_bytes
        raise DeviceError(
            f"program {program.name!r} at {program.sizes_text(sizes)} does not fit into the memory limit of "
            f"{target.memory_limit:,} bytes: the least that would do is {least:,} bytes"
        )
    return replace(search.fastest(room), target=target)


@collector_paused()
def least_session_bytes(data: TapeData, program: Program, sizes: Sizes, target: Target) -> int:
    """The lowest memory limit under which the program runs."""
    return data.tensor_bytes + _search(data, program, sizes, target, ()).smallest.own_bytes


def _search(data: TapeData, program: Program, sizes: Sizes, target: Target, keep: Sequence[str]) -> PlanSearch:
    graph = lower_program(data, program, sizes, keep)
    for _, rewrite in passes(target)[:-1]:
        rewrite(graph)
    return PlanSearch(graph, target, _finish)


def _finish(graph: Graph, target: Target) -> Plan:
    _, last_pass = passes(target)[-1]
    last_pass(own := replace(graph, nodes=list(graph.nodes), owners={}))
    return plan_graph(own, target)


def plan_graph(graph: Graph, target: Target) -> Plan:
    """Select the steps of a graph that has been through the passes, and place its buffers."""
    planner = planner_of(target)
    if limit := planner.largest_buffer:
        largest = max((buffer.nbytes for node in graph.nodes for buffer in (*node.reads, *node.writes)), default=0)
        if largest > max(limit.default, limit.value):
            raise limit.refusal(f"out of memory: program {graph.program!r} has a tensor of {largest:,} bytes")
    nodes = [node for node in graph.nodes if not is_redundant(node, graph)]
    nodes = planner.join_nodes(nodes, graph.owners)
    selected, shared = planner.select_steps(nodes, target), {*graph.owners, *graph.owners.values()}
    packed = constant_buffers(selected, graph.roots | shared) if _packs(target) else set()
    packing = [step for step in selected if not packed.isdisjoint(step.writes)]
    steps = [step for step in selected if packed.isdisjoint(step.writes)]
    groups = planner.schedule(steps, graph, target) if planner.schedule else []
    steps = [steps[position] for group in groups for position in group] or steps
    # The steps of a launch run at the same time, so none may get the memory that another gives up.
    times = [0, *(time for time, group in enumerate(groups or zip(steps), 1) for _ in group), len(steps) + 1]
    lifetimes = {
        owner: (times[uses[0][0]], times[uses[-1][0]])
        for owner, uses in buffer_uses(graph, steps).items()
        if not isinstance(owner, PersistentBuffer) and owner not in packed
    }
    offsets, arena_bytes = arena.place(lifetimes, target.guard_bytes)
    return Plan(target, graph, steps, offsets, arena_bytes, packing, list(map(len, groups)))


def _decompose(graph: Graph, target: Target) -> None:
    has_kernel, memo, nodes = planner_of(target).has_kernel, Memo[list[Node]](), list[Node]()
    for node in graph.nodes:
        if isinstance(node, Composite) and not has_kernel(node, target):
            parts, renaming = memo.recall(node.pattern, node.buffers, node.decompose)
            nodes += [part.repeated(renaming, node.commands) for part in parts]
        else:
            nodes.append(node)
    graph.nodes = nodes


def buffer_uses(graph: Graph, steps: Sequence[Step]) -> dict[Buffer, list[tuple[int, Buffer]]]:
    """For each owner of memory, when it is used and under which alias. Time 0 is before the first step."""
    before = [view.buffer for view in graph.inputs.values()]
    uses = defaultdict(list)
    for time, buffers in enumerate([before, *([*step.reads, *step.writes] for step in steps), graph.returned]):
        for buffer in buffers:
            uses[graph.owners.get(buffer, buffer)].append((time, buffer))
    return uses
