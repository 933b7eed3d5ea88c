"""Small helpers that many tests share."""

import zlib

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cpu.machine import host_machine
from tapegraph.runtime.verifier import decoded
from tapegraph.tape import data_of

# In root mean squares of the cells that are not zero.
OUTLIER = 4

needs_bfloat16 = pytest.mark.skipif("avx512_bf16" not in host_machine().features, reason="needs AVX-512 BF16")


def _finite_cells(actual, expected):
    """The size of each cell's error, and of its expected value. NaN and infinities must match exactly."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    finite = np.isfinite(actual) & np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    return np.abs(actual[finite] - expected[finite]), np.abs(expected[finite])


def norm_error(actual, expected):
    """The L2 error relative to the expected values' norm. Under it, one cell of N may err by √N tolerances."""
    error, norm = map(np.linalg.norm, _finite_cells(actual, expected))
    return error / norm if norm else error


def relative_error(actual, expected):
    """The larger of ``norm_error`` and the worst cell's relative error."""
    errors, sizes = _finite_cells(actual, expected)
    if not sizes.any():
        return np.linalg.norm(errors)
    # A sum's rounding error follows its terms, not its result. So a small cell is measured against a large
    # ordinary one: the largest, unless that is an outlier.
    floor = min(sizes.max(), OUTLIER * np.linalg.norm(sizes) / np.sqrt(np.count_nonzero(sizes)))
    return max(norm_error(actual, expected), np.max(errors / np.maximum(sizes, floor)))


def to_bfloat16(values):
    """The nearest numbers with eight significant bits, ties to even, as float64."""
    mantissa, exponent = np.frexp(np.asarray(values, np.float32).astype(np.float64))
    return np.ldexp(np.rint(mantissa * 256), exponent - 8)


def instructions(tape, program):
    data = data_of(tape)
    return decoded(data, data.programs[program]).instructions


def evaluate(function, *arrays, device="reference"):
    """Run ``function`` on tensors of these values. Returns its result, and each float input's gradient of its sum."""
    arrays = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
    tape = tg.Tape()
    with tape.record("main"):
        inputs = [tape.input(name, array.shape, array.dtype, array.dtype.kind == "f") for name, array in arrays.items()]
        result = function(*inputs)
        tape.output("result", result)
        if result.requires_grad:
            result.backward()
        for tensor in inputs:
            if tensor.grad is not None:
                tape.output(tensor.id, tensor.grad)
    with tg.Session(tape, device) as session:
        returned = session.run("main", arrays)
    return returned["result"], [returned.get(name) for name in arrays]


def sealed(header, chunks=()):
    """A file of any header, under valid checksums."""
    checksum = zlib.crc32(header)
    raw = b"\xa9tapegraph" + b"".join(b"\xce" + each.to_bytes(4) for each in (1, len(header), checksum)) + header
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
        raw += b"\xc6" + len(chunk).to_bytes(4) + chunk + b"\xce" + checksum.to_bytes(4)
    return raw
