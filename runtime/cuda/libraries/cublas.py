"""Large matrix products through cuBLAS, if it is installed and gives what our own kernel gives."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import partial

import numpy as np
from cuda import pathfinder

from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, DType
from tapegraph.runtime.cuda.driver.stream import Stream, Work
from tapegraph.runtime.cuda.libraries.library import Library, LibraryError
from tapegraph.runtime.cuda.planning.arguments import Locate
from tapegraph.runtime.cuda.planning.products import sample_product
from tapegraph.runtime.cuda.planning.steps import LibraryProduct, Matrix
from tapegraph.runtime.cuda.specs import Rounding
from tapegraph.runtime.plan_memory import PlanMemory

# The workspace that NVIDIA recommends for its largest GPUs. Without one, cuBLAS would allocate inside the graph.
WORKSPACE_BYTES = 32 << 20

# cudaDataType_t, cublasComputeType_t, and the type of alpha and beta.
_TYPES = {FLOAT32: (0, 68, c_float), FLOAT64: (1, 70, c_double)}
# CUBLAS_COMPUTE_32F_FAST_TF32 and _16BF. They allow float32 operands to be rounded, the latter to bfloat16 or TF32.
_FAST_COMPUTE = {Rounding.TF32: 77, Rounding.BFLOAT16: 75}
_GEMM_DEFAULT = -1
_MATRIX = [c_void_p, c_int, c_int, c_longlong]  # Address, type, leading dimension, batch stride.
_PROTOTYPES = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, *[c_int] * 3],
}


class Cublas(Library[LibraryProduct]):
    name = LibraryProduct.library

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._library: ctypes.CDLL | None = None
        self._checked: set[tuple[DType, bool, bool, Rounding]] = set()

    def _bind(self, steps: Sequence[LibraryProduct], memory: PlanMemory, resources: ExitStack) -> list[Work | None]:
        """Each kind of call is tried on a small product first."""
        if self._library is None:
            try:
                self._open()
            except pathfinder.DynamicLibNotFoundError:
                self._usable = False
                return [None] * len(steps)
        for step in steps:
            kind = step.a.view.dtype, step.a.transposed, step.b.transposed, step.rounding
            if kind not in self._checked:
                self._check(sample_product(*kind))
                self._checked.add(kind)
        return [self._work(step, memory.address) for step in steps]

    def _work(self, step: LibraryProduct, locate: Locate) -> Work:
        dtype = step.a.view.dtype
        element, compute, scalar = _TYPES[dtype]
        if step.rounding and dtype == FLOAT32 and self._stream.context.can_round:
            compute = _FAST_COMPUTE[step.rounding]

        def operand(matrix: Matrix) -> tuple[int, ...]:
            address = locate(matrix.view.buffer) + matrix.view.offset * dtype.itemsize
            return address, element, matrix.leading, matrix.batch_stride

        # cuBLAS is column-major, so it is asked for the transposed product, with b first.
        return partial(
            self._call,
            "cublasGemmStridedBatchedEx",
            *(self._handle, step.b.transposed, step.a.transposed, step.columns, step.rows, step.depth),
            *(byref(scalar(1)), *operand(step.b), *operand(step.a), byref(scalar(0)), *operand(step.c)),
            *(step.batch, compute, _GEMM_DEFAULT),
        )

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise LibraryError(self.name, f"{name} gave status {status}")

    def _open(self) -> None:
        self._library = library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        for name, argument_types in _PROTOTYPES.items():
            getattr(library, name).argtypes = argument_types
        workspace = self._stream.allocate(WORKSPACE_BYTES)
        self._resources.callback(workspace.free)
        self._take_handle(partial(self._call, "cublasCreate_v2"))
        # In this order: setting the stream forgets the workspace.
        self._call("cublasSetStream_v2", self._handle, int(self._stream.handle))
        self._call("cublasSetWorkspace_v2", self._handle, workspace.address, WORKSPACE_BYTES)

    def _check(self, sample: LibraryProduct) -> None:
        """Compare with our kernel, bit for bit. Small whole numbers multiply and add exactly, even if rounded."""
        with ExitStack() as scratch:
            blocks = {}
            for buffer in dict.fromkeys([*sample.reads, *sample.writes]):
                blocks[buffer] = self._stream.allocate(buffer.nbytes)
                scratch.callback(blocks[buffer].free)
                blocks[buffer].write(
                    np.random.default_rng(buffer.count).integers(-8, 9, buffer.count).astype(buffer.dtype)
                )
            locate = {buffer: block.address for buffer, block in blocks.items()}.__getitem__
            self._compare(sample, self._work(sample, locate), blocks)
