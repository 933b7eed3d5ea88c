"""Checks that many shape rules share. Each names the operand and what was found."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import FLOATS, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import Dim, broadcast_shapes, differ, element_count, shapes_differ


def common_dtype(*operands: Ref | None, allowed: Sequence[DType] = FLOATS) -> DType:
    """The one type that all the operands that are present must have."""
    first, *others = (ref for ref in operands if ref is not None)
    for ref in others:
        if ref.dtype != first.dtype:
            raise ShapeError(
                f"{first.id!r} is {first.dtype} but {ref.id!r} is {ref.dtype}: convert one with .to(dtype)"
            )
    if first.dtype not in allowed:
        names = " or ".join(dtype.name for dtype in allowed)
        raise ShapeError(f"{first.id!r} is {first.dtype}, but {names} is needed: convert it with .to(dtype)")
    return first.dtype


def require_rank(what: str, operand: Ref, *ranks: int) -> None:
    if operand.rank not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ShapeError(f"{what} {operand} has {operand.rank} axes, but needs {wanted}")


def require_shape(what: str, operand: Ref | None, shape: Sequence[Dim]) -> None:
    if operand is not None and shapes_differ(operand.shape, tuple(shape)):
        raise ShapeError(f"{what} {operand} needs the shape {tuple(shape)}")


def require_count(what: str, operand: Ref, count: Dim) -> None:
    if differ(element_count(operand.shape), count):
        raise ShapeError(f"{what} {operand} holds {element_count(operand.shape)} values, but needs {count}")


def require_at_least(what: str, values: Sequence[int], lowest: int, length: int) -> None:
    if len(values) != length or any(value < lowest for value in values):
        raise ShapeError(f"{what} needs {length} values of at least {lowest}, not {tuple(values)}")


def require_axes(operand: Ref, axes: Sequence[int]) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < operand.rank for axis in axes):
        raise ShapeError(f"{tuple(axes)} are not distinct axes of {operand}")


def require_broadcast(operand: Ref, target: Ref) -> None:
    if shapes_differ(broadcast_shapes(operand.shape, target.shape), target.shape):
        raise ShapeError(f"{operand} does not broadcast to {target}")
