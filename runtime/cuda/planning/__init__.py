"""Turns primitives into kernel launches: which kernel, on what grid, with what arguments.

``selection`` goes through the nodes, and hands each to the module for its kind, and ``scheduling`` joins the steps
into launches. Nothing here imports the driver or a compiler, so a plan for CUDA can be made on any machine.
"""

from tapegraph.opcodes.limits import GPU_BYTES
from tapegraph.runtime.cuda.planning.attention import has_kernel
from tapegraph.runtime.cuda.planning.batching import table_bytes
from tapegraph.runtime.cuda.planning.pairs import pair_reductions
from tapegraph.runtime.cuda.planning.rows import takes_rows
from tapegraph.runtime.cuda.planning.scheduling import schedule
from tapegraph.runtime.cuda.planning.selection import select_steps
from tapegraph.runtime.cuda.planning.steps import LAUNCH_CYCLES, reserved_buffers, step_cycles
from tapegraph.runtime.plan import Planner

# A map takes a launch for every 2**31 elements, hence the limit.
PLANNER = Planner(
    select_steps,
    step_cycles,
    has_kernel=has_kernel,
    takes_rows=takes_rows,
    packs_weights=True,
    largest_buffer=GPU_BYTES,
    argument_bytes=table_bytes,
    join_nodes=pair_reductions,
    schedule=schedule,
    launch_cycles=LAUNCH_CYCLES,
    smallest_in_place=2**17,
    reserved_buffers=reserved_buffers,
)
