"""Photographs as a network's input."""

import operator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tapegraph.files.atomic import PathLike
from tapegraph.files.distortion import Distortion
from tapegraph.files.pixels import MODES, read_pixels
from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import FormatError, InputError
from tapegraph.opcodes.sizes import BATCH_NAME, names_in
from tapegraph.opcodes.tape_data import Declaration, TapeData

METADATA_KEY = "photographs"


@dataclass(frozen=True)
class Photography:
    """How a tape was trained on photographs. It is kept in the file, so that ``run`` prepares them alike."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: TapeData, mean: tuple[float, ...] | None = None, std: tuple[float, ...] | None = None) -> Self:
        """What the tape remembers, unless it is given."""
        try:
            stored = data.metadata.get(METADATA_KEY, cls().packed())
            return cls(
                mean or tuple(map(float, stored["mean"])),
                std or tuple(map(float, stored["std"])),
                tuple(map(str, stored["classes"])),
            )
        except (KeyError, TypeError, ValueError):
            raise FormatError(f"the tape's metadata {METADATA_KEY!r} is malformed") from None

    def packed(self) -> dict[str, Any]:
        return {"mean": list(self.mean), "std": list(self.std), "classes": list(self.classes)}

    def reader(self, target: Declaration) -> "PhotographReader":
        return PhotographReader(target, self.mean, self.std)


class PhotographReader:
    """Turns a photograph upright, scales it to cover the input, crops its middle, and normalises it.

    A free height or width is None, and follows the photograph's own.
    """

    def __init__(self, target: Declaration, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        sizes = [size if isinstance(size, int) else None for size in target.shape[-3:] if size != 0]
        shaped = len(target.shape) in (3, 4) and len(sizes) == 3 and (sizes[0] in MODES or sizes[2] in MODES)
        shaped = shaped and BATCH_NAME not in names_in(*target.shape[-3:])
        if not shaped or target.dtype not in FLOATS:
            raise InputError(
                f"a photograph needs a float input (batch, channels, rows, columns) or (batch, rows, columns, "
                f"channels) with 1 or 3 channels, but {target.id!r} is {target.ref.type}"
            )
        self.channels_first = sizes[0] in MODES
        self.channels = operator.index(target.shape[-3 if self.channels_first else -1])
        self.rows, self.columns = sizes[1:] if self.channels_first else sizes[:2]
        for name, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, self.channels):
                raise InputError(f"the {name} has {len(values)} values, and {target.id!r} {self.channels} channels")
        if not (np.isfinite([*mean, *std]).all() and min(std) > 0):
            raise InputError(f"the mean must be finite and the std above 0, not {mean} and {std}")
        self._mean, self._std = np.array(mean, target.dtype), np.array(std, target.dtype)

    def __call__(self, path: PathLike, distortion: Distortion | None = None) -> Array:
        """One example, with no batch axis."""
        return self.normalised(read_pixels(path, self.channels, self.rows, self.columns, distortion=distortion))

    def check(self, path: PathLike) -> None:
        """Fails as reading would, but sooner."""
        read_pixels(path, self.channels, 1, 1, draft=True)

    def normalised(self, pixels: Array) -> Array:
        normalised: Array = (pixels.astype(self._mean.dtype) - self._mean) / self._std
        return normalised.transpose(2, 0, 1) if self.channels_first else normalised
