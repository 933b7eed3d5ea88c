"""Random numbers. Each run draws new ones, which follow from the tape's seed and are the same on every device."""

from typing import Any

from tapegraph.arguments import SizeLike, as_float, as_shape, as_size, unpacked
from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.randomness import Dropout, Rand, Randn, RandomFill
from tapegraph.opcodes.rules import common_dtype, require_rank
from tapegraph.opcodes.sizes import Shape, known_below, smaller
from tapegraph.ops.choices import where
from tapegraph.ops.creation import Sizes, dtype_or, recorder_for
from tapegraph.ops.scattering import scatter
from tapegraph.ops.shapes import cat
from tapegraph.ops.sorting import argsort, topk
from tapegraph.recorder import Recorder
from tapegraph.tensor import Tensor, checked_positions, emitted, filled, recorder_of, required

# With so many draws and classes, sorting them together costs less than comparing each with each.
_MANY = 4096


def _drawn(kind: type[RandomFill], recorder: Recorder, shape: Shape, dtype: DType) -> Tensor:
    stream = recorder.builder.fresh_number()
    return Tensor(recorder, recorder.emit(kind(stream=stream, y=recorder.temporary(shape, dtype))).y)


def rand(*size: Sizes, dtype: Any = None) -> Tensor:
    """Uniform in [0, 1), by default float32."""
    return _drawn(Rand, recorder_for("tg.rand"), as_shape(unpacked(size)), dtype_or(dtype, FLOAT32))


def randn(*size: Sizes, dtype: Any = None) -> Tensor:
    """Standard normal, by default float32."""
    return _drawn(Randn, recorder_for("tg.randn"), as_shape(unpacked(size)), dtype_or(dtype, FLOAT32))


def rand_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    """Uniform in [0, 1), in the shape and by default the type of ``input``."""
    return _drawn(Rand, recorder_of(input), input.shape, dtype_or(dtype, input.dtype))


def randn_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    """Standard normal, in the shape and by default the type of ``input``."""
    return _drawn(Randn, recorder_of(input), input.shape, dtype_or(dtype, input.dtype))


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zeroes each element with probability ``p`` and divides the others by ``1 - p``."""
    recorder = recorder_of(input)
    if not 0 <= as_float(p, "the dropout probability") <= 1:
        raise ShapeError(f"the dropout probability is {p}, not between 0 and 1")
    if not (training and p):
        return input.reshape(input.shape)
    return emitted(Dropout, x=input, p=float(p), stream=recorder.builder.fresh_number())


def _passed(bounds: Tensor, draws: Tensor) -> Tensor:
    """For each draw, the number of bounds in its row that are not above it."""
    classes = bounds.shape[-1]
    if known_below(draws.shape[-1], _MANY) or known_below(classes, _MANY):
        return (bounds.unsqueeze(-2) <= draws.unsqueeze(-1)).sum(-1)
    order = argsort(cat([bounds, draws], -1))
    return scatter(order, -1, order, (order < classes).cumsum(-1))[..., classes:]


def multinomial(input: Tensor, num_samples: SizeLike, replacement: bool = False) -> Tensor:
    """int64 positions along the last axis, drawn in proportion to the weights there.

    A row with a negative, infinite or NaN weight, or with only zeros, raises ``InputError`` in the run.
    """
    require_rank("multinomial: the input", required(input)._ref, 1, 2)
    common_dtype(input._ref)
    count, classes = as_size(num_samples, "num_samples"), input.shape[-1]
    if known_below(smaller(count, classes), 1) or (not replacement and known_below(classes, count)):
        raise ShapeError(f"multinomial: cannot draw {count} samples from {input._ref} with replacement={replacement}")
    weights = input.detach().to(FLOAT64)
    if replacement:
        bounds = weights.cumsum(-1)
        draws = _drawn(Rand, recorder_of(input), (*input.shape[:-1], count), FLOAT64) * bounds[..., -1:]
        drawn = _passed(bounds, draws).clamp(max=classes - 1)
    else:
        # The first to finish in a race of exponential times.
        drawn = topk(weights / -rand_like(weights).log(), count).indices
    total = weights.sum(-1, keepdim=True)
    valid = (weights >= 0).all(-1, keepdim=True) & (total > 0) & total.isfinite()
    return checked_positions(where(valid, drawn, -1), classes)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """``dropout`` of whole channels of a signal, or a batch."""
    return _channel_dropout(1, input, p, training)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """``dropout`` of whole channels of a batch of images. As in PyTorch, three axes are a batch of signals."""
    return _channel_dropout(1 if required(input).ndim == 3 else 2, input, p, training)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """``dropout`` of whole channels of a volume, or a batch."""
    return _channel_dropout(3, input, p, training)


def _channel_dropout(dims: int, input: Tensor, p: float, training: bool) -> Tensor:
    require_rank("the input", required(input)._ref, dims + 1, dims + 2)
    if not (training and p):
        return dropout(input, p, training)
    return input * dropout(filled(recorder_of(input), 1, input.dtype, (*input.shape[:-dims], *[1] * dims)), p)
