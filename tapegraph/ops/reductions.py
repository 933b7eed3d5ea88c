"""Reductions over any axes."""

from typing import Any, NamedTuple, overload

import numpy as np

from tapegraph.arguments import Axes, as_axes, as_axis, as_float
from tapegraph.opcodes.dtypes import BOOL, FLOATS, INT32, INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.clamping import InclusiveClamp
from tapegraph.opcodes.native.reductions import Amax, MaxWithIndices
from tapegraph.opcodes.native.scans import Cumsum, Prod
from tapegraph.opcodes.rules import require_axes
from tapegraph.ops.choices import logical_not, masked_fill, maximum, minimum, nan_to_num
from tapegraph.ops.creation import dtype_or
from tapegraph.ops.functions import exp, log
from tapegraph.tensor import Tensor, emitted, filled, promote, recorder_of, required


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def sum(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The sum over ``dim``, or over all axes. Masks and integers add up in int64."""
    return required(input).sum(dim, keepdim)


def mean(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The mean over ``dim``, or over all axes."""
    return required(input).mean(dim, keepdim)


def var(
    input: Tensor, dim: Axes = None, *, correction: float | None = 1, keepdim: bool = False, unbiased: bool = True
) -> Tensor:
    """The squared deviations from the mean, summed and divided by their number less ``correction``.

    ``unbiased=False`` is the older way to write ``correction=0``, and so is ``var(input, False)``.
    """
    if isinstance(dim, bool | np.bool_):
        dim, unbiased = None, unbiased and bool(dim)
    correction = 1 if correction is None else correction
    if not unbiased and correction not in (0, 1):
        raise ShapeError(f"give correction={correction} or unbiased=False, not both")
    # The deviations add up to zero, so no gradient is lost with the mean's.
    deviation = input - mean(input, dim, keepdim=True).detach()
    # Size by size, so that a tape with only a batch needs no table of sizes.
    count = filled(recorder_of(input), 1, input.dtype)
    for axis in as_axes(dim, input._ref):
        count = count * input.shape[axis]
    freedom = count - (as_float(correction, "the correction") if unbiased else 0)
    squares = (deviation**2).sum(dim, keepdim)
    # No gradient passes this bound, so the first release's opcode serves, and the tape keeps its bytes.
    return squares / emitted(InclusiveClamp, x=freedom, low=filled(recorder_of(input), 0, freedom.dtype), high=None)


def std(
    input: Tensor, dim: Axes = None, *, correction: float | None = 1, keepdim: bool = False, unbiased: bool = True
) -> Tensor:
    """The square root of ``var``. Where that is 0, so is the gradient."""
    variance = var(input, dim, correction=correction, keepdim=keepdim, unbiased=unbiased)
    return masked_fill(variance, variance == 0, 0) ** 0.5


def _extreme(input: Tensor, dim: Axes, keepdim: bool, smallest: bool) -> Tensor:
    if required(input).dtype == BOOL:
        return _extreme(input.to(INT32), dim, keepdim, smallest).to(BOOL)
    return emitted(Amax, x=input, axes=as_axes(dim, input._ref), keepdim=keepdim, smallest=smallest)


def _located(input: Tensor, dim: Axes, keepdim: bool, smallest: bool) -> Extremes:
    recorder, axes = recorder_of(input), as_axes(dim, input._ref)
    if input.dtype == BOOL:
        values, indices = _located(input.to(INT32), dim, keepdim, smallest)
        return Extremes(values.to(BOOL), indices)
    command = recorder.emit(MaxWithIndices(x=input._ref, axes=axes, keepdim=keepdim, smallest=smallest))
    return Extremes(Tensor(recorder, command.y), Tensor(recorder, command.indices))


def amax(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The largest value over ``dim``, or over all axes. NaN wins, and equal values share the gradient."""
    return _extreme(input, dim, keepdim, smallest=False)


def amin(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The smallest value over ``dim``, or over all axes. NaN wins, and equal values share the gradient."""
    return _extreme(input, dim, keepdim, smallest=True)


def argmax(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest value, counted in C order over ``dim`` or over all axes."""
    return _located(input, dim, keepdim, smallest=False).indices


def argmin(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The position of the first smallest value, counted in C order over ``dim`` or over all axes."""
    return _located(input, dim, keepdim, smallest=True).indices


@overload
def max(input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
@overload
def max(input: Tensor, dim: int | tuple[int, ...] | list[int], keepdim: bool = False) -> Extremes: ...
def max(input: Tensor, dim: Tensor | Axes = None, keepdim: bool = False) -> Tensor | Extremes:
    """The largest of all values; over ``dim``, ``(values, indices)``; with a second tensor, ``maximum``."""
    if isinstance(dim, Tensor):
        return maximum(input, dim)
    return amax(input, None, keepdim) if dim is None else _located(input, dim, keepdim, smallest=False)


@overload
def min(input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
@overload
def min(input: Tensor, dim: int | tuple[int, ...] | list[int], keepdim: bool = False) -> Extremes: ...
def min(input: Tensor, dim: Tensor | Axes = None, keepdim: bool = False) -> Tensor | Extremes:
    """The smallest of all values; over ``dim``, ``(values, indices)``; with a second tensor, ``minimum``."""
    if isinstance(dim, Tensor):
        return minimum(input, dim)
    return amin(input, None, keepdim) if dim is None else _located(input, dim, keepdim, smallest=True)


def _accumulated(input: Tensor, dtype: Any) -> Tensor:
    """The terms in the type that is asked for. By default, masks and integers become int64."""
    wanted = dtype_or(dtype, input.dtype if required(input).dtype in FLOATS else INT64)
    return input if input.dtype == wanted else input.to(wanted)


def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Each element added to all before it along ``dim``. Masks and integers add up in int64."""
    if not required(input).ndim:
        return cumsum(input.reshape(1), dim, dtype=dtype).reshape()
    return emitted(Cumsum, x=_accumulated(input, dtype), axis=as_axis(dim, input._ref))


def prod(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The product over ``dim``, or over all axes. Masks and integers multiply in int64."""
    result, axes = _accumulated(input, dtype), as_axes(dim, input._ref)
    require_axes(input._ref, axes)
    for axis in axes:
        result = emitted(Prod, x=result, axis=axis)
    return result.clone() if keepdim else result.squeeze(axes)


def logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    """``log(sum(exp(input)))`` over ``dim``, which does not overflow."""
    (x,) = promote(input, to_float=True)
    axes = as_axes(dim, x._ref)
    if 0 in [x.shape[axis] for axis in axes]:
        return log(x.sum(dim, keepdim))
    shift = nan_to_num(amax(x.detach(), dim, keepdim=True), 0, 0, 0)
    result = log(exp(x - shift).sum(dim, keepdim=True)) + shift
    return result if keepdim else result.squeeze(axes)


def any(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether some element over ``dim``, or over all axes, is not zero."""
    truth = required(input).to(BOOL)
    # Unlike a sum, it reduces nothing for an empty list of axes.
    return truth if isinstance(dim, list | tuple) and not dim else truth.sum(dim, keepdim) > 0


def all(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether no element over ``dim``, or over all axes, is zero."""
    return ~any(logical_not(input), dim, keepdim)
