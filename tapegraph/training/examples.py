"""Training data: what is sliced into batches, and on which axes."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from tapegraph.files.distortion import Distortion
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.sizes import BATCH_NAME, Sizes, batch_terms, concrete, known_below, solve
from tapegraph.opcodes.tape_data import Declaration, Program
from tapegraph.runtime.devices import usable_cores

BATCHES_AHEAD = 2


class Column(Protocol):
    """One input's values for all examples."""

    def __len__(self) -> int: ...

    def take(self, indices: Array) -> Array: ...


@dataclass(frozen=True)
class ArrayColumn:
    """``rows`` gives, for each batch axis, how many positions on it belong to one example."""

    array: Array
    rows: dict[int, int]

    def __len__(self) -> int:
        return min(int(self.array.shape[axis]) // rows for axis, rows in self.rows.items())

    def take(self, indices: Array) -> Array:
        taken = self.array
        for axis, rows in self.rows.items():
            # np.take would first copy the whole of a mapped array that is not in C order.
            taken = taken[(*[slice(None)] * axis, (indices[:, None] * rows + np.arange(rows)).ravel())]
        return taken


@dataclass(frozen=True)
class FileColumn:
    """One file an example, read when its batch is due. With ``distortions``, ``read`` also takes the example's."""

    paths: list[Path]
    read: Callable[..., Array]
    distortions: Callable[[int], Distortion] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: Array) -> Array:
        with ThreadPoolExecutor(usable_cores()) as readers:
            return np.stack(list(readers.map(self._example, indices)))

    def _example(self, index: int) -> Array:
        path = self.paths[index]
        return self.read(path) if self.distortions is None else self.read(path, self.distortions(index))


@dataclass(frozen=True)
class Examples:
    """``whole`` holds the inputs that have no batch axis: every step gets all of each."""

    columns: dict[str, Column]
    whole: dict[str, Array]
    # The free sizes other than the batch.
    sizes: Sizes = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = {name: len(column) for name, column in self.columns.items()}
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{name!r} has {count:,}" for name, count in counts.items())
            raise InputError(f"the arrays hold different numbers of examples: {found}")
        if not len(self):
            raise InputError("the data holds no examples")

    @classmethod
    def from_arrays(cls, program: Program, arrays: Mapping[str, Array]) -> Self:
        columns: dict[str, Column] = {}
        sizes = _other_sizes(program, arrays)
        program = program.with_sizes(sizes)
        fixed = fixed_batch(program)
        arrays = {name: _with_declared_ones(declared, arrays[name]) for name, declared in program.inputs.items()}
        for name, declared in program.inputs.items():
            if fixed is None:
                rows = _rows_by_axis(declared, arrays[name])
            else:
                # An array of just the declared shape may be one sequence or one image, and is left in order.
                sliced = declared.shape[:1] == (fixed,) and arrays[name].shape[:1] not in ((), (fixed,))
                rows = {0: 1} if sliced else {}
            if rows:
                columns[name] = ArrayColumn(arrays[name], rows)
        whole = {name: arrays[name] for name in program.inputs if name not in columns}
        for name in whole:
            if columns and fixed is not None and program.inputs[name].shape[:1] == (fixed,):
                raise InputError(f"{name!r} has the shape {arrays[name].shape}, but other arrays hold more examples")
        return cls(columns, whole, sizes)

    def __len__(self) -> int:
        return min(map(len, self.columns.values()), default=1)

    def take(self, indices: Array) -> dict[str, Array]:
        return {name: column.take(indices) for name, column in self.columns.items()} | self.whole

    def each(self, batches: Iterable[Array]) -> Generator[dict[str, Array], None, None]:
        """The batches in turn. Files are read while the caller is busy, and an error waits for its batch's turn."""
        if all(isinstance(column, ArrayColumn) for column in self.columns.values()):
            yield from map(self.take, batches)
            return
        reader = ThreadPoolExecutor(1)
        try:
            ahead: deque[Future[dict[str, Array]]] = deque()
            for indices in batches:
                ahead.append(reader.submit(self.take, indices))
                if len(ahead) > BATCHES_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            reader.shutdown(cancel_futures=True)

    def fingerprint(self) -> int:
        """Tells other data apart, from the count and a few examples: all of it may take too long to read."""
        checksum = zlib.crc32(str(len(self)).encode())
        for _, array in sorted(self.take(np.linspace(0, len(self) - 1, 16, dtype=np.int64)).items()):
            checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum


def fixed_batch(program: Program) -> int | None:
    """The length of the first input, for a program that was recorded without ``"batch"``."""
    if BATCH_NAME in program.size_sources:
        return None
    shapes = [declared.shape for declared in program.inputs.values()]
    return next((shape[0] for shape in shapes if shape and isinstance(shape[0], int) and shape[0]), 1)


def _other_sizes(program: Program, arrays: Mapping[str, Array]) -> dict[str, int]:
    """All examples have the same, as they lie in one array."""
    if not program.other_sizes:
        return {}
    shapes = {name: arrays[name].shape for name in program.inputs}
    for source in program.size_sources.values():
        if len(needed := program.inputs[source.input].shape) != len(shapes[source.input]):
            raise InputError(f"the input {source.input!r} needs the shape {needed}, not {shapes[source.input]}")
    sizes = solve(program.size_sources, shapes)
    for name in program.other_sizes:
        if known_below(sizes[name], 1):
            empty = program.size_sources[name].input
            raise InputError(f"the input {empty!r} needs a {name} of at least 1, but has the shape {shapes[empty]}")
    return {name: int(sizes[name]) for name in program.other_sizes}


def _with_declared_ones(declared: Declaration, array: Array) -> Array:
    """Axes of size 1 after the first carry no meaning: targets (N,) may feed (batch, 1), and the reverse."""
    sizes = declared.shape[1:]
    if (
        declared.shape
        and array.ndim
        and [each for each in sizes if each != 1] == [each for each in array.shape[1:] if each != 1]
    ):
        return array.reshape(len(array), *concrete(sizes))
    return array


def _rows_by_axis(declared: Declaration, array: Array) -> dict[int, int]:
    rows = {}
    for axis, size in enumerate(declared.shape):
        terms = batch_terms(size)
        if terms is None or (terms[0] and (terms[1] or terms[0] < 0)):
            raise InputError(f"the input {declared.id!r} {declared.shape} cannot be split into examples")
        if scale := terms[0]:
            rows[axis] = scale
            if array.ndim <= axis or array.shape[axis] % scale:
                raise InputError(f"the input {declared.id!r} needs the shape {declared.shape}, not {array.shape}")
    if len({array.shape[axis] // scale for axis, scale in rows.items()}) > 1:
        raise InputError(f"the input {declared.id!r} needs the shape {declared.shape}, not {array.shape}")
    return rows
