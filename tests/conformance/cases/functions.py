"""Activations, mathematical functions and choices."""

import math

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, batched

WIDE = np.linspace(-7.9, 8.3, 35).reshape(5, 7)
POSITIVE = np.linspace(0.05, 9, 19)
ODD = np.array([np.nan, -np.inf, -1, -0.0, 0, 1, 1, 2, np.inf])
MASK = np.arange(21).reshape(3, 7) % 3 == 1
erf = np.vectorize(math.erf)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def softmax_case(shape, axis):
    return Formula(
        f"softmax of {shape} along {axis}",
        lambda x: tg.softmax(x, axis),
        lambda x: np.exp(log_softmax(x, axis)),
        (batched(shape),),
    )


CASES = [
    Formula("exp and abs", lambda x: tg.exp(-abs(x)), lambda x: np.exp(-abs(x)), (batched(WIDE),)),
    Formula(
        "log and roots",
        lambda x: tg.log(x) + tg.sqrt(x) * tg.rsqrt(x + 1),
        lambda x: np.log(x) + np.sqrt(x / (x + 1)),
        (batched(POSITIVE),),
    ),
    Formula("erf", tg.erf, erf, (batched(WIDE / 2),)),
    Formula("sin and cos", lambda x: (tg.sin(x), tg.cos(x)), lambda x: (np.sin(x), np.cos(x)), (batched(WIDE * 8),)),
    Formula(
        "sigmoid and tanh", lambda x: (tg.sigmoid(x), tg.tanh(x)), lambda x: (sigmoid(x), np.tanh(x)), (batched(WIDE),)
    ),
    Formula("gelu", tg.gelu, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, (batched(WIDE),)),
    Formula(
        "gelu by tanh",
        lambda x: tg.gelu(x, "tanh"),
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        (batched(WIDE),),
    ),
    Formula("silu", tg.silu, lambda x: x * sigmoid(x), (np.append(WIDE, [-200, 200]),)),
    Formula("leaky_relu", lambda x: tg.leaky_relu(x, 0.2), lambda x: np.maximum(x, 0.2 * x), (batched(WIDE),)),
    Formula("relu6", tg.relu6, lambda x: np.clip(x, 0, 6), (batched(WIDE),)),
    Formula("hardswish", tg.hardswish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), (batched(WIDE),)),
    Formula("elu", lambda x: tg.elu(x, 1.5), lambda x: np.where(x > 0, x, 1.5 * (np.exp(x) - 1)), (batched(WIDE),)),
    Formula("softplus", lambda x: tg.softplus(x, 2, 50), lambda x: np.logaddexp(0, 2 * x) / 2, (batched(WIDE * 8),)),
    softmax_case((5, 37), 1),
    softmax_case((2, 3, 19), 1),
    Formula("log_softmax", lambda x: tg.log_softmax(x, -1), lambda x: log_softmax(x, -1), (batched(WIDE * 30),)),
    Formula(
        "comparisons",
        lambda a, b: (a == b, a != b, a < b, a >= b),
        lambda a, b: (a == b, a != b, a < b, a >= b),
        (batched(ODD[:, None]), ODD),
        constant=(0, 1),
    ),
    Formula(
        "logic", lambda a, b: (a & b | ~a, a ^ b), lambda a, b: (a & b | ~a, a ^ b), (batched(MASK), np.arange(7) > 2)
    ),
    Formula("where", tg.where, np.where, (MASK, batched((2, 3, 7)), (7,))),
    Formula(
        "maximum and minimum",
        lambda a, b: tg.maximum(a, b) - 2 * tg.minimum(a, b),
        lambda a, b: np.maximum(a, b) - 2 * np.minimum(a, b),
        (batched((3, 11)), batched((3, 11))),
    ),
    Formula("maximum keeps NaN", tg.maximum, np.maximum, (batched(ODD[:, None]), ODD), constant=(0, 1)),
    Formula(
        "clamp",
        lambda x, high: tg.clamp(x, -0.5, high),
        lambda x, high: np.clip(x, -0.5, high),
        (batched((9, 4)), (4,)),
    ),
    Formula(
        "triangles", lambda x: tg.tril(x, 1) + tg.triu(x), lambda x: np.tril(x, 1) + np.triu(x), (batched((2, 5, 9)),)
    ),
]
