"""Trading channels for pixels."""

from tapegraph.arguments import as_int
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.sizes import differ
from tapegraph.tensor import Tensor, required


def _factor(input: Tensor, factor: int, what: str) -> int:
    if required(input).ndim < 3 or as_int(factor, what) < 1:
        raise ShapeError(f"{input._ref} needs at least 3 axes, and {what} must be at least 1, not {factor}")
    return int(factor)


def _last_permuted(x: Tensor, *axes: int) -> Tensor:
    leading = x.ndim - len(axes)
    return x.permute(*range(leading), *(leading + axis for axis in axes))


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """From (..., channels * r * r, height, width) to (..., channels, height * r, width * r)."""
    r = _factor(input, upscale_factor, "upscale_factor")
    *leading, channels, height, width = input.shape
    if differ(channels % (r * r), 0):
        raise ShapeError(f"pixel_shuffle: {r * r} does not divide the {channels} channels of {input._ref}")
    tiles = _last_permuted(input.reshape(*leading, channels // (r * r), r, r, height, width), 2, 0, 3, 1)
    return tiles.reshape(*leading, channels // (r * r), height * r, width * r)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """From (..., channels, height * r, width * r) to (..., channels * r * r, height, width)."""
    r = _factor(input, downscale_factor, "downscale_factor")
    *leading, channels, height, width = input.shape
    if differ(height % r, 0) or differ(width % r, 0):
        raise ShapeError(f"pixel_unshuffle: {r} does not divide the height and width of {input._ref}")
    tiles = _last_permuted(input.reshape(*leading, channels, height // r, r, width // r, r), 1, 3, 0, 2)
    return tiles.reshape(*leading, channels * r * r, height // r, width // r)
