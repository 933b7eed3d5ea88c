"""One random change of a picture, which its mask can undergo too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tapegraph.opcodes.dtypes import Array

if TYPE_CHECKING:
    from PIL.Image import Image, Resampling

# ITU-R 601, as Pillow converts 8-bit colour to grey.
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@dataclass(frozen=True)
class Distortion:
    """The defaults change nothing: they take the largest crop that has the input's proportions, from the middle."""

    # The crop's area, and its width over its height, as multiples of the largest crop's.
    area: float = 1.0
    aspect: float = 1.0
    # How much of the room around the crop lies to its left, and above it.
    left: float = 0.5
    top: float = 0.5
    mirrored: bool = False
    degrees: float = 0.0
    brightness: float = 1.0
    contrast: float = 1.0
    saturation: float = 1.0

    def placed(self, image: Image, rows: int, columns: int) -> Array:
        """Cropped, scaled bilinearly, mirrored and turned. The corners that turning uncovers are 0."""
        from PIL.Image import Resampling

        return self._moved(image, (columns, rows), columns / rows, Resampling.BILINEAR, 0)

    def placed_labels(self, labels: Array, rows: int, columns: int, proportions: float, fill: int) -> Array:
        """The same for class numbers, by nearest neighbour. ``proportions`` is the image's width over its height."""
        from PIL.Image import Resampling, fromarray

        return self._moved(fromarray(labels.astype(np.int32)), (columns, rows), proportions, Resampling.NEAREST, fill)

    def _moved(self, image: Image, size: tuple[int, int], proportions: float, sampling: Resampling, fill: int) -> Array:
        from PIL.Image import Transpose

        widest = min(image.width, image.height * proportions)
        width = min(image.width, widest * math.sqrt(self.area * self.aspect))
        height = min(image.height, widest / proportions * math.sqrt(self.area / self.aspect))
        left, top = (image.width - width) * self.left, (image.height - height) * self.top
        box = left, top, min(image.width, left + width), min(image.height, top + height)
        image = image.resize(size, sampling, box)
        if self.mirrored:
            image = image.transpose(Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(image.rotate(self.degrees, sampling, fillcolor=fill))

    def recoloured(self, pixels: Array) -> Array:
        """For (rows, columns, channels) from 0 to 1."""
        if self.brightness == self.contrast == self.saturation == 1:
            return pixels
        # A product with so short an axis would wake the threads of NumPy's BLAS, which then spin.
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) * self.brightness
        grey = (planes * LUMA[..., None]).sum(0) if len(planes) == len(LUMA) else planes[0]
        planes = planes * self.saturation + grey * (1 - self.saturation)
        recoloured: Array = np.clip(planes * self.contrast + grey.mean() * (1 - self.contrast), 0, 1)
        return recoloured.transpose(1, 2, 0)
