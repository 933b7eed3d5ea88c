"""Rules for the operators that make tensors, and for those that draw random numbers."""

from collections.abc import Callable
from typing import Any

from tapegraph.aten.rules_elementwise import filled, times
from tapegraph.opcodes.dtypes import FLOAT64, FLOATS
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.sizes import larger
from tapegraph.ops import choices, creation, randomness, rounding
from tapegraph.tensor import Tensor


def _arange(start: Any, step: Any, traced: TensorType) -> Any:
    steps = creation.arange(traced.shape[0])
    if not all(isinstance(each, int) for each in (start, step)) and traced.dtype in FLOATS:
        steps = steps.to(FLOAT64)
    return times(steps, step) if isinstance(start, int) and not start else times(steps, step) + start


def _linspace(start: Any, end: Any, *_: Any, traced: TensorType) -> Tensor:
    """Each half is counted from its own end, so that both ends are exact."""
    (count,) = traced.shape
    first, last = (filled(each, TensorType((), FLOAT64)) for each in (start, end))
    steps, step = creation.arange(count), (last - first) / larger(count - 1, 1)
    return choices.where(steps < larger(count // 2, 1), first + step * steps, last - step * (count - 1 - steps))


def _bernoulli(like: Tensor, p: Tensor | float = 0.5) -> Tensor:
    return randomness.rand(like.shape, dtype=p.dtype if isinstance(p, Tensor) else None) < p


def _integers(low: Any, high: Any, traced: TensorType) -> Any:
    return rounding.floor(randomness.rand(traced.shape, dtype=FLOAT64) * (high - low)) + low


def _feature_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not (training and p):
        return x
    return x * randomness.dropout(creation.ones(*x.shape[:2], *[1] * (x.ndim - 2), dtype=x.dtype), p)


RULES: dict[str, Callable[..., Any]] = {
    "zero zeros zeros_like new_zeros empty.memory_format empty_like new_empty": lambda *_, traced: filled(0, traced),
    "ones ones_like new_ones": lambda *_, traced: filled(1, traced),
    "full full_like new_full scalar_tensor": lambda *args, traced: filled(args[-1], traced),
    "arange": lambda _, *, traced: _arange(0, 1, traced),
    "arange.start arange.start_step": lambda start, _, step=1, *, traced: _arange(start, step, traced),
    "linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor": _linspace,
    "eye eye.m": lambda *_, traced: creation.arange(traced.shape[0])[:, None] == creation.arange(traced.shape[1]),
    "rand rand_like": lambda _, *, traced: randomness.rand(traced.shape, dtype=traced.dtype),
    "randn randn_like": lambda _, *, traced: randomness.randn(traced.shape, dtype=traced.dtype),
    "randint": lambda high, _, *, traced: _integers(0, high, traced),
    "randint.low": lambda low, high, _, *, traced: _integers(low, high, traced),
    "randperm": lambda count: randomness.rand(count, dtype=FLOAT64).argsort(),
    "uniform": lambda x, low, high: randomness.rand_like(x) * (high - low) + low,
    "exponential": lambda x, rate: -(-randomness.rand_like(x)).log1p() / rate,
    "normal_ normal_functional": lambda x, mean, std: randomness.randn_like(x) * std + mean,
    "bernoulli": lambda p: _bernoulli(p, p),
    "bernoulli.p bernoulli.Tensor bernoulli_.float": _bernoulli,
    "multinomial": randomness.multinomial,
    "dropout": lambda x, p, training: randomness.dropout(x, p) if training and p else x,
    "feature_dropout": _feature_dropout,
}
