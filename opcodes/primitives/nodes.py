"""The primitives. A back end implements these and knows nothing of opcodes.

Every node has a ``pattern`` and its ``buffers``, as ``patterns`` describes them, and can be ``repeated`` on others.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple, TypeAlias

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.primitives.expr import extreme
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

    A repetition has only its own buffers. It makes its core and its map, from the original's, if they are asked for.
    """

    __match_args__ = ("core", "map")
    __slots__ = ("_parts", "buffers", "commands", "element_wise", "kernel", "pattern", "reads", "writes")

    def __init__(self, core: Core | None, map: Map, commands: tuple[int, ...]) -> None:
        self.pattern, self.buffers = pattern_of(core, map)
        self._parts = core, map, self.buffers
        self.kernel, self.element_wise = type(core or map).__name__.lower(), core is None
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
    """Several nodes that a back end may have one kernel for, such as a softmax. The members define its meaning."""

    kernel: str
    members: "tuple[Node, ...]"
    commands: tuple[int, ...]

    element_wise = False

    def decompose(self) -> "list[Node]":
        """What the reference runs, as does any back end without the kernel."""
        return list(self.members)

    @property
    def reads(self) -> list[Buffer]:
        own = set(self.writes)
        return [buffer for node in self.members for buffer in node.reads if buffer not in own]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for node in self.members for buffer in node.writes]

    @property
    def pattern(self) -> Pattern:
        wiring, _ = pattern_of(*(node.buffers for node in self.members))
        return self.kernel, wiring, *(node.pattern for node in self.members)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for node in self.members for buffer in node.buffers))

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> "Composite":
        return Composite(self.kernel, tuple(node.repeated(renaming, commands) for node in self.members), commands)


Node: TypeAlias = Compute | Scatter | Composite
