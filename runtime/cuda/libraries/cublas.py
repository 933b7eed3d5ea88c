"""Large matrix products through cuBLAS, if it is installed and gives what our own kernel gives."""

import ctypes
import warnings
from contextlib import ExitStack
from ctypes import byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import partial

import numpy as np
from cuda import pathfinder

from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, DType
from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.cuda.driver.stream import Stream, Work
from tapegraph.runtime.cuda.planning.arguments import Locate
from tapegraph.runtime.cuda.planning.products import sample_product
from tapegraph.runtime.cuda.planning.steps import LibraryProduct, Matrix

# The workspace that NVIDIA recommends for its largest GPUs. Without one, cuBLAS would allocate inside the graph.
WORKSPACE_BYTES = 32 << 20

# cudaDataType_t, cublasComputeType_t, and the type of alpha and beta.
_TYPES = {FLOAT32: (0, 68, c_float), FLOAT64: (1, 70, c_double)}
_COMPUTE_32F_FAST_TF32 = 77
_GEMM_DEFAULT = -1
_MATRIX = [c_void_p, c_int, c_int, c_longlong]  # Address, type, leading dimension, batch stride.
_PROTOTYPES = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, *[c_int] * 3],
}


class CublasError(DeviceError):
    pass


class Cublas:
    """One session's use of the library, which is loaded when a plan first asks for it."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._handle, self._resources = stream, c_void_p(), ExitStack()
        self._library: ctypes.CDLL | None = None
        self._usable = True
        self._checked: set[tuple[DType, bool, bool, bool]] = set()

    def accepts(self, step: LibraryProduct) -> bool:
        """Whether cuBLAS will run this step. Each kind of call is tried on a small product first."""
        kind = step.a.view.dtype, step.a.transposed, step.b.transposed, step.allow_tf32
        if self._usable and kind not in self._checked:
            try:
                if self._library is None:
                    self._open()
                self._check(sample_product(*kind))
                self._checked.add(kind)
            except pathfinder.DynamicLibNotFoundError:
                self._usable = False
            except (DeviceError, OSError, RuntimeError, AttributeError) as error:
                self.drop(error)
        return self._usable

    def drop(self, reason: Exception) -> None:
        self._usable = False
        warnings.warn(f"cuBLAS failed, so tapegraph's own kernels take its place: {reason}", stacklevel=2)

    def bind(self, step: LibraryProduct, locate: Locate) -> Work:
        dtype = step.a.view.dtype
        element, compute, scalar = _TYPES[dtype]

        def operand(matrix: Matrix) -> tuple[int, ...]:
            address = locate(matrix.view.buffer) + matrix.view.offset * dtype.itemsize
            return address, element, matrix.leading, matrix.batch_stride

        # cuBLAS is column-major, so it is asked for the transposed product, with b first.
        return partial(
            self._call,
            "cublasGemmStridedBatchedEx",
            *(self._handle, step.b.transposed, step.a.transposed, step.columns, step.rows, step.depth),
            *(byref(scalar(1)), *operand(step.b), *operand(step.a), byref(scalar(0)), *operand(step.c)),
            *(step.batch, _COMPUTE_32F_FAST_TF32 if step.allow_tf32 and dtype == FLOAT32 else compute, _GEMM_DEFAULT),
        )

    def close(self) -> None:
        self._resources.close()

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise CublasError(f"{name} gave status {status}")

    def _open(self) -> None:
        self._library = library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        for name, argument_types in _PROTOTYPES.items():
            getattr(library, name).argtypes = argument_types
        workspace = self._stream.allocate(WORKSPACE_BYTES)
        self._resources.callback(workspace.free)
        idle = self._stream.context.idle_handles["cublas"]
        try:
            self._handle.value = idle.pop()
        except IndexError:
            self._call("cublasCreate_v2", byref(self._handle))
        self._resources.callback(self._stream.release, idle.append, self._handle.value)
        # In this order: setting the stream forgets the workspace.
        self._call("cublasSetStream_v2", self._handle, int(self._stream.handle))
        self._call("cublasSetWorkspace_v2", self._handle, workspace.address, WORKSPACE_BYTES)

    def _check(self, sample: LibraryProduct) -> None:
        """Compare with our kernel, bit for bit. Small whole numbers multiply and add exactly, even in TF32."""
        stream, output = self._stream, sample.c.view.buffer
        with ExitStack() as scratch:
            blocks = {}
            for buffer in dict.fromkeys([*sample.reads, *sample.writes]):
                blocks[buffer] = stream.allocate(buffer.nbytes)
                scratch.callback(blocks[buffer].free)
                blocks[buffer].write(
                    np.random.default_rng(buffer.count).integers(-8, 9, buffer.count).astype(buffer.dtype)
                )
            locate = {buffer: block.address for buffer, block in blocks.items()}.__getitem__
            theirs, ours = np.empty((2, output.count), output.dtype)
            stream.run_once([self.bind(sample, locate)])
            blocks[output].read(theirs)
            stream.run_once([stream.bind(launch, locate) for launch in sample.fallback])
            blocks[output].read(ours)
        if not np.array_equal(theirs, ours):
            raise CublasError(f"its product differs from ours in {np.sum(theirs != ours)} of {ours.size} cells")
