"""Runs a tape's programs on one device: the pool, the arena and the plans."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import DeviceError, InputError, TapeError
from tapegraph.opcodes.limits import GPU_BYTES, HOST_BYTES
from tapegraph.opcodes.primitives.lowering import IndexCheck
from tapegraph.opcodes.sizes import Sizes
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime.arrays import convert, convert_inputs, first_true, input_sizes
from tapegraph.runtime.backend import Accelerator, Backend, NotStartedError, QueuedReplay, Replay
from tapegraph.runtime.collector import collector_paused
from tapegraph.runtime.devices import Target
from tapegraph.runtime.kept_plans import KeptPlan, KeptPlans
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_cache import PlanCache
from tapegraph.runtime.plan_memory import PackedCopies, PlanMemory
from tapegraph.runtime.pool import TensorPool
from tapegraph.runtime.verifier import Command, decoded


class Executor:
    """Safe to call from several threads: one call runs at a time."""

    def __init__(self, data: TapeData, target: Target) -> None:
        if target.memory_limit is not None and data.tensor_bytes > target.memory_limit:
            raise DeviceError(
                f"the tape's tensors alone take {data.tensor_bytes:,} bytes, "
                f"which is more than the memory limit of {target.memory_limit:,}"
            )
        self.target = target
        self._data = replace(data.copy(), values={})
        self._data.decoded.update(data.decoded)
        self._declared_inputs = {name: program.inputs for name, program in data.programs.items()}
        self._lock = threading.RLock()
        # Why the executor can no longer be used, or None while it can.
        self._closed: str | None = None
        self._pool_is_open = False
        self._backend: Backend = target.module("backend").open_backend(target)
        self._adopt = self._backend.adopt if isinstance(self._backend, Accelerator) else convert
        self.pool = TensorPool(self._data)
        self.copies = PackedCopies(self._backend.allocate)
        self._cache, self._plans = PlanCache(self._data, target), self._no_plans()
        self.arena = self._backend.allocate(0)
        try:
            for tensor_id, value in data.values.items():
                self.pool.add(tensor_id, self._backend.allocate(value.nbytes), value)
        except BaseException:
            self.close()
            raise
        _EXECUTORS.add(self)

    def run(self, name: str, inputs: Mapping[str, object], keep: tuple[str, ...] = ()) -> dict[str, Array]:
        program = self._data.program(name)
        arrays = convert_inputs(program, self._declared_inputs[name], inputs, self._adopt)
        with self._lock:
            plan, replay = self.prepare(program, [array.shape for array in arrays], keep)
            try:
                returned = replay(arrays)
            except DeviceError:
                with self._closing_on_failure():  # Around the replay, it would cost every run a microsecond.
                    raise
            except MemoryError as error:
                self.close()
                raise DeviceError(f"out of memory in program {name!r}: {error}; try a smaller batch") from None
            results = plan.graph.results
            for check, failed in zip(plan.graph.checks, returned[len(results) :], strict=True):
                if failed:
                    raise self._index_error(program, plan, check)
        return dict(zip(results, returned, strict=False))

    def run_each(self, name: str, batches: Iterable[Mapping[str, object]]) -> Iterator[dict[str, Array]]:
        """Run once for each batch. A device may begin the next before it yields, so read no state meanwhile."""
        if not isinstance(self._backend, Accelerator):
            yield from (self.run(name, inputs) for inputs in batches)
            return
        ahead = None
        try:
            for inputs in batches:
                behind, ahead = ahead, self._start(name, inputs)
                if behind is not None:
                    yield behind()
                if ahead is None:
                    yield self.run(name, inputs)
        except Exception:
            if ahead is not None and not self._closed:
                yield ahead()  # The queued run came before the bad batch, and has changed the state.
            raise
        if ahead is not None:
            yield ahead()

    def _start(self, name: str, inputs: Mapping[str, object]) -> Callable[[], dict[str, Array]] | None:
        """Queue a run that is sure to pass its checks. Any other must be over before the next changes the state."""
        program = self._data.program(name)
        arrays = convert_inputs(program, self._declared_inputs[name], inputs, self._adopt)
        with self._lock:
            plan, replay = self.prepare(program, [array.shape for array in arrays])
            given = {view.buffer: array for view, array in zip(plan.inputs, arrays, strict=True)}
            for check in plan.graph.checks:
                indices = given.get(check.indices.buffer)
                if not isinstance(indices, np.ndarray) or _out_of_range(indices, check).any():
                    return None
            with self._closing_on_failure():
                wait = cast(QueuedReplay, replay).start(arrays)

        def finish() -> dict[str, Array]:
            with self._lock, self._closing_on_failure():
                self._require_open()
                return dict(zip(plan.graph.results, wait(), strict=False))

        return finish

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            if not isinstance(error, NotStartedError):
                self.close()
            raise

    def prepare(
        self, program: Program, shapes: Sequence[tuple[int, ...]], keep: tuple[str, ...] = ()
    ) -> tuple[Plan, Replay]:
        """The bound plan for these input shapes. It has no nodes or commands: a report makes a plan of its own."""
        key = program.name, keep, *shapes
        kept = self._plans.use(key)
        if kept is not None and kept.replay is not None:
            return kept.plan, kept.replay
        self._require_open()
        with collector_paused():
            plan = self._plan(program, shapes, keep) if kept is None else kept.plan
            return plan, self._bind(key, plan)

    def _plan(self, program: Program, shapes: Sequence[tuple[int, ...]], keep: tuple[str, ...]) -> Plan:
        sizes = input_sizes(program, shapes)
        try:
            plan = self._cache.plan(program, sizes, keep)
        except MemoryError:
            where = f"program {program.name!r} at {program.sizes_text(sizes)}"
            raise DeviceError(f"out of memory while planning {where}") from None
        self._check_memory(program, sizes, plan)
        return plan

    def _bind(self, key: Hashable, plan: Plan) -> Replay:
        try:
            kept = self._with_memory(key, plan)
        except DeviceError:  # The other plans' packed copies may have taken the room.
            self._plans.drop_all()
            kept = self._with_memory(key, plan)
        try:
            kept.bind(replay := self._backend.bind(plan, PlanMemory(plan, self.arena, self.pool, kept.packed)))
        except BaseException:
            self._plans.drop(key)
            raise
        self._plans.trim()
        return replay

    def _with_memory(self, key: Hashable, plan: Plan) -> KeptPlan:
        if self._is_over_limit(key, plan):
            self._plans.drop_packing(key)
            self._replace_arena(plan.arena_bytes)
        elif plan.arena_bytes > self.arena.nbytes:
            self._replace_arena(plan.arena_bytes)
        return self._plans.use(key) or self._plans.add(key, plan)

    def _is_over_limit(self, key: Hashable, plan: Plan) -> bool:
        """Whether the plan does not fit beside what the others hold."""
        if self.target.memory_limit is None:
            return False
        packed = self.copies.nbytes + (0 if self._plans.use(key) else self.copies.missing_bytes(plan))
        arguments = plan.argument_bytes + sum(kept.plan.argument_bytes for kept in self._plans if kept.replay)
        held = self._data.tensor_bytes + max(self.arena.nbytes, plan.arena_bytes) + packed + arguments
        return held > self.target.memory_limit

    def release_arena(self) -> None:
        """Free it until the next run, which binds its plan again."""
        with self._lock:
            self._require_open()
            self._replace_arena(0)

    def _replace_arena(self, nbytes: int) -> None:
        # Every replay holds addresses in the old arena. Each is bound again when it is next needed.
        for kept in self._plans:
            kept.unbind()
        old, self.arena = self.arena, self._backend.allocate(0)
        old.free()
        empty, self.arena = self.arena, self._backend.allocate(nbytes)
        empty.free()

    def _no_plans(self) -> KeptPlans:
        return KeptPlans(self.copies, self._data.tensor_bytes)

    @contextmanager
    def open_pool(self) -> Iterator[TensorPool]:
        with self._lock:
            self._require_open()
            before, self._pool_is_open = self._pool_is_open, True
            try:
                yield self.pool
            finally:
                self._pool_is_open = before

    def snapshot(self) -> TapeData:
        with self.open_pool() as pool:
            return replace(self._data.copy(), values={name: pool.read(name) for name in self._data.tensors})

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = "the session is closed"
                self._plans.drop_all()
                self.arena.free()
                self.pool.free()
                self._backend.close()

    def _require_open(self) -> None:
        if self._closed:
            raise TapeError(self._closed)

    def after_fork(self) -> None:
        """Repair the lock in a forked child, where a thread that was in the middle of a call no longer exists.

        Making the fork wait for that call could deadlock with the locks that other libraries take for it.
        """
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        writing = self._pool_is_open or any(kept.plan.graph.new_values for kept in self._plans)
        self._lock, self._plans = threading.RLock(), self._no_plans()
        if writing or isinstance(self._backend, Accelerator):
            self._closed = "the session is closed: another thread was using it when this process was forked"

    def _check_memory(self, program: Program, sizes: Sizes, plan: Plan) -> None:
        limit = GPU_BYTES if isinstance(self._backend, Accelerator) else HOST_BYTES
        held = sum(block.nbytes for block in self.pool.blocks.values()) + plan.arena_bytes + plan.packed_bytes
        if (nbytes := held + sum(view.buffer.nbytes for view in plan.returned)) > limit.value:
            needs = f"{nbytes:,} bytes at {program.sizes_text(sizes)}"
            raise limit.refusal(f"out of memory: program {program.name!r} needs {needs}")

    def _origin(self, program: Program, position: int) -> tuple[Program, Command]:
        """The program and the command that an error names."""
        return program, decoded(self._data, program).commands[position]

    def _index_error(self, program: Program, plan: Plan, check: IndexCheck) -> InputError:
        program, command = self._origin(program, check.command)
        indices = np.empty(check.indices.shape, check.indices.dtype)
        block, offset = PlanMemory(plan, self.arena, self.pool, {}).locate(check.indices.buffer)
        block.read(indices, offset)
        where = first_true(_out_of_range(indices, check))
        allowed = f"0 to {check.limit - 1}" + ("" if check.ignored is None else f", or {check.ignored} to ignore")
        return InputError(
            f"program {program.name!r}: {command}: {check.tensor_id!r} holds "
            f"{indices[where]} at {list(where)}, which is out of range ({allowed}); nothing was changed"
        )


_EXECUTORS: weakref.WeakSet[Executor] = weakref.WeakSet()


def _after_fork() -> None:
    for executor in _EXECUTORS:
        executor.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _out_of_range(indices: Array, check: IndexCheck) -> Array:
    return np.asarray(~((indices > -1) & (indices < check.limit)) & (indices != check.ignored))
