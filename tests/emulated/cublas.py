"""A stand-in for libcublas, which multiplies with NumPy on the stand-in driver's streams."""

# ruff: noqa: N802 - the methods have the C functions' names.

import ctypes
from ctypes import c_int, c_int64

import numpy as np

from tests.emulated.exports import RefusedError
from tests.emulated.state import require

NOT_INITIALIZED, INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 1, 7, 13, 15
# By cudaDataType_t: the element type, and the values of cublasComputeType_t that go with it.
_TYPES = {0: (np.float32, (68, 75, 77)), 1: (np.float64, (70,))}
# The significant bits to which CUBLAS_COMPUTE_32F_FAST_16BF and _TF32 may round operands. Here they always do.
_KEPT_BITS = {75: 8, 77: 11}


def _rounded(values, compute):
    if compute not in _KEPT_BITS:
        return values
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(mantissa, _KEPT_BITS[compute])), exponent - _KEPT_BITS[compute])


class Handle:
    stream = workspace = None


class Cublas:
    """A test may set ``error``, which is added to every result, or ``max_size``, beyond which calls fail."""

    def __init__(self, driver):
        self._driver, self.error, self.max_size, self.compute_types = driver, 0, 2**31, []

    def invoke(self, method, arguments):
        try:
            require(self._driver.contexts, NOT_INITIALIZED, "this thread has no context")
            method(*arguments)
        except RefusedError as error:
            self._driver.last_error = f"{method.__name__}: {error.args[1]}"
            return error.args[0]
        return 0

    def cublasCreate_v2(self, out):
        self._driver.create(out, Handle())

    def cublasDestroy_v2(self, handle):
        self._driver.synchronize_device()
        self._driver.destroy(handle, Handle)

    def cublasSetStream_v2(self, handle, stream):
        state = self._driver.find(handle, Handle)
        state.stream, state.workspace = self._driver.stream(stream), None

    def cublasSetWorkspace_v2(self, handle, address, nbytes):
        require(address % 256 == 0, INVALID_VALUE, "a misaligned workspace")
        self._driver.require_device(address, nbytes)
        self._driver.find(handle, Handle).workspace = address

    # fmt: off
    def cublasGemmStridedBatchedEx(
        self, handle, a_transposed: c_int, b_transposed: c_int, m: c_int, n: c_int, k: c_int,
        alpha, a, a_type: c_int, lda: c_int, a_stride: c_int64, b, b_type: c_int, ldb: c_int, b_stride: c_int64,
        beta, c, c_type: c_int, ldc: c_int, c_stride: c_int64, batch: c_int, compute: c_int, algorithm: c_int,
    ):
        # fmt: on
        state, (dtype, computes) = self._driver.find(handle, Handle), _TYPES[c_type]
        require(a_type == b_type == c_type and compute in computes, NOT_SUPPORTED, "these types")
        require(max(m, n, k) <= self.max_size, NOT_SUPPORTED, "the test asked for it")
        require(state.stream and state.workspace, NOT_SUPPORTED, "a graph needs its own stream and workspace")
        scalar = np.ctypeslib.as_ctypes_type(dtype)
        require((scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0), NOT_SUPPORTED, "scaling")

        def matrices(address, rows, columns, leading, stride, transposed=False):
            if transposed:
                return matrices(address, columns, rows, leading, stride).swapaxes(1, 2)
            require(leading >= max(1, rows), INVALID_VALUE, f"a leading dimension of {leading} for {rows} rows")
            size = ctypes.sizeof(scalar)
            nbytes = size * ((batch - 1) * stride + (columns - 1) * leading + rows)
            self._driver.require_device(address, nbytes)
            memory = (ctypes.c_char * nbytes).from_address(address)
            return np.ndarray((batch, rows, columns), dtype, memory, 0, (size * stride, size, size * leading))

        left, right = matrices(a, m, k, lda, a_stride, a_transposed), matrices(b, k, n, ldb, b_stride, b_transposed)
        result = matrices(c, m, n, ldc, c_stride)

        def multiply():
            self.compute_types.append(compute)
            with np.errstate(all="ignore"):
                result[...] = _rounded(left, compute) @ _rounded(right, compute) + self.error

        require(not state.stream.invalidated, EXECUTION_FAILED, "the capture is invalid")
        state.stream.put(multiply)
