"""Proves that a command treats each example by itself, or only adds the examples up.

An axis of size ``a * batch`` is laid out as (outer, batch, inner), where ``outer * inner`` is ``a``. Following
``inner`` through the reshapes shows whether an example's values are still together.
"""

from collections.abc import Iterable

from tapegraph.opcodes.dart.base import Flat
from tapegraph.opcodes.dart.memory import Copy, Fill, ZeroGrad
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.alignments import CtcPaths
from tapegraph.opcodes.native.attention import Attention
from tapegraph.opcodes.native.batch_norm import BatchNorm, BatchNormInference, BatchNormTrack
from tapegraph.opcodes.native.images import Imaged
from tapegraph.opcodes.native.joining import Cat, Split
from tapegraph.opcodes.native.lookups import GatherElements, IndexSelect
from tapegraph.opcodes.native.losses import ElementLoss, Loss, OverClasses
from tapegraph.opcodes.native.memory import Assign, Cast, Expand, Full, FullSize, Permute, Slice
from tapegraph.opcodes.native.normalization import GroupNorm, OverLastAxes
from tapegraph.opcodes.native.padding import Pad
from tapegraph.opcodes.native.products import Linear, Matmul
from tapegraph.opcodes.native.randomness import Random
from tapegraph.opcodes.native.recurrent import RecurrentForward
from tapegraph.opcodes.native.reductions import Mean, OverAxes, Sum
from tapegraph.opcodes.native.resizing import Resize
from tapegraph.opcodes.native.scans import Cumsum, Prod
from tapegraph.opcodes.native.scattering import ScatterElements
from tapegraph.opcodes.native.softmax import LogSoftmax, Softmax
from tapegraph.opcodes.native.sorting import Argsort
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.pointwise import Pointwise
from tapegraph.opcodes.sizes import (
    BATCH_NAME,
    Dim,
    element_count,
    exact_quotient,
    known_below,
    linear_in,
    names_in,
)
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX

# Their shape rules already show that a result with a batch axis took each example from its own place.
_BY_SHAPE = (Pointwise, ElementLoss, OverAxes, Matmul, Linear, Random, Cat, Split, Permute, Cast, Assign, Expand)
_CONSTANTS = (Full, FullSize, Fill, ZeroGrad)
_ADDING_UP = (Sum, Mean, Loss, Matmul, BatchNormTrack)


class UnsplittableError(Exception):
    """Why one command keeps its program from being split. The caller says which command."""


def has_batch(ref: Ref) -> bool:
    return _follows_batch(*ref.shape)


def _follows_batch(*sizes: Dim) -> bool:
    return BATCH_NAME in names_in(*sizes)


def linear_terms(size: Dim) -> tuple[Dim, Dim]:
    """``a`` and ``b`` of ``a*batch+b``. They may hold other free sizes."""
    terms = linear_in(size, BATCH_NAME)
    if terms is None:
        raise UnsplittableError(f"the size {size} does not grow evenly with the batch")
    return terms


class Independence:
    """Sees a program's commands in order. Backward ones are left out: they mirror commands that have passed."""

    def __init__(self, inputs: Iterable[Ref]) -> None:
        # A constant is alike for all examples, so it fits any layout and has no entry.
        self._inner = {ref.id: _scale(ref) for ref in inputs if has_batch(ref)}

    def check(self, instruction: Instruction) -> None:
        reads, writes = ([*filter(has_batch, refs)] for refs in (instruction.reads, instruction.writes))
        if not (reads or writes):
            if isinstance(instruction, Slice | Pad) and _places_by_batch(instruction):
                raise UnsplittableError(f"it uses the batch size as a position in {instruction.x}")
            return
        for ref in (*reads, *writes):
            _batch_axis(ref)
        if len(writes) < len(instruction.writes) and not isinstance(instruction, _ADDING_UP):
            raise UnsplittableError(f"it combines the examples of {reads[0]}, and not by a sum or a mean")
        if not _keeps_examples_apart(instruction):
            raise UnsplittableError(f"its result for one example may depend on the others in {(reads or writes)[0]}")
        inner = self._inner_of_result(instruction, reads)
        for ref in writes:
            self._inner.pop(ref.id, None)
            if inner is not None and _scale(ref) % inner:
                raise UnsplittableError(f"it cuts through the examples to make {ref}")
            if inner is not None or _scale(ref) == 1:
                self._inner[ref.id] = inner or 1

    def keeps_together(self, ref: Ref) -> bool:
        """Whether each example's values follow each other along the batch axis."""
        return self._inner.get(ref.id, _scale(ref)) == _scale(ref)

    def _inner_of_result(self, instruction: Instruction, reads: list[Ref]) -> Dim | None:
        ids = (ref.id if ref.id in self._inner else ref.id.removesuffix(GRADIENT_SUFFIX) for ref in reads)
        known = {self._inner[tensor_id] for tensor_id in ids if tensor_id in self._inner}
        if len(known) > 1:
            raise UnsplittableError("its operands hold the examples in different orders")
        inner = next(iter(known), None)
        if isinstance(instruction, Slice) and linear_terms(instruction.starts[_batch_axis(reads[0])])[0] % (inner or 1):
            raise UnsplittableError(f"it takes only some of the examples of {reads[0]}")
        if not (isinstance(instruction, Copy) and _tail(instruction.y) and _tail(instruction.x)):
            return inner
        moved = exact_quotient((inner or 1) * _tail(instruction.x), _tail(instruction.y))
        if moved is None:
            raise UnsplittableError(f"it mixes the examples by reshaping {instruction.x} to {instruction.y.shape}")
        return moved


def _keeps_examples_apart(instruction: Instruction) -> bool:
    """An opcode that is not named here is refused, so a new one cannot be split wrongly."""

    def spares_batch(ref: Ref, axes: Iterable[int]) -> bool:
        return not _follows_batch(*(ref.shape[axis] for axis in axes))

    match instruction:
        case Softmax() | LogSoftmax() | IndexSelect() | GatherElements():
            return spares_batch(instruction.x, [instruction.axis])
        case Cumsum() | Prod() | Argsort() | ScatterElements():
            return all(spares_batch(ref, [instruction.axis]) for ref in instruction.refs(*Role))
        case Attention():
            # Each query may be an example of its own, unless its position matters.
            scores, heads = instruction.scores_shape(), [-3] if instruction.grouped else []
            unbatched = [axis for axis in range(-len(scores), 0) if not _follows_batch(scores[axis])]
            mask = instruction.mask
            return (
                spares_batch(instruction.query, [-1, *heads, *([-2] if instruction.causal else [])])
                and all(spares_batch(ref, [-1, -2, *heads]) for ref in (instruction.key, instruction.value))
                and (mask is None or spares_batch(mask, [axis for axis in unbatched if axis >= -mask.rank]))
            )
        case CtcPaths():
            return spares_batch(instruction.scores, [0, 2])
        case OverClasses():
            return spares_batch(instruction.logits, [1])
        case OverLastAxes():
            return spares_batch(instruction.x, range(-instruction.rank, 0))
        case RecurrentForward():
            return spares_batch(instruction.x, [0, 2])
        case Resize():
            return spares_batch(instruction.x, instruction.axes) and spares_batch(instruction.y, instruction.axes)
        case Pad():
            padded = [axis for axis, pair in enumerate(instruction.pairs) if any(pair)]
            return spares_batch(instruction.x, padded) and not _places_by_batch(instruction)
        case Imaged() | GroupNorm() | BatchNorm() | BatchNormInference() | BatchNormTrack():
            return all(spares_batch(ref, range(1, ref.rank)) for ref in instruction.refs(*Role))
        case Slice():
            axes = zip(instruction.x.shape, instruction.y.shape, instruction.starts, instruction.steps, strict=True)
            return all(
                step == 1 and not linear_terms(start)[1] if _follows_batch(size) else not _follows_batch(start, count)
                for size, count, start, step in axes
            )
        case Flat():
            return not instruction.counts_runs and len({ref.shape for ref in instruction.refs(*Role)}) == 1
    return isinstance(instruction, (Copy, *_BY_SHAPE, *_CONSTANTS))


def _places_by_batch(instruction: Slice | Pad) -> bool:
    return _follows_batch(*(instruction.starts if isinstance(instruction, Slice) else instruction.widths))


def _batch_axis(ref: Ref) -> int:
    axis, *others = (axis for axis, size in enumerate(ref.shape) if _follows_batch(size))
    if others:
        raise UnsplittableError(f"{ref} pairs each example with every other")
    scale, offset = linear_terms(ref.shape[axis])
    if offset or known_below(scale, 0):
        raise UnsplittableError(f"{ref} does not hold equally many values for each example")
    return axis


def _scale(ref: Ref) -> Dim:
    return linear_terms(ref.shape[_batch_axis(ref)])[0]


def _tail(ref: Ref) -> Dim:
    return element_count(ref.shape[_batch_axis(ref) + 1 :])
