"""Times single operations on a device, and fits the weights that ``estimate`` needs. It is done once, and cached."""

import json
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.reports import calibration_programs
from tapegraph.reports.estimate import ANY_KERNEL, Calibration, MemorySpeed, step_features
from tapegraph.runtime import cache
from tapegraph.runtime.devices import Target
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.plan import Plan, make_plan
from tapegraph.tape import Tape, data_of

FOLDER = "calibrations"
_ROUNDS, _FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 2, 100, 0.012
# A kind of kernel gets weights of its own if it was timed this often.
_FEWEST_SAMPLES = 4


def calibration_of(target: Target) -> Calibration:
    target = replace(target, memory_limit=None)
    device = target.module("backend").identity(target) if target.backend == "cuda" else sorted(target.machine.features)
    settings = (
        target.name,
        target.threads,
        target.precision,
        target.allow_tf32,
        target.allow_winograd,
        target.allow_cudnn,
    )
    sources = [cache.source_digest(Path(each).parent) for each in (cache.__file__, __file__)]
    key = repr((platform.node(), device, settings, sources))
    if (stored := cache.load(key, FOLDER)) is None:
        cache.store(key, stored := json.dumps(asdict(_calibrate(target))).encode(), FOLDER)
    fields = json.loads(stored)
    return Calibration(**fields | {"memory": MemorySpeed(**fields["memory"])})


class _Timing(NamedTuple):
    plan: Plan
    # Of a run, and of each step.
    seconds: float
    parts: Array


def _calibrate(target: Target) -> Calibration:
    ((_, replay_seconds, _),) = _timings(lambda: [calibration_programs.nothing()], target)
    streams = _timings(partial(calibration_programs.streams, target), target)
    distances = [plan.persistent_bytes for plan, _, _ in streams]
    # Two vectors are read and one is written. No cache is slower than a larger one, whatever the launches add.
    speeds = [max(seconds - replay_seconds, seconds / 2) / plan.persistent_bytes for plan, seconds, _ in streams]
    memory = MemorySpeed(distances, np.minimum.accumulate(speeds[::-1])[::-1].tolist())
    samples = defaultdict(list)
    for plan, seconds, parts in _timings(partial(calibration_programs.operations, target), target):
        # Timing a step by itself costs more than running it in a replay does.
        parts = np.maximum(parts - (parts.sum() + replay_seconds - seconds) / len(parts), parts / 4)
        for step, features, took in zip(plan.steps, step_features(plan, memory), parts, strict=True):
            for kind in (step.kernel, ANY_KERNEL):
                samples[kind].append([*features, took])
    fitted = {kind: _fit(np.array(rows)) for kind, rows in samples.items() if len(rows) >= _FEWEST_SAMPLES}
    return Calibration(replay_seconds, memory, fitted)


def _timings(tapes: Callable[[], Iterable[Tape]], target: Target) -> list[_Timing]:
    """The middle one of several rounds, as other work may slow the device for a whole round of one program."""
    rounds = [[_timed(tape, target) for tape in tapes()] for _ in range(_ROUNDS)]
    return [sorted(each, key=lambda timing: timing.seconds)[_ROUNDS // 2] for each in zip(*rounds, strict=True)]


def _timed(tape: Tape, target: Target) -> _Timing:
    data = data_of(tape)
    (program,) = data.programs.values()
    whole: list[float] = []
    parts = []
    with closing(Executor(data, target)) as executor:
        executor.run(program.name, {})
        _, replay = executor.prepare(program, [])
        while len(whole) < _FEWEST_RUNS or (len(whole) < _MOST_RUNS and sum(whole) < _SECONDS):
            start = time.perf_counter()
            executor.run(program.name, {})
            whole.append(time.perf_counter() - start)
            parts.append(replay.timed([]))
    # The first runs meet cold caches, and threads that have not yet found their cores.
    later, plan = slice(len(whole) // 2, None), make_plan(data, program, {BATCH_NAME: 1}, target)
    return _Timing(plan, float(np.median(whole[later])), np.median(parts[later], axis=0))


def _fit(samples: Array) -> list[float]:
    """Least squares of the relative error, with no negative weight. A row is a step's features, and its seconds."""
    features, seconds = samples[:, :-1], np.maximum(samples[:, -1], 1e-9)
    # Long steps count for more, as they do in a program's time.
    emphasis = seconds**0.125
    rows, count, fits = features * (emphasis / seconds)[:, None], features.shape[1], []
    scale = np.maximum(np.abs(rows).max(axis=0), 1e-30)
    for used in (list(each) for size in range(1, count + 1) for each in combinations(range(count), size)):
        weights = np.zeros(count)
        weights[used] = np.linalg.lstsq((rows / scale)[:, used], emphasis, rcond=None)[0] / scale[used]
        if weights.min() >= 0:
            fits.append((np.linalg.norm(rows @ weights - emphasis), weights))
    best = min(fits, key=lambda fit: fit[0])[1]
    # A fit of relative errors comes out low, so it is scaled to the steps' total.
    return [float(weight) for weight in best * seconds.sum() / (features @ best).sum()]
