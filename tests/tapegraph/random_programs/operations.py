"""A random use of every public operation, written once for tapegraph and PyTorch.

An entry is given ``f``, the function or method of its name, and ``o``, its operands.
"""

import math
import random

INF = math.inf


def finite(m, x):
    return m.where(abs(x) < INF, x, 1.0)


class Operands:
    """Three cubes ``a``, ``b`` and ``c``, which may be one tensor, and choices that follow from a seed."""

    def __init__(self, m, cubes, seed):
        self.m, (self.a, self.b, self.c), self._random = m, cubes, random.Random(seed)
        self.n, self.axis = self.a.shape[0], self.pick(0, 1, 2, -1)

    def pick(self, *options):
        return self._random.choice(options)

    def options(self, **choices):
        return {name: self.pick(*options) for name, options in choices.items()}

    def number(self):
        return self.pick(0, 1, -1, 2, 0.5, -1.5)

    def tensor(self, cube=None):
        """One that broadcasts to a cube."""
        cube = self.b if cube is None else cube
        return self.pick(lambda: cube, lambda: cube, lambda: cube[0], lambda: cube[:, :1], lambda: cube[0, 0, 0])()

    def other(self):
        return self.pick(self.tensor, self.tensor, self.number)()

    def axes(self):
        return self.pick(self.axis, (0, 2), (1, 2), (0, 1, 2)), self.pick(False, True)

    def maybe(self, value):
        return self.pick(value, None)

    def indices(self):
        return (abs(finite(self.m, self.c)) * 2).long().clamp(0, self.n - 1)

    def chances(self, cube):
        return finite(self.m, cube).clamp(0, 1)

    def without_nan(self):
        """For activations whose slope at NaN differs between PyTorch's scalar and vector kernels."""
        return self.m.where(self.a == self.a, self.a, 1.0)

    def index(self):
        parts = 0, -1, slice(None), slice(1, None), slice(None, -1), slice(None, None, 2), slice(1, 2), slice(9, None)
        first, second = self.pick(*parts), self.pick(*parts)
        by_tensor = slice(None), self.indices()[0, 0] - self.pick(0, self.n)
        return self.pick(
            first,
            (first, second),
            (..., first),
            (first, None, second),
            by_tensor,
            self.indices()[0],
            (self.indices()[0], first, self.indices()[0, 0]),
        )

    def reduction(self):
        return self.options(reduction=("mean", "sum", "none"))

    def window(self):
        return self.options(stride=(1, 2), padding=(0, 1))

    def weights(self):
        return self.maybe(self.chances(self.b)[0, 0].detach())

    def affine(self):
        return {"weight": self.maybe(self.b[0, 0]), "bias": self.maybe(self.c[0, 0]), "eps": 0.1}


def each(names, use):
    return dict.fromkeys(names.split(), use)


def labelled(f, o, **options):
    labels = o.indices()[:, 0]
    return f(o.a, labels, o.weights(), ignore_index=o.pick(-100, 0), **o.reduction(), **options)


def cross_entropy(f, o):
    smoothing = o.options(label_smoothing=(0.0, 0.0, 0.25))
    if o.pick(True, False):
        return labelled(f, o, **smoothing)
    return f(o.a, o.chances(o.c), o.weights(), **o.reduction(), **smoothing)


def clamp(f, o):
    low, high = o.pick((o.number(), o.number()), (o.tensor(), o.tensor(o.c)))
    return f(o.a, *o.pick((low, high), (low, None), (None, high)))


def attention(f, o):
    masks = (
        {},
        {"is_causal": True},
        {"attn_mask": o.c[0] > 0},
        {"attn_mask": o.m.where(o.c[0] > 0, o.chances(o.b[0]), -INF)},
    )
    return f(o.a, o.b, o.c, **o.pick(*masks), scale=o.pick(None, 0.5))


def batch_norm(f, o):
    if o.pick(True, False):
        return f(o.a, None, None, training=True, **o.affine())
    return f(o.a, o.b[1, 0].detach(), abs(o.c[1, 0]).detach(), **o.affine())


def volume(o):
    return o.m.stack([o.a, o.b])


def volume_kernel(o):
    """Finite, as ``kernel`` is."""
    return finite(o.m, o.m.stack([o.c, o.b]))[:, None, :2, :2, :2]


def interpolate(f, o):
    size = o.pick({"size": 4}, {"scale_factor": 2}, {"scale_factor": 0.75})
    smooth = {"align_corners": o.pick(False, True)}
    x, mode, more = o.pick(
        (o.a, "linear", smooth),
        (o.a[None], "bilinear", smooth),
        (o.a[None], "bicubic", smooth),
        (o.a[None, None], "trilinear", smooth),
        (o.a, "area", {}),
        (o.a, "nearest", {}),
        (o.a[None], "nearest-exact", {}),
    )
    return f(x, mode=mode, **size, **more)


def pad(f, o):
    mode = o.pick("constant", "reflect", "replicate", "circular")
    widths = [o.pick(0, 1) for _ in range(o.pick(2, 4))]
    return f(o.a, [-1, *widths[1:]], value=o.number()) if mode == "constant" else f(o.a, widths, mode)


def power(f, o):
    if o.pick(True, False):
        return f(o.a, o.pick(o.tensor(), o.tensor(), 0, 1, 2, 3, -1, -2))
    # PyTorch takes a root of -inf for NaN or for a number, depending on the exponent.
    return f(o.m.where(o.a > -INF, o.a, -1.0), o.pick(0.5, -0.5, 1.5, 2.5))


def rows_to_copy(o):
    """Different positions along the axis, and their new values."""
    index = o.m.arange(o.pick(1, 2)) + o.pick(0, o.n - 2)
    return index.flip([0]), o.b.index_select(o.axis, index)


def kernel(o):
    """Finite, as libraries differ in whether they multiply the padding by it."""
    return finite(o.m, o.b)[:, :, :2, None] * finite(o.m, o.c)[0, 0, :2]


def distinct(o):
    """Along the axis, no position is named twice: PyTorch would give a gradient to values that are overwritten."""
    return o.m.argsort(o.indices(), dim=o.axis, stable=True)[: o.pick(None, 2), :, :2]


def untied(o):
    """PyTorch's topk takes any of equal values."""
    return finite(o.m, o.a) + o.m.arange(o.n**3, dtype=o.a.dtype).reshape(o.a.shape) / 4096


def einsum(f, o):
    equation, *operands = o.pick(
        ("bij,bjk->bik", o.a, o.b),
        ("iji,...j", o.a, o.b),
        ("abc,cd,a->db", o.a, o.b[0], o.c[0, 0]),
        ("ij,k", o.a[0], o.b[0, 0]),
    )
    return f(equation, *operands)


def grid_sample(f, o):
    """No point lies on a cell or half-way between two, where rounding would decide which cells it reads."""
    grid = o.m.stack([o.b, o.c], -1)[:1] * 0.371 + 0.0137
    modes = o.options(mode=("bilinear", "nearest", "bicubic"), padding_mode=("zeros", "border", "reflection"))
    return f(o.a[None], grid, **modes, align_corners=o.pick(False, True))


def ctc_loss(f, o):
    """A target may be too long for its frames."""
    frames, lengths = o.indices()[0, 0] + 1, o.indices()[0, 1]
    return f(o.a.log_softmax(2), o.indices()[1].clamp(1), frames, lengths, zero_infinity=True, **o.reduction())


def divisor(o):
    """Not 0, and so far from dividing the other operand evenly that rounding cannot change the quotient."""
    return o.pick(math.pi / 4, -math.e)


# These only move or choose values, so every library gives the same bits.
EXACT = {
    **each("abs __abs__ relu clone detach double logical_not", lambda f, o: f(o.a)),
    **each("eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__", lambda f, o: f(o.a, o.other())),
    **each("logical_and logical_or logical_xor maximum minimum", lambda f, o: f(o.a, o.tensor())),
    **each("__and__ __or__ __xor__ __rand__ __ror__ __rxor__", lambda f, o: f(o.a > 0, o.tensor() < 1)),
    **each("amax amin", lambda f, o: f(o.a, *o.axes())),
    **each("argmax argmin", lambda f, o: f(o.a, o.maybe(o.axis))),
    **each("max min", lambda f, o: f(o.a, *o.pick((), (o.axis,), (o.axis, True), (o.b,)))),
    **each("tril triu", lambda f, o: f(o.a, o.pick(0, 1, -1))),
    **each("cat stack", lambda f, o: f([o.a, o.b, o.a], o.axis)),
    **each("split chunk", lambda f, o: f(o.a, 2, o.axis)),
    **each("unbind unsqueeze", lambda f, o: f(o.a, o.axis)),
    **each("reshape view", lambda f, o: f(o.a.contiguous(), o.pick((-1,), (o.n, -1), (-1, 1, o.n)))),
    **each("view_as type_as", lambda f, o: f(o.a.contiguous(), o.b.flatten())),
    **each("int long bool float", lambda f, o: f(finite(o.m, o.a).detach())),
    **each("zeros ones", lambda f, o: f(o.n, o.n)),
    **each("zeros_like ones_like", lambda f, o: f(o.a)),
    **each("t T", lambda f, o: f(o.a[0])),
    **each("adaptive_max_pool1d", lambda f, o: f(o.a, o.pick(1, 2, 4), True)),
    **each("adaptive_max_pool2d", lambda f, o: f(o.a, (o.pick(1, 2, 4), 2), True)),
    **each(
        "max_pool1d max_pool2d",
        lambda f, o: f(o.a, 2, **o.window(), **o.options(ceil_mode=(False, True), return_indices=(False, True))),
    ),
    "adaptive_max_pool3d": lambda f, o: f(volume(o), (o.pick(1, 2, 4), 2, 1), True),
    "max_pool3d": lambda f, o: f(volume(o), 2, **o.window(), ceil_mode=o.pick(False, True), return_indices=True),
    **each("floor ceil round sign isnan isfinite", lambda f, o: f(o.a)),
    **each("any all", lambda f, o: f(o.a, *o.axes())),
    **each("sort argsort", lambda f, o: f(o.a, dim=o.axis, descending=o.pick(False, True), stable=True)),
    **each("floor_divide __floordiv__", lambda f, o: f(o.a.detach(), divisor(o))),
    "__rfloordiv__": lambda f, o: f(o.a.detach(), divisor(o)),
    "diagonal": lambda f, o: f(o.a, o.pick(0, 1, -1), *o.pick((0, 1), (2, 0))),
    "nan_to_num": lambda f, o: f(o.a, o.number(), 4.0, -4.0),
    "narrow": lambda f, o: f(o.a, o.axis, o.pick(0, 1, -1), 1),
    "one_hot": lambda f, o: f(o.indices()[0], o.n),
    "pixel_shuffle": lambda f, o: f(o.m.cat([o.a, o.b, o.c, o.a]), 2),
    "pixel_unshuffle": lambda f, o: f(o.a[:, :2, :2], 2),
    "repeat_interleave": lambda f, o: f(o.a, 2, o.maybe(o.axis)),
    "roll": lambda f, o: f(o.a, *o.pick((1,), (-4, o.axis), ((1, 2), (0, 2)))),
    "scatter": lambda f, o: f(o.a, o.axis, index := distinct(o), o.pick(o.b[: len(index), :, :2], 1.5)),
    "take_along_dim": lambda f, o: f(o.a, o.indices()[:1], o.axis),
    "__getitem__": lambda f, o: [f(o.a, o.index()) for _ in range(o.pick(1, 4))],
    "__invert__": lambda f, o: f(o.a > 0),
    "__iter__": lambda f, o: list(f(o.a)),
    "arange": lambda f, o: f(o.pick(0, -2), o.n, o.pick(1, 2, 0.5), dtype=o.a.dtype),
    "clamp": clamp,
    # It returns its operand, which would follow a persistent tensor's later values.
    "contiguous": lambda f, o: f(o.a.clone()),
    "embedding": lambda f, o: [f(rows, table, o.pick(None, 0)) for table in [o.a[0]] for rows in o.indices()],
    "expand": lambda f, o: f(o.a[:, :1], -1, o.n, -1),
    "expand_as": lambda f, o: f(o.tensor(), o.a),
    "flatten": lambda f, o: f(o.a, *o.pick((), (1,), (0, 1))),
    "flip": lambda f, o: f(o.a, o.pick([o.axis], [0, 2])),
    "full": lambda f, o: f((o.n, 1), o.pick(0, 2.5, -INF, True)),
    "full_like": lambda f, o: f(o.a, o.pick(0, 2.5, INF)),
    "gather": lambda f, o: [f(o.a, o.axis, each) for each in (o.indices(), o.indices()[:1], o.indices() * 0)],
    "index_copy": lambda f, o: f(o.a, o.axis, *rows_to_copy(o)),
    "index_select": lambda f, o: [f(o.a, o.axis, row) for row in o.indices()[0]],
    "masked_fill": lambda f, o: f(o.a, o.tensor() > 0, o.pick(0, -INF, 1.5)),
    "max_unpool2d": lambda f, o: f(*o.m.max_pool2d(o.a, 2, return_indices=True), 2, output_size=(o.n, o.n)),
    "pad": pad,
    "permute": lambda f, o: f(o.a, o.pick((2, 0, 1), (1, 0, 2), (0, 2, 1))),
    "repeat": lambda f, o: f(o.a[0], o.n, 1, o.pick(1, 2)),
    "squeeze": lambda f, o: f(o.a[:, :1], *o.pick((), (o.axis,))),
    "to": lambda f, o: f(o.a > 0, o.a.dtype),
    "transpose": lambda f, o: f(o.a, o.axis, 1),
    "unfold": lambda f, o: f(o.a[None], 2, **o.window()),
    "where": lambda f, o: f(o.tensor(o.c) > 0, o.a, o.other()),
}

ROUNDED = {
    **each("cos erf exp log rsqrt sin sqrt __neg__ sigmoid tanh silu", lambda f, o: f(o.a)),
    **each("relu6 hardsigmoid hardswish", lambda f, o: f(o.without_nan())),
    **each("__add__ __sub__ __mul__ __truediv__", lambda f, o: f(o.a, o.other())),
    **each("__radd__ __rsub__ __rmul__ __rtruediv__", lambda f, o: f(o.a, o.number())),
    **each("pow __pow__", power),
    **each("leaky_relu elu", lambda f, o: f(o.without_nan(), o.pick(0.25, 0.0, 2.0, -0.5))),
    **each("softmax log_softmax", lambda f, o: f(o.a, o.axis)),
    **each("sum mean", lambda f, o: f(o.a, *o.axes())),
    **each("var std", lambda f, o: f(o.a, False) if o.pick(0, 0, 1) else f(o.a, o.axes()[0], correction=o.pick(0, 1))),
    **each("matmul __matmul__", lambda f, o: f(o.pick(o.a, o.a[0], o.a[0, 0]), o.pick(o.b, o.b[0], o.b[0, 0]))),
    **each("mse_loss l1_loss", lambda f, o: f(o.a, o.b, **o.reduction())),
    **each("adaptive_avg_pool1d adaptive_avg_pool2d", lambda f, o: f(o.a, o.pick(1, 2, 4))),
    **each(
        "avg_pool1d avg_pool2d",
        lambda f, o: f(o.a, 2, **o.window(), **o.options(ceil_mode=(False, True), count_include_pad=(False, True))),
    ),
    **each("rand randn", lambda f, o: f(o.n, o.n, dtype=o.a.dtype)),
    **each("rand_like randn_like", lambda f, o: f(o.a)),
    **each("log1p expm1 log2 tan square reciprocal mish logsigmoid", lambda f, o: f(o.a)),
    **each("remainder __mod__", lambda f, o: f(o.a, divisor(o))),
    **each("cumsum prod logsumexp", lambda f, o: f(o.a, o.axis)),
    **each("huber_loss smooth_l1_loss", lambda f, o: f(o.a, o.b, **o.reduction())),
    "__rmod__": lambda f, o: f(o.a.detach(), divisor(o)),
    "affine_grid": lambda f, o: f(o.m.cat([o.a, o.b], 2)[:, :2, :3], (o.n, 1, 2, o.n), o.pick(False, True)),
    "atan2": lambda f, o: f(o.a, abs(o.tensor()) + 0.5),
    "cosine_similarity": lambda f, o: f(o.a, o.b, o.axis, 0.1),
    "einsum": einsum,
    "glu": lambda f, o: f(o.m.cat([o.a, o.b], o.axis), o.axis),
    "grid_sample": grid_sample,
    "index_add": lambda f, o: f(o.a, o.axis, o.indices()[0, 0], o.b, alpha=o.pick(1, -2)),
    "kl_div": lambda f, o: f(o.a, o.chances(o.c) + 0.125, reduction=o.pick("batchmean", "none")),
    # Only one position has any weight, so both libraries draw it.
    "multinomial": lambda f, o: f(o.m.one_hot(o.indices()[0, 0], o.n).to(o.a.dtype), 1, o.pick(False, True)),
    "norm": lambda f, o: f(o.a, o.pick(1, 2, 3, INF), *o.axes()),
    "normalize": lambda f, o: f(o.a, o.pick(1, 2), o.axis, 0.1),
    "outer": lambda f, o: f(o.a[0, 0], o.b[0, 1]),
    "scatter_add": lambda f, o: f(o.a, o.axis, o.indices(), o.b),
    "topk": lambda f, o: f(untied(o), o.pick(1, 2), o.axis, o.pick(False, True)),
    "__rpow__": lambda f, o: f(o.a, o.pick(0, 1, 2, 0.5)),
    "batch_norm": batch_norm,
    "binary_cross_entropy": lambda f, o: f(o.chances(o.a) / 2 + 0.25, o.chances(o.c), o.weights(), **o.reduction()),
    "binary_cross_entropy_with_logits": lambda f, o: f(o.a, o.chances(o.c), pos_weight=o.weights(), **o.reduction()),
    "bmm": lambda f, o: f(o.a, o.b),
    "conv1d": lambda f, o: f(o.a, kernel(o)[..., 0], o.maybe(o.c[0, 0]), **o.window()),
    "conv2d": lambda f, o: (
        f(o.a[None], kernel(o)[:, :1], None, groups=o.n, **o.window())
        if o.pick(0, 0, 1)
        else f(o.a, kernel(o), o.maybe(o.c[0, 0]), **o.window())
    ),
    "conv2d_multi_channel": lambda f, o: f(o.a, kernel(o), o.c[0, 0], 2, 2),
    "conv_transpose1d": lambda f, o: f(o.a, kernel(o)[..., 1], o.maybe(o.c[0, 0]), **o.window()),
    "conv_transpose2d": lambda f, o: f(o.a, kernel(o), o.maybe(o.c[0, 0]), **o.window()),
    "conv3d": lambda f, o: f(volume(o), volume_kernel(o), o.maybe(o.c[0, 0, :2]), groups=2, **o.window()),
    "conv_transpose3d": lambda f, o: f(volume(o), volume_kernel(o), o.maybe(o.c[0, 0, :1]), **o.window()),
    "adaptive_avg_pool3d": lambda f, o: f(volume(o), o.pick(1, 2, 4)),
    "avg_pool3d": lambda f, o: f(
        volume(o), 2, **o.window(), **o.options(ceil_mode=(False, True), count_include_pad=(False, True))
    ),
    "cross_entropy": cross_entropy,
    "ctc_loss": ctc_loss,
    # No cell is 0 before, so the result shows the mask.
    **each("dropout dropout1d", lambda f, o: f(finite(o.m, o.a) + 8, o.pick(0.0, 0.5, 0.75))),
    **each("dropout2d dropout3d", lambda f, o: f(finite(o.m, volume(o)) + 8, 0.5)),
    "fold": lambda f, o: f(o.m.cat([o.a, o.b, o.c, o.a], 1), (2, o.n + 1), 2),
    "gelu": lambda f, o: f(o.a, approximate=o.pick("none", "tanh")),
    "group_norm": lambda f, o: f(o.a, o.pick(1, o.n), o.b[0, 0], o.maybe(o.c[0, 0]), 0.1),
    "instance_norm": lambda f, o: f(o.a, **o.affine()),
    "interpolate": interpolate,
    "layer_norm": lambda f, o: f(o.a, (o.n,), **o.affine()),
    "linear": lambda f, o: f(o.a, o.b[0], o.maybe(o.c[0, 0])),
    "local_response_norm": lambda f, o: f(o.a, o.pick(1, 2, 3), alpha=0.5),
    "nll_loss": labelled,
    "prelu": lambda f, o: f(o.a, o.pick(o.b[0, 0], o.b[0, 0, :1])),
    "rms_norm": lambda f, o: f(o.a, (o.n, o.n), o.maybe(o.b[0]), 0.1),
    "scaled_dot_product_attention": attention,
    "softplus": lambda f, o: f(o.a, o.pick(1.0, 2.0), o.pick(20.0, 2.0)),
}
OPERATIONS = EXACT | ROUNDED

# Where these meet an infinity, whether a cell is infinite, NaN or neither depends on the order of the arithmetic.
# So they are given finite operands. The losses differ from PyTorch's on purpose, and have tests of their own for that.
FINITE_ONLY = {
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
    *("cosine_similarity", "einsum", "kl_div", "logsumexp", "mish", "norm", "normalize", "prod"),
    *("affine_grid", "grid_sample", "interpolate", "scaled_dot_product_attention"),
    *("binary_cross_entropy_with_logits", "cross_entropy", "ctc_loss", "nll_loss"),
}
