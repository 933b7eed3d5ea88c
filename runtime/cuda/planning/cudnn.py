"""Plans a convolution for cuDNN: dense channels-last tensors, a workspace, and the epilogue as a map of its own.

A plan cannot ask the library what an engine needs, so it sets a budget, and the engine is chosen to fit into that.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from tapegraph.opcodes.dtypes import FLOAT32
from tapegraph.opcodes.primitives.formula import storing
from tapegraph.opcodes.primitives.nodes import Compute, Convolve, ConvPass, Node, channels_last_order
from tapegraph.opcodes.primitives.patterns import Renaming, renamed
from tapegraph.opcodes.primitives.view import Buffer, View, allocate
from tapegraph.runtime.cuda.planning.arguments import INDEX_LIMIT
from tapegraph.runtime.cuda.planning.steps import Launch, LibraryStep, Step, map_launches
from tapegraph.runtime.devices import Target
from tapegraph.runtime.implicit_gemm import window_axes
from tapegraph.runtime.selection import Copy

T = TypeVar("T")

# Multiply-adds from which a pass goes to cuDNN. A smaller one gains more from our fused epilogue.
CUDNN_WORK = 2**27
MAX_WORKSPACE_BYTES = 256 << 20
# Some engines copy all three tensors into another layout, with padded channels, and some split their sums.
_WORKSPACE_FACTOR, _WORKSPACE_EXTRA_BYTES = 1.25, 4 << 20
_KERNELS = {ConvPass.OUTPUT: "cudnn_conv", ConvPass.INPUT: "cudnn_conv_input", ConvPass.WEIGHT: "cudnn_conv_weight"}


class Problem(NamedTuple):
    """A pass as cuDNN is told of it. The shapes have their channels second, and the groups follow from them."""

    kind: ConvPass
    x: tuple[int, ...]
    w: tuple[int, ...]
    y: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    # At both ends of each axis.
    padding: tuple[int, ...]
    allow_tf32: bool

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.y) * math.prod(self.w[1:])


@dataclass(frozen=True)
class LibraryConvolution(LibraryStep):
    problem: Problem
    # x, w and y, or their gradients.
    tensors: tuple[Buffer, Buffer, Buffer]
    workspace: Buffer
    fallback: Sequence[Launch]

    library = "cuDNN"

    @property
    def kernel(self) -> str:
        return _KERNELS[self.problem.kind]

    @property
    def result(self) -> Buffer:
        x, w, y = self.tensors
        return {ConvPass.OUTPUT: y, ConvPass.INPUT: x, ConvPass.WEIGHT: w}[self.problem.kind]

    @property
    def reads(self) -> list[Buffer]:
        """Not the fallback's, which are none if every window lies in the padding."""
        return [*{buffer: None for buffer in self.tensors if buffer is not self.result}]

    @property
    def scratch(self) -> list[Buffer]:
        return [self.workspace, *super().scratch]

    @property
    def operations(self) -> int:
        return self.problem.multiply_adds

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> "LibraryConvolution":
        tensors, workspace = renamed((self.tensors, self.workspace), renaming)
        fallback = [launch.repeated(renaming, commands) for launch in self.fallback]
        return LibraryConvolution(self.problem, tensors, workspace, fallback)


def cudnn_steps(
    node: Node, copies: dict[Buffer, Copy], target: Target, own_steps: Callable[[Compute], Iterable[Step]]
) -> list[Step]:
    """The steps with cuDNN, or none unless the node is a convolution that suits it. ``own_steps`` plans a fallback."""
    if not (target.allow_cudnn and isinstance(node, Compute) and isinstance(core := node.core, Convolve)):
        return []
    epilogue = node.map
    if (problem := _problem(core, epilogue.shape, target)) is None:
        return []
    order, steps = channels_last_order(core.a.rank), list[Step]()

    def dense(operand: View, is_weight: bool) -> View:
        if operand.fills_buffer(order):
            return operand
        copy = allocate(operand.shape, FLOAT32, order)
        copies[copy.buffer] = Copy(operand, order, lasts=is_weight)
        steps.extend(map_launches(storing(copy, operand), node.commands, "pack_weights" if is_weight else "map"))
        return copy

    a, b = dense(core.a, is_weight=False), dense(core.b, is_weight=core.kind is not ConvPass.WEIGHT)
    result, finish = epilogue.outputs[0], []
    if epilogue.formula != storing(result).formula or not result.fills_buffer(order):
        result = allocate(epilogue.shape, FLOAT32, order)
        finish = list(map_launches(epilogue.with_core(result), node.commands))
    fallback = []
    for launch in own_steps(Compute(replace(core, a=a, b=b), storing(result), node.commands)):
        assert isinstance(launch, Launch)
        fallback.append(launch)
    x, w, y = (view.buffer for view in _as_x_w_y(core.kind, a, b, result))
    budget = min(MAX_WORKSPACE_BYTES, _roomy_workspace_bytes(problem))
    workspace = Buffer(FLOAT32, budget // FLOAT32.itemsize)
    return [*steps, LibraryConvolution(problem, (x, w, y), workspace, fallback), *finish]


def _as_x_w_y(kind: ConvPass, a: T, b: T, result: T) -> tuple[T, T, T]:
    return {ConvPass.OUTPUT: (a, b, result), ConvPass.INPUT: (result, b, a), ConvPass.WEIGHT: (a, result, b)}[kind]


def _problem(core: Convolve, shape: tuple[int, ...], target: Target) -> Problem | None:
    x, w, y = _as_x_w_y(core.kind, core.a.shape, core.b.shape, shape)
    # cuDNN's bfloat16 engines need tensors of that type. TF32 rounds less, so bfloat16 allows it.
    problem = Problem(core.kind, x, w, y, *core.geometry[:3], target.allow_tf32 or target.precision == "bfloat16")
    # cuDNN pads both ends alike, and takes every window that fits. So the last stops less than a stride short.
    evenly_padded = all(
        dim.before >= 0 and 0 <= dim.before - dim.after < dim.stride for dim in window_axes(core, shape)
    )
    # A depthwise convolution is bound by memory, so a separate epilogue would double its time.
    is_depthwise = core.geometry.groups > 1 and w[1] == 1
    # Without tensor cores, the tuned engines are those that copy the tensors.
    has_room = problem.allow_tf32 or _roomy_workspace_bytes(problem) <= MAX_WORKSPACE_BYTES
    # A broadcast operand may be far larger as a dense copy.
    is_indexable = max(map(math.prod, (x, w, y))) < INDEX_LIMIT
    suits = core.a.dtype == FLOAT32 and evenly_padded and has_room and is_indexable and not is_depthwise
    return problem if suits and problem.multiply_adds >= CUDNN_WORK else None


def _roomy_workspace_bytes(problem: Problem) -> int:
    x, w, y = (FLOAT32.itemsize * math.prod(shape) for shape in (problem.x, problem.w, problem.y))
    # The trial against our kernels keeps its own weights there too.
    return int(_WORKSPACE_FACTOR * (x + w + y)) + w + _WORKSPACE_EXTRA_BYTES
