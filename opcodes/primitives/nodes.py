"""The primitives. A back end implements these and knows nothing of opcodes.

Every node has a ``pattern`` and its ``buffers``, as ``patterns`` describes them, and can be ``repeated`` on others.
"""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.primitives.expr import Apply, Expr, extreme
from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.patterns import Pattern, Renaming, pattern_of, renamed
from tapegraph.opcodes.primitives.view import Buffer, View


def channels_last_order(rank: int) -> tuple[int, ...]:
    """The axes of (batch, channels, ...), with the channels moved to the end."""
    return (0, *range(2, rank), 1)


def channels_first_order(rank: int) -> tuple[int, ...]:
    """The permutation that undoes ``channels_last_order``."""
    return (0, rank - 1, *range(1, rank - 1))


class ReduceOp(Enum):
    """How a reduction or a scatter combines numbers. NaN wins every comparison."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    # Only for a scatter: the later value replaces the earlier.
    LAST = "last"

    def identity(self, dtype: DType) -> float:
        return 0 if self is ReduceOp.SUM else extreme(dtype, -1 if self is ReduceOp.MAX else 1)


def over_row(combine: ReduceOp, value: Expr) -> Expr:
    """The value combined along the last axis of its map. Only a back end with row kernels ever meets this term."""
    return Apply(f"row_{combine.value}", (value,), (*value.shape[:-1], 1), value.dtype)


def row_combine(operation: str) -> ReduceOp:
    """How a term of ``over_row`` combines."""
    return ReduceOp(operation.removeprefix("row_"))


@dataclass(frozen=True)
class Reduce:
    """Combine the one result of ``source`` over the axes that it has beyond the node's own."""

    combine: ReduceOp
    source: Map

    @property
    def reads(self) -> list[Buffer]:
        return self.source.reads


@dataclass(frozen=True)
class Product:
    """The base of cores that multiply two float operands in memory."""

    a: View
    b: View

    @property
    def reads(self) -> list[Buffer]:
        return [self.a.buffer, self.b.buffer]


@dataclass(frozen=True)
class Contract(Product):
    """The sum of ``a * b`` over the axes that both have beyond the node's own.

    With broadcast and window views this is any matrix product, and any unpadded convolution.
    """


class ConvPass(Enum):
    """Which of a convolution's three tensors is computed, from which two."""

    OUTPUT = "y from x and w"
    INPUT = "dx from dy and w"
    WEIGHT = "dw from x and dy"


class ConvGeometry(NamedTuple):
    """Output row ``i`` meets input row ``i * stride + tap * dilation - before``, and other axes likewise.

    Cells outside the input are zero, so the tensors' sizes are free and ``before`` may be negative.
    """

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Convolve(Product):
    """Images are (batch, channels, rows, columns) and weights (out, in / groups, rows, columns).

    For volumes, both have a depth before the rows.
    """

    kind: ConvPass
    geometry: ConvGeometry


Core: TypeAlias = Reduce | Contract | Convolve


class Compute:
    """An element-wise map, or a core (a reduction or a product) with that map as its epilogue. No axis is empty.

    A map with ``over_row`` terms is not element-wise: its kernel is "rows". An output of it may still alias an input.
    A repetition has only its own buffers. It makes its core and its map, from the original's, if they are asked for.
    """

    __match_args__ = ("core", "map")
    __slots__ = ("_parts", "buffers", "commands", "element_wise", "kernel", "pattern", "reads", "writes")

    def __init__(self, core: Core | None, map: Map, commands: tuple[int, ...]) -> None:
        self.pattern, self.buffers = pattern_of(core, map)
        self._parts = core, map, self.buffers
        self.kernel = "rows" if map.formula.is_row_wise else type(core or map).__name__.lower()
        self.element_wise = self.kernel == "map"
        self.reads, self.writes = core.reads + map.reads if core else map.reads, map.writes
        # The indices of the commands that this node serves.
        self.commands = commands

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> "Compute":
        node, rename = object.__new__(Compute), renaming.__getitem__
        node._parts, node.pattern = self._parts, self.pattern
        node.kernel, node.element_wise = self.kernel, self.element_wise
        node.commands, node.buffers = commands, tuple(map(rename, self.buffers))
        node.reads, node.writes = list(map(rename, self.reads)), list(map(rename, self.writes))
        return node

    def _own_parts(self) -> tuple[Core | None, Map, tuple[Buffer, ...]]:
        core, epilogue, buffers = self._parts
        if buffers is not self.buffers:
            renaming = Renaming(zip(buffers, self.buffers, strict=True))
            self._parts = core and renamed(core, renaming), renamed(epilogue, renaming), self.buffers
        return self._parts

    @property
    def core(self) -> Core | None:
        return self._own_parts()[0]

    @property
    def map(self) -> Map:
        return self._own_parts()[1]


@dataclass(frozen=True, eq=False)
class Scatter:
    """``output[..., index[..., i]]`` combines ``source[..., i]``, in order of ``i``, from the identity on.

    With ``LAST`` there is no identity: an earlier node has written the output, and cells that no index names stay.
    ``index`` is int64, and one that is out of range is skipped. No axis is empty.
    """

    combine: ReduceOp
    source: View
    index: View
    output: View
    commands: tuple[int, ...]

    kernel = "scatter"
    element_wise = False

    @property
    def reads(self) -> list[Buffer]:
        return [self.source.buffer, self.index.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.output.buffer]

    @property
    def pattern(self) -> Pattern:
        return pattern_of(replace(self, commands=()))[0]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return pattern_of(self)[1]

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> "Scatter":
        source, index, output = renamed((self.source, self.index, self.output), renaming)
        return Scatter(self.combine, source, index, output, commands)


@dataclass(frozen=True, eq=False)
class Composite:
    """Work that a back end may have one kernel for, such as attention. Its decomposition defines its meaning."""

    kernel = "composite"
    element_wise = False

    commands: tuple[int, ...]

    def decompose(self) -> "list[Node]":
        """What the reference runs, as does any back end without the kernel."""
        raise NotImplementedError

    @property
    def inputs(self) -> list[View]:
        raise NotImplementedError

    @property
    def outputs(self) -> list[View]:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        raise NotImplementedError

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.inputs if view.in_memory]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]

    @cached_property
    def _described(self) -> tuple[Pattern, tuple[Buffer, ...]]:
        return pattern_of(replace(self, commands=()))

    @property
    def pattern(self) -> Pattern:
        return self._described[0]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self._described[1]

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> Self:
        node: Self = renamed(replace(self, commands=commands), renaming)
        return node


Node: TypeAlias = Compute | Scatter | Composite
