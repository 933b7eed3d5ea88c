"""Runs a training program on all ranks as one step."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tapegraph.distributed.independence import has_batch
from tapegraph.distributed.ranks import Ranks, known_to_all
from tapegraph.distributed.stages import Stage, Stages, split_program, trains
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import BATCH_NAME, Sizes, evaluate
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime.arrays import convert_inputs, input_sizes
from tapegraph.runtime.devices import Target
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.pool import TensorPool
from tapegraph.runtime.verifier import Command, decoded, verify_program


class _Reach(NamedTuple):
    """The persistent tensors that a program uses, and those that it changes."""

    trains: bool
    used: set[str]
    changed: set[str]


class _Share(NamedTuple):
    """What a rank tells the others before a step."""

    batch: int
    other_sizes: Sizes
    counts: dict[str, Array]
    # What must be the same on all ranks.
    facts: Mapping[str, object]
    unchecked: set[str]


class _WatchedPool(TensorPool):
    def __init__(self, data: TapeData, pool: TensorPool) -> None:
        super().__init__(data)
        self.blocks, self.versions = pool.blocks, pool.versions
        # The tensors that this rank has changed by itself since they were last compared.
        self.unchecked: set[str] = set()

    def write(self, tensor_id: str, value: object) -> None:
        super().write(tensor_id, value)
        self.unchecked.add(tensor_id)


class SharedExecutor(Executor):
    """All ranks must make one, and must run the programs that train in the same order."""

    pool: _WatchedPool

    def __init__(self, data: TapeData, ranks: Ranks, target: Target) -> None:
        hardware = f"{target.backend}, threads={target.threads}, allow_tf32={target.allow_tf32}"
        hardware += "" if target.allow_winograd else ", allow_winograd=False"
        hardware += ", allow_cudnn=True" if target.allow_cudnn else ""
        hardware += "" if target.precision == "float32" else f", precision={target.precision!r}"
        ranks.require_same(lambda: {"the device": hardware}, "their parameters would drift apart")
        ranks.require_same(lambda: _fingerprint(data), "all must start from the same tape and state")
        self._ranks = ranks
        # The stages are added to `_data` as programs, and this stays without them.
        self._tape = replace(data.copy(), values={})
        self._origins: dict[str, tuple[Program, list[Command]]] = {}
        self._verified: set[tuple[object, ...]] = set()
        self._reaches: dict[str, _Reach] = {}
        self._stages: dict[tuple[object, ...], Stages] = {}
        opened = False

        def open_device() -> None:
            nonlocal opened
            Executor.__init__(self, data, target)
            self.pool, opened = _WatchedPool(self._data, self.pool), True

        try:
            ranks.gather(open_device)
        except BaseException:
            if opened:
                self.close()
            raise

    def run(self, name: str, inputs: Mapping[str, object], keep: tuple[str, ...] = ()) -> dict[str, Array]:
        program = self._tape.program(name)
        reach = self._reach(program)
        with self._lock:
            if reach.trains:
                return self._step(program, inputs, keep)
            self.pool.unchecked |= reach.changed
            return super().run(name, inputs, keep)

    def run_each(self, name: str, batches: Iterable[Mapping[str, object]]) -> Iterator[dict[str, Array]]:
        """No run begins early, because each waits for the other ranks."""
        return (self.run(name, inputs) for inputs in batches)

    def snapshot(self) -> TapeData:
        return replace(self._tape.copy(), values=super().snapshot().values)

    def _step(self, program: Program, inputs: Mapping[str, object], keep: tuple[str, ...]) -> dict[str, Array]:
        values: dict[str, Any] = {}
        shares = self._ranks.gather(lambda: self._begin(program, inputs, keep, values))
        self._require_agreement(program, shares)
        stages = self._split(program, keep, next(share.other_sizes for share in shares if share.batch))
        values[stages.global_batch.id] = np.array(sum(share.batch for share in shares), stages.global_batch.dtype)
        for name in stages.count.program.outputs:
            values[name] = np.asarray(sum(share.counts[name] for share in shares if share.batch))

        failure = None
        try:
            if shares[self._ranks.rank].batch:
                values |= self._rehearse(stages.gradient, values)
            else:
                values |= _zeros([*stages.buffers, *filter(has_batch, stages.results.values())])
            # Compiling may fail, and that must be known before any rank changes anything.
            update = stages.update.program
            self.prepare(update, [each.ref.sizes for each in self._declared_inputs[update.name].values()])
        except Exception as error:
            failure = error
            values |= _zeros(stages.buffers)
            values[stages.buffers[0].id][-1] = 1
        self._ranks.add_up([values[buffer.id] for buffer in stages.buffers])
        if values[stages.buffers[0].id][-1]:
            self._ranks.fail(failure)
        values |= self._run_stage(stages.update, values)
        return {name: np.array(values[ref.id]) for name, ref in stages.results.items()}

    def _begin(
        self, program: Program, inputs: Mapping[str, object], keep: tuple[str, ...], values: dict[str, Any]
    ) -> _Share:
        """Puts this rank's inputs into ``values``."""
        self._require_open()
        declared = self._declared_inputs[program.name]
        arrays = convert_inputs(program, declared, inputs, self._adopt)
        facts: dict[str, object] = {"the program to run": repr(program.name), "the ids to keep": repr(keep)}
        for (name, tensor), array in zip(declared.items(), arrays, strict=True):
            values[name] = array if isinstance(array, np.ndarray) else inputs[name]
            if isinstance(array, np.ndarray) and not has_batch(tensor.ref):
                facts[f"the input {name!r}, which has no batch axis"] = checksum(array)
        shapes, unchecked = [array.shape for array in arrays], self.pool.unchecked & self._reach(program).used
        sizes = input_sizes(program, shapes, fewest_examples=0)
        if (program.name, *shapes) not in self._verified and sizes[BATCH_NAME]:
            # A stage would refuse these sizes too, but not by the program's own commands.
            verify_program(self._data, program, sizes)
            self._verified.add((program.name, *shapes))
        if not (batch := sizes.pop(BATCH_NAME)):
            return _Share(0, sizes, {}, facts, unchecked)
        stages = self._split(program, keep, sizes)
        counts = self._rehearse(stages.count, values) if stages.count.origins else {}
        return _Share(batch, sizes, counts, facts, unchecked)

    def _require_agreement(self, program: Program, shares: list[_Share]) -> None:
        advice = "a step needs the same on all ranks; nothing was changed"
        self._ranks.compare([share.facts for share in shares], advice)
        if not any(share.batch for share in shares):
            raise known_to_all(InputError(f"program {program.name!r} needs an example on at least one rank"))
        # A rank with no examples goes by the others' sizes.
        usual = next(share.other_sizes for share in shares if share.batch)
        sizes = (share.other_sizes if share.batch else usual for share in shares)
        self._ranks.compare([{f"the size {name!r}": value for name, value in each.items()} for each in sizes], advice)
        if unchecked := {name for share in shares for name in share.unchecked}:
            self._ranks.require_same(
                lambda: checksums({name: self.pool.read(name) for name in sorted(unchecked)}), advice
            )
            self.pool.unchecked -= unchecked

    def _rehearse(self, stage: Stage, values: Mapping[str, object]) -> dict[str, Array]:
        """Run a stage that must draw the step's random numbers without counting as a run."""
        if (counter := stage.program.counter) is None:
            return self._run_stage(stage, values)
        runs = self.pool.read(counter)
        results = self._run_stage(stage, values)
        self.pool.blocks[counter].write(runs)
        return results

    def _run_stage(self, stage: Stage, values: Mapping[str, object]) -> dict[str, Array]:
        name = stage.program.name
        return super().run(name, {each: values[each] for each in self._declared_inputs[name]})

    def _origin(self, program: Program, position: int) -> tuple[Program, Command]:
        """For a stage, those of the whole program."""
        if program.name not in self._origins:
            return super()._origin(program, position)
        whole, commands = self._origins[program.name]
        return whole, commands[position]

    def _split(self, program: Program, keep: tuple[str, ...], other_sizes: Sizes) -> Stages:
        key = program.name, keep, *other_sizes.values()
        if key not in self._stages:
            stages = self._stages[key] = split_program(
                self._data, program.with_sizes(other_sizes), self._ranks.rank, keep
            )
            for each, origins in (stages.count, stages.gradient, stages.update):
                self._data.programs[each.name], self._declared_inputs[each.name] = each, each.inputs
                self._origins[each.name] = program, origins
        return self._stages[key]

    def _reach(self, program: Program) -> _Reach:
        if program.name not in self._reaches:
            source, counter = decoded(self._data, program), {*filter(None, [program.counter])}
            used = {*source.reads, *source.writes} - program.tensors.keys()
            self._reaches[program.name] = _Reach(trains(source), used | counter, {*source.changed, *counter})
        return self._reaches[program.name]


def empty_shape(ref: Ref) -> tuple[int, ...]:
    """The shape on a rank that has no examples."""
    return tuple(evaluate(size, {BATCH_NAME: 0}) for size in ref.shape)


def checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def checksums(values: Mapping[str, Array]) -> dict[str, object]:
    return {f"the tensor {name!r}": (value.shape, checksum(value)) for name, value in values.items()}


def _zeros(refs: Iterable[Ref]) -> dict[str, Array]:
    return {ref.id: np.zeros(empty_shape(ref), ref.dtype) for ref in refs}


def _fingerprint(data: TapeData) -> dict[str, object]:
    programs = {
        f"the program {name!r}": zlib.crc32(repr(replace(program, metadata={})).encode())
        for name, program in data.programs.items()
    }
    return {"the tape's seed": str(data.seed), **programs, **checksums(data.values)}
