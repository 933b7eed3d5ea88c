"""A node as the code that imports its operator sees it, and the table of that code."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx

from tapegraph.importing.values import Constants, FractionalSize, StaticValue, Value
from tapegraph.onnx.graph import Step
from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.errors import FormatError, ShapeError
from tapegraph.opcodes.sizes import BATCH_NAME, Dim, Size, substitute
from tapegraph.tensor import Tensor

# None stands for an output that nothing uses.
Results: TypeAlias = Value | Sequence[Value | None]
Reader: TypeAlias = Callable[["Node"], Results]
AnyReader = TypeVar("AnyReader", bound=Reader)


class Operator(NamedTuple):
    read: Reader
    # False if ``read`` itself deals with constant inputs.
    folds: bool
    # The supported values of attributes.
    choices: dict[str, Collection[Any]]


OPERATORS: dict[str, Operator] = {}


def reads(*names: str, folds: bool = True, **choices: Collection[Any]) -> Callable[[AnyReader], AnyReader]:
    def register(read: AnyReader) -> AnyReader:
        OPERATORS.update(dict.fromkeys(names, Operator(read, folds, choices)))
        return read

    return register


@dataclass(frozen=True)
class Node:
    step: Step
    schema: onnx.defs.OpSchema
    inputs: Sequence[Value | None]
    # The inputs' types in the model. Quantized values come as int32.
    types: Sequence[DType | None]
    constants: Constants
    # The batch size that the model's constants were made for, if the user has freed it.
    fixed_batch: int | None
    # The sizes of the tensors so far.
    axis_sizes: Collection[Dim]

    @property
    def operator(self) -> str:
        return self.step.operator

    @property
    def version(self) -> int:
        """The opset in which the operator last changed."""
        return self.schema.since_version

    def __getitem__(self, attribute: str) -> Any:
        """None if it is absent and has no default, or if this opset does not have it."""
        return self.step.attributes.get(attribute)

    def wants(self, output: int) -> bool:
        return any(self.step.outputs[output : output + 1])

    def given(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def value(self, position: int) -> Value:
        if (value := self.given(position)) is None:
            raise FormatError(f"its input {position} is missing")
        return value

    def tensor(self, position: int = 0) -> Tensor:
        return self.constants.tensor(self.value(position))

    def optional(self, position: int) -> Tensor | None:
        return None if self.given(position) is None else self.tensor(position)

    def tensors(self) -> list[Tensor]:
        return [self.tensor(position) for position in range(len(self.inputs))]

    def statistic(self, position: int) -> Tensor:
        """Never trained, even if an exporter has merged it with an equal weight."""
        value = self.value(position)
        if isinstance(value, StaticValue):
            value = replace(value, trainable=False, initializer=True)
        return self.constants.tensor(value)

    def number(self, position: int) -> Any:
        """The input's value if it is one constant number, and otherwise None."""
        value = self.given(position)
        if isinstance(value, StaticValue) and value.array.size == 1 and not (value.symbolic or value.trainable):
            return value.array.item()
        return None

    def setting(self, name: str) -> list[Any] | None:
        """What is an attribute in some opsets and a constant input in others. It may hold free sizes."""
        if (attribute := self[name]) is not None:
            return attribute if isinstance(attribute, list) else [attribute]
        formals = [formal.name for formal in self.schema.inputs]
        value = self.given(formals.index(name)) if name in formals else None
        if isinstance(value, Tensor):
            raise FormatError(f"its input {name!r} must be a constant, or follow from shapes alone")
        items = None if value is None else value.items()
        if any(isinstance(item, FractionalSize) for item in items or ()):
            raise FormatError(f"its input {name!r} is {items}, in which only whole numbers can depend on a free size")
        return items

    def required(self, name: str) -> list[Any]:
        if (setting := self.setting(name)) is None:
            raise FormatError(f"its input {name!r} is missing")
        return setting

    def axes(self, rank: int) -> list[int] | None:
        listed = self.setting("axes")
        axes = [checked_axis(axis, rank) for axis in listed or ()]
        if len(set(axes)) < len(axes):
            raise ShapeError(f"the axes {listed} name an axis twice")
        return None if listed is None else axes

    def as_exported(self, size: Dim) -> Dim:
        """What a size was before the user freed the model's batch size."""
        return size if self.fixed_batch is None else substitute(size, {BATCH_NAME: self.fixed_batch})


def checked_axis(axis: Dim, rank: int) -> int:
    if isinstance(axis, Size) or not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def fixed(size: Dim, why: str) -> int:
    if isinstance(size, Size):
        raise FormatError(f"{why}: fix {' and '.join(sorted(size.names))} with --shape, or with shapes= in Python")
    return size
