"""``--augment``. An example's distortion depends on the seed, the epoch and its number alone.

So it is the same after resuming, in any order of reading, and however the ranks split a batch.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tapegraph.files.distortion import Distortion
from tapegraph.files.pixels import MODES, require_pillow
from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.sizes import BATCH
from tapegraph.opcodes.tape_data import Declaration, Program
from tapegraph.training.batches import AUGMENT_STREAM
from tapegraph.training.examples import Column, Examples, FileColumn
from tapegraph.training.state import Settings

SMALLEST_CROP, MOST_STRETCH, MOST_DEGREES, MOST_COLOUR_CHANGE = 0.5, 4 / 3, 15, 0.3


def distortion(settings: Settings, epoch: int, index: int) -> Distortion:
    uniform = np.random.default_rng([settings.seed, AUGMENT_STREAM, epoch, index]).uniform
    stretch, colour = math.log(MOST_STRETCH), (1 - MOST_COLOUR_CHANGE, 1 + MOST_COLOUR_CHANGE)
    drawn: dict[str, dict[str, Any]] = {
        "flip": {"mirrored": uniform() < 0.5},
        "crop": {
            "area": uniform(SMALLEST_CROP, 1),
            "aspect": math.exp(uniform(-stretch, stretch)),
            "left": uniform(),
            "top": uniform(),
        },
        "rotate": {"degrees": uniform(-MOST_DEGREES, MOST_DEGREES)},
        "color": {name: uniform(*colour) for name in ("brightness", "contrast", "saturation")},
    }
    return Distortion(**{name: value for kind in settings.augment for name, value in drawn[kind].items()})


@dataclass(frozen=True)
class _Planes:
    """How an input's array holds pictures: the axes of their rows and columns, and for labels what fills a corner."""

    axes: tuple[int, int]
    fill: int | None


@dataclass(frozen=True)
class _DistortedArrays:
    column: Column
    planes: _Planes
    proportions: float
    distortions: Callable[[int], Distortion]

    def __len__(self) -> int:
        return len(self.column)

    def take(self, indices: Array) -> Array:
        from PIL.Image import fromarray

        fill = self.planes.fill
        batch = np.array(self.column.take(indices), np.float32 if fill is None else np.int64)
        for example, index in zip(np.moveaxis(batch, self.planes.axes, (-2, -1)), indices, strict=True):
            change = self.distortions(index)
            for place in np.ndindex(example.shape[:-2]):
                plane = example[place]
                if fill is None:
                    plane[:] = change.placed(fromarray(plane), *plane.shape)
                else:
                    plane[:] = change.placed_labels(plane, len(plane), plane.shape[1], self.proportions, fill)
        return batch


class Augmentation:
    """Photographs and masks are distorted as they are read. Arrays of pictures are distorted in each batch."""

    def __init__(self, program: Program, examples: Examples, settings: Settings, ignored_label: int) -> None:
        self._examples, self._settings = examples, settings
        self._arrays: dict[str, _Planes] = {}
        self._proportions = 1.0
        if settings.augment and not any(isinstance(each, FileColumn) for each in examples.columns.values()):
            require_pillow()
            inputs = program.with_sizes(examples.sizes).inputs
            self._find_pictures({name: inputs[name] for name in examples.columns}, ignored_label)
            if "color" in settings.augment:
                raise InputError(
                    "--augment color needs photographs: an array does not say which values are black and white"
                )

    def in_epoch(self, epoch: int) -> Examples:
        if not self._settings.augment:
            return self._examples
        distortions, columns = partial(distortion, self._settings, epoch), dict(self._examples.columns)
        for name, column in columns.items():
            if isinstance(column, FileColumn):
                columns[name] = replace(column, distortions=distortions)
            elif name in self._arrays:
                columns[name] = _DistortedArrays(column, self._arrays[name], self._proportions, distortions)
        return replace(self._examples, columns=columns)

    def _find_pictures(self, inputs: Mapping[str, Declaration], ignored_label: int) -> None:
        """The image, and every other input that has a value for each of its pixels."""
        images = [each for each in inputs.values() if len(each.shape) == 4 and each.dtype in FLOATS]
        image = next((each for each in images if each.shape[1] in MODES or each.shape[3] in MODES), None)
        if image is None:
            found = ", ".join(f"{name!r} {each.ref.type}" for name, each in inputs.items())
            raise InputError(f"--augment needs a batch of images with 1 or 3 channels, but the inputs are {found}")
        first = 2 if image.shape[1] in MODES else 1
        pixels = image.shape[first : first + 2]
        self._proportions = int(pixels[1]) / int(pixels[0])
        for name, each in inputs.items():
            row = first if len(each.shape) == 4 else 1
            if each.shape[row : row + 2] == pixels and len(each.shape) <= 4 and BATCH not in each.shape[1:]:
                self._arrays[name] = _Planes((row, row + 1), None if each.dtype in FLOATS else ignored_label)
            elif sum(size != 1 for size in each.shape) > 2:
                raise InputError(
                    f"--augment would move the pixels of {image.id!r} {image.shape}, "
                    f"and cannot tell how to move {name!r} {each.shape} with them"
                )
