import operator

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, Free, batched

MATMUL_SHAPES = [
    ((1, 1), (1, 1)),
    ((6, 4), (4, 16)),
    ((3, 2100), (2100, 5)),
    ((4, 0), (0, 3)),
    ((0, 4), (4, 3)),
    ((37,), (37,)),
    ((5,), (2, 5, 9)),
    ((4, 5), (3, 5, 6)),
    ((2, 1, 4, 5), (3, 5, 9)),
]
# The first axis of the left operand is free.
BATCHED_SHAPES = [
    ((5, 3), (3, 15)),
    ((7, 9), (9, 17)),
    ((131, 70), (70, 67)),
    ((9, 1), (1, 11)),
    ((6, 35), (35,)),
    ((2, 3, 4, 5), (5, 6)),
]


def transposed_product(a, b):
    return (a.T @ b.T).T


CASES = [
    *(Formula(f"matmul {a} {b}", tg.matmul, operator.matmul, (a, b)) for a, b in MATMUL_SHAPES),
    *(Formula(f"matmul {a} {b}", tg.matmul, operator.matmul, (batched(a), b)) for a, b in BATCHED_SHAPES),
    Formula(
        "matmul of transposes", transposed_product, transposed_product, (batched((19, 21)), Free((18, 19), batch=1))
    ),
    Formula("matmul with itself", lambda a: a @ a, lambda a: a @ a, ((9, 9),)),
    Formula("linear", tg.linear, lambda x, w, b: x @ w.T + b, (batched((13, 40)), (33, 40), (33,))),
    Formula("linear on a sequence", tg.linear, lambda x, w: x @ w.T, (batched((2, 5, 7)), (3, 7))),
    Formula("linear on a vector", tg.linear, lambda x, w, b: x @ w.T + b, ((7,), (4, 7), (4,))),
    Formula(
        "linear twice with relu",
        lambda x, w, b: tg.linear(tg.relu(tg.linear(x, w, b)), w, b),
        lambda x, w, b: np.maximum(x @ w.T + b, 0) @ w.T + b,
        (batched((10, 24)), (24, 24), (24,)),
    ),
]
