"""Puts a module's tensors on a tape."""

from typing import Any

from tapegraph.files.weights import ALIASES, IN_CHECKPOINTS
from tapegraph.nn.module import Module
from tapegraph.nn.parameter import Buffer, ModuleTensor
from tapegraph.opcodes.errors import TapeError
from tapegraph.tape_builder import TapeBuilder


def register(builder: TapeBuilder, module: Module, prefix: str) -> None:
    """All of them or none. Tensors that the tape already has, such as a backbone's, keep their ids."""
    if not isinstance(module, Module):
        raise TapeError(f"tape.add takes a tapegraph.nn.Module, not {type(module).__module__}.{type(module).__name__}")
    if not isinstance(prefix, str):
        raise TapeError(f"the prefix must be a string, not {prefix!r}")
    prefix = prefix.removesuffix(".")
    named = list(module._tensors(ModuleTensor, prefix))
    new: dict[ModuleTensor, list[str]] = {}
    for name, tensor in named:
        if tensor._live_builder() is None:
            builder.check_new_id(name, persistent=True)
            new.setdefault(tensor, []).append(name)
        elif tensor._registered_in is not builder:
            raise TapeError(f"{tensor.id!r} is on another tape: build the module again, or add a copy.deepcopy of it")
    if "_path" in vars(module) and named and not new and named[0][0] != named[0][1].id:
        raise TapeError(
            f"the module is on this tape already, with {named[0][1].id!r} for {named[0][0]!r}: "
            "for weights of its own, add a copy.deepcopy of it"
        )
    values = {tensor: tensor._first_value(builder.data.seed, names[0]) for tensor, names in new.items()}
    for name, each in module._walk(prefix):
        # A module that is shared, or was added before, keeps its first name.
        vars(each).setdefault("_path", tuple(filter(None, name.split("."))))
    for tensor, (tensor_id, *aliases) in new.items():
        metadata: dict[str, Any] = {ALIASES: aliases} if aliases else {}
        if isinstance(tensor, Buffer) and not tensor.persistent:
            metadata[IN_CHECKPOINTS] = False
        tensor._registered_in, tensor._ref = builder, builder.persist(tensor_id, values[tensor], tensor._kind, metadata)
