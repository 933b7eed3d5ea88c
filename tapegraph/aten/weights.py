"""Puts a module's parameters, buffers and constants on a tape."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from tapegraph.aten.dtypes import array_of
from tapegraph.files.weights import ALIASES, IN_CHECKPOINTS
from tapegraph.importing.problems import Problems
from tapegraph.importing.values import as_id
from tapegraph.opcodes.errors import FormatError, TapeError
from tapegraph.opcodes.tape_data import Kind
from tapegraph.tape import Tape
from tapegraph.tensor import Tensor


class Weights:
    """All of the ``state_dict`` goes on the tape, used or not, so that it loads back strictly."""

    def __init__(self, tape: Tape, module: torch.nn.Module, problems: Problems) -> None:
        self._tape = tape
        self._by_name: dict[str, Tensor] = {}
        saved = module.state_dict(keep_vars=True)
        own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
        tied: dict[Hashable, list[str]] = {}
        for name, value in (saved | own).items():
            if not isinstance(value, torch.Tensor) or value.is_meta or value.layout is not torch.strided:
                problems.add("its state_dict has an entry that is no dense tensor with values", name)
            elif torch.nn.parameter.is_lazy(value):
                problems.add("a lazy layer has no weights yet: call the module once", name)
            else:
                tied.setdefault(_identity(value), []).append(name)
        for names in tied.values():
            tensor_id, *aliases = [name for name in names if name in saved] or names[:1]
            metadata: dict[str, Any] = {ALIASES: aliases} if aliases else {}
            if tensor_id not in saved:
                metadata[IN_CHECKPOINTS] = False
            value = own.get(names[-1], saved.get(names[-1]))
            try:
                self._by_name |= dict.fromkeys(names, self._persist(tensor_id, value, _kind(value), metadata))
            except TapeError as error:
                problems.add(str(error), tensor_id)

    def named(self, name: str) -> Tensor:
        return self._by_name[name]

    def constant(self, name: str, value: torch.Tensor) -> Tensor:
        """A tensor that is neither parameter nor buffer. Both modes share it if they agree on its value."""
        if value.requires_grad:
            raise FormatError("a tensor that requires a gradient is no parameter of the module")
        data, array, tensor_id = self._tape._builder.data, array_of(value), as_id(name)
        while tensor_id in data.tensors:
            held = data.values[tensor_id]
            if tensor_id not in self._by_name and held.dtype == array.dtype and np.array_equal(held, array):
                return self._tape.tensor(tensor_id)
            tensor_id += "_"
        return self._persist(tensor_id, value, Kind.STATE, {IN_CHECKPOINTS: False})

    def _persist(self, tensor_id: str, value: torch.Tensor, kind: Kind, metadata: dict[str, Any]) -> Tensor:
        builder = self._tape._builder
        builder.check_new_id(tensor_id, persistent=True)
        return Tensor(builder, builder.persist(tensor_id, array_of(value), kind, metadata))


def _identity(tensor: torch.Tensor) -> Hashable:
    """Weights are also tied by giving two parameters the same ``data``."""
    place = tensor.data_ptr() if tensor.numel() else id(tensor)
    return place, tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _kind(tensor: torch.Tensor) -> Kind:
    if not (isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()):
        return Kind.STATE
    return Kind.PARAMETER if tensor.requires_grad else Kind.FROZEN
