"""Volumes. The formulas visit every window and tap, one at a time."""

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, batched


def three(value):
    return np.broadcast_to(value, 3)


def pad_widths(sizes, kernel, stride, padding, dilation):
    if padding != "same":
        return np.array([np.broadcast_to(each, 2) for each in ([padding] * 3 if isinstance(padding, int) else padding)])
    totals = np.maximum(0, (-(-sizes // stride) - 1) * stride + (kernel - 1) * dilation + 1 - sizes)
    return np.stack([totals // 2, totals - totals // 2], 1)


def taps(sizes, kernel, stride, padding, dilation=1, ceil_mode=False):
    """The windows along each axis, and (window, tap, cell) for each tap on the padded volume. Padding has no cell."""
    sizes, kernel, stride, dilation = map(three, (sizes, kernel, stride, dilation))
    before, after = pad_widths(sizes, kernel, stride, padding, dilation).T
    counts = (sizes + before + after - (kernel - 1) * dilation - 1 + ceil_mode * (stride - 1)) // stride + 1
    counts -= ceil_mode & ((counts - 1) * stride >= sizes + before)
    listed = []
    for window in np.ndindex(*counts):
        for tap in np.ndindex(*kernel):
            cell = window * stride + tap * dilation - before
            if all(cell < sizes + after):
                listed.append((window, tap, tuple(cell) if all(cell >= 0) and all(cell < sizes) else None))
    return tuple(counts), listed


def block_diagonal(w, groups):
    """A grouped weight as that of one group."""
    grouped = w.reshape(groups, -1, *w.shape[1:])
    return np.einsum("gkc...,gh->gkhc...", grouped, np.eye(groups)).reshape(len(w), -1, *w.shape[2:])


def conv3d(x, w, b, stride=1, padding=0, dilation=1, groups=1):
    counts, listed = taps(x.shape[2:], w.shape[2:], stride, padding, dilation)
    y, w = np.zeros((len(x), len(w), *counts)), block_diagonal(w, groups)
    for window, tap, cell in listed:
        if cell:
            y[..., *window] += x[..., *cell] @ w[..., *tap].T
    return y + b[:, None, None, None]


def conv_transpose3d(x, w, b, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    cells, kernel = three(x.shape[2:]), three(w.shape[2:])
    sizes = (cells - 1) * stride + (kernel - 1) * dilation + 1 + output_padding
    sizes = cells * stride if padding == "same" else sizes - 2 * three(padding)
    y, w = np.zeros((len(x), len(b), *sizes)), block_diagonal(w, groups)
    for window, tap, cell in taps(sizes, kernel, stride, padding, dilation)[1]:
        if cell:
            y[..., *cell] += x[..., *window] @ w[..., *tap]
    return y + b[:, None, None, None]


def maxima(x, counts, members):
    y, indices = np.full((*x.shape[:2], *counts), -np.inf), np.zeros((*x.shape[:2], *counts), np.int64)
    for window, cell in members:
        wins = x[..., *cell] > y[..., *window]
        y[..., *window][wins] = x[..., *cell][wins]
        indices[..., *window][wins] = np.ravel_multi_index(cell, x.shape[2:])
    return y, indices


def means(x, counts, members, divisor=None):
    sums, terms = np.zeros((*x.shape[:2], *counts)), np.zeros(counts)
    for window, cell in members:
        sums[..., *window] += x[..., *cell] if cell else 0
        terms[window] += 1
    return sums / (divisor or terms)


def max_pool3d(x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    counts, listed = taps(x.shape[2:], kernel, stride or kernel, padding, dilation, ceil_mode)
    return maxima(x, counts, [(window, cell) for window, _, cell in listed if cell])


def avg_pool3d(x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
    counts, listed = taps(x.shape[2:], kernel, stride or kernel, padding, 1, ceil_mode)
    members = [(window, cell) for window, _, cell in listed if cell or count_include_pad]
    return means(x, counts, members, divisor_override)


def bin_members(x, bins):
    sizes, bins = three(x.shape[2:]), three(bins)
    pairs = ((bin_, cell) for bin_ in np.ndindex(*bins) for cell in np.ndindex(*sizes))
    return [
        (bin_, cell)
        for bin_, cell in pairs
        if all(-bins < cell * bins - bin_ * sizes) and all(cell * bins - bin_ * sizes < sizes)
    ]


def adaptive_avg_pool3d(x, bins):
    return means(x, three(bins), bin_members(x, bins))


def adaptive_max_pool3d(x, bins):
    return maxima(x, three(bins), bin_members(x, bins))


def case(formula, name, shapes, *arguments, layout="NCHW", **settings):
    """Compares a formula with the function of its name. Only the first shape is that of volumes."""
    function, last = getattr(tg, formula.__name__), -1 if layout == "NHWC" else 1
    fixed = {"return_indices": True} if "max" in formula.__name__ else {}

    def expected(x, *others):
        results = formula(np.moveaxis(x, last, 1), *others, *arguments, **settings)
        return [np.moveaxis(each, 1, last) for each in (results if fixed else [results])]

    return Formula(
        f"{formula.__name__} {name}",
        lambda *tensors: function(*tensors, *arguments, layout=layout, **fixed, **settings),
        expected,
        (batched(shapes[0]), *shapes[1:]),
    )


def convolution(name, x, w, **settings):
    return case(conv3d, name, (x, w, w[:1]), **settings)


def transposed(name, x, w, **settings):
    return case(conv_transpose3d, name, (x, w, (w[1] * settings.get("groups", 1),)), **settings)


def trilinear(x, sizes):
    for axis, results in enumerate(sizes, 2):
        places = (np.arange(results) + 0.5) * x.shape[axis] / results - 0.5
        x = np.apply_along_axis(lambda line, at: np.interp(at, np.arange(len(line)), line), axis, x, places)
    return x


CASES = [
    convolution("padded", (2, 9, 3, 4, 3), (17, 9, 3, 3, 3), padding=1),
    convolution(
        "strided and dilated",
        (2, 2, 6, 5, 4),
        (3, 2, 2, 3, 1),
        stride=(2, 1, 3),
        dilation=(3, 1, 1),
        padding=((2, 0), 1, 0),
    ),
    convolution(
        "depthwise, same, channels last", (1, 3, 3, 4, 8), (8, 1, 2, 3, 3), groups=8, padding="same", layout="NHWC"
    ),
    transposed(
        "overlapping", (2, 8, 2, 2, 2), (8, 3, 3, 3, 2), stride=(2, 2, 1), padding=(1, 1, 0), output_padding=(1, 0, 0)
    ),
    transposed(
        "same, in groups, channels last",
        (1, 2, 1, 2, 4),
        (4, 2, 2, 2, 2),
        stride=(3, 1, 1),
        groups=2,
        padding="same",
        layout="NHWC",
    ),
    case(max_pool3d, "tiles", [(2, 5, 4, 5, 3)], 2, ceil_mode=True),
    case(max_pool3d, "dilated", [(1, 2, 5, 3, 4)], (2, 1, 2), stride=1, dilation=2, padding=(1, 0, 1)),
    case(max_pool3d, "overlapping, channels last", [(1, 4, 3, 5, 3)], 3, stride=2, padding="same", layout="NHWC"),
    case(avg_pool3d, "in ceil mode", [(2, 3, 4, 3, 4)], (3, 2, 3), stride=2, padding=1, ceil_mode=True),
    case(
        avg_pool3d,
        "without the padding, channels last",
        [(1, 3, 2, 3, 2)],
        2,
        stride=1,
        padding="same",
        count_include_pad=False,
        layout="NHWC",
    ),
    case(adaptive_avg_pool3d, "even bins", [(2, 3, 4, 2, 3)], (2, 1, 1)),
    case(adaptive_avg_pool3d, "uneven bins, channels last", [(1, 5, 2, 3, 2)], (3, 3, 2), layout="NHWC"),
    case(adaptive_max_pool3d, "global", [(2, 3, 2, 3, 2)], 1),
    case(adaptive_max_pool3d, "uneven bins, channels last", [(1, 5, 2, 3, 2)], (3, 3, 2), layout="NHWC"),
    Formula(
        "interpolate trilinear",
        lambda x: tg.interpolate(x, (5, 2, 6), mode="trilinear"),
        lambda x: trilinear(x, (5, 2, 6)),
        (batched((2, 2, 3, 4, 3)),),
    ),
]
