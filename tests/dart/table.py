"""flutter_ml's opcodes in plain float64 NumPy, written from the package's formulas and not from our lowerings.

Each function takes a command's operands in wire order, and changes the arrays in place.
"""

import math

import numpy as np

from tests.conformance.philox import philox

ADAM, DROPOUT = 502, 826


def put(y, value):
    y[...] = np.reshape(value, y.shape)


def add(y, value):
    y += np.reshape(value, y.shape)


def flat(formula):
    """An element-wise opcode sees every tensor as a vector."""
    return lambda *operands: formula(*(each.reshape(-1) if isinstance(each, np.ndarray) else each for each in operands))


def piece(whole, part, i):
    return whole.reshape(-1)[i * part.size : (i + 1) * part.size]


def cdf(x):
    return (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


def softmax_backward(dy, y, dx):
    dy, y = dy.reshape(dx.shape), y.reshape(dx.shape)
    dx += y * (dy - (dy * y).sum(-1, keepdims=True))


def divide_backward(a, b, dy, da, db):
    for gradient, value in ((da, dy / b), (db, -dy * a / b**2)):
        gradient += value


def matmul(a, b, c, ta, tb, alpha, beta, tc):
    a, b = (each[:, None] if each.ndim == 1 else each for each in (a, b))
    product = ((a.T if ta else a) @ (b.T if tb else b)).ravel()
    put(c, alpha * product + (beta * c.ravel() if beta else 0))


def broadcast_add(a, b, y):
    rows, columns = y.shape
    per_column = b.size == 1 or b.shape in ((columns,), (1, columns))
    put(y, a.reshape(y.shape) + (b.reshape(1, -1) if per_column else b.reshape(rows, 1)))


def bce(p, t, loss):
    q = p.clip(1e-9, 0.999999)
    put(loss, -np.sum(t * np.log(q) + (1 - t) * np.log(1 - q)) / p.size)


def bce_backward(dloss, p, t, dp):
    q = p.clip(1e-9, 0.999999)
    dp += dloss * (q - t) / (q * (1 - q))


def adam(w, g, m, v, lr, b1, b2, eps, step, wd):
    m[...], v[...] = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
    w -= lr * (m / (1 - b1**step)) / (np.sqrt(v / (1 - b2**step)) + eps)
    if wd:
        w -= lr * wd * w


def embedding(idx, w, y):
    put(y, [w[int(i)] if np.trunc(i) in range(len(w)) else np.zeros(w.shape[1]) for i in idx.flat])


def embedding_backward(dy, idx, dw):
    for i, row in zip(idx.flat, dy.reshape(idx.size, dw.shape[1]), strict=True):
        if np.trunc(i) in range(len(dw)):
            dw[int(i)] += row


def unstack(dy, dxs, axis):
    for dx, part in zip(dxs, np.split(dy.ravel(), np.cumsum([dx.size for dx in dxs])[:-1]), strict=True):
        put(dx, part)


def concatenate_backward(dy, da, db, axis, split):
    left, right = np.split(dy, [da.shape[1]], 1) if axis else np.split(dy.ravel(), [da.size])
    add(da, left)
    add(db, right)


def inside(padded, x, top, left):
    return padded[top : top + x.shape[0], left : left + x.shape[1]]


def pad(x, y, top, bottom, left, right):
    y[...] = 0
    put(inside(y, x, top, left), x)


def meetings(x, y, cin, cout, kh, kw, pt, pl, sh, sw):
    """The flat places in x, w and y of every product of a convolution."""
    o, i, j, c, u, v = np.indices((cout, *y.shape[-2:], cin, kh, kw))
    (height, width), row, column = x.shape[-2:], i * sh + u - pt, j * sw + v - pl
    real = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    places = (c * height + row) * width + column, ((o * cin + c) * kh + u) * kw + v
    return [each[real] for each in (*places, (o * y.shape[-2] + i) * y.shape[-1] + j)]


def convolve(x, w, b, y, *geometry):
    at_x, at_w, at_y = meetings(x, y, *geometry)
    y[...] = b.reshape(-1, 1, 1)
    np.add.at(y.reshape(-1), at_y, x.ravel()[at_x] * w.ravel()[at_w])


def convolve_input(dy, w, dx, *geometry):
    at_x, at_w, at_y = meetings(dx, dy, *geometry)
    np.add.at(dx.reshape(-1), at_x, dy.ravel()[at_y] * w.ravel()[at_w])


def convolve_weight(x, dy, dw, db, *geometry):
    at_x, at_w, at_y = meetings(x, dy, *geometry)
    np.add.at(dw.reshape(-1), at_w, x.ravel()[at_x] * dy.ravel()[at_y])
    add(db, dy.sum((1, 2)))


def plane(k):
    return 1, 1, *k.shape, 0, 0, 1, 1


def patch_cells(x, kh, kw):
    """The flat place in x of each value of im2col's result."""
    height, width = x.shape[:2]
    if kh > height or kw > width:
        return np.zeros(0, int)
    u, v, i, j = np.indices((kh, kw, height - kh + 1, width - kw + 1)).reshape(4, -1)
    return (i + u) * width + j + v


def im2col(x, y, kh, kw):
    cells = patch_cells(x, kh, kw)
    put(y.reshape(-1)[: len(cells)], x.ravel()[cells])


def col2im(dy, dx, kh, kw):
    cells = patch_cells(dx, kh, kw)
    np.add.at(dx.reshape(-1), cells, dy.ravel()[: len(cells)])


def pool_windows(x, y, size, stride):
    """For each element of y, the flat places in x of its window."""
    places = np.arange(x.size).reshape(x.shape)
    return [places[tuple(slice(i * stride, i * stride + size) for i in at)].ravel() for at in np.ndindex(y.shape)]


def max_pool(x, y, idx, size, stride):
    for out, window in enumerate(pool_windows(x, y, size, stride)):
        y.flat[out], idx.flat[out] = -np.inf, -1
        for place in window:
            if x.flat[place] > y.flat[out]:
                y.flat[out], idx.flat[out] = x.flat[place], place


def max_pool_backward(dy, idx, dx):
    for value, place in zip(dy, idx, strict=True):
        if int(place) >= 0:
            dx[int(place)] += value


def avg_pool_backward(dy, dx, size, stride):
    for value, window in zip(dy.flat, pool_windows(dx, dy, size, stride), strict=True):
        dx.flat[window] += value / size**2


def columns(*vectors):
    return [each.reshape(-1, 1) for each in vectors]


def batch_norm(x, gamma, beta, rm, rv, y, mean, istd, mom, eps, training):
    planes = x.reshape(len(x), math.prod(x.shape[1:]))
    gamma, beta, rm, rv = columns(gamma, beta, rm, rv)
    centre, variance = rm, rv
    if training:
        own = planes.mean(1, keepdims=True), planes.var(1, keepdims=True)
        rm[...], rv[...] = mom * rm + (1 - mom) * own[0], mom * rv + (1 - mom) * own[1]
        centre, variance = own if x.ndim == 3 else (rm, rv)
    put(mean, centre)
    put(istd, 1 / np.sqrt(variance + eps))
    put(y, gamma * (planes - centre) / np.sqrt(variance + eps) + beta)


def batch_norm_backward(dy, x, gamma, mean, istd, dx, dgamma, dbeta):
    dy, x = (each.reshape(len(x), math.prod(x.shape[1:])) for each in (dy, x))
    gamma, mean, istd = columns(gamma, mean, istd)
    add(dgamma, (dy * (x - mean) * istd).sum(1))
    add(dbeta, dy.sum(1))
    add(dx, dy * gamma * istd)


def per_row(x, *statistics):
    return [each.reshape(-1, 1)[: len(x)] for each in statistics]


def layer_norm(x, gamma, beta, y, mean, rstd, eps):
    mean, rstd = per_row(x, mean, rstd)
    put(mean, x.mean(1))
    put(rstd, (x.var(1) + eps) ** -0.5)
    put(y, gamma.ravel() * (x - mean) * rstd + beta.ravel())


def layer_norm_backward(dy, x, gamma, mean, rstd, dx, dgamma, dbeta):
    dy, (mean, rstd) = dy.reshape(x.shape), per_row(x, mean, rstd)
    g, h = dy * gamma.ravel(), (x - mean) * rstd
    dx += rstd * (g - g.mean(1, keepdims=True) - h * (g * h).mean(1, keepdims=True))
    add(dgamma, (dy * h).sum(0))
    add(dbeta, dy.sum(0))


def rms_scale(w, plus1):
    return 1 if w is None else w.ravel() + plus1


def rms_norm(x, w, y, rstd, eps, plus1):
    (rstd,) = per_row(x, rstd)
    put(rstd, ((x**2).mean(1) + eps) ** -0.5)
    put(y, x * rstd * rms_scale(w, plus1))


def rms_norm_backward(dy, x, w, rstd, dx, dw, plus1):
    dy, (rstd,) = dy.reshape(x.shape), per_row(x, rstd)
    g, h = dy * rms_scale(w, plus1), x * rstd
    dx += rstd * (g - h * (g * h).mean(1, keepdims=True))
    if dw is not None:
        add(dw, (dy * h).sum(0))


def dropout(x, y, mask, rate, seed):
    s = np.uint32(seed % 2**32) + np.arange(x.size, dtype=np.uint32) * np.uint32(0x853C49E6)
    s ^= s >> 13
    s *= np.uint32(0x00815451)
    s ^= s >> 11
    dropped = s % 2**24 / 2**24 < rate
    y[...], mask[...] = np.where(dropped, 0, x / (1 - rate)), np.where(dropped, 0, 1 / (1 - rate))


def history(states):
    return sum(int(state) * 2**power for power, state in enumerate(states[::-1]))


def markov_count(seq, counts, order, states):
    for i in range(seq.size - order):
        counts[history(seq.ravel()[i : i + order]), int(seq.flat[i + order])] += 1


def markov_normalize(counts, probs, rows, states):
    put(probs, [row / row.sum() if row.sum() > 0 else [1 / states] * states for row in counts.reshape(rows, states)])


def causal(x, batch, heads, seq, fill):
    return np.where(np.tri(seq, dtype=bool), x.reshape(batch * heads, seq, seq), fill)


def rope(store, x, cos, sin, y, batch, seq, heads, dim):
    half = dim // 2
    x, y = x.reshape(batch, seq, heads, dim), y.reshape(batch, seq, heads, dim)
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * (cos[:seq, None, :half] + 1j * sin[:seq, None, :half])
    store(y[..., : 2 * half], np.concatenate([turned.real, turned.imag], -1))


def one_hot(t, z):
    return np.eye(z.shape[1])[t.ravel().astype(int)]


def cross_entropy(z, t, loss):
    put(loss, np.logaddexp.reduce(z, 1) - (z * one_hot(t, z)).sum(1))


TABLE = {
    2: lambda x, y, i: put(y, piece(x, y, i)),
    4: lambda src, dst, i: add(piece(dst, src, i), src),
    6: lambda x, y: put(y, x),
    8: lambda y, value: y.fill(value),
    10: lambda y: y.fill(0),
    100: flat(lambda a, b, y: put(y, a + b)),
    102: lambda src, dst: add(dst, src),
    104: lambda x, y, s: put(y, x + s),
    106: flat(lambda a, b, y: put(y, a - b)),
    108: lambda src, dst: add(dst, -src),
    110: flat(lambda a, b, y: put(y, a * b)),
    111: flat(lambda dy, other, dx: add(dx, dy * other)),
    112: flat(lambda a, b, y: put(y, a / b)),
    113: flat(divide_backward),
    114: lambda x, y: put(y, np.exp(x)),
    115: flat(lambda dy, y, dx: add(dx, dy * y)),
    116: lambda x, y: put(y, np.log(np.maximum(x, 1e-7))),
    117: flat(lambda dy, x, dx: add(dx, dy / np.maximum(x, 1e-7))),
    118: lambda x, y: put(y, np.abs(x)),
    119: flat(lambda dy, x, dx: add(dx, dy * np.sign(x))),
    120: lambda x, y: put(y, np.sqrt(np.maximum(x, 1e-7))),
    121: flat(lambda dy, y, dx: add(dx, dy / (2 * np.maximum(y, 1e-7)))),
    122: lambda x, y, p: put(y, x**p),
    123: flat(lambda dy, x, dx, p: add(dx, dy * p * x ** (p - 1))),
    124: lambda x, y, lo, hi: put(y, np.minimum(hi, np.maximum(lo, x))),
    125: flat(lambda dy, x, dx, lo, hi: add(dx, np.where((lo <= x) & (x <= hi), dy, 0))),
    200: matmul,
    202: lambda x, y: put(y, x.T),
    204: broadcast_add,
    206: lambda x, y, s: put(y, s * x),
    207: lambda dy, dx, s: add(dx, s * dy),
    300: lambda x, y: put(y, np.fmax(x, 0)),
    301: flat(lambda x, dy, dx: add(dx, np.where(x > 0, dy, 0))),
    302: lambda x, y: put(y, 1 / (1 + np.exp(-x))),
    303: flat(lambda y, dy, dx: add(dx, dy * y * (1 - y))),
    304: lambda x, y: put(y, np.tanh(x)),
    305: flat(lambda y, dy, dx: add(dx, dy * (1 - y**2))),
    306: lambda x, y: put(y, x * cdf(x)),
    307: flat(lambda x, dy, dx: add(dx, dy * (cdf(x) + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)))),
    308: lambda x, y: put(y, softmax(x)),
    309: softmax_backward,
    400: flat(lambda p, t, loss: put(loss, np.sum((p - t) ** 2) / p.size)),
    401: flat(lambda dloss, p, t, dp: add(dp, dloss * 2 * (p - t) / p.size)),
    402: flat(bce),
    403: flat(bce_backward),
    500: lambda w, g, lr: add(w, -lr * g),
    ADAM: flat(adam),
    504: lambda g, limit: put(g, g.clip(-abs(limit), abs(limit))),
    600: flat(lambda x, y: put(y[:1], x.sum())),
    601: flat(lambda dy, dx: add(dx, np.full(dx.shape, dy[0]))),
    602: lambda x, y: put(y, x.sum(0)),
    604: lambda x, y: add(y.reshape(-1)[: len(x)], x.sum(1)),
    606: embedding,
    607: embedding_backward,
    700: lambda x, y, i: put(y, piece(x, y, i)),
    701: lambda dy, dx, i: add(piece(dx, dy, i), dy),
    702: lambda x, y, start, end: put(y, x[:, start:end]),
    703: lambda dy, dx, start, end: add(dx[:, start:end], dy),
    704: lambda xs, y, axis: put(y, np.concatenate(xs, None)),
    705: unstack,
    706: lambda a, b, y, axis: put(y, np.concatenate([a, b], axis or None)),
    707: concatenate_backward,
    708: pad,
    709: lambda dy, dx, top, bottom, left, right: add(dx, inside(dy, dx, top, left)),
    800: lambda x, k, y: convolve(x, k, np.zeros(1), y[None], *plane(k)),
    801: lambda dy, k, dx: convolve_input(dy, k, dx, *plane(k)),
    803: lambda x, dy, dk: convolve_weight(x, dy[None], dk, np.zeros(1), *plane(dk)),
    804: convolve,
    805: convolve_input,
    807: convolve_weight,
    808: im2col,
    809: col2im,
    810: max_pool,
    811: flat(max_pool_backward),
    812: max_pool,
    813: flat(max_pool_backward),
    814: lambda x, y, size, stride: put(y, [x.flat[at].sum() / size**2 for at in pool_windows(x, y, size, stride)]),
    815: avg_pool_backward,
    816: lambda x, y: put(y, x.sum(0) / len(x)),
    817: lambda dy, dx: add(dx, np.tile(dy.ravel() / len(dx), len(dx))),
    820: batch_norm,
    821: batch_norm_backward,
    822: batch_norm,
    823: batch_norm_backward,
    824: layer_norm,
    825: layer_norm_backward,
    DROPOUT: flat(dropout),
    827: flat(lambda dy, mask, dx: add(dx, dy * mask)),
    900: markov_count,
    902: markov_normalize,
    904: lambda hist, probs, y, order, states: put(y, [probs[history(row)] for row in hist]),
    1200: lambda x, w, b, y, pre: (put(pre, x @ w + b.ravel()), put(y, np.fmax(pre, 0))),
    2000: rms_norm,
    2001: rms_norm_backward,
    2002: lambda x, y, *sizes: put(y, causal(x, *sizes, -10000)),
    2003: lambda dy, dx, *sizes: add(dx, causal(dy, *sizes, 0)),
    2004: lambda *operands: rope(put, *operands),
    2005: lambda dy, cos, sin, *others: rope(add, dy, cos, -sin, *others),
    2006: cross_entropy,
    2007: lambda dloss, z, t, dz: add(dz, dloss.reshape(-1, 1) * (softmax(z) - one_hot(t, z))),
    2008: lambda x, y: put(y, [max(range(len(row)), key=row.item) for row in x]),
}


def run_table(commands, pool, run=0):
    """Run commands on a float64 pool. ``run`` counts the runs before this one."""

    def value(operand):
        if isinstance(operand, list):
            return list(map(value, operand))
        if isinstance(operand, str):
            return pool[operand] if operand else None
        return np.float64(np.float32(operand)) if isinstance(operand, float) else operand

    for number, *operands in commands:
        if number == ADAM:
            operands[8] = (operands[8] or 1) + run
        if number == DROPOUT and run:
            operands[4] = philox((run, 0, 0, 0), (operands[4] % 2**32, 0))[0]
        with np.errstate(all="ignore"):
            TABLE[number](*map(value, operands))
