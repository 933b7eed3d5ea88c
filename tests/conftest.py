import gc
import math

import pytest

import tapegraph as tg
from tapegraph.reports import measure, roofline
from tapegraph.runtime import plan, plan_cache
from tapegraph.runtime.checker import check_graph
from tapegraph.runtime.cuda.specs import TENSOR_CORE_CAPABILITY
from tapegraph.runtime.devices import cuda_problem
from tests import emulated


def pytest_collection_finish():
    """The collected tests last to the end, and the garbage collector would walk them again and again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _every_pass_is_checked():
    """In every plan that any test makes."""

    def checked(name, rewrite):
        def run(graph):
            rewrite(graph)
            try:
                check_graph(graph)
            except AssertionError as error:
                raise AssertionError(f"after {name}: {error}") from None

        return name, run

    passes = plan.passes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "passes", lambda target: [checked(*each) for each in passes(target)])
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_plan_is_cached():
    """A cached plan would skip the checker, and outlive the constants that a test has patched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_cache, "FOLDER", "unused")
        patch.setattr(plan_cache, "SLOW_SECONDS", math.inf)
        yield


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request):
    """Every device by its public name."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


@pytest.fixture
def cuda(request):
    """The real GPU if there is one, else the emulated one."""
    if cuda_problem() is not None:
        request.getfixturevalue("stand_in")
    return "cuda"


@pytest.fixture
def tensor_cores(cuda):
    """For tests that demand rounding to TF32 or bfloat16. An older GPU rightly computes in float32."""
    from tapegraph.runtime.cuda.driver.api import usable_gpu

    if usable_gpu(0).capability < TENSOR_CORE_CAPABILITY:
        pytest.skip("this GPU has neither TF32 nor bfloat16")


@pytest.fixture
def stand_in(_stand_in_has_passed):
    """The stand-in driver, with one GPU for as long as the test runs."""
    with emulated.plugged_in() as driver:
        yield driver


@pytest.fixture(scope="session")
def _stand_in_has_passed():
    """The self-test runs now, or its calls would count towards whichever test first opens a session."""
    if emulated.obstacle():
        pytest.skip(emulated.obstacle())
    with emulated.plugged_in():
        tg.Session(tg.Tape(), "cuda").close()


@pytest.fixture
def quick_measurements(monkeypatch):
    monkeypatch.setattr(roofline, "_CPU_SIZES", (64, 1 << 16))
    monkeypatch.setattr(roofline, "_GPU_SIZES", (16, 1 << 10))
    monkeypatch.setattr(roofline, "_SECONDS", 0)
    monkeypatch.setattr(measure, "_SECONDS", 0)


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed, so nothing is compared with it")
