"""Functions that rearrange elements."""

from collections.abc import Sequence

from tapegraph.arguments import Axes, SizeLike, as_axis, as_int, as_shape, as_size, unpacked
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.joining import Cat, Split
from tapegraph.opcodes.native.lookups import IndexSelect
from tapegraph.opcodes.native.memory import Slice
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.rules import require_axes, require_rank
from tapegraph.opcodes.sizes import Dim, Size, differ, exact_quotient, known_below, larger, shapes_differ, smaller
from tapegraph.ops.creation import counting
from tapegraph.tensor import Tensor, emitted, from_the_start, promote, recorder_of, required


def reshape(input: Tensor, shape: Sequence[SizeLike]) -> Tensor:
    """The same elements in C order under another shape, in which one size may be -1."""
    return required(input).reshape(*as_shape(shape))


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """With the axes from ``start_dim`` to ``end_dim`` joined into one."""
    return required(input).flatten(start_dim, end_dim)


def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    """With the axes in the order ``dims``."""
    return required(input).permute(*dims)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """With two axes swapped."""
    return required(input).transpose(dim0, dim1)


def squeeze(input: Tensor, dim: Axes = None) -> Tensor:
    """Without the axes of size 1 among ``dim``, or among all."""
    return required(input).squeeze(dim)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """With a new axis of size 1 at ``dim``."""
    return required(input).unsqueeze(dim)


def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """With the order reversed along the axes ``dims``."""
    axes = [as_axis(axis, required(input)._ref) for axis in unpacked([dims])]
    require_axes(required(input)._ref, axes)
    return input[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(input.ndim))]


def _parts(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ShapeError(f"{what} takes a list of at least one tensor, not {tensors!r}")
    return [required(tensor) for tensor in tensors]


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The tensors end to end along ``dim``."""
    parts = promote(*_parts(tensors, "cat"))
    # As in PyTorch, an empty vector goes with any shape.
    if any(part.ndim != 1 for part in parts):
        parts = [part for part in parts if part.shape != (0,)]
    recorder, refs = recorder_of(*parts), tuple(part._ref for part in parts)
    return Tensor(recorder, recorder.emit(Cat(parts=refs, axis=as_axis(dim, refs[0]))).y)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors of one shape along a new axis ``dim``."""
    first, *others = parts = _parts(tensors, "stack")
    for other in others:
        if shapes_differ(other.shape, first.shape):
            raise ShapeError(f"stack: {first._ref} and {other._ref} must have one shape")
    return cat([part.unsqueeze(dim) for part in parts], dim)


def _equal_pieces(length: Dim, size: Dim) -> list[Dim]:
    """The last may be shorter."""
    if length == 0:
        return [0]
    if isinstance(count := exact_quotient(length, size), int) and count > 0:
        return [size] * count
    if isinstance(length, Size) or isinstance(size, Size) or size < 1:
        raise ShapeError(f"split: an axis of size {length} does not make a fixed number of pieces of size {size}")
    return [*[size] * (length // size), length % size]


def split(tensor: Tensor, split_size_or_sections: SizeLike | Sequence[SizeLike], dim: int = 0) -> tuple[Tensor, ...]:
    """Pieces along ``dim``: of one size, of which the last may be shorter, or of the listed sizes."""
    recorder, axis = recorder_of(tensor), as_axis(dim, tensor._ref)
    if isinstance(split_size_or_sections, list | tuple):
        sizes = list(as_shape(split_size_or_sections))
    else:
        sizes = _equal_pieces(tensor.shape[axis], as_size(split_size_or_sections))
    if differ(sum(sizes), tensor.shape[axis]) or any(known_below(size, 0) for size in sizes):
        raise ShapeError(f"split: the sizes {sizes} do not make up axis {axis} of {tensor._ref}")
    shapes = [(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]) for size in sizes]
    parts = tuple(recorder.temporary(shape, tensor.dtype) for shape in shapes)
    recorder.emit(Split(x=tensor._ref, parts=parts, axis=axis))
    return tuple(Tensor(recorder, part) for part in parts)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most ``chunks`` pieces along ``dim``, all of one size but the last."""
    length = required(input).shape[as_axis(dim, input._ref)]
    if as_int(chunks, "the number of chunks") < 1:
        raise ShapeError(f"chunk: the number of chunks must be at least 1, not {chunks}")
    size = -(-length // chunks)
    if isinstance(length, Size) or length == 0:
        return split(input, [*[size] * (chunks - 1), length - size * (chunks - 1)], dim)
    return split(input, size, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """The slices along ``dim``, each without that axis."""
    if required(input).size(dim) == 0:
        return ()
    return tuple(piece.squeeze(dim) for piece in split(input, 1, dim))


def narrow(input: Tensor, dim: int, start: Tensor | SizeLike, length: SizeLike) -> Tensor:
    """``length`` slices along ``dim`` from ``start`` on. Unlike a slice, it is never cut short."""
    axis, count = as_axis(dim, required(input)._ref), as_size(length, "the length")
    size = input.shape[axis]
    if isinstance(start, Tensor):
        require_rank("narrow: the start", start._ref, 0)
        places = from_the_start(start, size) + counting(recorder_of(input), (count,))
        return emitted(IndexSelect, x=input, index=places, axis=axis)
    first = as_size(start, "the start")
    first += size if known_below(first, 0) else 0
    if known_below(first, 0) or known_below(count, 0) or known_below(size, first + count):
        raise ShapeError(f"narrow: {count} slices from {start} on do not fit axis {axis} of {input._ref}")
    starts = tuple(first if each == axis else 0 for each in range(input.ndim))
    shape = (*input.shape[:axis], count, *input.shape[axis + 1 :])
    return emitted(Slice, x=input, y=TensorType(shape, input.dtype), starts=starts, steps=(1,) * input.ndim)


def roll(input: Tensor, shifts: SizeLike | Sequence[SizeLike], dims: Axes = None) -> Tensor:
    """With the elements moved along ``dims``, and round the end. With no ``dims``, in C order."""
    amounts, axes = as_shape(shifts), [] if dims is None else unpacked([dims])
    if not axes and len(amounts) == 1:
        return roll(required(input).flatten(), amounts, 0).reshape(input.shape)
    if not axes or len(axes) != len(amounts):
        raise ShapeError(f"roll needs a shift for each axis, not the shifts {amounts} for the axes {dims}")
    for amount, dim in zip(amounts, axes, strict=True):
        size = required(input).size(dim)
        moved = 0 if size == 0 else amount % size
        input = cat(split(input, [size - moved, moved], dim)[::-1], dim)
    return input


def diagonal(input: Tensor, offset: Dim = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The elements at (``i``, ``i + offset``) of two axes, on a new last axis in place of those."""
    axes = [as_axis(dim, required(input)._ref) for dim in (dim1, dim2)]
    require_axes(input._ref, axes)
    rows, columns = (input.shape[axis] for axis in axes)
    shift = as_size(offset, "the offset")
    top, left = larger(-shift, 0), larger(shift, 0)
    count = larger(smaller(rows - top, columns - left), 0)
    flat = input.permute(*(axis for axis in range(input.ndim) if axis not in axes), *axes).flatten(-2)
    places = counting(recorder_of(input), (count,)) * (columns + 1) + (top * columns + left)
    return emitted(IndexSelect, x=flat, index=places, axis=flat.ndim - 1)


def repeat_interleave(
    input: Tensor, repeats: SizeLike, dim: int | None = None, *, output_size: SizeLike | None = None
) -> Tensor:
    """With each slice along ``dim`` ``repeats`` times in a row. With no ``dim``, each element of the flat tensor."""
    if isinstance(repeats, Tensor):
        raise ShapeError("repeat_interleave takes a number of repeats, not a tensor: a shape cannot follow from data")
    x = required(input).flatten() if dim is None else required(input)
    axis, times = as_axis(0 if dim is None else dim, x._ref) + 1, as_size(repeats, "repeats")
    length = x.shape[axis - 1] * times
    if known_below(times, 0) or (output_size is not None and differ(as_size(output_size), length)):
        raise ShapeError(f"repeat_interleave: cannot repeat {x._ref} {times} times, with output_size={output_size}")
    tiled = x.unsqueeze(axis).expand(*x.shape[:axis], times, *x.shape[axis:])
    return tiled.flatten(axis - 1, axis)
