"""Mathematical functions, element by element. Integers and masks become float32, as in PyTorch."""

import math

from tapegraph.opcodes.dart.functions import Exp
from tapegraph.opcodes.dtypes import BOOL, FLOAT64, INT64
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.angles import Atan2
from tapegraph.opcodes.native.functions import Cos, Erf, Expm1, Log, Log1p, Sin
from tapegraph.tensor import Scalar, Tensor, binary, emitted, promote, required


def of_floats(kind: type[Instruction], input: Tensor) -> Tensor:
    return emitted(kind, x=promote(input, to_float=True)[0])


def exp(input: Tensor) -> Tensor:
    """``e ** input``."""
    return of_floats(Exp, input)


def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    return of_floats(Log, input)


def sqrt(input: Tensor) -> Tensor:
    """The square root."""
    return required(input) ** 0.5


def rsqrt(input: Tensor) -> Tensor:
    """``1 / sqrt(input)``."""
    return required(input) ** -0.5


def pow(input: Tensor | Scalar, exponent: Tensor | Scalar) -> Tensor:
    """``input ** exponent``. One of the two may be a number."""
    return input**exponent if isinstance(input, Tensor) else required(exponent).__rpow__(input)


def abs(input: Tensor) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    return required(input).__abs__()


def erf(input: Tensor) -> Tensor:
    """The error function."""
    return of_floats(Erf, input)


def sin(input: Tensor) -> Tensor:
    """The sine of radians."""
    return of_floats(Sin, input)


def cos(input: Tensor) -> Tensor:
    """The cosine of radians."""
    return of_floats(Cos, input)


def tan(input: Tensor) -> Tensor:
    """The tangent of radians."""
    return sin(input) / cos(input)


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point (``other``, ``input``), from -pi to pi."""
    return binary(Atan2, input, other)


def log1p(input: Tensor) -> Tensor:
    """``log(1 + input)``, accurate near 0."""
    return of_floats(Log1p, input)


def expm1(input: Tensor) -> Tensor:
    """``exp(input) - 1``, accurate near 0."""
    return of_floats(Expm1, input)


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    (x,) = promote(input, to_float=True)
    # In float64, so that a float32 power of two gives a whole number.
    return (log(x.to(FLOAT64)) / math.log(2)).to(x.dtype)


def square(input: Tensor) -> Tensor:
    """``input ** 2``."""
    return (input.to(INT64) if required(input).dtype == BOOL else input) ** 2


def reciprocal(input: Tensor) -> Tensor:
    """``1 / input``."""
    return 1 / required(input)
