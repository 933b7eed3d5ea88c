"""Operators, views and reductions, which tensors and NumPy arrays spell alike."""

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, batched

POSITIVE = np.linspace(0.3, 2.5, 21).reshape(3, 7)


def alike(name, function, *inputs):
    return Formula(name, function, function, inputs)


def reduction(method, shape, axes, keepdim=False):
    return Formula(
        f"{method} of {shape} over {axes}",
        lambda x: getattr(x, method)(axes, keepdim),
        lambda x: getattr(x, method)(axes, keepdims=keepdim),
        (batched(shape),),
    )


CASES = [
    *(alike(f"arithmetic on {size}", lambda a, b: -(a + b) * (a - b), (size,), (size,)) for size in (0, 1, 7, 8, 33)),
    alike("arithmetic on many elements", lambda a, b: a * b + a, batched((300, 301)), (301,)),
    alike("broadcasting", lambda a, b, c: a * b - c, batched((2, 1, 5)), (3, 1), ()),
    alike("a vector for each channel", lambda x, v: x * v.reshape(1, -1, 1, 1), batched((2, 9, 3, 4)), (9,)),
    alike("division", lambda a, b: a / b + 2 / b - a / 3, batched((2, 3, 7)), POSITIVE),
    alike("numbers", lambda x: 1 - 2.5 * x + 3, batched((4, 3))),
    alike("a tensor used twice", lambda x: x * x + x, batched((5,))),
    alike("powers", lambda a, b: (a**b, 2**b), batched(POSITIVE), (7,)),
    alike("fixed powers", lambda x: [x**p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)], batched(POSITIVE)),
    alike("integers", lambda a, b: (a * b - 3, -a + b), np.arange(-9, 9), np.arange(18, dtype=np.int32)),
    alike("a mask", lambda x, mask: x * mask, batched((2, 9)), np.arange(9) % 3 == 0),
    Formula("relu", tg.relu, lambda x: np.maximum(x, 0), (batched((3, 11)),)),
    Formula("detach", lambda x, y: x.detach() * y, np.multiply, ((5,), (5,)), constant=(0,)),
    Formula("widening", lambda x: x.to("float64") * 3, lambda x: x * 3, (batched((9,)),)),
    Formula(
        "conversion to integers",
        lambda x: (x.to("int32"), x.to("int64"), x.to("bool")),
        lambda x: (np.int32([-2, 0, 0, 3, 0]), np.int64([-2, 0, 0, 3, 0]), x != 0),
        (np.array([-2.7, -0.5, 0, 3.9, np.nan]),),
        constant=(0,),
    ),
    Formula(
        "reshape of a permutation",
        lambda x: tg.permute(x, (2, 0, 1)).reshape(4, -1) * 2,
        lambda x: x.transpose(2, 0, 1).reshape(4, -1) * 2,
        (batched((3, 5, 4)),),
    ),
    Formula(
        "transpose", lambda x: x.transpose(0, -1).flatten(1), lambda x: x.T.reshape(35, -1), (batched((37, 2, 35)),)
    ),
    alike("a matrix plus its transpose", lambda x: (x * 2) + (x * 3).T, (9, 9)),
    alike("slices", lambda x: (x[1:, ::2], x[-1], x[..., None, -3:], x[::-1, 5:1:-2], x[2:2]), (4, 7)),
    alike("aligned runs in rows that are not", lambda x: x[:, :16].reshape(3, 2, 8)[..., :4] * 2, (3, 17)),
    alike("overlapping slices", lambda x: (x * 2)[1:] - (x * 2)[:-1], batched((20,))),
    reduction("sum", (3, 4, 5), None),
    reduction("sum", (3, 4, 5), (0, 2), keepdim=True),
    reduction("sum", (70, 300), 0),
    reduction("sum", (5, 3001), 1),
    reduction("sum", (100_003,), 0),
    reduction("sum", (3, 0), 1),
    reduction("mean", (2, 17, 5, 3), (2, 3)),
    reduction("mean", (9000, 9), 0),
    reduction("mean", (4, 1), -1),
    alike("sum of a product", lambda a, b: (a * b).sum(0), batched((6, 10)), (10,)),
    alike("sum of integers", lambda a, mask: (a.sum(1), mask.sum()), np.arange(40).reshape(2, 20), np.arange(9) > 2),
]
