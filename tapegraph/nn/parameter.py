"""A module's tensors, which wait for a tape to give them their ids and first values."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, TypeAlias

import numpy as np

from tapegraph.arguments import as_dtype
from tapegraph.opcodes.dtypes import FLOAT32, FLOATS, Array
from tapegraph.opcodes.errors import ShapeError, TapeError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.tape_data import Kind
from tapegraph.runtime.arrays import as_tensor_value
from tapegraph.tape_builder import TapeBuilder
from tapegraph.tensor import Tensor

# Gives values of a shape, or that broadcast to it.
Initializer: TypeAlias = "Callable[[np.random.Generator, tuple[int, ...]], Array | float]"


class ModuleTensor(Tensor):
    """It has a shape from the start, and can be computed with once ``tape.add`` has registered its module."""

    def __init__(self, value: Array, kind: Kind) -> None:
        self._ref = Ref("", value.shape, value.dtype)
        self._recorder = None
        self._registered_in: TapeBuilder | None = None
        self._kind = kind
        self._initializer: Initializer = lambda generator, shape: value

    @property
    def _builder(self) -> TapeBuilder:  # type: ignore[override]
        if self._registered_in is None:
            raise TapeError(
                f"{self!r} is on no tape yet: call tape.add(module) first. That finds the tensors and modules "
                "in attributes and in nn.Sequential, nn.ModuleList and nn.ModuleDict, but not in plain lists or dicts"
            )
        return self._registered_in

    def _live_builder(self) -> TapeBuilder | None:
        """None also if the recording that added the tensor failed, and so took it off the tape again."""
        declared = None if self._registered_in is None else self._registered_in.data.tensors.get(self.id)
        return self._registered_in if declared is not None and declared.ref == self._ref else None

    def _first_value(self, seed: int, tensor_id: str) -> Array:
        # With a stream for each id, adding or reordering layers leaves the values of the others as they were.
        generator = np.random.default_rng([seed % 2**64, *tensor_id.encode()])
        value = np.asarray(self._initializer(generator, self._ref.sizes), self.dtype)
        return np.broadcast_to(value, self._ref.sizes)

    def _initialize(self, initializer: Initializer) -> None:
        self._initializer = initializer
        if builder := self._live_builder():
            builder.data.values[self.id] = np.array(self._first_value(builder.data.seed, self.id), order="C")

    def _convert(self, dtype: Any) -> None:
        if self.dtype not in FLOATS or self.dtype == as_dtype(dtype):
            return
        if self._live_builder():
            raise TapeError(f"{self.id!r} is on a tape as {self.dtype}: convert a module before tape.add")
        self._ref = Ref("", self.shape, as_dtype(dtype))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy is on no tape. It starts from the original's values if that has some, and else draws its own."""
        twin = copy.copy(self)
        twin._registered_in, twin._ref = None, Ref("", self.shape, self.dtype)
        if builder := self._live_builder():
            value = builder.data.values[self.id]
            twin._initializer = lambda generator, shape: value
        return twin

    def __repr__(self) -> str:
        name = f"{self.id!r}, " if self.id else ""
        return f"{type(self).__name__}({name}shape={self.shape}, dtype={self.dtype})"


class Parameter(ModuleTensor):
    """A trainable tensor of a module, with a copy of ``data``. ``nn.init`` gives it random values instead."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        value = as_tensor_value(data, "a Parameter's value", trainable=True)
        if value.dtype not in FLOATS:
            raise ShapeError(f"a Parameter cannot be {value.dtype}: only floats can be trained, so use a Buffer")
        super().__init__(value.copy(), Kind.PARAMETER if requires_grad else Kind.FROZEN)

    @property
    def requires_grad(self) -> bool:
        """While it is false, the parameter is frozen: programs recorded then neither differentiate nor update it."""
        builder = self._live_builder()
        return (self._kind if builder is None else builder.data.tensors[self.id].kind) is Kind.PARAMETER

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._kind = Kind.PARAMETER if requires_grad else Kind.FROZEN
        if builder := self._live_builder():
            builder.data.tensors[self.id] = replace(builder.data.tensors[self.id], kind=self._kind)


class Buffer(ModuleTensor):
    """A module's state, with a copy of ``data``. Unless it is ``persistent``, checkpoints leave it out."""

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        super().__init__(as_tensor_value(data, "a Buffer's value").copy(), Kind.STATE)
        self.persistent = persistent


def constant(value: float, *shape: int) -> Parameter:
    return Parameter(np.full(shape, value, FLOAT32))
