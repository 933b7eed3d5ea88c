"""Predicts the time of each step of a plan, from the plan alone and a calibration of the device.

A step has three features: that it is launched, the cycles that the back end's cost model counts for it, and the time
that its bytes take. That depends on the cache that still holds them, and so on their *reuse distance*: how much else
was touched since their last use. A calibration weighs the three for each kind of kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.reports.work import touched_bytes
from tapegraph.runtime.plan import Plan, planner_of

# The key of the weights that were fitted to all kernels, for a kind that the calibration did not meet.
ANY_KERNEL = ""


@dataclass(frozen=True)
class MemorySpeed:
    """The seconds that a byte takes, at each of some rising reuse distances."""

    distances: list[int]
    seconds: list[float]

    def of(self, nbytes: Sequence[int], distances: Sequence[int]) -> Array:
        return np.interp(np.log(np.maximum(distances, 1)), np.log(self.distances), self.seconds) * nbytes


@dataclass(frozen=True)
class Calibration:
    # What a run takes besides its steps.
    replay_seconds: float
    memory: MemorySpeed
    # By kind of kernel: the seconds for one of each feature.
    weights: dict[str, list[float]]


@dataclass(frozen=True)
class Estimate:
    """``seconds`` is that of a whole replay. Each step has its commands, and its part of that."""

    seconds: float
    steps: list[tuple[tuple[int, ...], float]]


def estimate_plan(plan: Plan, calibration: Calibration) -> Estimate:
    weights = [calibration.weights.get(step.kernel, calibration.weights[ANY_KERNEL]) for step in plan.steps]
    seconds = (step_features(plan, calibration.memory) * np.reshape(weights, (-1, 3))).sum(axis=1)
    shared = calibration.replay_seconds / max(1, len(seconds))
    steps = [(step.commands, float(own + shared)) for step, own in zip(plan.steps, seconds, strict=True)]
    return Estimate(float(seconds.sum()) + calibration.replay_seconds, steps)


def step_features(plan: Plan, memory: MemorySpeed) -> Array:
    """A row for each step."""
    planner, features = planner_of(plan.target), np.zeros((len(plan.steps), 3))
    for group in plan.launches:
        features[group, 0] = 1 / len(group)
    features[:, 1] = cycles = list(planner.step_cycles(plan.steps))
    if accesses := _accesses(plan, cycles):
        steps, nbytes, distances = zip(*accesses, strict=True)
        np.add.at(features[:, 2], list(steps), memory.of(nbytes, distances))
    return features


def _accesses(plan: Plan, cycles: Sequence[float]) -> list[tuple[int, int, int]]:
    """The step, the bytes and the reuse distance of each use of a buffer. A replay follows one just like it."""
    owners = plan.graph.owners
    touched = [{owners.get(key, key): nbytes for key, nbytes in each} for each in touched_bytes(plan, cycles)]
    outside = {buffer: nbytes for each in touched for buffer, nbytes in each.items() if buffer not in plan.offsets}
    footprint = plan.arena_bytes + sum(outside.values())
    # By a buffer, or in the arena by an offset, which a new buffer takes over from an old one.
    last_use: dict[Buffer | int, int] = {}
    clock, accesses = 0, []
    for step, each in [*enumerate(touched)] * 2:
        start, clock = clock, clock + sum(each.values())
        for buffer, nbytes in each.items():
            place = plan.offsets.get(buffer, buffer)
            accesses.append((step, nbytes, min(footprint, clock - last_use.get(place, start))))
            last_use[place] = clock
    return accesses[len(accesses) // 2 :]
