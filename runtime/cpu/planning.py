"""Chooses the CPU's kernels and workspaces. It needs no compiler."""

from collections.abc import Sequence
from dataclasses import replace

from tapegraph.opcodes.primitives.attention import Attention, AttentionGradient
from tapegraph.opcodes.primitives.nodes import Compute, Contract, Convolve, Node, Reduce, Scatter
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.cpu.calls import Call
from tapegraph.runtime.cpu.steps.attention import add_attention, add_attention_gradient, has_kernel
from tapegraph.runtime.cpu.steps.convolutions import add_convolution
from tapegraph.runtime.cpu.steps.maps import add_map, add_scatter
from tapegraph.runtime.cpu.steps.pairs import in_pairs
from tapegraph.runtime.cpu.steps.products import add_product
from tapegraph.runtime.cpu.steps.reductions import add_reduction
from tapegraph.runtime.cpu.steps.rows import ROW_LENGTHS, add_rows
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.cpu.steps.winograd import add_winograd, choose_winograd
from tapegraph.runtime.cpu.stored import read_calls, write_calls
from tapegraph.runtime.devices import Target
from tapegraph.runtime.implicit_gemm import Gemm
from tapegraph.runtime.packing import constant_buffers
from tapegraph.runtime.plan import Planner, StepTable
from tapegraph.runtime.rounding import is_worth_rounding
from tapegraph.runtime.selection import select_by_pattern

# A plan gets a thread for each so many cycles. Sharing a small one out would send its tensors between caches.
PLAN_CYCLES_PER_THREAD = 250_000


def select_steps(nodes: Sequence[Node], target: Target) -> Sequence[Call]:
    fixed = constant_buffers(nodes) if target.keeps_copies else set()
    calls = _calls(nodes, target, fixed)
    threads = max(1, int(sum(call.cycles for call in calls) // PLAN_CYCLES_PER_THREAD))
    is_too_wide = any(call.threads > threads for call in calls)
    return _calls(nodes, replace(target, threads=threads), fixed) if is_too_wide else calls


def _calls(nodes: Sequence[Node], target: Target, fixed: set[Buffer]) -> list[Call]:
    def select(node: Node) -> Schedule:
        schedule = Schedule(target.machine, target.threads, fixed)
        _add_node(schedule, node, target.allow_winograd)
        return schedule

    return select_by_pattern(nodes, select, target.keeps_copies, fixed)


def _add_node(schedule: Schedule, node: Node, allow_winograd: bool) -> None:
    if isinstance(node, Scatter):
        add_scatter(schedule, node)
    elif isinstance(node, Attention):
        add_attention(schedule, node)
    elif isinstance(node, AttentionGradient):
        add_attention_gradient(schedule, node)
    else:
        assert isinstance(node, Compute)
        _add_compute(schedule, node, allow_winograd)


def _add_compute(schedule: Schedule, node: Compute, allow_winograd: bool) -> None:
    if node.core is None:
        (add_map if node.element_wise else add_rows)(schedule, node.map)
    elif isinstance(node.core, Reduce):
        add_reduction(schedule, node.core, node.map)
    elif isinstance(core := in_pairs(schedule, node.core, len(node.map.shape)), Contract):
        add_product(schedule, Gemm(core.a, core.b, node.map), is_matrix=True)
    elif allow_winograd and (winograd := choose_winograd(schedule, core, node.map.shape)):
        add_winograd(schedule, winograd, core, node.map)
    else:
        add_convolution(schedule, core, node.map)


def rounds(node: Node, target: Target) -> bool:
    """Winograd's algorithm needs float32, and mostly saves more than bfloat16 does."""
    if not is_worth_rounding(node):
        return False
    if not (isinstance(node, Compute) and isinstance(node.core, Convolve) and target.allow_winograd):
        return True
    schedule = Schedule(target.machine, target.threads, constant_buffers([node]))
    return choose_winograd(schedule, node.core, node.map.shape, direct_speedup=2) is None


def step_cycles(calls: Sequence[Call]) -> list[float]:
    return [call.cycles / call.threads for call in calls]


PLANNER = Planner(
    select_steps,
    step_cycles,
    has_kernel,
    lambda rows, length: length in ROW_LENGTHS,
    rounds,
    packs_weights=True,
    borrows_inputs=True,
    step_table=StepTable(write_calls, read_calls),
)
