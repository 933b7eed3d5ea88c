"""Each launch of a program: how long it takes, and how much of a multiprocessor it can fill."""

import numpy as np
from cuda.bindings import driver as cu

from tapegraph.runtime.cuda.driver.api import call
from tapegraph.runtime.cuda.driver.context import context_of
from tapegraph.runtime.cuda.planning.batching import kernel_of
from tapegraph.runtime.cuda.planning.steps import Launch
from tapegraph.runtime.verifier import decoded

_ATTRIBUTES = {
    "registers": cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
    "shared_bytes": cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
    "local_bytes": cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
}


def profile(executor, program, inputs, runs):
    """A row for each launch, in order. Its time is the median of ``runs``, between two events of the graph."""
    arrays = [inputs[name] for name in program.inputs]
    plan, replay = executor.prepare(program, [array.shape for array in arrays])
    recorded = decoded(executor.snapshot(), program).commands
    times, context, rows = np.array([replay.timed(arrays) for _ in range(runs)]), context_of(0), []
    names = replay.kernel_names()
    for group in plan.launches:
        steps = [plan.steps[position] for position in group]
        commands = [recorded[position] for step in steps for position in step.commands]
        row = {
            "kernel": " ".join(dict.fromkeys(names[position] for position in group)),
            "opcodes": " ".join(dict.fromkeys(command.instruction.name for command in commands)),
            "scope": commands[0].scope if commands else "",
            "seconds": float(np.median(times[:, group].sum(axis=1))),
        }
        rows.append(row | _resources(context, steps) if isinstance(steps[0], Launch) else row)
    return rows


def _resources(context, launches):
    kernel = kernel_of(launches)
    with context:
        function, threads = context.function(kernel), kernel.template.threads
        return {
            "blocks": sum(launch.blocks for launch in launches),
            "threads": threads,
            "blocks_per_multiprocessor": call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, 0),
        } | {name: call(cu.cuFuncGetAttribute, attribute, function) for name, attribute in _ATTRIBUTES.items()}
