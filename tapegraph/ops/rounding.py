"""Rounding, signs, and division with a remainder."""

from tapegraph.arguments import as_int
from tapegraph.opcodes.dtypes import BOOL, INTEGERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.rounding import FloorDivide, Remainder, Round, Rounding, Sign
from tapegraph.tensor import Scalar, Tensor, binary, emitted, required


def _whole(input: Tensor, mode: Rounding) -> Tensor:
    return input.clone() if required(input).dtype in INTEGERS else emitted(Round, x=input, mode=mode)


def floor(input: Tensor) -> Tensor:
    """Rounded down, in the same type. The gradient is 0."""
    return _whole(input, Rounding.FLOOR)


def ceil(input: Tensor) -> Tensor:
    """Rounded up, in the same type. The gradient is 0."""
    return _whole(input, Rounding.CEIL)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounded to so many decimal places, with ties to the even digit. The gradient is 0."""
    if not as_int(decimals, "decimals"):
        return _whole(input, Rounding.ROUND)
    if required(input).dtype in (*INTEGERS, BOOL) or abs(decimals) > 308:
        raise ShapeError(f"round: cannot round the {input.dtype} {input.id!r} to {decimals} decimals")
    scale = 10.0 ** abs(decimals)
    return round(input * scale) / scale if decimals > 0 else round(input / scale) * scale


def sign(input: Tensor) -> Tensor:
    """1, -1, or 0 for zero and NaN. The gradient is 0."""
    return input.clone() if required(input).dtype == BOOL else emitted(Sign, x=input)


def remainder(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """``input % other``, which has the sign of ``other``."""
    return binary(Remainder, input, other)


def floor_divide(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """``input // other``, through which no gradient passes."""
    return binary(FloorDivide, input, other)
