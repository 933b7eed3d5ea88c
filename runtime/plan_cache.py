"""Keeps the plans that were slow to make on disk, for the next process that runs the same program.

An entry is a msgpack table of plain values: the buffers by number, their places, what a run takes and returns, and the
back end's table of steps. Its key holds all that a plan depends on, our own sources included, and the cache checks its
checksum. So a damaged or stale entry is never read, and only costs time.
"""

import contextlib
import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from tapegraph import opcodes
from tapegraph.opcodes.limits import COMMANDS, STRIDE_PHASES, UNROLLED_STEPS
from tapegraph.opcodes.primitives.lowering import IndexCheck
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer, View
from tapegraph.opcodes.sizes import Sizes
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime import cache
from tapegraph.runtime.devices import Target
from tapegraph.runtime.graph import Graph
from tapegraph.runtime.plan import Plan, StepTable, make_plan, planner_of

FOLDER = "plans"
MAX_FOLDER_BYTES = 256 << 20
# Of the planning thread's own time, so that a busy machine does not fill the cache.
SLOW_SECONDS = 0.1


class PlanCache:
    """Gives a session its plans. They have only what a replay needs: no nodes, commands or labels to report on."""

    def __init__(self, data: TapeData, target: Target) -> None:
        self._data, self._target = data, target
        self._digests: dict[str, tuple[Program, str]] = {}

    def plan(self, program: Program, sizes: Sizes, keep: Sequence[str]) -> Plan:
        if (table := planner_of(self._target).step_table) is None:
            return self._made(program, sizes, keep)
        limits = [limit.value for limit in (COMMANDS, STRIDE_PHASES, UNROLLED_STEPS)]
        key = f"{self._digest(program)} {sorted(sizes.items())} {keep} {limits}"
        if (entry := cache.load(key, FOLDER)) is not None:
            return _from_entry(entry, self._target, table)
        start = time.thread_time()
        plan = self._made(program, sizes, keep)
        if time.thread_time() - start >= SLOW_SECONDS:
            with contextlib.suppress(OverflowError):  # No machine has the memory for a plan with such numbers.
                cache.store(key, _as_entry(plan, table), FOLDER)
            cache.trim(FOLDER, MAX_FOLDER_BYTES)
        return plan

    def _made(self, program: Program, sizes: Sizes, keep: Sequence[str]) -> Plan:
        plan = make_plan(self._data, program, sizes, self._target, keep)
        return replace(plan, graph=replace(plan.graph, commands=(), nodes=[]))

    def _digest(self, program: Program) -> str:
        """Of all that is the same for every plan of the program."""
        known = self._digests.get(program.name)
        if known is None or known[0] is not program:
            sources = [cache.source_digest(Path(each).parent) for each in (opcodes.__file__, __file__)]
            # A set's order changes from process to process.
            target = replace(self._target, machine=self._target.machine._replace(features=frozenset()))
            declared = [
                [f"{name!r} {each.shape} {each.dtype.num} {each.kind}" for name, each in tensors.items()]
                for tensors in (self._data.tensors, program.tensors)
            ]
            parts = sources, np.__version__, target, sorted(self._target.machine.features), self._data.seed, declared
            rest = replace(program, commands=hashlib.sha256(program.commands).digest(), tensors={}, metadata={})
            known = self._digests[program.name] = program, hashlib.sha256(repr((parts, rest)).encode()).hexdigest()
        return known[1]


def _as_entry(plan: Plan, table: StepTable) -> bytes:
    graph, numbers = plan.graph, defaultdict[Buffer, int](count().__next__)

    def view(each: View) -> tuple[Any, ...]:
        return numbers[each.buffer], each.offset, each.shape, each.strides

    entry = {
        "program": graph.program,
        "persistent": [(numbers[each], each.tensor_id, each.changes) for each in graph.persistent.values()],
        "views": [
            [(name, view(each)) for name, each in views.items()]
            for views in (graph.inputs, graph.results, graph.new_values)
        ],
        "checks": [(view(failed), view(indices), *rest) for failed, indices, *rest in graph.checks],
        "owners": [(numbers[alias], numbers[owner]) for alias, owner in graph.owners.items()],
        "offsets": [(numbers[buffer], offset) for buffer, offset in plan.offsets.items()],
        "arena_bytes": plan.arena_bytes,
        "packing": len(plan.packing),
        "steps": table.write([*plan.packing, *plan.steps], numbers.__getitem__),
    }
    entry["buffers"] = [(buffer.dtype.name, buffer.count) for buffer in numbers]
    return bytes(msgpack.packb(entry))


def _from_entry(content: bytes, target: Target, table: StepTable) -> Plan:
    entry = msgpack.unpackb(content, use_list=False)
    buffers = [Buffer(np.dtype(code), elements) for code, elements in entry["buffers"]]
    persistent = {}
    for number, tensor_id, changes in entry["persistent"]:
        plain = buffers[number]
        buffers[number] = persistent[tensor_id] = PersistentBuffer(plain.dtype, plain.count, tensor_id, changes)

    def view(fields: Sequence[Any]) -> View:
        return View(buffers[fields[0]], *fields[1:])

    inputs, results, new_values = ({name: view(each) for name, each in views} for views in entry["views"])
    checks = [IndexCheck(view(failed), view(indices), *rest) for failed, indices, *rest in entry["checks"]]
    owners = {buffers[alias]: buffers[owner] for alias, owner in entry["owners"]}
    graph = Graph(entry["program"], (), [], inputs, results, checks, persistent, new_values, owners)
    offsets = {buffers[number]: offset for number, offset in entry["offsets"]}
    steps, packing = table.read(entry["steps"], buffers), entry["packing"]
    return Plan(target, graph, steps[packing:], offsets, entry["arena_bytes"], steps[:packing])
