"""Opcodes that work element by element."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tapegraph.onnx.builder import Builder, Operand, Term, Written, writes
from tapegraph.opcodes.dtypes import BOOL, FLOATS, INT32, INTEGERS
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native import activations, arithmetic, binary_losses, choices, clamping, functions, randomness
from tapegraph.opcodes.native.memory import Cast
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.sizes import Shape


def gelu(x: Term) -> Term:
    """In the form that runtimes recognise and fuse."""
    return x * ((x / math.sqrt(2)).apply("Erf") + 1) * 0.5


def clamp(x: Term, low: Operand, high: Operand) -> Term:
    return x.apply("Clip", low, high)


def weighted(weight: Term, surprise: Term) -> Term:
    """Their product, and 0 where the weight is, even if the surprise is infinite."""
    return weight.apply("Equal", 0).where(0, weight * surprise)


def uniform_like(builder: Builder, ref: Ref) -> Term:
    return builder.full(ref.shape, 0, ref.dtype).apply("RandomUniformLike")


def dropped(builder: Builder, x: Term, shape: Shape, p: float) -> tuple[Term, Term]:
    """The result of dropout, and where it kept an element."""
    kept = uniform_like(builder, Ref(x.name, shape, x.dtype)) >= p
    return x * (kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0)), kept


def _ordered(term: Term) -> Term:
    return term.to(INT32) if term.dtype == BOOL else term


def _power(x: Term, exponent: float) -> Term:
    if x.dtype in INTEGERS:  # Pow would go through a float.
        return reduce(operator.mul, [x] * int(exponent)) if exponent else x * 0 + 1
    if abs(exponent) == 0.5:
        return x.apply("Sqrt") if exponent > 0 else x.apply("Sqrt").apply("Reciprocal")
    return x.apply("Pow", exponent)


def _softplus(x: Term, beta: float, threshold: float) -> Term:
    scaled = x if beta == 1 else x * beta
    curve = scaled.apply("Softplus")
    return (scaled > threshold).where(x, curve if beta == 1 else curve / beta)


def _bounded(x: Term, low: Term | None, high: Term | None) -> Term:
    raised = x if low is None else x.apply("Max", low)
    return raised if high is None else raised.apply("Min", high)


def _binary_cross_entropy(x: Term, target: Term) -> Term:
    of_yes, of_no = (each.apply("Log").apply("Max", -100) for each in (x, 1 - x))
    return (target - 1) * of_no - target * of_yes


def _binary_cross_entropy_of_logits(x: Term, target: Term, pos_weight: Term | None) -> Term:
    of_yes = target if pos_weight is None else pos_weight * target
    return weighted(of_yes, (-x).apply("Softplus")) + weighted(1 - target, x.apply("Softplus"))


# The parameters are named after the opcode's operands.
_FORMULAS: dict[type[Instruction], Callable[..., Term]] = {
    activations.Elu: lambda x, alpha: x.apply("Elu", alpha=alpha),
    activations.GeluTanh: lambda x: x * ((math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("Tanh") + 1) * 0.5,
    activations.Hardswish: lambda x: x.apply("HardSwish"),
    activations.Hardtanh: clamp,
    activations.LeakyRelu: lambda x, slope: x.apply("LeakyRelu", alpha=slope),
    activations.Relu: lambda x: x.apply("Relu") if x.dtype in FLOATS else x.apply("Max", 0),
    activations.Silu: lambda x: x * x.apply("Sigmoid"),
    activations.Softplus: _softplus,
    arithmetic.Add: lambda a, b: a + b,
    arithmetic.Divide: lambda a, b: a / b,
    arithmetic.Multiply: lambda a, b: a * b,
    arithmetic.Negate: lambda x: -x,
    arithmetic.Power: lambda a, b: a.apply("Pow", b),
    arithmetic.PowerScalar: _power,
    arithmetic.Subtract: lambda a, b: a - b,
    binary_losses.BinaryCrossEntropy: _binary_cross_entropy,
    binary_losses.BinaryCrossEntropyLogits: _binary_cross_entropy_of_logits,
    choices.And: lambda a, b: a & b,
    choices.Equal: lambda a, b: a.apply("Equal", b),
    choices.Less: lambda a, b: _ordered(a) < _ordered(b),
    choices.LessEqual: lambda a, b: _ordered(a) <= _ordered(b),
    choices.Maximum: lambda a, b, smallest: a.apply("Min" if smallest else "Max", b),
    choices.NotEqual: lambda a, b: ~a.apply("Equal", b),
    choices.Or: lambda a, b: a | b,
    choices.Where: lambda condition, a, b: condition.where(_ordered(a), _ordered(b)).to(a.dtype),
    choices.Xor: lambda a, b: a.apply("Xor", b),
    clamping.ConstantClamp: _bounded,
    clamping.InclusiveClamp: _bounded,
    clamping.SharedClamp: _bounded,
    functions.Cos: lambda x: x.apply("Cos"),
    functions.Erf: lambda x: x.apply("Erf"),
    functions.Log: lambda x: x.apply("Log"),
    functions.Sin: lambda x: x.apply("Sin"),
}


def _apply(formula: Callable[..., Term], builder: Builder, command: Any) -> Written:
    inputs = [name for name, wire in command.wires.items() if wire.role is Role.READ]
    return formula(**{name: builder.optional(getattr(command, name)) for name in inputs}, **command.settings())


for _kind, _formula in _FORMULAS.items():
    writes(_kind)(partial(_apply, _formula))


@writes(Cast)
def cast(builder: Builder, command: Cast) -> Written:
    x, dtype = builder.read(command.x), command.y.dtype
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.to(dtype)
    # ONNX leaves open what becomes of NaN and of values that are out of range.
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    whole = x.apply("IsNaN").where(0, x.to(dtype))
    return (x >= float(high)).where(high, (x <= float(low)).where(low, whole))


@writes(randomness.Rand)
def uniform(builder: Builder, command: randomness.Rand) -> Written:
    return uniform_like(builder, command.y)


@writes(randomness.Randn)
def normal(builder: Builder, command: randomness.Randn) -> Written:
    return builder.full(command.y.shape, 0, command.y.dtype).apply("RandomNormalLike")


@writes(randomness.Dropout)
def dropout(builder: Builder, command: randomness.Dropout) -> Written:
    return dropped(builder, builder.read(command.x), command.x.shape, command.p)
