"""The jobs that check results."""

import io
import os
import warnings
from contextlib import closing, redirect_stdout
from functools import partial

import tapegraph as tg
from benchmarks.on_gpu.host import CHECKOUT
from tapegraph.runtime.devices import choose_target, cuda_devices, cuda_problem
from tapegraph.self_test.comparison import run_trials
from tapegraph.self_test.trials import TRIALS
from tapegraph.self_test.versions import versions

# Conformance cases are too small to reach the large tiles, tensor cores, two-pass sums or a library. These tests do.
KERNEL_TESTS = ["test_products.py", "test_reductions.py", "test_formulas.py", "test_cublas.py", "test_cudnn.py"]
KERNEL_TESTS += ["test_launches.py", "test_pairs.py", "test_scatters.py", "test_depthwise.py", "test_rows.py"]
KERNEL_TESTS += ["test_bfloat16.py", "test_attention.py"]
# Nor do they queue runs or use threads.
KERNEL_TESTS += ["test_pipelining.py", "test_sessions.py"]
TINY_KERNEL_TESTS = ["test_products.py::test_a_contraction_over_scattered_axes"]


def self_test(tiny):
    """What ``tapegraph devices --check`` does for cuda:0."""
    yield {"versions": versions() | {"CUDA_HOME": os.environ.get("CUDA_HOME")}}
    _require_gpu()
    yield {"summary": cuda_devices()[0]}
    working, faults = {}, {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(cuBLAS|cuDNN) failed")  # Or our own kernels would take its place, and pass.
        for trial, kernels, fault in run_trials(TRIALS[:2] if tiny else TRIALS, choose_target("cuda")):
            if fault is None:
                working[trial] = ", ".join(kernels)
            else:
                faults[trial] = f"{', '.join(kernels)}: {fault}"
            yield {"working": working, "faults": faults}
    if choose_target("cuda").allow_cudnn:
        yield {"cudnn_device": _cudnn_device()}
    if faults:
        first = next(iter(faults))
        raise AssertionError(f"{len(faults)} of the trials failed, the first being {first!r} in {faults[first]!r}")


def kernel_jobs(tiny):
    return {name: partial(_run_tests, name) for name in (TINY_KERNEL_TESTS if tiny else KERNEL_TESTS)}


def conformance_jobs(tiny):
    from tests.conformance.test_conformance import CASES, TOLERANCE, test_back_end_matches_the_formula

    check, cases = partial(test_back_end_matches_the_formula, "cuda"), CASES[:2] if tiny else CASES
    return {f"{case.name}, {dtype}": partial(check, case, dtype) for dtype in TOLERANCE for case in cases}


def _cudnn_device():
    """With this, tests/runtime/cuda/deviceless.py can build plans for the same GPU on a machine without one."""
    from tapegraph.runtime.cuda.driver.context import context_of
    from tapegraph.runtime.cuda.driver.stream import Stream
    from tapegraph.runtime.cuda.libraries.cudnn import Cudnn

    try:
        with closing(Stream(context_of(0))) as stream, closing(Cudnn(stream)) as cudnn, stream.context:
            return cudnn.describe_device()
    except (tg.DeviceError, OSError, RuntimeError) as error:  # The trials judge the library. This is only a record.
        return f"{type(error).__name__}: {error}"


def _require_gpu():
    if problem := cuda_problem():
        raise tg.DeviceError(problem)


def _run_tests(name):
    import pytest

    _require_gpu()  # Without one, the tests would pass on the emulator.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The host's plugins may be many, and slow to import.
    path = CHECKOUT / "tests" / "runtime" / "cuda" / name
    with redirect_stdout(io.StringIO()) as output:
        status = pytest.main([str(path), "-q", "--tb=line", "-rfE", "-p", "no:cacheprovider"])
    if status:
        raise AssertionError(output.getvalue())
    return {"summary": output.getvalue().splitlines()[-1]}
