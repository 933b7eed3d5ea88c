"""Writing and adding at positions that a tensor holds. One that is out of range raises ``InputError`` in the run."""

from tapegraph.arguments import as_axis
from tapegraph.opcodes.dtypes import BOOL, INT32
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.scattering import ScatterElements
from tapegraph.opcodes.rules import require_rank, require_shape
from tapegraph.opcodes.sizes import known_below
from tapegraph.ops.shapes import cat, narrow, split
from tapegraph.tensor import Scalar, Tensor, emitted, filled, recorder_of, required, with_an_axis


def _scattered(input: Tensor, dim: int, index: Tensor, source: Tensor, adds: bool) -> Tensor:
    if 0 in required(index).shape:
        return required(input).clone()
    if required(input).dtype == required(source).dtype == BOOL:
        return _scattered(input.to(INT32), dim, index, source.to(INT32), adds).to(BOOL)
    x, index, source = map(with_an_axis, (input, index, source))
    axis = as_axis(dim, x._ref)
    if not x.ndim == index.ndim == source.ndim or any(
        known_below(source.shape[each], size) or (each != axis and known_below(x.shape[each], size))
        for each, size in enumerate(index.shape)
    ):
        raise ShapeError(
            f"scatter: the index {index._ref} needs as many axes as the input {x._ref} and the source {source._ref}, "
            f"and may be larger only than the input, along axis {axis}"
        )
    for each, size in enumerate(index.shape):
        source = source if source.shape[each] == size else narrow(source, each, 0, size)
    result = _into_corner(x, axis, index, source, adds)
    return result if input.ndim else result.reshape()


def _into_corner(x: Tensor, axis: int, index: Tensor, source: Tensor, adds: bool) -> Tensor:
    """What lies beyond the index on the other axes stays as it is."""
    for each, size in enumerate(index.shape):
        if each != axis and x.shape[each] != size:
            covered, rest = split(x, [size, x.shape[each] - size], each)
            return cat([_into_corner(covered, axis, index, source, adds), rest], each)
    return emitted(ScatterElements, x=x, index=index, source=source, axis=axis, adds=adds)


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Tensor | Scalar | None = None, *, value: Scalar | None = None
) -> Tensor:
    """``input`` with each element of ``src``, or a number, at its position ``index`` along ``dim``.

    Of several for one position the last wins, and only that one gets a gradient.
    """
    source = value if src is None else src
    if source is None or not (src is None or value is None):
        raise ShapeError("scatter needs either src or value")
    if not isinstance(source, Tensor):
        source = filled(recorder_of(input, index), source, input.dtype, index.shape)
    return _scattered(input, dim, index, source, adds=False)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """``input`` with each element of ``src`` added at its position ``index`` along ``dim``."""
    return _scattered(input, dim, index, src, adds=True)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """``input`` with ``alpha`` times the slices of ``source`` added at the positions in the vector ``index``."""
    require_rank("index_add: the index", required(index)._ref, 0, 1)
    x, index, source = map(with_an_axis, (input, index, source))
    axis = as_axis(dim, x._ref)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    require_shape("index_add: the source", source._ref, shape)
    if not (isinstance(alpha, int | float) and alpha == 1):
        source = source * filled(recorder_of(source), alpha, source.dtype)
    places = index.reshape(*index.shape, *[1] * (x.ndim - 1 - axis)).expand(shape)
    if x.dtype == source.dtype == BOOL:
        return index_add(input.to(INT32), dim, index, source.to(INT32)).to(BOOL)
    result = emitted(ScatterElements, x=x, index=places, source=source, axis=axis, adds=True)
    return result if input.ndim else result.reshape()
