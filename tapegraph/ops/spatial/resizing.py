"""Padding and interpolation."""

from collections.abc import Sequence
from typing import Any

from tapegraph.arguments import SizeLike, as_choice, as_float, as_size
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.padding import Pad, PadBySizes, PadMode
from tapegraph.opcodes.native.resizing import Coordinates, Interpolate, Resize, Sampling, drops_factor
from tapegraph.opcodes.sizes import Dim, names_in, scaled
from tapegraph.ops.spatial.adaptive import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from tapegraph.ops.spatial.filtering import filtered
from tapegraph.ops.spatial.images import OutputSize, as_output_size, is_channels_last, per_axis
from tapegraph.tensor import Tensor, recorder_of

_MODES = {
    "nearest": (Sampling.FLOOR, Coordinates.ASYMMETRIC),
    "nearest-exact": (Sampling.FLOOR, Coordinates.TF_HALF_PIXEL_FOR_NN),
    "linear": (Sampling.LINEAR, Coordinates.HALF_PIXEL),
    "bilinear": (Sampling.LINEAR, Coordinates.HALF_PIXEL),
    "trilinear": (Sampling.LINEAR, Coordinates.HALF_PIXEL),
}
# These take the arguments of another mode, and have weights of their own.
_FILTERS = {"bicubic": "bilinear", "area": "nearest"}
_AREA_POOLS = (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)


def pad(
    input: Tensor, pad: Sequence[SizeLike], mode: str = "constant", value: float | None = None, *, layout: str = "NCHW"
) -> Tensor:
    """Add cells to both ends of the last axes: ``pad`` is (left, right, top, bottom, ...). Negative widths cut.

    ``mode`` is ``"constant"``, ``"reflect"``, ``"replicate"`` or ``"circular"``. In NHWC the channels are passed over.
    """
    recorder = recorder_of(input)
    axes = list(reversed(range(input.ndim - is_channels_last(layout))))
    if not isinstance(pad, list | tuple) or len(pad) % 2 or len(pad) > 2 * len(axes):
        raise ShapeError(f"pad must be two widths for each of at most {len(axes)} axes of {input._ref}, not {pad!r}")
    widths: list[Any] = [0] * (2 * input.ndim)
    for place, width in enumerate(pad):
        widths[2 * axes[place // 2] + place % 2] = as_size(width, "a width of padding")
    command = (PadBySizes if names_in(*widths) else Pad)(
        x=input._ref,
        widths=tuple(widths),
        mode=as_choice(mode, [known.name.lower() for known in PadMode], "the mode"),
        value=0.0 if value is None else as_float(value, "the value"),
    )
    return Tensor(recorder, recorder.emit(command).y)


def interpolate(
    input: Tensor,
    size: OutputSize | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    *,
    layout: str = "NCHW",
    antialias: bool = False,
) -> Tensor:
    """Resize signals, images or volumes to ``size``, or to ``floor(scale_factor * their size)``.

    ``mode`` is ``"nearest"``, ``"nearest-exact"``, ``"linear"`` (signals), ``"bilinear"`` (images) or
    ``"trilinear"`` (volumes).

    It may also be ``"bicubic"`` (images), or ``"area"``, which is adaptive average pooling. With ``antialias``, a
    bilinear or bicubic filter widens as the image shrinks.
    """
    recorder = recorder_of(input)
    as_choice(mode, (*_MODES, *_FILTERS), "the mode")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ShapeError(f"antialias goes with the bilinear and bicubic modes, not with {mode!r}")
    sampling, coordinates = _MODES[_FILTERS.get(mode, mode)]
    if (size is None) == (scale_factor is None):
        raise ShapeError(f"interpolate needs either size or scale_factor, but got {size!r} and {scale_factor!r}")
    if align_corners is not None and sampling != Sampling.LINEAR:
        raise ShapeError(f"align_corners goes with the modes that interpolate, not with {mode!r}")
    dims = _spatial_axis_count(input, _FILTERS.get(mode, mode), scale_factor if size is None else size)
    end = input.ndim - is_channels_last(layout)
    before = input.shape[end - dims : end]
    scales, factors, kind = [0.0] * dims, [0.0] * dims, Resize
    if size is None:
        factors = [as_float(factor, "scale_factor") for factor in per_axis(scale_factor, "scale_factor", dims)]
        size = [_scaled(cells, factor) for cells, factor in zip(before, factors, strict=True)]
        if not recompute_scale_factor:
            axes = zip(before, size, factors, strict=True)
            scales = [0.0 if drops_factor(sampling, coordinates, old, new) else factor for old, new, factor in axes]
            # With such a factor, whether it is dropped depends on the run's sizes.
            if any(names_in(old) and 1 < scale < 3 and scale != 2 for old, scale in zip(before, scales, strict=True)):
                kind = Interpolate
    shape = (*input.shape[: end - dims], *as_output_size(size, dims), *input.shape[end:])
    if mode == "area":
        return _AREA_POOLS[dims - 1](input, shape[end - dims : end], layout=layout)
    if mode == "bicubic" or antialias:
        for axis, factor in zip(range(end - dims, end), factors, strict=True):
            settings = mode == "bicubic", bool(align_corners), antialias
            input = filtered(input, axis, shape[axis], 0 if recompute_scale_factor else factor, *settings)
        return input
    command = kind(
        x=input._ref,
        y=recorder.temporary(shape, input.dtype),
        axes=tuple(range(end - dims, end)),
        scales=tuple(scales),
        sampling=sampling,
        coordinates=Coordinates.ALIGN_CORNERS if align_corners else coordinates,
        float32_steps=sampling != Sampling.LINEAR,
    )
    return Tensor(recorder, recorder.emit(command).y)


def _spatial_axis_count(input: Tensor, mode: str, amounts: Any) -> int:
    """As in PyTorch the input is a batch, unless the mode or the number of amounts asks for one image or volume."""
    listed = len(amounts) if isinstance(amounts, list | tuple) else 1
    by_rank = listed if listed in (2, 3) and input.ndim == listed + 1 else min(max(input.ndim - 2, 1), 3)
    dims = {"linear": 1, "bilinear": 2, "trilinear": 3}.get(mode, by_rank)
    if input.ndim not in (dims + 1, dims + 2):
        raise ShapeError(
            f"{input._ref} has {input.ndim} axes, but the mode {mode!r} needs {dims + 1} or {dims + 2} here"
        )
    return dims


def _scaled(size: Dim, factor: float) -> Dim:
    if not 0 < factor < 2**63:
        raise ShapeError(f"scale_factor must be a positive number, not {factor}")
    return scaled(size, factor)
