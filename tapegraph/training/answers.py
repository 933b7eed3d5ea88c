"""A predicting program's results for many examples, a batch at a time, and as the rows of a table."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tapegraph.files.photographs import Photography
from tapegraph.files.tables import Layout, is_number, open_table
from tapegraph.opcodes.dart.activations import Sigmoid
from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.native.losses import OverClasses
from tapegraph.opcodes.sizes import BATCH
from tapegraph.opcodes.tape_data import Declaration, Program, TapeData, listing
from tapegraph.reports.spreadsheet import cell
from tapegraph.runtime.verifier import decoded
from tapegraph.session import Session
from tapegraph.training.batches import batch_size
from tapegraph.training.class_folders import find_readable
from tapegraph.training.classes import class_name, class_names, probabilities
from tapegraph.training.examples import ArrayColumn, Examples, FileColumn, fixed_batch
from tapegraph.training.fine_tuning import TARGET
from tapegraph.training.prediction import Prediction
from tapegraph.training.state import Settings
from tapegraph.training.tables import read_features

# A spreadsheet has no more.
MOST_COLUMNS = 16_384


@dataclass(frozen=True)
class Questions:
    """The examples to answer. Without ``files`` they are rows, which are counted from 1."""

    examples: Examples
    paths: list[Path]
    notes: list[str] = field(default_factory=list)
    files: Sequence[str] | None = None

    @property
    def has_photograph(self) -> bool:
        return self.files is not None


def photographs_in(folder: Path, target: Declaration, photography: Photography) -> Questions:
    reader = photography.reader(target)
    paths, notes = find_readable(folder, reader.check)
    if not paths:
        raise InputError("\n".join([f"{folder} holds no photographs", *notes]))
    # Bytes of another encoding than UTF-8 are spelled out.
    files = [os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace") for path in paths]
    return Questions(Examples({target.id: FileColumn(paths, reader)}, {}), paths, notes, files)


def rows_in(path: Path, data: TapeData, program: Program, target: Declaration) -> Questions:
    layout = Layout.of(data)
    label = layout.label or TARGET
    with open_table(path, [*layout.columns, label]) as table:
        # In a table that the tape does not know, a column `y` may as well be a coordinate.
        fits = not layout.columns and target.shape[1:] == (len(table.names),)
        _, features = read_features(table, target, layout.columns, [] if fits else [label])
    return Questions(arrays_as_examples(program, {target.id: features}), [path], table.notes)


def arrays_as_examples(program: Program, arrays: Mapping[str, Array]) -> Examples:
    """Arrays that fill just one fixed batch are still as many examples."""
    examples = Examples.from_arrays(program, arrays)
    if examples.columns or (fixed := fixed_batch(program)) is None:
        return examples
    sliced = {name: ArrayColumn(array, {0: 1}) for name, array in examples.whole.items() if array.shape[:1] == (fixed,)}
    return Examples(
        dict(sliced), {name: array for name, array in examples.whole.items() if name not in sliced}, examples.sizes
    )


class Answers:
    """The outputs that have a value for each example. Others, such as a mean, are left out."""

    def __init__(self, data: TapeData, program: Program, questions: Questions, size: int | None) -> None:
        source, self._program, self._questions = decoded(data, program), program, questions
        if source.changed:
            raise InputError(f"program {program.name!r} changes the tape: choose one that only predicts, with -p")
        self._fixed, self._size = fixed_batch(program), batch_size(program, Settings(batch_size=size))
        if questions.has_photograph and program.other_sizes and self._fixed is None:
            self._size = 1  # Each photograph keeps its own size.
        first = (BATCH if self._fixed is None else self._fixed,)
        # With a batch of one, an output needs no axis for it.
        self._outputs = [name for name, ref in source.outputs.items() if ref.shape[:1] == first or self._fixed == 1]
        if not self._outputs:
            raise InputError(f"no output of program {program.name!r} has the batch as its first axis")
        self.left_out = [name for name in source.outputs if name not in self._outputs]
        self._prediction, self._names = Prediction(data, program), class_names(data)
        self._scores_classes = self._prediction.name in self._outputs and self._is_classifier(data)

    def batches(self, session: Session, done: Callable[[int], None]) -> Iterator[dict[str, Array]]:
        """Each output, with the examples on its first axis. ``done`` is told how many have been answered."""
        count = len(self._questions.examples)
        starts = range(0, count, self._size)
        # A fixed batch is filled up with copies of the last example.
        ends = (start + self._size if self._fixed else min(count, start + self._size) for start in starts)
        batches = (np.arange(start, end).clip(max=count - 1) for start, end in zip(starts, ends, strict=True))
        with closing(self._questions.examples.each(batches)) as read:
            for start, inputs in zip(starts, read, strict=True):
                results = session.run(self._program.name, inputs)
                done(end := min(count, start + self._size))
                kept = {name: results[name] for name in self._outputs}
                if self._fixed == 1:
                    kept = {name: each if each.shape[:1] == (1,) else each[None] for name, each in kept.items()}
                yield {name: each[: end - start] for name, each in kept.items()}

    def rows(self, batches: Iterator[dict[str, Array]]) -> Iterator[Sequence[object]]:
        """A header, and a row for each example."""
        files, number, header = self._questions.files, 0, None
        for results in batches:
            names, cells = self._best_classes(results) if self._scores_classes else _values(results)
            if header is None:
                yield ["row" if files is None else "file", *map(cell, header := names)]
            elif names != header:
                raise InputError("the outputs differ in size between examples, so they make no table")
            for values in cells:
                yield [number + 1 if files is None else cell(files[number]), *values]
                number += 1

    def _best_classes(self, results: Mapping[str, Array]) -> tuple[list[str], list[list[str]]]:
        scores = results[self._prediction.name]
        rows = []
        for odds in probabilities(self._prediction, scores.reshape(len(scores), -1)):
            name = "" if np.isnan(odds).any() else class_name(self._names, int(odds.argmax()))
            rows.append([name if is_number(name) else str(cell(name)), f"{odds.max():.6g}"])
        return ["class", "probability"], rows

    def _is_classifier(self, data: TapeData) -> bool:
        """Whether the main output has one score for each of several classes that exclude each other."""
        prediction, scores = self._prediction, self._prediction.output
        sizes = [size for size in scores.shape[self._fixed != 1 :] if size != 1]
        if len(sizes) != 1 or scores.dtype not in FLOATS:
            return False
        if self._names or prediction.softmax is not None:
            return True
        if trained := [each for each in data.programs.values() if each.loss is not None]:
            return any(
                isinstance(command, OverClasses) for each in trained for command in decoded(data, each).instructions
            )
        if any(isinstance(link.instruction, Sigmoid) for link in prediction.tail[-1:]):
            return False
        return prediction.name == "logits" or self._questions.has_photograph


def _values(results: Mapping[str, Array]) -> tuple[list[str], list[list[str]]]:
    """A column for each element of each output, with the fewest digits that give its value back."""
    counts = {name: math.prod(value.shape[1:]) for name, value in results.items()}
    if sum(counts.values()) >= MOST_COLUMNS:
        raise InputError(
            f"the outputs {listing(results)} have {sum(counts.values()):,} values an example, "
            "which is too many for a table: write them with -o OUT.npz"
        )
    names = [name if count == 1 else f"{name}_{at}" for name, count in counts.items() for at in range(count)]
    parts = [value.reshape(len(value), counts[name]).astype(str) for name, value in results.items()]
    return names, np.concatenate(parts, 1).tolist()
