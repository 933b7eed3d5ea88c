"""Turns primitives into kernel launches: which kernel, on what grid, with what arguments.

``selection`` goes through the nodes, and hands each to the module for its kind. Nothing here imports the driver or a
compiler, so a plan for CUDA can be made on any machine.
"""

from tapegraph.opcodes.limits import GPU_BYTES
from tapegraph.runtime.cuda.planning.batching import launch_groups, table_bytes
from tapegraph.runtime.cuda.planning.selection import select_steps
from tapegraph.runtime.cuda.planning.steps import step_cycles
from tapegraph.runtime.plan import Planner

# A map takes a launch for every 2**31 elements, hence the limit.
PLANNER = Planner(
    select_steps,
    step_cycles,
    packs_weights=True,
    largest_buffer=GPU_BYTES,
    argument_bytes=table_bytes,
    launch_groups=launch_groups,
)
