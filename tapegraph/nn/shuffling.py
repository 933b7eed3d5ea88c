"""Layers that trade channels for pixels."""

from dataclasses import dataclass

from tapegraph.nn.module import Module
from tapegraph.ops import spatial
from tapegraph.tensor import Tensor


@dataclass(eq=False, repr=False)
class PixelShuffle(Module):
    """``tapegraph.pixel_shuffle``."""

    upscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return spatial.pixel_shuffle(input, self.upscale_factor)


@dataclass(eq=False, repr=False)
class PixelUnshuffle(Module):
    """``tapegraph.pixel_unshuffle``."""

    downscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return spatial.pixel_unshuffle(input, self.downscale_factor)
