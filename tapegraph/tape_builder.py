"""A tape while it is being built: its data, its numbering, and the recording in progress."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from tapegraph.opcodes.buffer import MAX_STRING_BYTES
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX, Declaration, Kind, TapeData

if TYPE_CHECKING:
    from tapegraph.recorder import Recorder

GENERATED_PREFIX = "t_gpu_"
_GENERATED_ID = re.compile(GENERATED_PREFIX + "([0-9]{1,18})")


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise TapeError(f"{what} must be a printable string that is not empty, not {name!r}")
    if len((name + GRADIENT_SUFFIX).encode()) > MAX_STRING_BYTES:
        raise TapeError(f"{what} {name[:40]!r}... is too long for the wire's {MAX_STRING_BYTES} bytes")


class TapeBuilder:
    def __init__(self, data: TapeData) -> None:
        self.data = data
        self.recorder: Recorder | None = None
        self.scopes: list[str] = []
        ids = [*data.tensors, *(name for program in data.programs.values() for name in program.tensors)]
        self.next_number = 1 + max((int(match[1]) for match in map(_GENERATED_ID.match, ids) if match), default=-1)

    def fresh_number(self) -> int:
        self.next_number += 1
        return self.next_number - 1

    def recording(self, what: str = "this operation") -> Recorder:
        if self.recorder is None:
            raise TapeError(f"{what} needs a program to go into: put it inside `with tape.record(name):`")
        return self.recorder

    def check_new_id(self, tensor_id: str, persistent: bool) -> None:
        check_name(tensor_id, "a tensor's id")
        if _GENERATED_ID.fullmatch(tensor_id) or tensor_id.endswith(GRADIENT_SUFFIX):
            raise TapeError(
                f"the id {tensor_id!r} is reserved: {GENERATED_PREFIX}N names results, "
                f"and X{GRADIENT_SUFFIX} names gradients"
            )
        if tensor_id in self.data.tensors:
            raise TapeError(f"the id {tensor_id!r} is taken by a tensor of kind {self.data.tensors[tensor_id].kind}")
        programs = {name: program.tensors for name, program in self.data.programs.items()} if persistent else {}
        if self.recorder is not None:
            programs[self.recorder.name] = self.recorder.tensors
        for name, tensors in programs.items():
            if tensor_id in tensors:
                raise TapeError(f"the id {tensor_id!r} is taken by an input of program {name!r}")

    def persist(self, tensor_id: str, value: Array, kind: Kind, metadata: dict[str, Any] | None = None) -> Ref:
        """Add a persistent tensor that holds a copy of the value."""
        declaration = Declaration(tensor_id, value.shape, value.dtype, kind, metadata=metadata or {})
        self.data.values[tensor_id] = np.array(value, order="C")
        self.data.tensors[tensor_id] = declaration
        return declaration.ref
