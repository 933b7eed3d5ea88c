"""The arithmetic operators, with broadcasting."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import INTEGERS, NUMBERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Gradients, Instruction, opcode
from tapegraph.opcodes.native.memory import SumInto
from tapegraph.opcodes.operands import F64, Acc, In, OptionalAcc, TensorType
from tapegraph.opcodes.pointwise import Binary, PointwiseBackward, Unary
from tapegraph.opcodes.primitives.expr import Expr, equal, log, power, sqrt, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import splat
from tapegraph.opcodes.rules import common_dtype


@opcode(4200, "ADD_ND")
class Add(Binary):
    """``y = a + b``."""

    accepts = NUMBERS

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a + b

    def gradient(self, grad: Gradients) -> None:
        for operand in filter(grad.wants, (self.a, self.b)):
            grad.emit(SumInto(src=grad.of(self.y), dst=grad.into(operand)))


@opcode(4201, "SUBTRACT_ND")
class Subtract(Binary):
    """``y = a - b``."""

    accepts = NUMBERS

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a - b

    def gradient(self, grad: Gradients) -> None:
        for operand, negate in ((self.a, False), (self.b, True)):
            if grad.wants(operand):
                grad.emit(SumInto(src=grad.of(self.y), dst=grad.into(operand), negate=negate))


@opcode(4202, "NEGATE")
class Negate(Unary):
    """``y = -x``."""

    accepts = NUMBERS

    def formula(self, x: Expr) -> Expr:
        return -x

    def gradient(self, grad: Gradients) -> None:
        grad.emit(SumInto(src=grad.of(self.y), dst=grad.into(self.x), negate=True))


@opcode(4203, "MULTIPLY_ND")
class Multiply(Binary):
    """``y = a * b``."""

    accepts = NUMBERS

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a * b

    def gradient(self, grad: Gradients) -> None:
        for operand, other in ((self.a, self.b), (self.b, self.a)):
            if grad.wants(operand):
                grad.emit(MultiplyBackward(dy=grad.of(self.y), other=other, dx=grad.into(operand)))


@opcode(4204, "MULTIPLY_ND_BACKWARD")
class MultiplyBackward(Instruction):
    """``dx += dy * other``."""

    dy: In
    other: In
    dx: Acc

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.dx)
        Multiply(a=self.dx, b=self.other, y=self.dy).verify()
        return ()

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, emit.sum_to(emit.read(self.dy) * emit.read(self.other), self.dx.sizes))


@opcode(4205, "DIVIDE_ND")
class Divide(Binary):
    """``y = a / b``."""

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a / b


@opcode(4206, "DIVIDE_ND_BACKWARD", gradient_of=Divide)
class DivideBackward(PointwiseBackward):
    """``da += dy / b``; ``db -= dy * a / b**2``."""

    dy: In
    a: In
    b: In
    da: OptionalAcc
    db: OptionalAcc

    def formula(self, dy: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
        return dy / b, -dy * (a / b / b)


@opcode(4207, "POWER")
class Power(Binary):
    """``y = a ** b``."""

    def formula(self, a: Expr, b: Expr) -> Expr:
        return power(a, b)


@opcode(4208, "POWER_BACKWARD", gradient_of=Power)
class PowerBackward(PointwiseBackward):
    """``da += dy * b * a**(b - 1)``; ``db += dy * a**b * log(a)``. Each is 0 where its limit is."""

    dy: In
    a: In
    b: In
    da: OptionalAcc
    db: OptionalAcc

    def formula(self, dy: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
        return (
            where(equal(b, 0), 0, dy * b * power(a, b - 1)),
            where(equal(a, 0) & (b >= 0), 0, dy * power(a, b) * log(a)),
        )


def fixed_power(x: Expr, exponent: float) -> Expr:
    """The common exponents need no call to pow, which is many times slower."""
    if exponent in (-0.5, -1, -1.5, -2):
        return 1 / fixed_power(x, -exponent)
    if exponent in (1.5, 2, 3):
        return x * fixed_power(x, exponent - 1)
    return x if exponent == 1 else sqrt(x) if exponent == 0.5 else power(x, exponent)


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent <= 1:
        return x if exponent else splat(1, x.dtype)
    rest = _whole_power(x * x, exponent // 2)
    return rest * x if exponent % 2 else rest


@opcode(4209, "POWER_SCALAR")
class PowerScalar(Unary):
    """``y = x ** exponent``. Integers take a whole exponent from 0 to 63."""

    accepts = NUMBERS

    exponent: F64

    def infer(self) -> Sequence[TensorType]:
        if self.x.dtype in INTEGERS and self.exponent not in range(64):
            raise ShapeError(
                f"the {self.x.dtype} {self.x.id!r} needs a whole exponent from 0 to 63, not {self.exponent}"
            )
        return super().infer()

    def formula(self, x: Expr) -> Expr:
        return _whole_power(x, int(self.exponent)) if x.dtype in INTEGERS else fixed_power(x, self.exponent)


@opcode(4210, "POWER_SCALAR_BACKWARD", gradient_of=PowerScalar)
class PowerScalarBackward(PointwiseBackward):
    """``dx += dy * exponent * x**(exponent - 1)``, or nothing if the exponent is 0."""

    dy: In
    x: In
    dx: Acc
    exponent: F64

    def formula(self, dy: Expr, x: Expr) -> Expr:
        if self.exponent == 0:
            return splat(0, dy.dtype, dy.shape)
        return dy * (self.exponent * fixed_power(x, self.exponent - 1))
