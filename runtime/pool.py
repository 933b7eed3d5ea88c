"""The persistent tensors of a session, on its device, keyed by id."""

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import TapeData
from tapegraph.runtime.arrays import convert
from tapegraph.runtime.protocols import Block


class TensorPool:
    """A tensor's address never changes, so plans can hold on to it."""

    def __init__(self, data: TapeData) -> None:
        self._data = data
        self.blocks: dict[str, Block] = {}
        # Counts each tensor's changes, so that its packed copies can be known to be stale.
        self.versions: dict[str, int] = {}

    def add(self, tensor_id: str, block: Block, value: Array) -> None:
        self.blocks[tensor_id], self.versions[tensor_id] = block, 0
        self.write(tensor_id, value)

    def read(self, tensor_id: str) -> Array:
        ref = self._data.persistent(tensor_id).ref
        value = np.empty(ref.sizes, ref.dtype)
        self.blocks[tensor_id].read(value)
        return value

    def write(self, tensor_id: str, value: object) -> None:
        ref = self._data.persistent(tensor_id).ref
        array = convert(value, ref.dtype, f"the value for {tensor_id!r}")
        if array.shape != ref.shape:
            raise InputError(f"the value for {tensor_id!r} needs the shape {ref.shape}, not {array.shape}")
        self.versions[tensor_id] += 1
        self.blocks[tensor_id].write(np.ascontiguousarray(array))

    def free(self) -> None:
        while self.blocks:
            self.blocks.popitem()[1].free()
