"""Operators that work element by element."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from tapegraph.onnx.node import Node, Results, reads
from tapegraph.opcodes.dtypes import BOOL, FLOAT64, FLOATS, INT64
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.native.activations import Hardtanh
from tapegraph.opcodes.sizes import Dim, Size
from tapegraph.ops import activations, choices, functions, rounding
from tapegraph.ops.creation import ones_like
from tapegraph.tensor import Tensor, emitted, promote


def truncated_quotient(a: Tensor, b: Tensor | Dim) -> Tensor:
    """Whole numbers divided toward zero. Past 2**53 a float only estimates that, so the remainder corrects it."""

    divisor = promote(a, b)[1] if isinstance(b, Size) else b

    def estimate(dividend: Tensor) -> Tensor:
        return (dividend.to(FLOAT64) / b).to(a.dtype)

    quotient = estimate(a)
    if a.dtype != INT64:
        return quotient
    quotient = quotient + estimate(a - quotient * b)
    remainder = a - quotient * b
    overshot = (remainder != 0) & ((remainder < 0) != (a < 0))
    return quotient - choices.where(overshot, choices.where((a < 0) != (divisor < 0), -1, 1), 0)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.dtype in FLOATS else truncated_quotient(a, b)


def _apply(function: Callable[..., Tensor], node: Node) -> Results:
    return function(*node.tensors())


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "Ceil": rounding.ceil,
    "Cos": functions.cos,
    "Div": _divide,
    "Equal": operator.eq,
    "Erf": lambda x: functions.erf(x) if x.dtype in FLOATS else functions.erf(x.to(FLOAT64)).to(x.dtype),
    "Exp": functions.exp,
    "Floor": rounding.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": activations.hardswish,
    "IsNaN": lambda x: x != x,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": functions.log,
    "Max": lambda *inputs: reduce(choices.maximum, inputs),
    "Mean": lambda *inputs: reduce(operator.add, inputs) / len(inputs),
    "Min": lambda *inputs: reduce(choices.minimum, inputs),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "PRelu": lambda x, slope: choices.where(x > 0, x, x * slope),
    "Reciprocal": lambda x: 1 / x,
    "Relu": activations.relu,
    "Sigmoid": activations.sigmoid,
    "Sin": functions.sin,
    "Softplus": partial(activations.softplus, threshold=math.inf),
    "Sqrt": functions.sqrt,
    "Sub": operator.sub,
    "Sum": lambda *inputs: reduce(operator.add, inputs),
    "Tanh": activations.tanh,
    "Where": choices.where,
    "Xor": operator.xor,
}
for _name, _function in _FUNCTIONS.items():
    reads(_name)(partial(_apply, _function))


@reads("LeakyRelu")
def leaky_relu(node: Node) -> Results:
    return activations.leaky_relu(node.tensor(), node["alpha"])


@reads("Elu")
def elu(node: Node) -> Results:
    return activations.elu(node.tensor(), node["alpha"])


@reads("Gelu", approximate=("none", "tanh"))
def gelu(node: Node) -> Results:
    return activations.gelu(node.tensor(), node["approximate"])


@reads("Swish")
def swish(node: Node) -> Results:
    x = node.tensor()
    return activations.silu(x) if node["alpha"] == 1 else x * activations.sigmoid(x * node["alpha"])


@reads("HardSigmoid")
def hard_sigmoid(node: Node) -> Results:
    return emitted(Hardtanh, x=node.tensor() * node["alpha"] + node["beta"], low=0.0, high=1.0)


@reads("Clip")
def clip(node: Node) -> Results:
    x = node.tensor()
    low, high = (node["min"], node["max"]) if node.version < 11 else (node.number(1), node.number(2))
    if x.dtype in FLOATS and low is not None and high is not None and low <= high:
        return emitted(Hardtanh, x=x, low=low, high=high)
    if node.version >= 11:
        # A constant stays a number, at which the slope is 0, as it was in the model that was exported.
        low, high = (
            node.tensor(position).reshape() if number is None and node.given(position) is not None else number
            for position, number in ((1, low), (2, high))
        )
    return x if low is None and high is None else choices.clamp(x, low, high)


@reads("Pow")
def power(node: Node) -> Results:
    x, number = node.tensor(), node.number(1)
    exponent = number if number is not None and len(node.value(1).shape) <= x.ndim else node.tensor(1)
    if x.dtype in FLOATS:
        return _float_power(x, exponent)
    if not isinstance(exponent, Tensor) and exponent in range(64):
        return x ** int(exponent)
    estimate = _float_power(x.to(FLOAT64), exponent).to(x.dtype)
    if not isinstance(exponent, Tensor):
        return estimate
    # A float64 has too few digits, so the exponents that 64 bits can take are done by repeated squaring.
    left, exact = choices.clamp(exponent.to(INT64), 0, 63), ones_like(x)
    fits = left == exponent
    for bit in (32, 16, 8, 4, 2, 1):
        is_set = left >= bit
        exact, left = exact * exact * choices.where(is_set, x, 1), left - is_set * bit
    return choices.where(fits, exact, estimate)


def _float_power(base: Tensor, exponent: Tensor | float) -> Tensor:
    if not isinstance(exponent, Tensor):
        return base ** float(exponent)
    return base ** (exponent if exponent.dtype == base.dtype else exponent.to(base.dtype))


@reads("Mod", fmod=(0, 1))
def modulo(node: Node) -> Results:
    a, b = node.tensors()
    if not node["fmod"]:
        return a % b
    # The remainder takes the sign of the dividend. Adding would round a float, and negating overflow an integer.
    opposed = (a < 0) != (b < 0)
    if a.dtype in FLOATS:
        return a % choices.where(opposed, -b, b)
    remainder = a % b
    return choices.where(opposed & (remainder != 0), remainder - b, remainder)


@reads("Trilu")
def triangle(node: Node) -> Results:
    (diagonal,) = node.setting("k") or [0]
    return (choices.triu if node["upper"] else choices.tril)(node.tensor(), diagonal)


@reads("Dropout")
def dropout(node: Node) -> Results:
    x = node.tensor()
    if any(node.setting("training_mode") or ()) and node.setting("ratio") != [0]:
        raise FormatError("training mode is not supported: export the model for inference")
    return x, ones_like(x, dtype=x.dtype if node.version < 10 else BOOL) if node.wants(1) else None
