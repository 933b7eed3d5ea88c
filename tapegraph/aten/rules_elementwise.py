"""Rules for the operators that work element by element."""

import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapegraph.opcodes.dtypes import BOOL, FLOAT64, FLOATS, DType
from tapegraph.opcodes.native.activations import Hardtanh
from tapegraph.opcodes.operands import TensorType
from tapegraph.ops import activations, choices, creation, functions, rounding
from tapegraph.tensor import Scalar, Tensor, emitted, integer_tensor, promote, recorder_of


def same_names(module: ModuleType, names: str) -> dict[str, Callable[..., Any]]:
    """The functions that take the arguments of the operators of their names."""
    return {name: getattr(module, name) for name in names.split()}


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def filled(value: Tensor | Scalar, like: TensorType | Tensor) -> Tensor:
    """A number, or a tensor that broadcasts, in this shape and type."""
    if isinstance(value, Tensor):
        value = converted(value, like.dtype)
        return value if value.shape == like.shape else value.expand(like.shape)
    if isinstance(value, int | float) and like.dtype not in FLOATS:
        value = bool(value) if like.dtype == BOOL else int(value)
    return creation.full(like.shape, value, dtype=like.dtype)


def only_gradient(x: Tensor) -> Tensor:
    """Zeros, whose gradient goes to the finite elements of ``x``."""
    return choices.where(choices.isfinite(x), x - x.detach(), 0)


def times(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _are_masks(*operands: Any) -> bool:
    return all(each.dtype == BOOL if isinstance(each, Tensor) else isinstance(each, bool) for each in operands)


def _and(a: Tensor, b: Tensor | int) -> Tensor:
    """A tape has no operations on bits, so integers are taken apart into their 63 digits and their sign."""
    a, b = promote(a, b)
    if a.dtype == BOOL:
        return a & b
    powers = integer_tensor(recorder_of(a), [2**place for place in range(63)], "the powers of 2")
    digits = (a.unsqueeze(-1) // powers % 2) * (b.unsqueeze(-1) // powers % 2)
    return (digits * powers).sum(-1) + ((a < 0) & (b < 0)) * -(2**62) * 2


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale == 1:
        return times(activations.elu(x, alpha), scale)
    return choices.where(x > 0, x, activations.elu(choices.where(x > 0, 0, x) * input_scale, alpha)) * scale


def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    return (
        emitted(Hardtanh, x=x, low=float(low), high=float(high)) if x.dtype in FLOATS else choices.clamp(x, low, high)
    )


def _truncated(x: Tensor) -> Tensor:
    return choices.where(x < 0, rounding.ceil(x), rounding.floor(x))


def _divide(a: Tensor, b: Tensor | Scalar, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode != "trunc":
        return a / b if rounding_mode is None else a // b
    a, b = promote(a, b)
    return _truncated(a / b) if a.dtype in FLOATS else (a - _fmod(a, b)) // b


def _fmod(a: Tensor, b: Tensor | Scalar) -> Tensor:
    """The remainder with the sign of ``a``."""
    a, b = promote(a, b)
    negative = a < 0
    rest = choices.where(negative, -a, a) % abs(b)
    return choices.where(negative, -rest, rest)


def _power(base: Tensor | Scalar, exponent: Tensor | Scalar, *, traced: TensorType) -> Tensor:
    """A tape raises to a tensor only in floats. In float64 a whole result is exact up to 2**53."""
    if traced.dtype in FLOATS or not isinstance(exponent, Tensor):
        return functions.pow(base, exponent)
    result = functions.pow(base.to(FLOAT64) if isinstance(base, Tensor) else base, exponent.to(FLOAT64))
    return choices.where(exponent < 0, result, rounding.round(result))


def _arc(sine: Tensor) -> Tensor:
    """The cosine that goes with this sine, or the other way round."""
    return functions.sqrt((1 - sine) * (1 + sine))


def _asinh(x: Tensor) -> Tensor:
    size = choices.where(x < 0, -x, x)
    result = functions.log1p(size + size * (size / (1 + functions.sqrt(1 + size * size))))
    return choices.where(x < 0, -result, result)


RULES: dict[str, Callable[..., Any]] = {
    "add.Tensor add.Scalar": lambda a, b, alpha=1: a | b if _are_masks(a, b) else a + times(b, alpha),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=1: a - times(b, alpha),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha=1: b - times(a, alpha),
    "mul.Tensor mul.Scalar": lambda a, b: a & b if _are_masks(a, b) else a * b,
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor": _divide,
    "floor_divide floor_divide.Scalar": rounding.floor_divide,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": rounding.remainder,
    "fmod.Tensor fmod.Scalar": _fmod,
    "neg": operator.neg,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
    **same_names(functions, "abs atan2 cos erf exp expm1 log log1p log2 reciprocal rsqrt sin sqrt square tan"),
    "log10": lambda x: functions.log(x) / math.log(10),
    "exp2": lambda x: 2.0**x,
    "sinh": lambda x: (functions.expm1(x) - functions.expm1(-x)) / 2,
    "cosh": lambda x: (functions.exp(x) + functions.exp(-x)) / 2,
    "asin": lambda x: functions.atan2(x, _arc(x)),
    "acos": lambda x: functions.atan2(_arc(x), x),
    "atan": lambda x: functions.atan2(x, creation.ones_like(x)),
    "asinh": lambda x: _asinh(x.to(FLOAT64)),
    "acosh": lambda x: functions.log(x + functions.sqrt(x - 1) * functions.sqrt(x + 1)),
    "hypot": lambda a, b: functions.sqrt(a.to(FLOAT64) ** 2 + b.to(FLOAT64) ** 2),
    "atanh": lambda x: (functions.log1p(x) - functions.log1p(-x)) / 2,
    **same_names(rounding, "ceil floor"),
    "round round.decimals": rounding.round,
    "sign sgn": rounding.sign,
    "trunc": _truncated,
    **same_names(activations, "gelu glu hardsigmoid hardswish leaky_relu mish prelu relu relu6"),
    **same_names(activations, "sigmoid silu softplus tanh"),
    "log_sigmoid": activations.logsigmoid,
    "elu": _elu,
    "hardtanh": _hardtanh,
    **{f"{name}.Tensor {name}.Scalar": getattr(choices, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    **same_names(choices, "logical_and logical_not logical_or logical_xor"),
    "bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor __and__.Scalar": _and,
    "bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor __or__.Scalar": lambda a, b: (
        a | b if _are_masks(a, b) else a + b - _and(a, b)
    ),
    "bitwise_xor.Tensor bitwise_xor.Scalar __xor__.Tensor __xor__.Scalar": lambda a, b: (
        a ^ b if _are_masks(a, b) else a + b - 2 * _and(a, b)
    ),
    "bitwise_not": lambda x: ~x if x.dtype == BOOL else -1 - x,
    "maximum max.other": choices.maximum,
    "minimum min.other": choices.minimum,
    "clamp clamp.Tensor": choices.clamp,
    "clamp_min clamp_min.Tensor": lambda x, low: choices.clamp(x, low),
    "clamp_max clamp_max.Tensor": lambda x, high: choices.clamp(x, None, high),
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": choices.where,
    "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: choices.where(
        mask, filled(value, TensorType((), x.dtype)), x
    ),
    **same_names(choices, "isfinite isnan nan_to_num tril triu"),
    "isinf": lambda x: ~choices.isfinite(x) & ~choices.isnan(x),
    # The walker converts every result to its traced type.
    "to.dtype to.dtype_layout to.device to.other _to_copy type_as prims.convert_element_type": lambda x, *_: x,
    "alias contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg": lambda x: x,
    "clone": Tensor.clone,
    "detach item _local_scalar_dense": Tensor.detach,
    "copy": lambda x, source, _: filled(source, x),
    "fill.Scalar fill.Tensor": lambda x, value: filled(value, x),
}
