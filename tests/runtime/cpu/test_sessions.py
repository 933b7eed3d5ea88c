"""The thread pool."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.session import executor_of

rng = np.random.default_rng(0)
WEIGHT, IMAGES = rng.standard_normal((64, 64, 3, 3), np.float32), rng.standard_normal((8, 64, 16, 16), np.float32)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")


@pytest.fixture
def tape():
    tape = tg.Tape()
    weight, scale = tape.parameter("w", WEIGHT), tape.state("scale", np.ones((64, 1, 1), np.float32))
    with tape.record("predict"):
        tape.output("y", tg.conv2d(tape.input("x", ("batch", 64, 16, 16)), weight, padding=1) * (scale * 2))
    with tape.record("halve"):
        weight.copy_(weight / 2)
    return tape


def predict(session, batch=8):
    return session.run("predict", {"x": IMAGES[:batch]})["y"]


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "tapegraph-cpu"]


def test_the_same_thread_count_gives_the_same_bits(tape):
    with tg.Session(tape, "cpu", threads=7) as session:
        assert len({predict(session).tobytes() for _ in range(50)}) == 1


def test_idle_workers_sleep_and_closing_ends_them(tape):
    before = set(workers())
    with tg.Session(tape, "cpu", threads=3) as session:
        first = predict(session)
        pool, deadline = executor_of(session)._backend._pool, time.monotonic() + 60
        while pool._sleepers < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert pool._sleepers == len(set(workers()) - before) == 2
        np.testing.assert_array_equal(predict(session), first)
    assert set(workers()) <= before


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers(tape):
    with tg.Session(tape, "cpu", threads=2) as session:
        expected = predict(session)
        if (child := os.fork()) == 0:
            os._exit(not (np.array_equal(predict(session), expected) and len(workers()) == 1))
        assert os.waitpid(child, 0)[1] == 0


def test_a_warm_start_does_not_import_numba(tape, tmp_path):
    tape.save(tmp_path / "model.tape")
    with tg.Session(tape, "cpu", threads=2) as session:
        predict(session)
    script = f"""
import sys, numpy, tapegraph as tg
tg.Session(tg.load(sys.argv[1]), "cpu", threads=2).run("predict", {{"x": numpy.ones({IMAGES.shape})}})
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.tape"], check=True)


@needs_fork
def test_a_fork_while_another_thread_compiles_does_not_hang(tmp_path):
    script = """
import os, threading, time, tapegraph as tg
tape = tg.Tape()
with tape.record("main"):
    tape.output("y", tg.ones(3) * 2)
compiling = threading.Thread(target=lambda: tg.Session(tape, "cpu").run("main"))
compiling.start()
while compiling.is_alive():
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    time.sleep(0.05)
"""
    cold = os.environ | {"TAPEGRAPH_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=cold, timeout=300)
