import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, batched, images
from tests.conformance.windows import add_windows, in_layout, pad_widths, pair, windows


def conv2d(x, w, b=None, stride=1, padding=0, dilation=1, groups=1):
    patches = windows(x, w.shape[2:], stride, padding, dilation)
    parts = zip(np.split(patches, groups, axis=-5), np.split(w, groups), strict=True)
    y = np.concatenate([np.einsum("...chwrs,kcrs->...khw", *part, optimize=True) for part in parts], axis=-3)
    return y if b is None else y + b[:, None, None]


def case(name, x, w, bias=True, layout="NCHW", **settings):
    return Formula(
        f"conv2d {name}",
        lambda *tensors: tg.conv2d(*tensors, layout=layout, **settings),
        in_layout(lambda *arrays: conv2d(*arrays, **settings), layout),
        (images(x), w, w[:1]) if bias else (images(x), w),
    )


def conv_transpose2d(x, w, b=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    """Every cell stamps the kernel on a large image, whose edges are then cut off."""
    parts = zip(np.split(x, groups, axis=-3), np.split(w, groups), strict=True)
    stamps = np.concatenate([np.einsum("...chw,ckrs->...khwrs", *part, optimize=True) for part in parts], axis=-5)
    cells, kernel, steps = np.array(x.shape[-2:]), np.array(w.shape[2:]), np.array(pair(stride))
    widths = pad_widths(cells * steps, tuple(kernel), stride, padding, dilation)
    reach = (cells - 1) * steps + (kernel - 1) * pair(dilation) + 1
    size = cells * steps if padding == "same" else reach - np.sum(widths, axis=1) + pair(output_padding)
    y = add_windows(stamps, size, stride, widths, dilation)
    return y if b is None else y + b[:, None, None]


def transposed_case(name, x, w, bias=True, layout="NCHW", **settings):
    return Formula(
        f"conv_transpose2d {name}",
        lambda *tensors: tg.conv_transpose2d(*tensors, layout=layout, **settings),
        in_layout(lambda *arrays: conv_transpose2d(*arrays, **settings), layout),
        (images(x), w, (w[1] * settings.get("groups", 1),)) if bias else (images(x), w),
    )


def dart_case(name, x, w, kh, kw, padding, stride):
    pads = ((kh - 1) // 2, (kw - 1) // 2) if padding == "same" else 0
    return Formula(
        f"conv2d_multi_channel {name}",
        lambda x, w, b: tg.conv2d_multi_channel(x, w, b, kh, kw, padding, *stride),
        lambda x, w, b: conv2d(x.reshape(-1, *x.shape[-2:]), w.reshape(len(b), -1, kh, kw), b, stride, pads),
        (x, w, w[:1]),
    )


def residual_block(convolve, relu):
    return lambda x, w, b, v: relu(convolve(relu(convolve(x, w, b, padding=1)), v, padding=1) + x)


CASES = [
    case("plain", (2, 3, 7, 6), (4, 3, 3, 3)),
    case("one element", (1, 1, 1, 1), (1, 1, 1, 1)),
    case("single image", (3, 6, 5), (2, 3, 2, 3), bias=False),
    case("a channel either side of a vector", (2, 15, 5, 7), (17, 15, 3, 3), padding=1),
    case("whole vectors", (2, 16, 6, 6), (32, 16, 3, 3), padding="same"),
    case("pointwise", (3, 20, 4, 5), (33, 20, 1, 1)),
    case("many pixels", (3, 2, 37, 35), (9, 2, 3, 3)),
    case("deep", (1, 130, 4, 4), (5, 130, 3, 3), padding=1),
    case("strides that leave cells unused", (2, 3, 10, 12), (5, 3, 3, 2), stride=(2, 3)),
    case("stride above the kernel", (2, 2, 7, 8), (3, 2, 1, 1), stride=(3, 2)),
    case("dilated", (2, 3, 9, 11), (4, 3, 3, 2), dilation=(2, 3), padding=(2, 1)),
    case("dilated and strided", (1, 2, 13, 12), (3, 2, 3, 3), stride=(2, 3), dilation=(3, 2), padding=2),
    case("unequal padding", (2, 2, 5, 5), (3, 2, 3, 3), padding=((0, 2), (3, 1))),
    case("windows that hold only padding", (2, 2, 1, 3), (3, 2, 1, 2), stride=2, padding=((3, 0), 0)),
    case("same with an even kernel", (1, 2, 5, 6), (3, 2, 2, 4), padding="same"),
    case("same with a stride", (2, 3, 8, 7), (4, 3, 3, 5), stride=2, padding="same"),
    case("kernel as large as the padded image", (2, 2, 3, 3), (2, 2, 5, 5), padding=1),
    case("groups", (2, 6, 6, 5), (9, 2, 3, 3), groups=3, padding=1),
    case("depthwise", (2, 19, 7, 7), (19, 1, 3, 3), groups=19, padding=1, stride=2),
    case("depthwise with a multiplier", (2, 4, 6, 6), (8, 1, 3, 3), groups=4),
    case("NHWC", (2, 7, 6, 3), (5, 3, 3, 2), layout="NHWC", stride=(2, 1), padding=1),
    case("NHWC single image in groups", (5, 5, 4), (6, 2, 3, 3), layout="NHWC", groups=2),
    case("no images", (0, 3, 5, 5), (2, 3, 3, 3)),
    Formula(
        "conv2d residual block",
        residual_block(tg.conv2d, tg.relu),
        residual_block(conv2d, lambda x: np.maximum(x, 0)),
        (batched((2, 5, 6, 6)), (7, 5, 3, 3), (7,), (5, 7, 3, 3)),
    ),
    case("a channel either side of two vectors", (1, 33, 4, 5), (31, 33, 3, 3), padding=1),
    case("a channel either side of four vectors", (1, 63, 5, 4), (65, 63, 3, 3), padding=1, stride=2),
    Formula(
        "conv1d",
        lambda x, w, b: tg.conv1d(x, w, b, stride=2, padding=(3, 1), dilation=2, groups=2),
        lambda x, w, b: conv2d(x[:, :, None], w[:, :, None], b, 2, (0, (3, 1)), 2, 2)[:, :, 0],
        (batched((2, 6, 19)), (4, 3, 3), (4,)),
    ),
    transposed_case("tiles, as in a U-Net", (2, 64, 3, 4), (64, 32, 2, 2), stride=2),
    transposed_case("overlapping", (2, 17, 4, 3), (17, 15, 3, 3), stride=2, padding=1, output_padding=1),
    transposed_case("gaps that hold only the bias", (1, 3, 3, 4), (3, 2, 2, 1), stride=3, output_padding=(2, 0)),
    transposed_case("output padding beyond the stride", (1, 3, 4, 4), (3, 5, 3, 2), dilation=3, output_padding=2),
    transposed_case("padding beyond the kernel", (2, 2, 7, 6), (2, 3, 2, 3), stride=(1, 2), padding=((3, 0), (1, 4))),
    transposed_case("same", (1, 2, 3, 4), (2, 3, 4, 2), stride=(2, 3), padding="same", bias=False),
    transposed_case("groups", (2, 6, 4, 3), (6, 3, 3, 3), groups=3, stride=2, dilation=2),
    transposed_case("depthwise", (1, 19, 3, 3), (19, 1, 4, 4), groups=19, stride=2, padding=1),
    transposed_case("NHWC single image", (4, 3, 33), (33, 31, 3, 2), layout="NHWC", stride=(1, 2)),
    transposed_case("no images", (0, 3, 2, 2), (3, 2, 3, 3), stride=2),
    Formula(
        "conv_transpose1d",
        lambda x, w: tg.conv_transpose1d(x, w, stride=3, padding=1, output_padding=2),
        lambda x, w: conv_transpose2d(x[:, None], w[:, :, None], None, 3, (0, 1), (0, 2))[:, 0],
        ((3, 7), (3, 2, 4)),
    ),
    dart_case("valid", (3, 7, 9), (4, 3, 9), 3, 3, "valid", (1, 1)),
    dart_case("same, even and strided", (2, 9, 8), (3, 8, 2), 4, 2, "same", (2, 3)),
    dart_case("rank 2", (6, 7), (2, 1, 15), 5, 3, "same", (1, 1)),
]
