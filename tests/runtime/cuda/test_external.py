"""Inputs with ``__cuda_array_interface__``."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

import tapegraph as tg
from tests.emulated.state import Gpu
from tests.runtime.cuda.harness import classifier, examples


@pytest.fixture
def on_gpu(stand_in):
    """Puts a view of an array on the GPU, by a copy that is still queued on the producer's stream."""
    from tapegraph.runtime.cuda.driver.context import context_of
    from tapegraph.runtime.cuda.driver.stream import Stream

    with ExitStack() as stack:

        def place(array, view=lambda array: array, ordinal=0, names_stream=True, **changes):
            stream, part = Stream(context_of(ordinal)), view(array)
            stack.callback(stream.close)
            block = stream.allocate(array.nbytes)
            stack.callback(block.free)
            producer = int(stream.handle) if names_stream else 1
            stand_in.contexts.append(ordinal + 1)
            stand_in.cuMemcpyHtoDAsync(block.address, array.ctypes.data, array.nbytes, producer)
            stand_in.contexts.pop()
            address = block.address + part.ctypes.data - array.ctypes.data
            interface = part.__array_interface__ | {"data": (address, False)} | changes
            return SimpleNamespace(__cuda_array_interface__=interface | ({"stream": producer} if names_stream else {}))

        yield place


def echo(value, shape, dtype):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tape.input("x", shape, dtype))
    with tg.Session(tape, "cuda") as session:
        return session.run("main", {"x": value})["y"]


VIEWS = {
    "whole": lambda array: array,
    "transposed": lambda array: array.T,
    "shifted": lambda array: array[1:, 1:5],
    "reversed": lambda array: array[::-1, ::-2],
    "broadcast": lambda array: np.broadcast_to(array[2], (3, 8)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(("given", "wanted"), [("float32", "float32"), ("int32", "int64"), ("bool", "float64")])
def test_any_layout_and_any_widening_stay_on_the_gpu(stand_in, on_gpu, view, given, wanted):
    array = (np.arange(40).reshape(5, 8) % 7).astype(given)
    value = on_gpu(array, view)
    stand_in.calls.clear()
    stand_in.launched.clear()
    np.testing.assert_array_equal(echo(value, view(array).shape, wanted), view(array).astype(wanted), strict=True)
    # Only the result crosses to the host.
    assert (stand_in.calls["cuMemcpyHtoDAsync"], stand_in.calls["cuMemcpyDtoHAsync"]) == (0, 0)
    assert stand_in.launched.count("tapegraph_copy") == 1


def test_an_array_that_names_no_stream_waits_for_the_default_one(on_gpu):
    assert list(echo(on_gpu(np.float32([1, 2]), names_stream=False), (2,), "float32")) == [1, 2]


def test_a_conversion_that_may_change_values_is_checked_on_the_host(on_gpu):
    assert list(echo(on_gpu(np.float16([1, 2, 3]), lambda array: array[::-2]), (2,), "int64")) == [3, 1]
    with pytest.raises(tg.InputError, match=r"holds 2\.5 at \[1\]"):
        echo(on_gpu(np.float32([1, 2.5])), (2,), "int64")


def test_host_and_gpu_inputs_mix_freely(on_gpu):
    with tg.Session(classifier(), "cuda") as session, tg.Session(classifier(), "cuda") as plain:
        for seed, moved in enumerate(["x", "y", "", "xy", "x"]):
            inputs = examples(4, seed)
            assert session.run("train", inputs | {name: on_gpu(inputs[name]) for name in moved}) == plain.run(
                "train", inputs
            )
        with pytest.raises(tg.InputError, match=r"holds 7 at \[1\]"):
            session.run("train", examples(2) | {"y": on_gpu(np.array([0, 7]))})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ordinal": 1}, "is on cuda:1, but the session is on cuda:0"),
        ({"data": (4096, False)}, "not GPU memory"),
        ({"strides": (2**40,)}, "not GPU memory"),
        ({"mask": object()}, "has a mask"),
        ({"typestr": "<c8"}, "complex64"),
        ({"shape": None}, "not a usable GPU array"),
        ({"shape": (1,)}, "needs the shape"),
    ],
)
def test_a_bad_array_is_refused_before_the_gpu_touches_it(stand_in, on_gpu, changes, message):
    stand_in.gpus = [Gpu(), Gpu()]
    with pytest.raises(tg.InputError, match=f"the input 'x'.*{message}"):
        echo(on_gpu(np.float32([1, 2]), **changes), (2,), "float32")
