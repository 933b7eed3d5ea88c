"""Every general operation against PyTorch: results, types and gradients."""

from typing import NamedTuple

import numpy as np
import pytest

import tapegraph as tg
from tests.tapegraph.peer import compare, draw

INF, NAN = np.inf, np.nan
KINKS = np.array([-7, -6, -3, -1, -0.5, -0.0, 0, 0.5, 1, 3, 6, 7])
# With two moderate values: where all are saturated, a gradient is nothing but float32's rounding, in PyTorch too.
LARGE = np.array([-1e4, -200, -90, -19.5, -1, 0.5, 21, 90, 200, 1e4])
NOT_FINITE = np.array([NAN, -INF, INF, 1, -1])
POSITIVE = np.linspace(0.1, 4, 35).reshape(5, 7)
CHANCES = np.linspace(0.02, 0.98, 35).reshape(5, 7)
TIES = np.array([[1, 7, 7, 2], [3, 3, 3, 3], [7, -1, 0, -1]], float)
WITH_NAN = np.array([[1, NAN, 7, NAN], [3, 4, 5, 6], [-INF, -INF, -INF, -INF]])
WHOLE = np.arange(35).reshape(5, 7) * 5 % 11 - 4
MASK = WHOLE > 0
BLIND = MASK & (np.arange(5) != 2)[:, None]
LABELS = np.array([2, 0, -100, 6, 6])
QKV = (2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)


class Case(NamedTuple):
    function: object
    inputs: tuple
    # The sizes that may not be symbolic. By default each size of each input is tried as the batch.
    fixed: tuple


CASES = {}


def case(name, function, *inputs, fixed=()):
    assert name not in CASES
    CASES[name] = Case(function, inputs, fixed)


def calling(name, *arguments, **settings):
    return lambda m, *tensors: getattr(m, name)(*tensors, *arguments, **settings)


def call(name, inputs, *arguments, fixed=(), **settings):
    shown = [*map(str, arguments), *(f"{key}={value}" for key, value in settings.items())]
    label = f"{name}({', '.join(shown)}) #{sum(known.startswith(name + '(') for known in CASES)}"
    case(label, calling(name, *arguments, **settings), *inputs, fixed=fixed)


def values_only(function):
    """Where a result is not finite, no one gradient is the right one."""
    return lambda m, *tensors: function(m, *(tensor.detach() for tensor in tensors))


ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "softplus")
for name in (*ACTIVATIONS, "abs", "erf", "sin", "cos"):
    call(name, [KINKS])
    call(name, [LARGE])
for name in ("relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "hardsigmoid", "softplus", "exp", "abs", "erf"):
    case(f"{name} of NaN and infinities", values_only(calling(name)), NOT_FINITE)
for name in ("gelu", "silu", "hardswish"):
    case(f"{name} of NaN", values_only(calling(name)), np.array([NAN, 1]))
for name in ("log", "sqrt", "rsqrt"):
    call(name, [POSITIVE])
    call(name, [np.array([0, 4.0])])
    case(f"{name} outside its domain", values_only(calling(name)), NOT_FINITE)
for name in ("exp", "sqrt", "sigmoid", "abs", "relu"):
    call(name, [WHOLE])
call("exp", [KINKS])
# PyTorch's own slope is 1/6 rounded to float32, so its definition serves instead.
case("hardsigmoid", lambda m, x: m.hardsigmoid(x) if m is tg else m.relu6(x + 3) / 6, KINKS)
call("gelu", [np.append(KINKS, LARGE)], approximate="tanh")
call("leaky_relu", [KINKS], -2.0)
call("leaky_relu", [KINKS], 0.0)
call("elu", [KINKS], -0.7)
call("softplus", [KINKS], 2, 3)
call("prelu", [(2, 3, 4), (3,)], fixed=(3,))
call("prelu", [KINKS, (1,)])
call("prelu", [(), ()])

call("pow", [KINKS], 3)
call("pow", [POSITIVE, (7,)])
call("pow", [np.array([0, 0, 2.0]), np.array([0, 2, 0.0])])
call("pow", [abs(WHOLE)], 0.5)
case("whole powers of integers", lambda m, x: (x**0, x**2, x**23), WHOLE)
case("a number to a power", lambda m, x: m.pow(2.0, x), (3, 4))
for name in ("maximum", "minimum", "max", "min"):
    call(name, [TIES, TIES[0]])
call("maximum", [WITH_NAN, TIES])
call("minimum", [WHOLE, WHOLE[0]])
call("maximum", [MASK, MASK[0]])
call("clamp", [KINKS], -1, 3)
call("clamp", [KINKS], min=0)
call("clamp", [KINKS], max=0.5)
call("clamp", [KINKS], 3, -1)
call("clamp", [NOT_FINITE], -0.5, 2)
call("clamp", [WHOLE], 0, 3)
call("clamp", [WHOLE], 0.5)
call("clamp", [(5, 7), (7,), (5, 1)])
call("clamp", [TIES, TIES[0], TIES[1]])

for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    call(name, [WITH_NAN, TIES[0]])
    call(name, [MASK, MASK[0]])
    call(name, [WHOLE], 1.5)
for name in ("logical_and", "logical_or", "logical_xor"):
    call(name, [WHOLE, MASK[0]])
call("logical_not", [np.append(KINKS, NAN)])
case("operators on masks", lambda m, x: ((x > 0) & (x <= 3) | ~(1 != x), True ^ (0 < x), (x == 0) | False), WHOLE)  # noqa: SIM300
call("where", [MASK, (5, 7), (2, 1, 7)])
call("where", [MASK, (7,)], -INF)
call("where", [MASK], 1, 2.5)
call("where", [MASK], 1, 0)
case("where hides NaN", lambda m, x: m.where(x == x, x, 0.0), NOT_FINITE)
call("masked_fill", [(2, 5, 7), MASK], -INF)
call("masked_fill", [(5, 7), MASK[0], ()])
call("masked_fill", [WHOLE, MASK], 9)
for diagonal in (-2, 0, 1, 9):
    call("tril", [(2, 5, 7)], diagonal)
    call("triu", [(7, 5)], diagonal)
call("tril", [MASK])
call("triu", [np.full((3, 4), NAN)], 1)

for name in ("sum", "mean", "amax", "amin", "var"):
    call(name, [(3, 4, 5)], (0, -1))
    call(name, [TIES], 1, keepdim=True)
    call(name, [(0, 3)], 1)
for name in ("max", "min", "argmax", "argmin"):
    call(name, [TIES])
    call(name, [TIES], 1)
    call(name, [(3, 4, 5)], -2, True)
    call(name, [WITH_NAN], 1)
    call(name, [WHOLE], 0)
    call(name, [()])
call("max", [WITH_NAN])
case(
    "max over several axes",
    lambda m, x: m.max(x, (0, 2)) if m is tg else m.max(x.transpose(0, 1).flatten(1), 1),
    np.stack([TIES, TIES[::-1]]),
)
call("max", [MASK], 1)
call("amin", [MASK], 0)
call("argmax", [TIES], None, True)
call("sum", [MASK])
call("sum", [(3, 0)], 1)
call("mean", [(3, 0)], 1)
call("var", [(3, 4)], correction=0)
case("var of one value", values_only(calling("var", 1)), (3, 1))

for name in ("softmax", "log_softmax"):
    call(name, [(3, 4, 5)], 1)
    call(name, [np.array([[1e4, 9999, -1e4], [-200, -201.5, -1e4]])], -1)
    call(name, [np.full((2, 3), 1e8)], 1)
    call(name, [np.where(BLIND, POSITIVE, -INF)], 1)
    call(name, [WITH_NAN], 1)
    call(name, [(3, 0)], 1)
    call(name, [()], 0)

case("cat", lambda m, a, b: m.cat([a, b, a], -2), (2, 3, 4), (2, 5, 4))
case("cat of several types", lambda m, a, b, c: m.cat((a, b, c)), WHOLE, MASK, WHOLE.astype(np.int32))
case("cat of empty tensors", lambda m, a, b: m.cat([a, b], 1), (3, 0), (3, 0))
case("stack", lambda m, a, b: (m.stack([a, b]), m.stack([a, b], -1)), (3, 4), (3, 4))
case("stack of scalars", lambda m, a, b: m.stack([a, b]), (), ())
call("split", [(3, 7)], 3, 1, fixed=(7,))
call("split", [(7, 3)], [2, 0, 5], fixed=(7,))
call("split", [(0, 3)], 2)
case("split by the shape", lambda m, x: m.split(x, [1, x.shape[1] - 1], 1)[1], (3, 7))
call("chunk", [(3, 6)], 4, -1, fixed=(6,))
case("chunk undoes cat", lambda m, a, b: m.chunk(m.cat([a, b]) * 2, 2), (3, 4), (3, 4))
call("flip", [(3, 4, 5)], [0, -1])
call("squeeze", [(1, 3, 1)])
call("squeeze", [(1, 3, 1)], (1, 2))
call("unsqueeze", [(3, 4)], -2)
call("flatten", [(2, 3, 4)], 1)
call("permute", [(2, 3, 4)], (2, 0, 1))
case("expand", lambda m, x, y: x.expand(2, -1, y.shape[0]), (3, 1), (5,))
case("slices", lambda m, x: (x[1:, ..., ::1], x[-1, None, :-1], x[:, 0, -2:]), (3, 4, 5))
case("images as matrices and back", lambda m, x: (x.flatten(1) * 2).reshape(x.shape).permute(0, 2, 3, 1), (2, 3, 4, 5))
call("matmul", [(2, 1, 3, 4), (5, 4, 6)])
call("matmul", [(4,), (2, 4, 3)])
call("matmul", [(3, 4), (4,)])
call("matmul", [(3, 0), (0, 4)])
case("matmul of transposes", lambda m, a, b: a.transpose(1, 2) @ b.T, (2, 4, 3), (5, 4))
call("linear", [(2, 3, 4), (5, 4), (5,)])

call("embedding", [abs(WHOLE), (9, 3)])
call("embedding", [abs(WHOLE).astype(np.int32), (9, 3)], -8, fixed=(9,))
call("embedding", [np.array(2), (9, 3)])
call("embedding", [np.zeros((0, 2), int), (9, 3)])
case("index_select", lambda m, x, i: m.index_select(x, -2, i), (2, 4, 3), np.array([3, 0, 3, 1, 3]))
case("index_select of a mask", lambda m, x, i: m.index_select(x, 1, i), MASK, np.array(3))
case("gather", lambda m, x, i: m.gather(x, 1, i), (5, 9), abs(WHOLE))
case("gather by a smaller index", lambda m, x, i: m.gather(x, 0, i), (9, 8), abs(WHOLE))
case("a tensor as an index", lambda m, x, i: (x[i], x[0, None, i, 1:]), (8, 9, 3), WHOLE)

case("like", lambda m, x: (m.zeros_like(x), m.ones_like(x > 0), m.full_like(x, 2.5)), (3, 4))
case("from shapes", lambda m, x: (m.zeros(x.shape), m.ones(2, x.shape[0]), m.full((2,), 7), m.full((), True)), (3, 4))
case("arange", lambda m, x: (m.arange(x.shape[0]), m.arange(x.shape[0], -2, -1), m.arange(1, 8, 3), m.arange(0)), (5,))
case("arange of floats", lambda m, x: (m.arange(0, 1, 0.3), m.arange(2.0, -1, -0.5)), ())

case("layer_norm", lambda m, x, w, b: m.layer_norm(x, w.shape, w, b), (2, 3, 4, 5), (4, 5), (4, 5))
case("layer_norm with a bias alone", lambda m, x, b: m.layer_norm(x, b.shape, None, b, 0.1), (3, 5), (5,))
case("layer_norm of all axes", lambda m, x: m.layer_norm(x, x.shape), (3, 5))
case("layer_norm of no rows", lambda m, x, w: m.layer_norm(x, w.shape, w), (0, 5), (5,))
case("rms_norm", lambda m, x, w: m.rms_norm(x, w.shape, w), (2, 3, 5), (5,))
case("rms_norm of zeros", lambda m, x: m.rms_norm(x, x.shape[1:], eps=0.01), np.zeros((2, 5)))
case("group_norm", lambda m, x, w, b: m.group_norm(x, 3, w, b), (2, 6, 4, 5), (6,), (6,), fixed=(6,))
case("group_norm of vectors", lambda m, x, w, b: m.group_norm(x, 1, w, b), (3, 8), (8,), (8,))
case("group_norm, channels last", lambda m, x: m.group_norm(x.permute(0, 3, 1, 2), 2), (3, 4, 5, 6), fixed=(6,))
case("instance_norm", lambda m, x, w, b: m.instance_norm(x, weight=w, bias=b), (2, 3, 4, 5), (3,), (3,))
for shape in ((5, 3), (2, 3, 4, 5)):
    case(f"batch_norm of {shape}", lambda m, x, w, b: m.batch_norm(x, None, None, w, b, True), shape, (3,), (3,))
call("batch_norm", [(2, 3, 4)], None, None, training=True)
for name, settings in (("batch_norm", {}), ("instance_norm", {"use_input_stats": False})):
    case(
        f"{name} by running statistics",
        lambda m, x, mean, var, *affine, name=name, settings=settings: getattr(m, name)(
            x, mean.detach(), var.detach(), *affine, **settings
        ),
        *[(2, 7, 4), (7,), POSITIVE[0], (7,), (7,)],
    )
call("local_response_norm", [(2, 7, 3, 4)], 5, 0.5, 0.75, 2)
call("local_response_norm", [(2, 3, 4)], 4, 3.0)

call("scaled_dot_product_attention", QKV)
call("scaled_dot_product_attention", QKV, is_causal=True, scale=0.3)
call("scaled_dot_product_attention", [*QKV, BLIND])
call("scaled_dot_product_attention", [*QKV, np.where(BLIND, POSITIVE, -INF)])
call("scaled_dot_product_attention", [(6, 5, 4), (3, 7, 4), (3, 7, 2)], enable_gqa=True, fixed=(6, 3))
case(
    "attention that is causal and masked",
    lambda m, q, k, v, mask: (
        m.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
        if m is tg
        else m.scaled_dot_product_attention(q, k, v, m.tril(mask))
    ),
    *[*QKV, MASK],
)
call("dropout", [(3, 4)], 0.5, False)
call("dropout", [NOT_FINITE], 1.0)

for reduction in ("mean", "sum", "none"):
    call("mse_loss", [(5, 7), (5, 7)], reduction=reduction)
    call("l1_loss", [TIES, TIES[::-1].copy()], reduction=reduction)
    call("binary_cross_entropy", [CHANCES, CHANCES[::-1] ** 2], reduction=reduction)
    call("binary_cross_entropy_with_logits", [(5, 7), CHANCES], reduction=reduction)
    call("nll_loss", [(5, 7), LABELS], reduction=reduction)
    call("cross_entropy", [(5, 7), LABELS], reduction=reduction, label_smoothing=0.2)
for name in ("nll_loss", "cross_entropy"):
    case(
        f"weighted {name} of pixels",
        lambda m, x, y, w, name=name: getattr(m, name)(x, y, w.detach(), ignore_index=1),
        *[(5, 9, 7), abs(WHOLE), np.linspace(0.5, 2, 9)],
    )
    call(name, [(7,), np.array(3)])
    call(name, [(2, 3), np.array([-100, -100])])
call("cross_entropy", [(5, 7), CHANCES], label_smoothing=0.1)
call("cross_entropy", [np.array([[0, -INF, 1]]), np.array([2])])
call("binary_cross_entropy_with_logits", [LARGE, np.tile([0, 1.0], 5)], reduction="none")
case(
    "binary_cross_entropy of certainties",
    lambda m, x, y: m.binary_cross_entropy(x.detach(), y.detach(), reduction="none"),
    *[np.array([0, 0, 1, 1.0]), np.array([0, 1, 0, 1.0])],
)
case(
    "the gradient of binary_cross_entropy where a certainty is right",
    lambda m, x, y: m.binary_cross_entropy(x, y.detach()),
    *[np.array([0, 0.25, 1]), np.array([0, 1, 1.0])],
)
case(
    "weighted binary cross-entropies",
    lambda m, x, y, w, p: (
        m.binary_cross_entropy(x, y, w.detach()),
        m.binary_cross_entropy_with_logits(x, y, w.detach(), pos_weight=p.detach()),
    ),
    *[CHANCES, CHANCES[::-1] ** 2, POSITIVE[:, :1], POSITIVE[0]],
)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", CASES)
def test_float64_with_the_batch_on_any_axis(torch, name):
    function, inputs, fixed = CASES[name]
    sizes = {size for array in draw(inputs) for size in array.shape} - {0, 1, *fixed}
    for batch in (None, *sorted(sizes)):
        compare(torch, function, inputs, batch=batch)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", CASES)
def test_float32(torch, host_device, name):
    compare(torch, CASES[name].function, CASES[name].inputs, host_device, "float32")
