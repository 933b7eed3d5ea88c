"""Views and in-place operators, in terms of tensors that never change.

A write through a view gives its base a new value, and every other view of that base is derived again when it is next
read. PyTorch's own functionalization traces the model once more, takes its norms apart, and forgets ``no_grad``.
"""

from __future__ import annotations

from collections.abc import Callable

from tapegraph.aten.rules_elementwise import only_gradient
from tapegraph.opcodes.sizes import element_count
from tapegraph.ops.creation import arange
from tapegraph.ops.lookups import index_copy
from tapegraph.tensor import Tensor


class Alias:
    """A tensor of the graph that owns its memory."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def read(self) -> Tensor:
        return self._value

    def write(self, value: Tensor, differentiable: bool) -> None:
        """A write that autograd does not see leaves the gradient to flow to the old value."""
        old = self._value
        if not differentiable:
            value = value.detach() + only_gradient(old) if old.requires_grad else value.detach()
        self._value = value


class View(Alias):
    """``derive`` gives it from the value of its base. ``put_back`` takes that and the view's new value."""

    def __init__(
        self,
        base: Alias,
        value: Tensor,
        derive: Callable[[Tensor], Tensor],
        put_back: Callable[[Tensor, Tensor], Tensor] | None,
        detached: bool,
    ) -> None:
        super().__init__(value)
        self._base, self._source = base, base.read()
        self._derive, self._put_back, self._detached = derive, put_back or self._scattered, detached

    def read(self) -> Tensor:
        if (source := self._base.read()) is not self._source:
            self._source, self._value = source, self._derive(source)
        return self._value

    def write(self, value: Tensor, differentiable: bool) -> None:
        self._base.write(self._put_back(self._base.read(), value), differentiable and not self._detached)

    def _scattered(self, base: Tensor, value: Tensor) -> Tensor:
        """For any view: the same view of the base's positions says where each element belongs."""
        positions = self._derive(arange(element_count(base.shape)).reshape(base.shape))
        return index_copy(base.reshape(-1), 0, positions.reshape(-1), value.reshape(-1)).reshape(base.shape)
