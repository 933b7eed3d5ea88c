"""Describes a convolution to cuDNN, and chooses its engine. Nothing here runs on the GPU."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tapegraph.opcodes.primitives.nodes import ConvPass
from tapegraph.runtime.cuda.libraries.cudnn_api import (
    CROSS_CORRELATION,
    DATA_FLOAT,
    HEUR_MODE_A,
    Api,
    Attribute,
    Kind,
    Note,
    NotSupportedError,
    Setting,
)
from tapegraph.runtime.cuda.libraries.library import LibraryError
from tapegraph.runtime.cuda.planning.cudnn import Problem

# The unique ids of x, w and y.
_IDS = 1, 2, 3
# What engines ask for at most. Every buffer has more.
_TENSOR_ALIGNMENT = 16
_MOST_ENGINES, _MOST_NOTES = 128, 32
# Each pass's descriptor, the middle of its attributes' names, and their ends for x, w and y.
_OPERATIONS = {
    ConvPass.OUTPUT: (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD", "X", "W", "Y"),
    ConvPass.INPUT: (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", "DX", "W", "DY"),
    ConvPass.WEIGHT: (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER", "X", "DW", "DY"),
}


class Device(NamedTuple):
    """The settings that name the GPU to an operation graph, to the heuristics and to a plan."""

    graph: Sequence[Setting]
    heuristics: Sequence[Setting]
    plan: Sequence[Setting]

    @classmethod
    def of_handle(cls, handle: object) -> "Device":
        return cls([(Attribute.OPERATIONGRAPH_HANDLE, handle)], [], [(Attribute.EXECUTION_PLAN_HANDLE, handle)])


class ExecutionPlan(NamedTuple):
    descriptor: int
    # Its engine's place in the heuristics' order.
    rank: int


def choose_plan(api: Api, scope: ExitStack, device: Device, problem: Problem, room: int) -> ExecutionPlan | None:
    """The first engine in the heuristics' order that adds as we allow, and needs at most ``room`` bytes of workspace.

    Timing the engines would give other bits from one session to the next.
    """
    # Any other note, known or not, rules an engine out: atomics, FFT, Winograd, narrower operands or sums.
    allowed = {Note.STRICT_NAN_PROP, *([Note.TENSOR_CORE] if problem.allow_tf32 else [])}
    try:
        configurations = _ranked(api, scope, device, problem)
    except NotSupportedError:
        return None
    best_notes = None
    for rank, configuration in enumerate(configurations):
        (engine,) = api.descriptors(scope, configuration, Attribute.ENGINECFG_ENGINE, Kind.ENGINE, 1)
        notes = set(api.values(engine, Attribute.ENGINE_NUMERICAL_NOTE, _MOST_NOTES))
        # If the best lacks room, only its like may replace it. The rest are generic, and our kernel is the safer bet.
        if not notes <= allowed or best_notes not in (None, notes):
            continue
        try:
            setting = Attribute.EXECUTION_PLAN_ENGINE_CONFIG, configuration
            plan = api.build(scope, Kind.EXECUTION_PLAN, *device.plan, setting)
        except LibraryError:  # A ranked engine may still refuse the problem, or fail to compile.
            continue
        if api.values(plan, Attribute.EXECUTION_PLAN_WORKSPACE_SIZE)[0] <= room:
            return ExecutionPlan(plan, rank)
        best_notes = notes
    return None


def variant_pack(api: Api, scope: ExitStack, addresses: Sequence[int], workspace: int) -> int:
    """``addresses`` are those of x, w and y."""
    return api.build(
        scope,
        Kind.VARIANT_PACK,
        (Attribute.VARIANT_PACK_UNIQUE_IDS, *_IDS),
        (Attribute.VARIANT_PACK_DATA_POINTERS, *addresses),
        (Attribute.VARIANT_PACK_WORKSPACE, workspace),
    )


def _ranked(api: Api, scope: ExitStack, device: Device, problem: Problem) -> list[int]:
    operation = _operation(api, scope, problem)
    graph = api.build(scope, Kind.OPERATIONGRAPH, *device.graph, (Attribute.OPERATIONGRAPH_OPS, operation))
    settings = (Attribute.ENGINEHEUR_OPERATION_GRAPH, graph), (Attribute.ENGINEHEUR_MODE, HEUR_MODE_A)
    heuristics = api.build(scope, Kind.ENGINEHEUR, *settings, *device.heuristics)
    return api.descriptors(scope, heuristics, Attribute.ENGINEHEUR_RESULTS, Kind.ENGINECFG, _MOST_ENGINES)


def _operation(api: Api, scope: ExitStack, problem: Problem) -> int:
    convolution = api.build(
        scope,
        Kind.CONVOLUTION,
        (Attribute.CONVOLUTION_COMP_TYPE, DATA_FLOAT),
        (Attribute.CONVOLUTION_CONV_MODE, CROSS_CORRELATION),
        (Attribute.CONVOLUTION_SPATIAL_DIMS, len(problem.stride)),
        (Attribute.CONVOLUTION_FILTER_STRIDES, *problem.stride),
        (Attribute.CONVOLUTION_DILATIONS, *problem.dilation),
        (Attribute.CONVOLUTION_PRE_PADDINGS, *problem.padding),
        (Attribute.CONVOLUTION_POST_PADDINGS, *problem.padding),
    )
    tensors = [_tensor(api, scope, *each) for each in zip(_IDS, (problem.x, problem.w, problem.y), strict=True)]
    kind, middle, *roles = _OPERATIONS[problem.kind]
    values = {"ALPHA": 1, "BETA": 0, "CONV_DESC": convolution, **dict(zip(roles, tensors, strict=True))}
    settings = [(Attribute[f"OPERATION_CONVOLUTION_{middle}_{end}"], value) for end, value in values.items()]
    return api.build(scope, kind, *settings)


def _tensor(api: Api, scope: ExitStack, unique_id: int, shape: tuple[int, ...]) -> int:
    """Dense and channels-last. Unlike a view, it has a true stride along an axis of size 1 too."""
    channels, *sizes = shape[1:]
    strides = [channels * math.prod(sizes[axis:]) for axis in range(len(sizes) + 1)]
    strides.insert(1, 1)
    return api.build(
        scope,
        Kind.TENSOR,
        (Attribute.TENSOR_DATA_TYPE, DATA_FLOAT),
        (Attribute.TENSOR_DIMENSIONS, *shape),
        (Attribute.TENSOR_STRIDES, *strides),
        (Attribute.TENSOR_BYTE_ALIGNMENT, _TENSOR_ALIGNMENT),
        (Attribute.TENSOR_UNIQUE_ID, unique_id),
    )
