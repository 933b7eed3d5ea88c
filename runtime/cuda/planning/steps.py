"""The steps of a CUDA plan."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self, TypeAlias

from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.patterns import Renaming, renamed
from tapegraph.opcodes.primitives.view import Buffer, View
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.planning.arguments import (
    INDEX_LIMIT,
    Arguments,
    Locate,
    by_stride,
    formula_arguments,
    narrowed,
    walk_along,
)
from tapegraph.runtime.cuda.specs import THREADS, VEC4, Kernel, KernelTemplate, Rounding

# Work is split until about this many threads have some: enough to hide latency on the largest GPUs.
# The number is fixed and not the device's, so that every GPU adds in the same order.
BUSY_THREADS = 2**17
# An H100's, roughly: the cycles of a launch in a graph, and its instructions and bytes of memory in a cycle.
LAUNCH_CYCLES, _OPERATIONS_PER_CYCLE, _BYTES_PER_CYCLE = 3000, 132 * 128, 1700


@dataclass(frozen=True)
class Launch:
    """One kernel launch. ``scalars`` are the template's own arguments, where a buffer stands for its address."""

    kernel: str
    commands: tuple[int, ...]
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    template: KernelTemplate
    grid: tuple[int, int]
    scalars: tuple[int | Buffer, ...]
    arguments: tuple[Arguments, ...]
    # Roughly the instructions of all its threads together.
    operations: int
    combine: ReduceOp | None = None

    @property
    def element_wise(self) -> bool:
        return self.template.name == "map"

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def code(self) -> Kernel:
        return Kernel(self.template, tuple(each.slot for each in self.arguments), self.combine)

    def located(self, locate: Locate) -> tuple[list[int], bytes]:
        """The scalars, and the slots' arguments, with each buffer's address."""
        scalars = [locate(value) if isinstance(value, Buffer) else value for value in self.scalars]
        return scalars, b"".join(each.pack(locate) for each in self.arguments)

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> "Launch":
        reads, writes, scalars = renamed((self.reads, self.writes, self.scalars), renaming)
        arguments = tuple(replace(each, views=renamed(each.views, renaming)) for each in self.arguments)
        return replace(self, commands=commands, reads=reads, writes=writes, scalars=scalars, arguments=arguments)


class Matrix(NamedTuple):
    """A batch of row-major matrices, or with ``transposed`` column-major ones, from a view's first element on."""

    view: View
    transposed: bool
    leading: int
    batch_stride: int


class LibraryStep(ABC):
    """A call of one of NVIDIA's libraries. A plan cannot know whether that works, so it also holds our own kernels."""

    library: ClassVar[str]
    fallback: Sequence[Launch]

    element_wise = False

    @property
    @abstractmethod
    def kernel(self) -> str: ...

    @property
    @abstractmethod
    def reads(self) -> list[Buffer]: ...

    @property
    @abstractmethod
    def result(self) -> Buffer: ...

    @property
    @abstractmethod
    def operations(self) -> int: ...

    @abstractmethod
    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> Self: ...

    @property
    def commands(self) -> tuple[int, ...]:
        return self.fallback[0].commands

    @property
    def fallback_kernel(self) -> str:
        """The name of the launch that does most of the fallback's work."""
        return max(self.fallback, key=lambda launch: launch.operations).kernel

    @property
    def scratch(self) -> list[Buffer]:
        """The buffers that it holds in case the library or the fallback needs them."""
        return [*{buffer: None for launch in self.fallback for buffer in launch.writes if buffer is not self.result}]

    @property
    def writes(self) -> list[Buffer]:
        return [self.result, *self.scratch]


@dataclass(frozen=True)
class LibraryProduct(LibraryStep):
    """``c = a @ b`` for cuBLAS."""

    a: Matrix
    b: Matrix
    c: Matrix
    batch: int
    rows: int
    columns: int
    depth: int
    rounding: Rounding
    fallback: Sequence[Launch]

    library = "cuBLAS"
    kernel = "cublas"

    @property
    def reads(self) -> list[Buffer]:
        return [*dict.fromkeys([self.a.view.buffer, self.b.view.buffer])]

    @property
    def result(self) -> Buffer:
        return self.c.view.buffer

    @property
    def operations(self) -> int:
        return self.batch * self.rows * self.columns * self.depth

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> "LibraryProduct":
        a, b, c = renamed((self.a, self.b, self.c), renaming)
        return replace(self, a=a, b=b, c=c, fallback=[launch.repeated(renaming, commands) for launch in self.fallback])


Step: TypeAlias = Launch | LibraryStep


def reserved_buffers(step: Step) -> Sequence[Buffer]:
    return step.scratch if isinstance(step, LibraryStep) else ()


def step_cycles(steps: Sequence[Step]) -> Iterator[float]:
    for step in steps:
        # A step may use only a part of a buffer, and moves at most one float for each instruction.
        touched = {*step.reads, *step.writes}.difference(reserved_buffers(step))
        moved = min(sum(buffer.nbytes for buffer in touched), 4 * step.operations)
        yield max(step.operations / _OPERATIONS_PER_CYCLE, moved / _BYTES_PER_CYCLE)


def map_launches(source: Map, commands: tuple[int, ...], name: str = "map") -> Iterator[Launch]:
    """A map's launches, with a thread for each vec4, in the memory order of the first output."""
    for piece in _indexable_pieces(source):
        walk = walk_along(piece.views, by_stride(piece.outputs[0], range(len(piece.shape))))
        arguments = formula_arguments(piece, [walk], vec4_walk=0)
        vec4s = arguments.count(0)
        grid = ceil_div(vec4s, THREADS), 1
        template, operations = KernelTemplate("map"), vec4s * VEC4 * len(source.formula.terms)
        yield Launch(name, commands, source.reads, source.writes, template, grid, (vec4s,), (arguments,), operations)


def _indexable_pieces(source: Map) -> Iterator[Map]:
    """The map itself, or if it is too large for 32-bit offsets, slices of it."""

    def too_large(view: View) -> bool:
        return view.in_memory and view.buffer.count >= INDEX_LIMIT and view.buffer not in source.gathered

    widest = next((view for view in source.views if too_large(view) and too_large(narrowed(view))), None)
    if widest is None:
        large = any(map(too_large, source.views))
        yield source.transform(lambda view: narrowed(view) if too_large(view) else view) if large else source
        return
    axis = max(range(widest.rank), key=lambda axis: abs(widest.strides[axis]))
    half = source.shape[axis] // 2
    for start, count in ((0, half), (half, source.shape[axis] - half)):
        yield from _indexable_pieces(source.transform(partial(View.slice, axis=axis, start=start, count=count)))
