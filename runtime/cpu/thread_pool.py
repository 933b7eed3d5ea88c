"""A session's worker threads. They start when first needed, and sleep when no replay has run for a moment."""

import ctypes
import os
import threading

from tapegraph.runtime.cpu.arguments import POOL_BUSY, POOL_QUEUES, POOL_THREADS, QUEUE_PITCH
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.loader import native_function
from tapegraph.runtime.cpu.machine import Machine

_BUSY = POOL_BUSY // 8


class ThreadPool:
    """Serves one caller at a time, whose own thread works too, as thread 0."""

    def __init__(self, threads: int, machine: Machine) -> None:
        self._threads, self._machine = threads, machine
        self._run_steps = native_function(Routine("loops.thread_pool.run_steps"), 3, machine)
        self._closed = False
        self._forget_workers()

    def _forget_workers(self) -> None:
        self._state = (ctypes.c_int64 * ((POOL_QUEUES + self._threads * QUEUE_PITCH) // 8))()
        self._state[POOL_THREADS // 8] = self._threads
        self._address = ctypes.addressof(self._state)
        self._process = os.getpid()
        self._workers: list[threading.Thread] = []
        self._wakeup = threading.Condition()
        self._sleepers = 0

    def run(self, table: int, steps: int, parallel: bool) -> None:
        if parallel:
            self._wake_workers()
        self._run_steps(self._address, table, steps)

    def _wake_workers(self) -> None:
        if self._process != os.getpid():
            self._forget_workers()
        if not self._workers:
            self._start_workers()
        try:
            self._state[_BUSY] = 1
            if self._sleepers:
                with self._wakeup:
                    self._wakeup.notify_all()
        except BaseException:
            self._state[_BUSY] = 0  # After Ctrl-C the workers must not spin for ever.
            raise

    def _start_workers(self) -> None:
        run_worker = native_function(Routine("loops.thread_pool.run_worker"), 2, self._machine)

        def work(thread: int) -> None:
            while not self._closed:
                run_worker(self._address, thread)
                with self._wakeup:
                    self._sleepers += 1
                    if not (self._state[_BUSY] or self._closed):
                        self._wakeup.wait()
                    self._sleepers -= 1

        for thread in range(1, self._threads):
            worker = threading.Thread(target=work, args=(thread,), name="tapegraph-cpu", daemon=True)
            try:
                worker.start()
            except RuntimeError:
                return  # The process may have no more threads. The others take over this one's share.
            self._workers.append(worker)

    def close(self) -> None:
        self._closed = True
        # The garbage collector may close a session from any thread, a worker included.
        if self._process == os.getpid():
            self._state[_BUSY] = 0
            with self._wakeup:
                self._wakeup.notify_all()
            if threading.current_thread() not in self._workers:
                for worker in self._workers:
                    worker.join()
