"""How far two results may lie apart through rounding alone."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import numpy as np

from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, FLOATS, Array
from tapegraph.runtime.devices import Target

# Relative to a result's largest value. Winograd convolutions in float32 use about a tenth of it.
TOLERANCES = {FLOAT32: 1e-4, FLOAT64: 1e-11}
_TF32_ROUNDING, _BFLOAT16_ROUNDING = 2**-11, 2**-8
_PROBES = 4
_STORAGE_ULPS = 8

Key = TypeVar("Key")


def errors_of(found: Array, expected: Array) -> Array:
    """NaN agrees with NaN and an infinity with itself, and they are infinitely far from all else."""
    with np.errstate(all="ignore"):
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        distance = np.abs(found.astype(np.float64) - expected)
        # Neighbours among large integers are the same float.
        distance = np.where(np.isnan(distance), np.inf, distance if found.dtype in FLOATS else np.maximum(distance, 1))
        return np.where(same, 0, distance)


def finite_size(value: Array) -> Array:
    return np.where(np.isfinite(value), np.abs(value), 0).astype(np.float64)


def tolerance_of(expected: Array, base: Array | None) -> Array:
    if expected.dtype not in FLOATS:
        return np.zeros(())
    limits = np.finfo(expected.dtype)
    change = finite_size(expected if base is None else errors_of(expected, base))
    stored = finite_size(expected) if base is None else np.maximum(finite_size(expected), finite_size(base))
    # Some devices flush numbers below the smallest normal one to zero.
    return np.asarray(TOLERANCES[expected.dtype] * change.max() + _STORAGE_ULPS * limits.eps * stored + limits.tiny)


def noise_of(
    expected: Mapping[Key, Array],
    repeat: Callable[[Mapping[str, Array]], Mapping[Key, Array]],
    given: Mapping[str, Array],
    shaken: Collection[str],
    device: Target,
) -> dict[Key, Array]:
    """How far each result moves when the operands move by the tolerance, or as far as the device may round them.

    A sum whose terms cancel, such as the gradient of a bias before a batch norm, is all rounding on any device.
    """
    noise = {key: np.zeros(value.shape) for key, value in expected.items()}
    for probe in range(_PROBES):
        moved = repeat(
            {name: _shake(value, probe, device) if name in shaken else value for name, value in given.items()}
        )
        for key, value in expected.items():
            noise[key] = np.maximum(noise[key], finite_size(errors_of(moved[key], value)))
    # A few probes may by chance leave an element nearly as it was, so none counts as steadier than the average.
    return {key: 2 * np.maximum(each, 4 * each.sum() / max(1, each.size)) for key, each in noise.items()}


def _shake(value: Array, seed: int, device: Target) -> Array:
    """Equal values stay equal, so ties stay ties. Whole numbers stay as they are, as they may be indices."""
    if value.dtype not in FLOATS:
        return value
    distinct, places = np.unique(value, return_inverse=True)
    rounding = _BFLOAT16_ROUNDING if device.precision == "bfloat16" else _TF32_ROUNDING * device.allow_tf32
    most = max(rounding if value.dtype == FLOAT32 else 0, TOLERANCES[value.dtype])
    factors = 1 + most * np.random.default_rng(seed).uniform(-1, 1, distinct.size)
    moved = np.where(distinct == np.floor(distinct), 1, factors) * distinct
    return np.asarray(moved.astype(value.dtype)[places]).reshape(value.shape)
