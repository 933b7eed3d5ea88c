"""Inputs that another library already has on the GPU, described by ``__cuda_array_interface__``."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tapegraph.opcodes.dtypes import DTYPES, Array, DType
from tapegraph.opcodes.errors import DeviceError, InputError
from tapegraph.opcodes.primitives.formula import storing
from tapegraph.opcodes.primitives.view import Buffer, View, dense_strides
from tapegraph.runtime.arena import ALIGNMENT
from tapegraph.runtime.arrays import convert
from tapegraph.runtime.cuda.driver.api import call
from tapegraph.runtime.cuda.driver.context import Context
from tapegraph.runtime.cuda.driver.stream import Stream
from tapegraph.runtime.cuda.planning.steps import map_launches

# CU_STREAM_LEGACY. PyTorch names no stream, and this is where its work is unless the user chose another.
_DEFAULT_STREAM = 1


@dataclass(frozen=True)
class ExternalArray:
    """Strides count bytes. ``owner`` keeps the memory alive, and ``producer`` is the stream that may still write it."""

    owner: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    producer: int

    def extent(self) -> tuple[int, int]:
        """Its lowest address, and the first beyond it."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.address + below, self.address + above + self.dtype.itemsize

    def copy_to(self, target: View, address: int, stream: Stream, ready: Any) -> None:
        """Queue a copy into the buffer at ``address``. ``ready`` is an event to wait for the producer with."""
        call(cu.cuEventRecord, ready, self.producer)
        call(cu.cuStreamWaitEvent, stream.handle, ready, 0)
        size = self.dtype.itemsize
        axes = zip(self.shape, self.strides, target.strides, strict=True)
        if self.dtype == target.dtype and all(count == 1 or own == size * wanted for count, own, wanted in axes):
            call(cu.cuMemcpyDtoDAsync, address, self.address, target.buffer.nbytes, stream.handle)
            return
        low, high = self.extent()
        base = low - low % ALIGNMENT  # Kernels take every buffer to be aligned.
        source = View(Buffer(self.dtype, (high - base) // size), (self.address - base) // size, (), ())
        source = source.restride(self.shape, [stride // size for stride in self.strides])
        for copy in map_launches(storing(target, source.to(target.dtype)), ()):
            stream.bind(copy, {source.buffer: base, target.buffer: address}.__getitem__)()

    def to_host(self) -> Array:
        low, high = self.extent()
        content = np.empty(high - low, np.uint8)
        call(cu.cuMemcpyDtoHAsync, content.ctypes.data, low, content.nbytes, self.producer)
        call(cu.cuStreamSynchronize, self.producer)
        return np.ndarray(self.shape, self.dtype, content, self.address - low, self.strides)


def adopt(context: Context, value: object, dtype: DType, what: str) -> Array | ExternalArray:
    """An array stays on the GPU unless its conversion could change a value, which only the host can report."""
    array = None if isinstance(value, np.ndarray) else _described(value, what)
    if array is None:
        return convert(value, dtype, what)
    if not math.prod(array.shape):
        return np.empty(array.shape, dtype)
    with context:
        _check_memory(array, context.gpu.ordinal, what)
        aligned = all(step % array.dtype.itemsize == 0 for step in (array.address, *array.strides))
        exact = array.dtype == dtype or (np.can_cast(array.dtype, dtype) and array.dtype.itemsize < dtype.itemsize)
        return array if aligned and exact and array.dtype in DTYPES else convert(array.to_host(), dtype, what)


def _described(value: object, what: str) -> ExternalArray | None:
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
        if interface is None:
            return None
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        strides = tuple(map(int, interface.get("strides") or (dtype.itemsize * step for step in dense_strides(shape))))
        if interface.get("mask") is not None:
            raise ValueError("it has a mask")
        if len(strides) != len(shape) or min(shape, default=0) < 0 or dtype.kind not in "biuf":
            raise ValueError(f"it has the type {dtype}, the shape {shape} and the strides {strides}")
        producer = int(interface.get("stream") or _DEFAULT_STREAM)
        return ExternalArray(value, int(interface["data"][0]), shape, strides, dtype, producer)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not a usable GPU array: {error}") from None


def _check_memory(array: ExternalArray, ordinal: int, what: str) -> None:
    """A kernel that read a stray address would take the whole process's context down."""
    low, high = array.extent()
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    try:
        found = {int(call(cu.cuPointerGetAttribute, attribute, address)) for address in (low, high - 1)}
    except (DeviceError, OverflowError):
        raise InputError(f"{what} claims the addresses {low:#x} to {high:#x}, which are not GPU memory") from None
    if others := found - {ordinal}:
        raise InputError(f"{what} is on cuda:{others.pop()}, but the session is on cuda:{ordinal}: move it there")
