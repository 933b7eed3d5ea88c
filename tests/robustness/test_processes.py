"""Sessions among threads, forks and other processes, and a cache that cannot be relied on."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cache import cached
from tapegraph.session import executor_of
from tests.robustness.support import counting_tape, output_of, start_python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROWS = np.ones((50_000, 4), np.float32)


def scaled_sum(session, batch=None):
    return float(session.run("scale", {"x": ROWS[:batch]})["y"].sum())


def test_sessions_run_at_once_without_meeting():
    tape = counting_tape()

    def count(step):
        with tg.Session(tape, "cpu", threads=2) as session:
            for _ in range(20):
                session.run("add", {"x": ROWS * step})
            return session.read("total")[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [20 * len(ROWS) * step for step in range(4)]


def test_one_session_serves_many_threads_one_whole_call_at_a_time(device):
    with tg.Session(counting_tape(), device) as session, ThreadPoolExecutor(4) as pool:

        def call(index):
            batch = 1 + index % 40
            scaled = session.run("scale", {"x": ROWS[:batch] * index})["y"]
            assert scaled.shape == (batch, 4)
            assert 0 <= scaled.min() - 2 * index == scaled.max() - 2 * index < 100
            return session.run("add", {"x": ROWS[:1]})["total"][0]

        assert sorted(pool.map(call, range(100))) == list(range(1, 101))


def test_closing_while_others_run_gives_them_an_error():
    session, running = tg.Session(counting_tape(), "cpu", threads=2), threading.Event()

    def until_closed():
        while True:
            assert scaled_sum(session) == 2 * ROWS.size
            running.set()

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(until_closed) for _ in range(2)]
        running.wait(120)
        session.close()
    assert [str(call.exception()) for call in calls] == ["the session is closed"] * 2


def sum_in_a_new_session(tape):
    with tg.Session(tape, "cpu", threads=2) as session:
        return scaled_sum(session)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_takes_a_tape_after_its_parent_has_run(method):
    tape = counting_tape()
    with tg.Session(tape, "cpu", threads=2) as session:
        scaled_sum(session)
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            assert pool.submit(sum_in_a_new_session, tape).result() == scaled_sum(session) == 2 * ROWS.size


@pytest.mark.parametrize(("program", "outcome"), [("scale", "8.0"), ("add", "another thread was using it")])
def test_a_fork_during_another_threads_run_neither_hangs_nor_sees_half_a_step(program, outcome, tmp_path):
    session, inside, forked = tg.Session(counting_tape(), "cpu"), threading.Event(), threading.Event()
    session.run(program, {"x": ROWS[:1] * 0})
    (kept,) = executor_of(session)._plans
    replay = kept.replay

    def paused(inputs):
        inside.set()
        forked.wait()
        return replay(inputs)

    kept.replay, paused.close = paused, replay.close
    with session, ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, program, {"x": ROWS[:1] * 0})
        inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            try:
                (tmp_path / "outcome").write_text(str(scaled_sum(session, 1)))
            except tg.TapeError as error:
                (tmp_path / "outcome").write_text(str(error))
            finally:
                os._exit(0)
        forked.set()
        os.waitpid(child, 0)
        assert scaled_sum(session, 1) == 8
    assert outcome in (tmp_path / "outcome").read_text()


DOUBLE = """
import tapegraph as tg
from tests.robustness.support import tape_of_function
tape = tape_of_function(lambda x: x * 2, (2,), "int32")
print(tg.Session(tape, "cpu", threads=1).run("main", {"x": [1, 2]})["y"])
"""
# File modes do not stop root, so this refuses every write as a read-only file system does.
READ_ONLY = """
import errno, os, sys
def refuse(event, arguments):
    if event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse)
"""


def test_two_processes_fill_a_cold_cache_and_a_third_mends_it(tmp_path):
    racing = [start_python(DOUBLE, TAPEGRAPH_CACHE=tmp_path) for _ in range(2)]
    assert [output_of(process) for process in racing] == ["[2 4]\n"] * 2
    entries = sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    assert len(entries) > 1
    assert all(entry.is_file() for entry in entries)

    whole = entries[0].read_bytes()
    entries[0].write_bytes(whole[: len(whole) // 2])
    assert output_of(start_python(DOUBLE, TAPEGRAPH_CACHE=tmp_path)) == "[2 4]\n"
    assert entries[0].stat().st_size > len(whole) // 2


def test_a_read_only_install_and_home_only_cost_time(tmp_path):
    process = start_python(READ_ONLY + DOUBLE, HOME=tmp_path, XDG_CACHE_HOME="", TAPEGRAPH_CACHE="")
    assert output_of(process) == "[2 4]\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("damage", ["emptied", "flipped", "another key's", "a folder"])
def test_a_damaged_cache_entry_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TAPEGRAPH_CACHE", str(tmp_path))
    cached("other", lambda: b"other code")
    (other,) = tmp_path.iterdir()
    cached("key", lambda: b"code")
    (entry,) = set(tmp_path.iterdir()) - {other}
    assert cached("key", lambda: b"rebuilt") == b"code"

    content = {"emptied": b"", "flipped": entry.read_bytes()[:-1] + b"d", "another key's": other.read_bytes()}
    entry.unlink()
    entry.write_bytes(content[damage]) if damage in content else entry.mkdir()

    assert cached("key", lambda: b"rebuilt") == b"rebuilt"
