import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, batched, images
from tests.conformance.windows import in_layout, pad_widths, pair, windows


def max_pool2d(x, kernel, stride=None, **settings):
    plane = np.broadcast_to(np.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:]), x.shape)
    values, cells = (windows(each, kernel, stride or kernel, fill=-np.inf, **settings) for each in (x, plane))
    values, cells = (each.reshape(*each.shape[:-2], -1) for each in (values, cells))
    winners = np.take_along_axis(cells, values.argmax(-1)[..., None], -1)
    return values.max(-1), winners[..., 0].astype(np.int64)


def avg_pool2d(x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
    stride = stride or kernel
    sums = windows(x, kernel, stride, padding, ceil_mode=ceil_mode).sum((-2, -1))
    widths = pad_widths(x.shape[-2:], kernel, stride, padding, 1)
    counted = np.pad(np.ones(x.shape[-2:]), widths, constant_values=count_include_pad)
    counts = windows(counted, kernel, stride, ceil_mode=ceil_mode).sum((-2, -1))
    return sums / (divisor_override or counts[: sums.shape[-2], : sums.shape[-1]])


def bin_masks(x, size):
    """(rows, columns, height, width): whether a bin holds a cell."""
    masks = []
    for cells, bins in zip(x.shape[-2:], pair(size), strict=True):
        bin_, cell = np.ogrid[:bins, :cells]
        masks.append((bin_ * cells < (cell + 1) * bins) & (cell * bins < (bin_ + 1) * cells))
    return masks[0][:, None, :, None] & masks[1][None, :, None, :]


def adaptive_avg_pool2d(x, size):
    masks = bin_masks(x, size)
    return np.einsum("...hw,rchw->...rc", x, masks) / masks.sum((-2, -1))


def adaptive_max_pool2d(x, size):
    masked = np.where(bin_masks(x, size), x[..., None, None, :, :], -np.inf)
    return masked.max((-2, -1)), masked.reshape(*masked.shape[:-2], -1).argmax(-1)


def max_unpool2d(x, indices, size):
    planes = np.zeros((*x.shape[:-2], size[0] * size[1]))
    for place in np.ndindex(x.shape):
        planes[(*place[:-2], indices[place])] = x[place]
    return planes.reshape(*x.shape[:-2], *size)


def cases_of(formula, **fixed):
    """Makes cases that compare a formula with the function of its name."""

    def case(name, x, size, layout="NCHW", **settings):
        return Formula(
            f"{formula.__name__} {name}",
            lambda x: getattr(tg, formula.__name__)(x, size, layout=layout, **fixed, **settings),
            in_layout(lambda x: formula(x, size, **settings), layout),
            (images(x),),
        )

    return case


def round_trip(name, x, kernel, stride, layout="NCHW"):
    def record(x):
        pooled = tg.max_pool2d(x, kernel, stride, return_indices=True, layout=layout)
        return tg.max_unpool2d(*pooled, kernel, stride, output_size=x.shape, layout=layout)

    formula = in_layout(lambda x: max_unpool2d(*max_pool2d(x, kernel, stride), x.shape[-2:]), layout)
    return Formula(f"max_unpool2d {name}", record, formula, (images(x),))


case = cases_of(max_pool2d, return_indices=True)
average = cases_of(avg_pool2d)
adaptive_average = cases_of(adaptive_avg_pool2d)
adaptive_maximum = cases_of(adaptive_max_pool2d, return_indices=True)
REPEATED_INDICES = np.random.default_rng(0).integers(0, 9, (2, 3, 2, 3))

CASES = [
    case("tiles", (2, 19, 6, 8), 2),
    case("tiles of an odd image", (2, 3, 7, 5), (3, 2)),
    case("padded tiles", (1, 2, 5, 6), 2, padding=1, ceil_mode=True),
    case("one cell", (2, 2, 3, 3), 1),
    case("overlapping", (2, 9, 7, 8), 3, stride=2, padding=1),
    case("ceil mode", (1, 2, 6, 8), 3, stride=2, ceil_mode=True),
    case("dilated", (1, 3, 9, 8), (3, 2), stride=(1, 2), dilation=2, padding=1),
    case("gaps between windows", (1, 2, 8, 9), 2, stride=3),
    case("large window", (1, 2, 7, 7), 5, stride=1, padding="same"),
    case("NHWC single image", (6, 5, 3), 2, layout="NHWC", stride=1),
    Formula(
        "max_pool2d after relu and before a linear layer",
        lambda x, w: tg.linear(tg.max_pool2d(tg.relu(x), 2).flatten(1), w),
        lambda x, w: max_pool2d(np.maximum(x, 0), 2)[0].reshape(len(x), -1) @ w.T,
        (batched((3, 10, 6, 6)), (4, 90)),
    ),
    case("large tiles", (2, 33, 8, 9), 4),
    Formula(
        "max_pool1d",
        lambda x: tg.max_pool1d(x, 2, return_indices=True),
        lambda x: tuple(result[:, :, 0] for result in max_pool2d(x[:, :, None], (1, 2))),
        (batched((2, 3, 9)),),
    ),
    round_trip("of an odd image", (2, 17, 5, 7), 2, 2),
    round_trip("overlapping, in NHWC", (5, 4, 15), 2, 1, "NHWC"),
    Formula(
        "max_unpool2d with repeated indices",
        lambda x, indices: tg.max_unpool2d(x, indices, 2),
        lambda x, indices: max_unpool2d(x, indices, (4, 6)),
        (batched(REPEATED_INDICES.shape), batched(REPEATED_INDICES)),
    ),
    average("tiles of an odd image", (2, 17, 7, 6), 2),
    average("overlapping", (1, 31, 7, 8), 3, stride=2, padding=1),
    average("ceil mode counts padding but not beyond", (1, 2, 6, 7), 3, stride=2, padding=1, ceil_mode=True),
    average("same without the padding", (1, 3, 5, 6), 2, stride=1, padding="same", count_include_pad=False),
    average("gaps and a divisor", (1, 2, 8, 9), 2, stride=3, divisor_override=-3),
    average("large window in NHWC", (9, 8, 3), (4, 7), "NHWC", stride=(1, 2), padding=((3, 0), (1, 2))),
    average("no images", (0, 3, 5, 5), 3, stride=1),
    Formula(
        "avg_pool1d",
        lambda x: tg.avg_pool1d(x, 4),
        lambda x: x.reshape(3, 2, 4).mean(-1),
        ((3, 8),),
    ),
    adaptive_average("global", (2, 65, 7, 7), 1),
    adaptive_average("even bins", (2, 15, 4, 6), (2, 3)),
    adaptive_average("uneven bins", (2, 5, 5, 7), (3, 5)),
    adaptive_average("long bins and more bins than cells in NHWC", (23, 2, 17), (2, 3), "NHWC"),
    adaptive_maximum("global", (2, 63, 5, 5), 1),
    adaptive_maximum("uneven bins", (2, 17, 5, 7), (3, 2)),
    adaptive_maximum("more bins than cells in NHWC", (2, 5, 3), (3, 5), "NHWC"),
]
