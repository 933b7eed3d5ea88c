"""Reading and writing at positions that a tensor holds. One that is out of range raises ``InputError`` in the run."""

from tapegraph.arguments import SizeLike, as_axis, as_int, as_size
from tapegraph.opcodes.dtypes import BOOL, INT32, INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.lookups import GatherElements, IndexCopy, IndexSelect
from tapegraph.opcodes.rules import require_rank
from tapegraph.opcodes.sizes import broadcast_shapes, known_below
from tapegraph.ops.creation import counting
from tapegraph.tensor import Tensor, checked_positions, emitted, from_the_start, recorder_of, required, with_an_axis


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of ``weight`` at the positions ``input``. The row ``padding_idx`` gets no gradient."""
    require_rank("embedding: the weight", required(weight)._ref, 2)
    if padding_idx is not None:
        rows = as_int(weight.shape[0], "the number of rows")
        if not -rows <= as_int(padding_idx, "padding_idx") < rows:
            raise ShapeError(f"embedding: padding_idx {padding_idx} is not a row of {weight._ref}")
        padding_idx = int(padding_idx) % rows
    return emitted(IndexSelect, x=weight, index=input, axis=0, padding_idx=-1 if padding_idx is None else padding_idx)


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along ``dim`` at the positions in the vector ``index``."""
    require_rank("index_select: the index", required(index)._ref, 0, 1)
    if not required(input).ndim:
        return index_select(input.reshape(1), dim, index).reshape()
    return emitted(IndexSelect, x=input, index=with_an_axis(index), axis=as_axis(dim, input._ref))


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each element of ``index``, the element of ``input`` in its place, but at that position along ``dim``."""
    if not (required(input).ndim and required(index).ndim):
        return gather(with_an_axis(input), dim, with_an_axis(index)).reshape(index.shape)
    axis = as_axis(dim, input._ref)
    if index.ndim != input.ndim:
        raise ShapeError(f"gather: the index {index._ref} needs as many axes as {input._ref}")
    covered = tuple(input.shape[axis] if each == axis else size for each, size in enumerate(index.shape))
    if any(map(known_below, input.shape, covered)):
        raise ShapeError(f"gather: the index {index._ref} may be larger than {input._ref} only along axis {axis}")
    source = input if covered == input.shape else input[tuple(map(slice, covered))]
    return emitted(GatherElements, x=source, index=index, axis=axis)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """``input`` with the slices of ``source`` at the positions in the vector ``index`` along ``dim``."""
    require_rank("index_copy: the index", required(index)._ref, 0, 1)
    if required(input).dtype == required(source).dtype == BOOL:
        return index_copy(input.to(INT32), dim, index, source.to(INT32)).to(BOOL)
    if not input.ndim:
        return index_copy(input.reshape(1), dim, index, source).reshape()
    axis = as_axis(dim, input._ref)
    return emitted(IndexCopy, x=input, source=with_an_axis(source), index=with_an_axis(index), axis=axis)


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """``gather``, but the other axes broadcast and positions may be negative. With no ``dim``, both are flattened."""
    if dim is None:
        return take_along_dim(required(input).flatten(), required(indices).flatten(), 0)
    if required(input).ndim != required(indices).ndim:
        raise ShapeError(f"take_along_dim: the indices {indices._ref} need as many axes as {input._ref}")
    axis = as_axis(dim, input._ref)
    others = broadcast_shapes(*(each.shape[:axis] + each.shape[axis + 1 :] for each in (input, indices)))
    x, index = (
        each.expand(*others[:axis], -1, *others[axis:]) for each in (input, from_the_start(indices, input.shape[axis]))
    )
    return gather(x, axis, index)


def one_hot(tensor: Tensor, num_classes: SizeLike = -1) -> Tensor:
    """int64 zeros on a new last axis of ``num_classes``, with a 1 at each label's position."""
    classes = as_size(num_classes, "num_classes")
    if known_below(classes, 1):
        raise ShapeError(
            f"one_hot needs num_classes of at least 1, not {classes}: a shape cannot follow from the labels"
        )
    return (checked_positions(tensor, classes).unsqueeze(-1) == counting(recorder_of(tensor), (classes,))).to(INT64)
