"""Adding cells to the ends of axes, or cutting them off."""

import operator
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import reduce
from itertools import pairwise, product
from typing import NamedTuple

from tapegraph.opcodes.dtypes import FLOATS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.native.memory import Full
from tapegraph.opcodes.operands import F64, I64, NEW, Acc, I64List, In, Out, Ref, SizeList, TensorType
from tapegraph.opcodes.primitives.expr import Constant
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, allocate
from tapegraph.opcodes.sizes import Dim, known_below, larger, smaller

# A pass copies three runs for each of its axes, multiplied together, so it takes only this many axes.
AXES_PER_PASS = 2


class PadMode(IntEnum):
    CONSTANT = 0
    REFLECT = 1
    REPLICATE = 2
    CIRCULAR = 3


class Run(NamedTuple):
    """Along one axis, ``length`` padded cells from ``start`` on copy the cells from ``source`` on, ``step`` apart."""

    start: int
    length: int
    source: int
    step: int

    @property
    def sources(self) -> range:
        ends = self.source, self.source + (self.length - 1) * self.step
        return range(min(ends), max(ends) + 1)

    def copies_of(self, padded: View, axis: int, cells: range) -> View:
        """The copies of these cells, in the cells' order. With a step of 0, all copies of the one cell."""
        if not self.step:
            return padded.slice(axis, self.start, self.length)
        return padded.slice(axis, self.start + (cells.start - self.source) * self.step, len(cells), self.step)


class Padding(Instruction):
    # Before and after the first axis, then the second, and so on. A negative width cuts cells off.
    widths: I64List
    mode: I64
    value: F64

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.widths[::2], self.widths[1::2], strict=True))

    def passes(self) -> Iterator[list[int]]:
        axes = [axis for axis, pair in enumerate(self.pairs) if any(pair)]
        return (axes[first : first + AXES_PER_PASS] for first in range(0, len(axes), AXES_PER_PASS))

    def runs(self, axis: int, size: int) -> list[Run]:
        before, after = self.pairs[axis]
        # As in PyTorch, wrapping goes round what is left after cutting, and the other modes cut last.
        if self.mode == PadMode.CIRCULAR:
            head, tail = (size + min(after, 0) - before, 1), (max(-before, 0), 1)
        elif self.mode == PadMode.REFLECT:
            head, tail = (before, -1), (size - 2, -1)
        else:
            head, tail = (0, 0), (size - 1, 0)
        runs = []
        for run in (Run(0, before, *head), Run(before, size, 0, 1), Run(before + size, after, *tail)):
            start, end = max(run.start, 0), min(run.start + run.length, before + size + after)
            if start < end:
                runs.append(Run(start, end - start, run.source + (start - run.start) * run.step, run.step))
        return runs

    def flops(self) -> int:
        return 0


@opcode(4714, "PAD")
class Pad(Padding):
    """``x`` with more or fewer cells at each end. ``mode`` is 0 for ``value``, 1 reflect, 2 replicate or 3 circular."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        if len(self.widths) != 2 * self.x.rank:
            raise ShapeError(f"{self.x} needs two widths for each of its axes, not {self.widths}")
        if self.mode not in tuple(PadMode):
            raise ShapeError(f"{self.mode} is not a padding mode")
        if self.mode != PadMode.CONSTANT and self.value != 0:
            raise ShapeError(f"{PadMode(self.mode).name.lower()} padding takes no value, but got {self.value}")
        Full(y=self.x, value=self.value).infer()  # The value must fit the type.
        return [TensorType(tuple(self._padded_size(self.x, axis) for axis in range(self.x.rank)), self.x.dtype)]

    def _padded_size(self, x: Ref, axis: int) -> Dim:
        size, (before, after) = x.shape[axis], self.pairs[axis]
        widest, kept = larger(before, after), size + smaller(before, 0) + smaller(after, 0)
        if known_below(size + before + after, 0):
            raise ShapeError(f"the widths {before, after} cut more than the {size} cells of axis {axis} of {x}")
        if self.mode != PadMode.CONSTANT and known_below(0, widest):
            needed = {PadMode.REFLECT: widest + 1, PadMode.REPLICATE: 1, PadMode.CIRCULAR: widest}[PadMode(self.mode)]
            available = kept if self.mode == PadMode.CIRCULAR else size
            if known_below(available, needed):
                raise ShapeError(
                    f"{PadMode(self.mode).name.lower()} padding of {before, after} needs {needed} cells, "
                    f"but axis {axis} of {x} has {available}"
                )
        return size + before + after

    def lower(self, emit: Lowering) -> None:
        view = emit.read(self.x)
        if self.mode == PadMode.CONSTANT:
            emit.write(self.y, emit.pad(view, self.pairs, self.value if view.dtype in FLOATS else int(self.value)))
            return
        for axes in self.passes():
            shape = [self.y.sizes[axis] if axis in axes else size for axis, size in enumerate(view.shape)]
            padded = allocate(shape, view.dtype, view.order)
            for runs in product(*(self.runs(axis, view.shape[axis]) for axis in axes)):
                target, source = padded, view
                for axis, run in zip(axes, runs, strict=True):
                    target = target.slice(axis, run.start, run.length)
                    source = source.slice(axis, run.source, run.length, run.step)
                emit.store(target, source)
            view = padded
        emit.write(self.y, view)


@opcode(4715, "PAD_BACKWARD", gradient_of=Pad)
class PadBackward(Padding, Backward):
    """Adds to each cell of ``dx`` the ``dy`` of all its copies."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        view = emit.read(self.dy)
        if self.mode == PadMode.CONSTANT:
            view = emit.pad(view, [(-before, -after) for before, after in self.pairs])
        else:
            for axes in self.passes():
                view = self._sum_copies(emit, view, axes)
        emit.accumulate(self.dx, view)

    def _sum_copies(self, emit: Lowering, padded: View, axes: Sequence[int]) -> View:
        shape = [self.dx.sizes[axis] if axis in axes else size for axis, size in enumerate(padded.shape)]
        result = allocate(shape, padded.dtype, padded.order)
        for stretches in product(*(self._stretches(axis, shape[axis]) for axis in axes)):
            target, terms = result, [padded]
            for axis, (cells, runs) in zip(axes, stretches, strict=True):
                target = target.slice(axis, cells.start, len(cells))
                copies = [(run.copies_of(term, axis, cells), run.step) for term in terms for run in runs]
                terms = [view if step else emit.sum(view, [axis]) for view, step in copies]
            emit.store(target, reduce(operator.add, terms) if terms else Constant(0, padded.dtype))
        return result

    def _stretches(self, axis: int, size: int) -> list[tuple[range, list[Run]]]:
        """The axis in stretches of cells that the same runs copy."""
        runs = self.runs(axis, size)
        cuts = sorted({0, size, *(end for run in runs for end in (run.sources.start, run.sources.stop))})
        return [(range(start, end), [run for run in runs if start in run.sources]) for start, end in pairwise(cuts)]


@opcode(4718, "PAD_BY_SIZES")
class PadBySizes(Pad):
    """``PAD``, with widths that depend on the free sizes."""

    widths: SizeList  # type: ignore[assignment]
    backward_opcodes = ()


@opcode(4719, "PAD_BY_SIZES_BACKWARD", gradient_of=PadBySizes)
class PadBySizesBackward(PadBackward):
    """``PAD_BACKWARD``, with widths that depend on the free sizes."""

    widths: SizeList  # type: ignore[assignment]
