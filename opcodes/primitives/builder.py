"""Builds a list of primitives in single assignment, choosing each result's layout as it goes."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tapegraph.opcodes.dtypes import INT64, DType, sum_dtype
from tapegraph.opcodes.limits import STRIDE_PHASES
from tapegraph.opcodes.primitives.expr import CoreResult, Expr, common_shape
from tapegraph.opcodes.primitives.formula import Map, flatten
from tapegraph.opcodes.primitives.nodes import (
    Compute,
    Contract,
    ConvGeometry,
    Convolve,
    ConvPass,
    Core,
    Node,
    Reduce,
    ReduceOp,
    Scatter,
    channels_last_order,
)
from tapegraph.opcodes.primitives.patterns import Renaming
from tapegraph.opcodes.primitives.view import Buffer, View, allocate, splat, whole

# So many stride phases (4 by 4) cost no more than other commands, and do not count towards the limit.
FREE_PHASES = 16


def natural_order(source: Map) -> tuple[int, ...]:
    """The axis order of the largest input. A permuted one wins a tie, so images stay channels-last."""
    plain, stored = tuple(range(len(source.shape))), [view for view in source.inputs if view.in_memory]
    return max(stored, key=lambda view: (view.distinct, view.order != plain)).order if stored else plain


class _Value(NamedTuple):
    """A node that is added only if no earlier one computes the same. Its outputs have their axes in ``order``."""

    node: Compute
    order: tuple[int, ...]


# What a builder was asked to add.
Log: TypeAlias = list[_Value | Node]


class _DiffersError(Exception):
    """A repetition's views would share other buffers than the original's did."""


class Builder:
    """Merges common subexpressions, so a backward opcode may restate its forward at no cost."""

    def __init__(self, commands: tuple[int, ...] = ()) -> None:
        self.nodes: list[Node] = []
        self.commands = commands
        self._log: Log = []
        self._done: dict[Hashable, list[Buffer]] = {}
        self._phases = 0

    def count_phases(self, cells: Sequence[int], strides: Sequence[int]) -> None:
        """Limit the stride phases: a gradient takes a kernel for each, and a tiny file can ask for millions."""
        if (phases := math.prod(map(min, cells, strides))) > FREE_PHASES:
            self._phases += phases
            if self._phases > STRIDE_PHASES.value:
                raise STRIDE_PHASES.refusal(
                    f"the stride {tuple(strides)} brings the program to {self._phases:,} phases"
                )

    def compute(self, value: Expr) -> View:
        """A view of the value, in whatever layout costs least."""
        return value if isinstance(value, View) else self.compute_all([value])[0]

    def compute_all(self, values: Sequence[Expr], order: Sequence[int] | None = None) -> list[View]:
        """Views of several values that one map computes, broadcast to one shape."""
        source = flatten(values, common_shape(*values))
        return self._add(None, source, natural_order(source) if order is None else order)

    def dense(self, value: Expr, order: Sequence[int] | None = None) -> View:
        """The value in a buffer of its own size, with the axes in ``order`` (by default, C order)."""
        if isinstance(value, View) and value.fills_buffer(order):
            return value
        return self.compute_all([value], range(len(value.shape)) if order is None else order)[0]

    def in_memory(self, value: Expr) -> View:
        return value if isinstance(value, View) and value.in_memory else self.compute_all([value])[0]

    def channels_last(self, image: Expr) -> View:
        if isinstance(image, View) and image.in_memory and (image.strides[1] == 1 or image.shape[1] == 1):
            return image
        return self.dense(image, channels_last_order(len(image.shape)))

    def reshape(self, value: Expr, shape: Sequence[int]) -> View:
        view = self.compute(value)
        reshaped = view.try_reshape(shape)
        if reshaped is None:
            reshaped = self.dense(view).try_reshape(shape)
        assert reshaped is not None
        return reshaped

    def store(self, target: View, value: Expr) -> None:
        """Write part of a buffer from ``allocate``. All of it must be written before any is read."""
        self.store_all([target], [value])

    def store_all(self, targets: Sequence[View], values: Sequence[Expr]) -> None:
        """``store`` for several targets of one shape, with one map."""
        assert [target.dtype for target in targets] == [value.dtype for value in values]
        if targets[0].count:
            self.append(Compute(None, flatten(values, targets[0].shape, targets), self.commands))

    def pad(self, value: View, widths: Sequence[tuple[int, int]], fill: float = 0, order: Sequence[int] = ()) -> View:
        """Add cells before and after each axis. A negative width cuts cells off. A copy has its axes in ``order``."""
        shape = [size + before + after for size, (before, after) in zip(value.shape, widths, strict=True)]
        starts = []
        for axis, (before, after) in enumerate(widths):
            kept = max(0, value.shape[axis] + min(before, 0) + min(after, 0))
            value = value.slice(axis, max(-before, 0), kept)
            starts.append(max(before, 0))
        if value.shape == tuple(shape):
            return value
        if not value.count:
            return splat(fill, value.dtype, shape)
        padded = inside = allocate(shape, value.dtype, order or value.order)
        for axis in order or value.order:
            start, end = starts[axis], starts[axis] + value.shape[axis]
            self.store(inside.slice(axis, 0, start), splat(fill, value.dtype))
            self.store(inside.slice(axis, end, shape[axis] - end), splat(fill, value.dtype))
            inside = inside.slice(axis, start, end - start)
        self.store(inside, value)
        return padded

    def reduce(self, combine: ReduceOp, value: Expr, axes: Iterable[int]) -> View:
        """Combine over the axes, which remain with size 1."""
        rank = len(value.shape)
        reduced = sorted(axis % rank for axis in axes)
        kept = [axis for axis in range(rank) if axis not in reduced]
        shape = [value.shape[axis] for axis in kept]
        depth = math.prod(value.shape[axis] for axis in reduced)
        if depth == 1:
            return self.compute(value)
        if depth == 0:
            return splat(combine.identity(value.dtype), value.dtype, shape).unsqueeze(*reduced)
        source = flatten([value], value.shape)
        order = [kept.index(axis) for axis in natural_order(source) if axis in kept]
        core = Reduce(combine, source.transform(lambda view: view.permute(*kept, *reduced)))
        return self._add_core(core, shape, value.dtype, order).unsqueeze(*reduced)

    def sum(self, value: Expr, axes: Iterable[int] | None = None) -> View:
        """The sum over the axes (by default, all), which remain with size 1."""
        return self.reduce(ReduceOp.SUM, value, range(len(value.shape)) if axes is None else axes)

    def sum_to(self, value: Expr, shape: Sequence[int]) -> Expr:
        """Undo the broadcasting of ``shape`` to the value's shape by adding up."""
        if value.shape == tuple(shape):
            return value
        aligned = (1,) * (len(value.shape) - len(shape)) + tuple(shape)
        return self.reshape(self.sum(value, [axis for axis, size in enumerate(aligned) if size == 1]), shape)

    def contract(self, a: Expr, b: Expr, axes: Iterable[int]) -> View:
        """The sum of ``a * b`` over the axes, which are dropped: a matrix product in all but name."""
        full = common_shape(a, b)
        summed = sorted(axis % len(full) for axis in axes)
        kept = [axis for axis in range(len(full)) if axis not in summed]
        shape = [full[axis] for axis in kept]
        if not math.prod(full):
            return splat(0, a.dtype, shape)
        left, right = (self.in_memory(side).broadcast(full).permute(*kept, *summed) for side in (a, b))
        return self._add_core(Contract(left, right), shape, sum_dtype(a.dtype), range(len(shape)))

    def matmul(self, a: View, b: View) -> View:
        """(..., M, K) by (..., K, N). The leading axes broadcast."""
        a, b = self.in_memory(a), self.in_memory(b)
        return self.contract(a.unsqueeze(-2), b.transposed().unsqueeze(-3), [-1])

    def convolve(self, kind: ConvPass, a: View, b: View, shape: Sequence[int], geometry: ConvGeometry) -> View:
        if not (a.count and b.count):
            return splat(0, a.dtype, shape)
        if kind is ConvPass.INPUT:
            self.count_phases(shape[2:], geometry.stride)
        of_weight = kind is ConvPass.WEIGHT
        core = Convolve(
            self.channels_last(a), self.channels_last(b) if of_weight else self.in_memory(b), kind, geometry
        )
        return self._add_core(core, shape, a.dtype, range(a.rank) if of_weight else channels_last_order(a.rank))

    def scatter(self, combine: ReduceOp, source: Expr, index: Expr, axis: int, size: int) -> View:
        """Combine ``source`` into ``size`` cells along an axis. An index that is out of range is skipped."""
        full = common_shape(source, index)
        axis %= len(full)
        shape = (*full[:axis], size, *full[axis + 1 :])
        if not math.prod(full) * size:
            return splat(combine.identity(source.dtype), source.dtype, shape)
        values = self.in_memory(source).broadcast(full)
        return self._scatter_into(allocate(shape, source.dtype, values.order), combine, values, index, axis)

    def overwrite(self, base: View, source: View, index: Expr, axis: int) -> View:
        """``base`` with ``source`` at these positions along an axis. One that is out of range is skipped.

        It is a copy and a scatter. The aliasing pass drops the copy if nothing reads ``base`` afterwards.
        """
        output = allocate(base.shape, base.dtype, base.order if base.in_memory else None)
        self.store(output, base)
        return self._scatter_into(output, ReduceOp.LAST, source, index, axis)

    def _scatter_into(self, output: View, combine: ReduceOp, values: View, index: Expr, axis: int) -> View:
        places = self.in_memory(index.to(INT64)).broadcast(values.shape)
        axis_last = [*(other for other in range(values.rank) if other != axis), axis]
        values, places, cells = (view.permute(*axis_last) for view in (values, places, output))
        self.append(Scatter(combine, values, places, cells, self.commands))
        return output

    def _add_core(self, core: Core, shape: Sequence[int], dtype: DType, order: Sequence[int]) -> View:
        return self._add(core, flatten([CoreResult(tuple(shape), dtype)], shape), order)[0]

    def _add(self, core: Core | None, source: Map, order: Sequence[int]) -> list[View]:
        shape, order = source.shape, tuple(order)
        outputs = [allocate(shape, dtype, order) for dtype in source.result_dtypes]
        if not math.prod(shape):
            return outputs
        node = Compute(core, Map(shape, source.formula, source.inputs, source.constants, tuple(outputs)), self.commands)
        known = self._done.setdefault((node.pattern, order, *node.buffers[: -len(outputs)]), node.writes)
        if known is node.writes:
            self.nodes.append(node)
        else:
            outputs = [whole(buffer, shape, order) for buffer in known]
            node = node.repeated(Renaming(zip(node.buffers, (*node.buffers[: -len(known)], *known), strict=True)), ())
        self._log.append(_Value(node, order))
        return outputs

    def append(self, node: Node) -> None:
        """Add a node whose outputs come from ``allocate``."""
        self.nodes.append(node)
        self._log.append(node)

    def _try_repeating(self, log: Log, renaming: Renaming) -> bool:
        """Add the same again, on other operands. If that would not be what building it gives, add nothing."""
        nodes, done = len(self.nodes), len(self._done)
        try:
            self._repeat(log, renaming, set(renaming.values()))
        except _DiffersError:
            del self.nodes[nodes:]
            while len(self._done) > done:
                self._done.popitem()
            return False
        return True

    def _repeat(self, log: Log, renaming: Renaming, operands: set[Buffer]) -> None:
        for entry in log:
            if isinstance(entry, _Value):
                self._repeat_value(*entry, renaming, operands)
            else:
                self.nodes.append(entry.repeated(renaming, self.commands))

    def _repeat_value(self, node: Compute, order: tuple[int, ...], renaming: Renaming, operands: set[Buffer]) -> None:
        """A value may turn out to be an operand, such as the forward's result. Then it must in both or in neither."""
        key = node.pattern, order, *map(renaming.__getitem__, node.buffers[: -len(node.writes)])
        if (known := self._done.get(key)) is None:
            if not renaming.keys().isdisjoint(node.writes):
                raise _DiffersError
            self.nodes.append(repetition := node.repeated(renaming, self.commands))
            self._done[key] = repetition.writes
            return
        for old, new in zip(node.writes, known, strict=True):
            if (old not in renaming and new in operands) or renaming.setdefault(old, new) is not new:
                raise _DiffersError
