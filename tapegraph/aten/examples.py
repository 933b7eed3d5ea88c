"""The arguments that a module is traced on, and the names of the tensors that go in and come out."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tapegraph.arguments import SizeLike, as_shape
from tapegraph.aten.dtypes import widened
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.sizes import BATCH, Shape, Size
from tapegraph.opcodes.tape_data import listing


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors within a value. Keys are kept, and those in a sequence are numbered in order, however nested."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        tensors = (tensor for item in value for _, tensor in named_tensors(item))
        yield from ((f"{name or 'output'}_{number}", tensor) for number, tensor in enumerate(tensors))


def _own_tensor(value: torch.Tensor | np.ndarray[Any, Any]) -> torch.Tensor:
    """A tensor of its own, as export would take one that is given twice for a single input."""
    tensor = torch.tensor(value.copy()) if isinstance(value, np.ndarray) else value.detach()
    return widened(tensor).clone(memory_format=torch.contiguous_format)


class Examples:
    """``tensors`` and ``shapes`` are by the name of the tape's input, and ``sizes`` has each free size's value."""

    def __init__(self, module: torch.nn.Module, inputs: Mapping[str, Any], shapes: Mapping[str, Sequence[SizeLike]]):
        for what, given in (("inputs", inputs), ("shapes", shapes)):
            if not isinstance(given, Mapping):
                raise InputError(
                    f"{what} must be a dict by the names of forward's arguments, not {type(given).__name__}"
                )
        self._signature = inspect.signature(module.forward)
        # A tokenizer's result is a mapping that PyTorch cannot look into.
        self._arguments = pytree.tree_map_only((torch.Tensor, np.ndarray), _own_tensor, dict(inputs))
        try:
            self._signature.bind(**self._arguments)
        except TypeError as error:
            raise InputError(
                f"the inputs {listing(inputs)} do not fit {type(module).__name__}.forward, "
                f"which takes {listing(self._signature.parameters)}: {error}"
            ) from None
        self._given = dict(named_tensors(self._arguments))
        if not self._given:
            raise InputError(f"the inputs {listing(inputs)} hold no tensor")
        leaves = [leaf for leaf in pytree.tree_leaves(self._arguments) if isinstance(leaf, torch.Tensor)]
        if set(map(id, leaves)) != set(map(id, self._given.values())):
            raise InputError("an input may hold tensors only in lists, tuples and dicts, and no two under one name")
        if unknown := [name for name in shapes if name not in self._given]:
            raise InputError(f"shapes names {listing(unknown)}, but the tensors given are {listing(self._given)}")
        self.shapes = {name: _shape(name, tensor, shapes.get(name)) for name, tensor in self._given.items()}
        # Export takes a size of 1 for a fixed one.
        self.sizes = {name: max(2, value) for name, value in self._given_sizes().items()}
        self.tensors = self.resized(self.sizes)

    def _given_sizes(self) -> dict[str, int]:
        found: dict[str, tuple[int, str]] = {}
        for name, shape in self.shapes.items():
            for size, value in zip(shape, self._given[name].shape, strict=True):
                if isinstance(size, Size):
                    first, source = found.setdefault(size.text, (value, name))
                    if value == 0:
                        raise InputError(f"the example for {name!r} is empty: its {size} must be at least 1")
                    if value != first:
                        raise InputError(
                            f"the {size} is {first} in the example for {source!r}, but {value} in that for {name!r}: "
                            "say in shapes which sizes are free"
                        )
        return {size: value for size, (value, _) in found.items()}

    def resized(self, sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        """Copies of the examples, repeated or cut to these free sizes."""
        resized = {}
        for name, tensor in self._given.items():
            for axis, size in enumerate(self.shapes[name]):
                if isinstance(size, Size):
                    positions = torch.arange(sizes[size.text], device=tensor.device) % tensor.shape[axis]
                    tensor = tensor.index_select(axis, positions)
            resized[name] = tensor.clone()
        return resized

    def bound(self, tensors: Sequence[torch.Tensor]) -> inspect.BoundArguments:
        """The arguments of ``forward``, with these tensors in the places of the examples."""
        replacements = dict(zip(map(id, self._given.values()), tensors, strict=True))
        arguments = pytree.tree_map_only(torch.Tensor, lambda old: replacements[id(old)], self._arguments)
        return self._signature.bind(**arguments)


def _shape(name: str, example: torch.Tensor, wanted: Sequence[SizeLike] | None) -> Shape:
    found = tuple(example.shape)
    if wanted is None:
        return (BATCH, *found[1:]) if found else ()
    shape = as_shape(wanted)
    if len(shape) != len(found) or any(
        not size.text.isidentifier() if isinstance(size, Size) else size != value
        for size, value in zip(shape, found, strict=True)
    ):
        raise InputError(
            f"shapes gives {name!r} the shape {shape}, but its example is {found}: "
            "each axis needs a name, or the example's size"
        )
    return shape
