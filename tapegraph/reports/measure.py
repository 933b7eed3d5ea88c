"""Times each kernel of a plan as it really runs, and traces it back to its commands."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.reports.roofline import Roofline, roofline_over
from tapegraph.reports.text import ratio
from tapegraph.reports.work import Work, step_work
from tapegraph.runtime.arrays import convert_inputs
from tapegraph.runtime.backend import Replay, kernels_run
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.plan import Plan

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 200, 1.5


@dataclass(frozen=True)
class KernelTime:
    index: int
    kernel: str
    commands: list[int]
    seconds: float
    share: float
    flops: float
    bytes: int
    flops_per_second: float
    bytes_per_second: float
    roofline_share: float
    bound: str
    # Why it is well above the roof, if it is.
    above_roof: str | None


@dataclass(frozen=True)
class Measurement:
    """Every time is a mean over the fastest quarter of ``runs`` runs."""

    runs: int
    replay_seconds: float
    kernel_seconds: float
    roofline: Roofline
    kernels: list[KernelTime]


def measure_plan(
    data: TapeData, program: Program, plan: Plan, inputs: Mapping[str, object] | None = None
) -> Measurement:
    """Runs on a copy of the tensors, at the plan's sizes and on its device."""
    with closing(Executor(data, plan.target)) as executor:
        inputs = _made_up_inputs(executor, program, plan) if inputs is None else inputs
        executor.run(program.name, inputs)  # This compiles, and refuses bad inputs.
        arrays = convert_inputs(program, program.inputs, inputs)
        _, replay = executor.prepare(program, [array.shape for array in arrays])
        whole, parts = _alternate(replay, arrays)
        names = kernels_run(plan, replay)
    seconds = _undisturbed(parts)
    works = step_work(plan, seconds)
    roofline = _roofline(plan, works, seconds)
    bounds = _bounds(plan, roofline, works, seconds)
    total, kernels = sum(seconds), []
    for index, (step, took, work) in enumerate(zip(plan.steps, seconds, works, strict=True)):
        flops, moved = work.flops, work.bytes
        kernels.append(
            KernelTime(
                index=index,
                kernel=names[index],
                commands=list(step.commands),
                seconds=took,
                share=ratio(took, total),
                flops=flops,
                bytes=moved,
                flops_per_second=ratio(flops, took),
                bytes_per_second=ratio(moved, took),
                roofline_share=ratio(roofline.least_seconds(flops, moved), took),
                bound=bounds[index],
                above_roof=roofline.excuse(work, took) if took else None,
            )
        )
    (replay_seconds,) = _undisturbed([[each] for each in whole])
    return Measurement(len(whole), replay_seconds, total, roofline, kernels)


def _bounds(plan: Plan, roofline: Roofline, works: Sequence[Work], seconds: Sequence[float]) -> dict[int, str]:
    """Steps that share a launch are judged together."""
    bounds: dict[int, str] = {}
    for group in plan.launches:
        flops, moved = sum(works[at].fewest_flops for at in group), sum(works[at].bytes for at in group)
        bounds |= dict.fromkeys(group, roofline.bound(flops, moved, sum(seconds[at] for at in group)))
    return bounds


def _roofline(plan: Plan, works: Sequence[Work], seconds: Sequence[float]) -> Roofline:
    """For the type that most results have."""
    written = [buffer for step in plan.steps for buffer in step.writes if buffer.dtype in FLOATS]
    doubles = sum(buffer.count if buffer.dtype == FLOAT64 else -buffer.count for buffer in written) > 0
    return roofline_over(plan.target, FLOAT64 if doubles else FLOAT32, list(zip(works, seconds, strict=True)))


def _alternate(replay: Replay, arrays: Sequence[Array]) -> tuple[list[float], list[list[float]]]:
    """Plain and timed runs take turns, so that both meet the same load and clock speed."""
    whole: list[float] = []
    parts = []
    while len(whole) < _FEWEST_RUNS or (len(whole) < _MOST_RUNS and sum(whole) < _SECONDS):
        start = time.perf_counter()
        replay(arrays)
        whole.append(time.perf_counter() - start)
        parts.append(replay.timed(arrays))
    return whole, parts


def _undisturbed(runs: Sequence[Sequence[float]]) -> list[float]:
    """Whole runs are chosen: each part's own median would skip the delays that every real run has somewhere."""
    fastest = sorted(runs, key=sum)[: -(-len(runs) // 4)]
    return [float(mean) for mean in np.mean(fastest, axis=0)]


def _made_up_inputs(executor: Executor, program: Program, plan: Plan) -> dict[str, Array]:
    """Floats between 0 and 1 suit images, probabilities and logarithms alike."""
    random = np.random.default_rng(0)
    checks, inputs = plan.graph.checks, {}
    for name, view in plan.graph.inputs.items():
        # Indices may be sliced or reshaped before they are checked. The lowest limit suits every check.
        limits = [check.limit for check in checks if check.indices.buffer is view.buffer]
        if view.dtype in FLOATS and not limits:
            values: Array = random.uniform(0.05, 0.95, view.shape)
        else:
            limit = 2 if view.dtype == BOOL else min(limits or [check.limit for check in checks] or [2])
            values = random.integers(0, max(1, limit), view.shape)
        inputs[name] = np.asarray(values, view.dtype)
    zeros = {name: value if value.dtype in FLOATS else np.zeros_like(value) for name, value in inputs.items()}
    for candidate in (inputs, zeros):
        try:
            executor.run(program.name, candidate)
        except InputError as error:
            refusal = error
        else:
            return candidate
    raise InputError(f"made-up inputs do not suit this program, so give real ones with -i: {refusal}")
