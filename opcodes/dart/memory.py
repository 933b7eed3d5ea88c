"""Copying, filling and adding into tensors."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import DTYPES
from tapegraph.opcodes.instruction import Gradients, Instruction, opcode
from tapegraph.opcodes.operands import F32, Acc, In, Out, TensorType
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import splat
from tapegraph.opcodes.rules import common_dtype, require_count
from tapegraph.opcodes.sizes import element_count


@opcode(6, "COPY")
class Copy(Instruction):
    """``y = x``, element by element in C order. The shapes may differ, which makes it a reshape."""

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        require_count("the source", self.x, element_count(self.y.shape))
        return [TensorType(self.y.shape, common_dtype(self.x, allowed=DTYPES))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, emit.reshape(emit.read(self.x), self.y.sizes))

    def flops(self) -> int:
        return 0

    def gradient(self, grad: Gradients) -> None:
        grad.emit(AddInto(src=grad.of(self.y), dst=grad.into(self.x)))


@opcode(8, "FILL")
class Fill(Instruction):
    """``y = value``."""

    y: Out
    value: F32

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(self.y.shape, common_dtype(self.y))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, splat(self.value, self.y.dtype))

    def flops(self) -> int:
        return 0


@opcode(10, "ZERO_GRAD")
class ZeroGrad(Instruction):
    """``y = 0``."""

    y: Out

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(self.y.shape, common_dtype(self.y))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, splat(0, self.y.dtype))

    def flops(self) -> int:
        return 0


@opcode(102, "ADD_INTO")
class AddInto(Instruction):
    """``dst += src``, element by element in C order. The shapes may differ."""

    src: In
    dst: Acc

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.src, self.dst)
        require_count("the source", self.src, element_count(self.dst.shape))
        return ()

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dst, emit.reshape(emit.read(self.src), self.dst.sizes))
