"""``out=``: a result that overwrites an existing tensor."""

from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.errors import ShapeError
from tapegraph.tensor import Tensor, recorder_of


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """The copy costs nothing: the planner has the result written where it belongs."""
    if out is None:
        return result
    recorder = recorder_of(result, out)
    if out._ref.type.differs_from(result._ref.type):
        raise ShapeError(f"the result is {result._ref.type}, but out={out.id!r} is {out._ref.type}")
    recorder.emit(Copy(x=recorder.with_shape(result._ref, out.shape), y=out._ref))
    return out
