"""Comparisons, logic, and opcodes that choose between values. All broadcast."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import BOOL, DTYPES, NUMBERS
from tapegraph.opcodes.instruction import Gradients, Instruction, opcode
from tapegraph.opcodes.operands import NEW, Acc, Bool, In, OptionalAcc, Out, TensorType
from tapegraph.opcodes.pointwise import Binary, Pointwise, PointwiseBackward
from tapegraph.opcodes.primitives.expr import Expr, Literal, equal, maximum, minimum, not_equal, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.rules import common_dtype, require_broadcast
from tapegraph.opcodes.sizes import broadcast_shapes


class Comparison(Binary):
    accepts = DTYPES

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(super().infer()[0].shape, BOOL)]


@opcode(4219, "EQUAL")
class Equal(Comparison):
    """``y = a == b``."""

    def formula(self, a: Expr, b: Expr) -> Expr:
        return equal(a, b)


@opcode(4220, "NOT_EQUAL")
class NotEqual(Comparison):
    """``y = a != b``."""

    def formula(self, a: Expr, b: Expr) -> Expr:
        return not_equal(a, b)


@opcode(4221, "LESS")
class Less(Comparison):
    """``y = a < b``."""

    def formula(self, a: Expr, b: Expr) -> Expr:
        return ~a & b if a.dtype == BOOL else a < b


@opcode(4222, "LESS_EQUAL")
class LessEqual(Comparison):
    """``y = a <= b``."""

    def formula(self, a: Expr, b: Expr) -> Expr:
        return ~a | b if a.dtype == BOOL else a <= b


@opcode(4223, "AND")
class And(Binary):
    """``y = a and b``, on masks."""

    accepts = (BOOL,)

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a & b


@opcode(4224, "OR")
class Or(Binary):
    """``y = a or b``, on masks."""

    accepts = (BOOL,)

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a | b


@opcode(4225, "XOR")
class Xor(Binary):
    """``y = a or b``, but not both, on masks."""

    accepts = (BOOL,)

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a ^ b


@opcode(4226, "WHERE")
class Where(Pointwise):
    """``y = a`` where ``condition`` holds, and ``b`` elsewhere."""

    condition: In
    a: In
    b: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.condition, allowed=[BOOL])
        shape = broadcast_shapes(self.condition.shape, self.a.shape, self.b.shape)
        return [TensorType(shape, common_dtype(self.a, self.b, allowed=DTYPES))]

    def formula(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return where(condition, a, b)

    def gradient(self, grad: Gradients) -> None:
        for operand, when in ((self.a, True), (self.b, False)):
            if grad.wants(operand):
                dy, dx = grad.of(self.y), grad.into(operand)
                grad.emit(WhereBackward(dy=dy, condition=self.condition, dx=dx, when=when))


@opcode(4227, "WHERE_BACKWARD")
class WhereBackward(Instruction):
    """``dx += dy`` where ``condition`` equals ``when``."""

    dy: In
    condition: In
    dx: Acc
    when: Bool

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.dy, self.dx)
        common_dtype(self.condition, allowed=[BOOL])
        require_broadcast(self.condition, self.dy)
        require_broadcast(self.dx, self.dy)
        return ()

    def lower(self, emit: Lowering) -> None:
        condition, dy = emit.read(self.condition), emit.read(self.dy)
        passed = where(condition if self.when else ~condition, dy, Literal(0, dy.dtype))
        emit.accumulate(self.dx, emit.sum_to(passed, self.dx.sizes))


@opcode(4228, "MAXIMUM")
class Maximum(Binary):
    """The larger of ``a`` and ``b``, or with ``smallest`` the smaller. NaN wins."""

    accepts = NUMBERS

    smallest: Bool

    def formula(self, a: Expr, b: Expr) -> Expr:
        return minimum(a, b) if self.smallest else maximum(a, b)


@opcode(4229, "MAXIMUM_BACKWARD", gradient_of=Maximum)
class MaximumBackward(PointwiseBackward):
    """Adds ``dy`` to the gradient of the operand that was chosen. Equal operands get half each."""

    dy: In
    a: In
    b: In
    da: OptionalAcc
    db: OptionalAcc
    smallest: Bool

    def formula(self, dy: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
        share = where(equal(a, b), dy * 0.5, dy)
        losing = (a > b, b > a) if self.smallest else (a < b, b < a)
        return [where(lost, 0, share) for lost in losing]
