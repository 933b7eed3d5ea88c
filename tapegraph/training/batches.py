"""Which examples each step gets. It depends on the seed and the epoch alone, so a run can resume at any step."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tapegraph.distributed.ranks import Ranks
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime.verifier import verify_program
from tapegraph.training.examples import Examples, fixed_batch
from tapegraph.training.state import Settings

DEFAULT_BATCH_SIZE = 64
# The random streams of a run's seed.
_SPLIT, _SHUFFLE, AUGMENT_STREAM = range(3)


@dataclass(frozen=True)
class Batches:
    """Some of the examples, in batches that one program can take. ``used`` of them are in a batch."""

    indices: Array
    size: int
    used: int

    @classmethod
    def for_program(cls, data: TapeData, program: Program, examples: Examples, indices: Array, size: int) -> Self:
        """A short last batch is left out if the program cannot take it, as batch norm cannot take one example."""
        count, fixed = len(indices), fixed_batch(program)
        if not examples.columns:
            return cls(indices, 1, 1)
        if fixed is not None:
            if count < fixed:
                raise InputError(f"program {program.name!r} takes {fixed} examples at a time, and has only {count}")
            return cls(indices, fixed, count - count % fixed)
        verify_program(data, program, {BATCH_NAME: min(size, count), **examples.sizes})
        try:
            verify_program(data, program, {BATCH_NAME: count % size or size, **examples.sizes})
        except InputError:
            count -= count % size
        return cls(indices, size, count)

    def __len__(self) -> int:
        return -(-self.used // self.size)

    def in_order(self) -> list[Array]:
        return self._cut(self.indices)

    def shuffled(self, seed: int, epoch: int) -> list[Array]:
        return self._cut(np.random.default_rng([seed, _SHUFFLE, epoch]).permutation(self.indices))

    def _cut(self, order: Array) -> list[Array]:
        return [order[start : start + self.size] for start in range(0, self.used, self.size)]


def batch_size(program: Program, settings: Settings) -> int:
    fixed = fixed_batch(program)
    if fixed is not None and settings.batch_size not in (None, fixed):
        raise InputError(
            f"program {program.name!r} has a fixed batch of {fixed}, not {settings.batch_size}: "
            'record or import it with "batch" for that size'
        )
    return fixed or settings.batch_size or DEFAULT_BATCH_SIZE


def fewest_examples(data: TapeData, program: Program, examples: Examples) -> int:
    """Two where batch norm would otherwise see one value a channel."""
    try:
        verify_program(data, program, {BATCH_NAME: 1, **examples.sizes})
    except InputError:
        return 2
    return 1


def slice_for(ranks: Ranks, batch: Array, fewest: int) -> Array:
    """This rank's part of a batch. The last ranks get none if the others would have too few."""
    busy = max(1, min(ranks.size, len(batch) // fewest))
    return batch[:0] if ranks.rank >= busy else np.array_split(batch, busy)[ranks.rank]


def split(count: int, settings: Settings) -> tuple[Array, Array]:
    """The indices to train on, and those held out."""
    held = round(count * settings.validation)
    if settings.validation and not 0 < held < count:
        raise InputError(f"--validation {settings.validation} would hold out {held} of {count} examples")
    order = np.random.default_rng([settings.seed, _SPLIT]).permutation(count)
    return np.sort(order[held:]), np.sort(order[:held])
