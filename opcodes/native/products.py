"""Matrix products."""

from collections.abc import Sequence

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Gradients, Instruction, opcode
from tapegraph.opcodes.native.memory import SumInto
from tapegraph.opcodes.operands import NEW, Acc, In, OptionalIn, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr, common_shape
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.rules import common_dtype, require_rank, require_shape
from tapegraph.opcodes.sizes import broadcast_shapes, differ, shapes_differ


def _accumulate_product(emit: Lowering, target: Ref, a: View, b: View) -> None:
    """``target += a @ b``. The batch axes that the target lacks join the product's own sum."""
    left, right = emit.in_memory(a).unsqueeze(-2), emit.in_memory(b).transposed().unsqueeze(-3)
    batch_rank = len(common_shape(left, right)) - 3
    aligned = ((1,) * batch_rank + target.sizes[:-2])[len(target.sizes[:-2]) :]
    broadcast = [axis for axis, size in enumerate(aligned) if size == 1]
    emit.accumulate(target, emit.reshape(emit.contract(left, right, [*broadcast, -1]), target.sizes))


@opcode(4500, "MATMUL_ND")
class Matmul(Instruction):
    """``y = a @ b`` over the last two axes. The axes before them broadcast."""

    a: In
    b: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        if min(self.a.rank, self.b.rank) < 2:
            raise ShapeError(f"{self.a} and {self.b} each need at least two axes")
        if differ(self.a.shape[-1], self.b.shape[-2]):
            raise ShapeError(f"{self.a} has {self.a.shape[-1]} columns, but {self.b} has {self.b.shape[-2]} rows")
        batch = broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])
        return [TensorType((*batch, self.a.shape[-2], self.b.shape[-1]), common_dtype(self.a, self.b))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, emit.matmul(emit.read(self.a), emit.read(self.b)))

    def flops(self) -> int:
        return 2 * self.y.count * self.a.sizes[-1]


@opcode(4501, "MATMUL_ND_BACKWARD_A", gradient_of=Matmul)
class MatmulBackwardA(Backward):
    """``da += dy @ b.T``."""

    dy: In
    b: In
    da: Acc

    def lower(self, emit: Lowering) -> None:
        _accumulate_product(emit, self.da, emit.read(self.dy), emit.read(self.b).transposed())


@opcode(4502, "MATMUL_ND_BACKWARD_B", gradient_of=Matmul)
class MatmulBackwardB(Backward):
    """``db += a.T @ dy``."""

    dy: In
    a: In
    db: Acc

    def lower(self, emit: Lowering) -> None:
        _accumulate_product(emit, self.db, emit.read(self.a).transposed(), emit.read(self.dy))


@opcode(4503, "LINEAR")
class Linear(Instruction):
    """``y = x @ weight.T + bias`` over the last axis of ``x``."""

    x: In
    weight: In
    bias: OptionalIn
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        require_rank("the weight", self.weight, 2)
        outputs, inputs = self.weight.shape
        if shapes_differ(self.x.shape[-1:], (inputs,)):
            raise ShapeError(f"the weight {self.weight} takes {inputs} features, but the input is {self.x}")
        require_shape("the bias", self.bias, (outputs,))
        return [TensorType((*self.x.shape[:-1], outputs), common_dtype(self.x, self.weight, self.bias))]

    def lower(self, emit: Lowering) -> None:
        y: Expr = emit.contract(emit.read(self.x).unsqueeze(-2), emit.read(self.weight), [-1])
        emit.write(self.y, y if self.bias is None else y + emit.read(self.bias))

    def flops(self) -> int:
        return 2 * self.y.count * self.x.sizes[-1]

    def gradient(self, grad: Gradients) -> None:
        super().gradient(grad)
        if self.bias is not None and grad.wants(self.bias):
            grad.emit(SumInto(src=grad.of(self.y), dst=grad.into(self.bias)))


@opcode(4504, "LINEAR_BACKWARD_INPUT", gradient_of=Linear)
class LinearBackwardInput(Backward):
    """``dx += dy @ weight``."""

    dy: In
    weight: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, emit.contract(emit.read(self.dy).unsqueeze(-1), emit.read(self.weight), [-2]))


@opcode(4505, "LINEAR_BACKWARD_WEIGHT", gradient_of=Linear)
class LinearBackwardWeight(Backward):
    """``dweight += dy.T @ x``, summed over all leading axes."""

    dy: In
    x: In
    dweight: Acc

    def lower(self, emit: Lowering) -> None:
        dy, x = emit.read(self.dy).unsqueeze(-1), emit.read(self.x).unsqueeze(-2)
        emit.accumulate(self.dweight, emit.contract(dy, x, range(self.x.rank - 1)))
