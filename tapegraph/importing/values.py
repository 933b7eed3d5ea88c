"""What a name stands for during an import: a recorded tensor, or values that are known already."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tapegraph.importing.problems import unsupported_type
from tapegraph.opcodes.dtypes import BOOL, DTYPES, INT64, Array, DType
from tapegraph.opcodes.sizes import Dim, Size
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX
from tapegraph.ops.creation import full
from tapegraph.ops.shapes import cat
from tapegraph.session import Session
from tapegraph.tape import Tape
from tapegraph.tape_builder import GENERATED_PREFIX
from tapegraph.tensor import Tensor


@dataclass(frozen=True)
class FractionalSize:
    """The float ``size * factor / divisor``, which a model may yet round to a size. One of the two is 1."""

    size: Dim
    divisor: Dim = 1
    factor: float = 1.0

    def __repr__(self) -> str:
        return f"({self.size})/({self.divisor})" if self.factor == 1 else f"({self.size})*{self.factor:.8g}"


@dataclass(frozen=True, eq=False)
class StaticValue:
    """A constant. If it depends on a free size, ``array`` holds Python numbers and sizes as objects."""

    array: Array
    dtype: DType
    name: str = ""
    trainable: bool = False
    # An initializer stays a tensor that can be read and written, even if it is a single number.
    initializer: bool = False

    @classmethod
    def of(cls, array: Array) -> StaticValue:
        return cls(array, array.dtype)

    @classmethod
    def of_items(cls, items: Sequence[Any], shape: Sequence[int], dtype: DType) -> StaticValue:
        symbolic = any(isinstance(item, Size | FractionalSize) for item in items)
        return cls(np.array(items, object if symbolic else dtype).reshape(shape), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def symbolic(self) -> bool:
        return self.array.dtype != self.dtype

    def items(self) -> list[Any]:
        return list(self.array.ravel().tolist())


Value: TypeAlias = Tensor | StaticValue


def as_id(name: str) -> str:
    """A name from a model, changed only if a tape reserves it or cannot hold it."""
    printable = "".join(letter if letter.isprintable() else "_" for letter in str(name))
    reserved = re.fullmatch(f"{GENERATED_PREFIX}[0-9]+|.*{GRADIENT_SUFFIX}|", printable)
    return printable + "_" if reserved else printable


def _element(item: Any, dtype: DType) -> Tensor:
    if isinstance(item, FractionalSize):
        size = full(1, item.size, dtype=dtype)
        return size / item.divisor if item.factor == 1 else size * item.factor
    return full(1, item, dtype=INT64).to(BOOL) if dtype == BOOL else full(1, item, dtype=dtype)


def computed(record: Callable[[Constants], Sequence[Value | None]]) -> list[StaticValue | None]:
    """Records operations on constants on a tape of their own, and runs them."""
    tape = Tape()
    constants = Constants(tape)
    with tape.record("fold"):
        results = record(constants)
        for position, result in enumerate(results):
            if result is not None:
                tape.output(str(position), constants.tensor(result))
    with Session(tape, "reference") as session:
        arrays = session.run("fold")
    return [None if each is None else StaticValue.of(arrays[str(position)]) for position, each in enumerate(results)]


class Constants:
    """Puts known values on a tape when a command first needs them."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._taken: set[str] = set()
        self._placed: dict[tuple[str, bool], Tensor] = {}

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if value.dtype not in DTYPES:
            raise unsupported_type("string" if value.dtype.kind == "O" else value.dtype.name)
        if value.symbolic:
            return cat([_element(item, value.dtype) for item in value.items()]).reshape(value.shape)
        uniform = value.array.size == 1 or (value.array.size and not any(value.array.strides))
        if uniform and not (value.trainable or value.initializer):
            return full(value.shape, value.array.flat[0].item(), dtype=value.dtype)
        key = value.name, value.trainable
        if key not in self._placed:
            create = self._tape.parameter if value.trainable else self._tape.state
            self._placed[key] = create(self.free_id(value.name), value.array)
        return self._placed[key]

    def free_id(self, name: str) -> str:
        tensor_id = as_id(name)
        while tensor_id in self._taken:
            tensor_id += "_"
        self._taken.add(tensor_id)
        return tensor_id
