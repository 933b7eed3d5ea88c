"""What other sessions and threads may do while a graph is being captured."""

import pytest

import tapegraph as tg
from tapegraph.runtime.cuda.planning import products
from tapegraph.session import executor_of
from tests.emulated.state import OUT_OF_MEMORY
from tests.runtime.cuda.harness import classifier, examples

pytestmark = pytest.mark.filterwarnings("error:cuBLAS")
BATCHES = [examples(4, seed) for seed in range(3)]


@pytest.fixture(autouse=True)
def _products_go_to_cublas(stand_in, monkeypatch):
    monkeypatch.setattr(products, "LIBRARY_WORK", 1)


@pytest.fixture
def expected():
    with tg.Session(classifier(), "cuda") as session:
        return queued_losses(session, BATCHES)


@pytest.fixture
def during_captures(stand_in, monkeypatch):
    """Has an action happen after the stand-in's next few calls of a function."""

    def arrange(action, times, function="cuStreamBeginCapture"):
        left, invoke = [action] * times, stand_in.invoke

        def invoke_and_act(method, arguments):
            status = invoke(method, arguments)
            if method.__name__ == function and left:
                left.pop()()
            return status

        monkeypatch.setattr(stand_in, "invoke", invoke_and_act)
        return left

    return arrange


def queued_losses(session, batches):
    """Two runs in flight need a second graph, which is captured when the second begins."""
    return [float(results["loss"]) for results in executor_of(session).run_each("train", batches)]


def test_closing_a_session_does_not_invalidate_another_s_capture(stand_in, expected, during_captures):
    with tg.Session(classifier(), "cuda") as session, tg.Session(classifier(), "cuda") as other:
        first = queued_losses(session, BATCHES[:1])
        queued_losses(other, BATCHES[:1])
        left = during_captures(other.close, 1)
        stand_in.calls.clear()
        assert first + queued_losses(session, BATCHES[1:]) == expected
    assert (left, stand_in.calls["cuStreamBeginCapture"]) == ([], 1)


def test_sessions_pass_their_cublas_handles_on(stand_in, expected):
    before = set(stand_in.objects)
    with tg.Session(classifier(), "cuda") as session:
        assert queued_losses(session, BATCHES) == expected
    assert set(stand_in.objects) == before


@pytest.mark.parametrize("function", ["cuStreamBeginCapture", "cuLaunchKernel"])
def test_a_capture_that_a_synchronisation_invalidates_is_repeated(stand_in, expected, during_captures, function):
    with tg.Session(classifier(), "cuda") as session:
        first = queued_losses(session, BATCHES[:1])
        left = during_captures(stand_in.synchronize_device, 3, function)
        assert first + queued_losses(session, BATCHES[1:]) == expected
    assert left == []


def test_the_weights_outlive_captures_that_never_succeed(stand_in, expected, during_captures, monkeypatch):
    monkeypatch.setattr("tapegraph.runtime.cuda.driver.stream.CAPTURE_RETRY_SECONDS", (0, 0))
    with tg.Session(classifier(), "cuda") as session:
        first = queued_losses(session, BATCHES[:1])
        during_captures(stand_in.synchronize_device, 3)
        with pytest.raises(tg.DeviceError, match=r"another thread keeps synchronising.*nothing was changed"):
            queued_losses(session, BATCHES[1:])
        assert session.read("step") == 2
        assert first + queued_losses(session, BATCHES[2:]) == expected[::2]


@pytest.mark.parametrize("function", ["cuMemHostAlloc", "cuGraphInstantiateWithFlags"])
def test_the_weights_outlive_a_lack_of_memory_for_a_second_graph(stand_in, expected, monkeypatch, function):
    with tg.Session(classifier(), "cuda") as session:
        queued_losses(session, BATCHES[:1])
        monkeypatch.setitem(stand_in.failing, function, OUT_OF_MEMORY)
        with pytest.raises(tg.DeviceError, match="out of memory"):
            queued_losses(session, BATCHES[1:])
        assert session.run("train", BATCHES[2])["loss"] == expected[2]
