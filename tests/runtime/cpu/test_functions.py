"""The float32 polynomials, over the whole range of the type, against the C library in float64."""

import math

import numpy as np
import pytest

from tapegraph.opcodes.primitives.expr import apply
from tapegraph.opcodes.primitives.formula import flatten
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.runtime.cpu.machine import host_machine
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.cpu.table import Table
from tapegraph.runtime.cpu.thread_pool import ThreadPool

EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
}


def on_the_cpu(operation, x):
    source, target, y = allocate(x.shape, x.dtype), allocate(x.shape, x.dtype), np.empty_like(x)
    schedule = Schedule(host_machine(), 1, set())
    add_map(schedule, flatten([apply(operation, source)], x.shape, [target]))
    table = Table(schedule.steps, lambda buffer: (x if buffer is source.buffer else y).ctypes.data, schedule.machine)
    ThreadPool(1, schedule.machine).run(table.address, table.steps, parallel=False)
    return y


@pytest.mark.parametrize("operation", EXACT)
def test_within_four_units_in_the_last_place(operation):
    every_exponent = np.arange(0, 2**32, 9973, dtype=np.uint32).view(np.float32)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, -104]
    x = np.concatenate([every_exponent, np.linspace(-12, 12, 200_001), special], dtype=np.float32)
    with np.errstate(all="ignore"):
        exact = EXACT[operation](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    actual, finite = on_the_cpu(operation, x), np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert np.max(np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= 4
