"""Gradient clipping, in place."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Instruction, opcode
from tapegraph.opcodes.native.arithmetic import fixed_power
from tapegraph.opcodes.operands import F64, NEW, InOut, InOutList, Out, TensorType
from tapegraph.opcodes.primitives.expr import clamp, maximum, minimum
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, allocate
from tapegraph.opcodes.rules import common_dtype


@opcode(5004, "CLIP_GRAD_VALUE_ND")
class ClipGradValue(Instruction):
    """Clamps ``grad`` to ``[-limit, limit]``. NaN stays NaN."""

    stops_gradient = True

    grad: InOut
    limit: F64

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.grad)
        if not self.limit >= 0:
            raise ShapeError(f"the limit must be at least 0, not {self.limit}")
        return ()

    def lower(self, emit: Lowering) -> None:
        emit.write(self.grad, clamp(emit.read(self.grad), -self.limit, self.limit))


@opcode(5005, "CLIP_GRAD_NORM")
class ClipGradNorm(Instruction):
    """``norm`` is that of all ``grads`` as one vector. Each is scaled by ``min(1, max_norm / (norm + 1e-6))``."""

    stops_gradient = True

    grads: InOutList
    norm: Out = NEW
    max_norm: F64
    norm_type: F64

    def infer(self) -> Sequence[TensorType]:
        if not (self.max_norm >= 0 and self.norm_type > 0):
            raise ShapeError(f"max_norm {self.max_norm} must be at least 0, and norm_type {self.norm_type} above 0")
        dtypes = {common_dtype(grad) for grad in self.grads}
        return [TensorType((), FLOAT64 if FLOAT64 in dtypes else FLOAT32)]

    def lower(self, emit: Lowering) -> None:
        norm = self._norm(emit)
        factor = emit.compute(minimum(self.max_norm / (norm + 1e-6), 1))
        emit.write(self.norm, norm)
        for grad in self.grads:
            emit.write(grad, emit.read(grad) * factor.to(grad.dtype))

    def _norm(self, emit: Lowering) -> View:
        largest = self.norm_type == math.inf
        combine = ReduceOp.MAX if largest else ReduceOp.SUM
        # Each gradient has a cell of its own. With a running total, each reduction would wait for the one before.
        parts = allocate((len(self.grads),), self.norm.dtype)
        for position, grad in enumerate(self.grads):
            size = abs(emit.read(grad)).to(self.norm.dtype)
            part = emit.reduce(combine, size if largest else fixed_power(size, self.norm_type), range(grad.rank))
            emit.store(parts.select(0, position), emit.reshape(part, ()))
        total = emit.reshape(emit.reduce(combine, parts, [0]), ())
        return emit.compute(maximum(total, 0) if largest else fixed_power(total, 1 / self.norm_type))

    def flops(self) -> int:
        return 3 * sum(grad.count for grad in self.grads)
