import math
from fractions import Fraction

import numpy as np

import tapegraph as tg
from tapegraph.opcodes.native.resizing import Coordinates, Resize, Sampling
from tapegraph.tensor import Tensor, recorder_of
from tests.conformance.case import Formula, Free, batched, images
from tests.conformance.windows import in_layout

HALF = Fraction(1, 2)
NUMPY_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
}


def pad(x, widths, mode, value):
    pairs = np.reshape([*widths, *[0] * (2 * x.ndim - len(widths))], (-1, 2))[::-1]
    padded = np.pad(x, pairs.clip(min=0), NUMPY_MODES[mode], **({"constant_values": value} if value else {}))
    cuts = zip(padded.shape, -pairs.clip(max=0), strict=True)
    return padded[tuple(slice(before, size - after) for size, (before, after) in cuts)]


def padding(name, x, widths, mode="constant", value=None, layout="NCHW"):
    return Formula(
        f"pad {name}",
        lambda x: tg.pad(x, widths, mode, value, layout=layout),
        in_layout(lambda x: pad(x, widths, mode, value), layout),
        (images(x) if isinstance(x, tuple) else x,),
    )


def source_position(result, size, results, coordinates, scale, region):
    """ONNX's definitions, in exact arithmetic."""
    scale = Fraction(scale) or Fraction(results, size)
    length, centred = size * scale, (result + HALF) / scale - HALF
    start, end = (Fraction(edge) * (size - 1) for edge in region or (0, 1))
    return {
        "asymmetric": result / scale,
        "half_pixel": centred,
        "pytorch_half_pixel": centred if results > 1 else 0,
        "half_pixel_symmetric": size * HALF * (1 - results / length) + centred,
        "align_corners": Fraction(result * (size - 1), results - 1) if results > 1 else 0,
        "tf_half_pixel_for_nn": centred + HALF,
        "tf_crop_and_resize": start + result * (end - start) / (results - 1) if results > 1 else (start + end) / 2,
    }[coordinates]


def resize(x, sizes, sampling, coordinates, scales=(0, 0), region=(), outside=0.0):
    """Along the last axes, as a product with one matrix for each."""
    inside = np.ones((), bool)
    for number, results in enumerate(sizes):
        axis = number - len(sizes)
        cells = np.arange(size := x.shape[axis])
        edges = region[2 * number : 2 * number + 2]
        places = [source_position(i, size, results, coordinates, scales[number], edges) for i in range(results)]
        inside = inside[..., None] & [not region or 0 <= place <= size - 1 for place in places]
        read = np.clip([float(ROUNDINGS.get(sampling, float)(place)) for place in places], 0, size - 1)
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ np.maximum(0, 1 - abs(cells[:, None] - read)), -1, axis)
    return np.where(inside, x, outside)


def record_resize(x, sizes, sampling, coordinates, scales=(0, 0), **cropping):
    recorder = recorder_of(x)
    command = Resize(
        x=x._ref,
        y=recorder.temporary((*x.shape[:-2], *sizes), x.dtype),
        axes=(x.ndim - 2, x.ndim - 1),
        scales=scales,
        sampling=Sampling[sampling.upper()],
        coordinates=Coordinates[coordinates.upper()],
        **cropping,
    )
    return Tensor(recorder, recorder.emit(command).y)


def interpolation(name, x, meaning, layout="NCHW", **settings):
    return Formula(
        f"interpolate {name}",
        lambda x: tg.interpolate(x, layout=layout, **settings),
        in_layout(lambda x: resize(x, *meaning), layout),
        (images(x),),
    )


def onnx_mode(x, sizes, sampling, coordinates, **settings):
    return Formula(
        f"resize {sampling} {coordinates}",
        lambda x: record_resize(x, sizes, sampling, coordinates, **settings),
        lambda x: resize(x, sizes, sampling, coordinates, **settings),
        (batched(x),),
    )


CASES = [
    padding("with a value, and cutting", (2, 3, 4, 5), (1, -2, -1, 3, 0, 1), value=1.5),
    padding("integers", np.arange(6).reshape(2, 3), (1, 0, 0, 2), value=-7),
    padding("reflect in NHWC", (2, 4, 5, 17), (1, 1, 1, 1), "reflect", layout="NHWC"),
    padding("reflect as far as it goes", (3, 4), (3, 3, 2, -1), "reflect"),
    padding("replicate on three axes", (2, 3, 1, 4), (2, -1, 1, 3, 1, 0), "replicate"),
    padding("circular", (1, 2, 3, 4), (4, 1, 0, 2), "circular"),
    padding("no images", (0, 2, 3, 3), (1, 1, 1, 1), "replicate"),
    Formula(
        "pad to a multiple of 4, and cut by a free size",
        lambda x: tg.pad(x, (0, -x.shape[2] % 4, x.shape[1] // 3, -(x.shape[1] // 2)), "replicate"),
        lambda x: pad(x, (0, -x.shape[2] % 4, x.shape[1] // 3, -(x.shape[1] // 2)), "replicate", None),
        (Free((2, 5, 7), height=1, width=2),),
    ),
    Formula(
        "interpolate by a factor that the smaller of two widths drops",
        lambda x: tg.interpolate(x, scale_factor=1.3, mode="linear"),
        lambda x: resize(x, (7,), "linear", "half_pixel", (1.3,)) if x.shape[2] == 6 else x,
        (Free((2, 3, 6), width=2),),
    ),
    interpolation("nearest by a whole factor", (2, 33, 3, 4), ((6, 8), "floor", "asymmetric"), scale_factor=2),
    interpolation("nearest up and down", (1, 3, 5, 7), ((8, 3), "floor", "asymmetric"), size=(8, 3)),
    interpolation(
        "nearest-exact", (1, 2, 5, 3), ((4, 6), "floor", "tf_half_pixel_for_nn"), size=(4, 6), mode="nearest-exact"
    ),
    interpolation(
        "bilinear in NHWC", (2, 4, 5, 31), ((8, 10), "linear", "half_pixel"), "NHWC", scale_factor=2, mode="bilinear"
    ),
    interpolation(
        "bilinear by a factor that is not the sizes' ratio",
        (1, 2, 5, 7),
        ((8, 4), "linear", "half_pixel", (1.7, 0.6)),
        scale_factor=(1.7, 0.6),
        mode="bilinear",
    ),
    interpolation(
        "linear with aligned corners",
        (2, 3, 3),
        ((25,), "linear", "align_corners"),
        size=25,
        mode="linear",
        align_corners=True,
    ),
    interpolation("no images", (0, 2, 3, 3), ((5, 6), "floor", "asymmetric"), size=(5, 6)),
    onnx_mode((2, 4, 6), (2, 9), "round_prefer_floor", "half_pixel"),
    onnx_mode((2, 4, 6), (8, 4), "round_prefer_ceil", "asymmetric"),
    onnx_mode((2, 4, 6), (1, 4), "ceil", "pytorch_half_pixel"),
    onnx_mode((2, 4, 6), (9, 3), "linear", "half_pixel_symmetric", scales=(2.3, 0.6)),
    onnx_mode((2, 4, 6), (2, 13), "linear", "align_corners", scales=(0.6, 2.3)),
    onnx_mode((2, 4, 6), (3, 5), "linear", "tf_crop_and_resize", region=(0.4, 1.2, 0.9, -0.1), outside=10.0),
]
