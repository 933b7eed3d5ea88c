"""Examples from a table: one column gives the labels, and the others the one other input."""

import math
import unicodedata
import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from tapegraph.files.tables import METADATA_KEY, Layout, Table, is_number, open_table
from tapegraph.opcodes.dtypes import INTEGERS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.sizes import names_in
from tapegraph.opcodes.tape_data import Declaration, Program, listing
from tapegraph.training.classes import learned_numbers
from tapegraph.training.examples import Examples
from tapegraph.training.source import Request, TrainingData


def data_in_table(path: Path, request: Request) -> TrainingData:
    """Its tape remembers the names of the columns and of the classes."""
    tape, learned = request.tape, Layout.of(request.tape)
    features, target = _features_and_target(request.program, request.settings.label)
    given = request.settings.label
    labels = [unicodedata.normalize("NFC", given)] if given else [*filter(None, [learned.label]), target.id]
    with open_table(path, [*labels, *learned.columns]) as table:
        label = next((name for name in labels if name in table.names), None)
        if label is None:
            advice = f"choose one of {listing(table.names)} with --label"
            raise InputError(f"{path} has no column {labels[0]!r} for the labels: {advice}")
        known = [name for name in learned.columns if name != label]
        # Further training may be on a table with other columns.
        if request.training is None and (len(known) < len(learned.columns) or not set(known) <= set(table.names)):
            known = []
        columns, x = read_features(table, features, known, [label])
        if learned.columns and columns != learned.columns:
            table.notes.append(f"the columns of {path} replace the tape's: {listing(learned.columns)}")
        y, classes = _labels(table, label, target, learned.classes, request)
    examples = Examples.from_arrays(request.program, {features.id: x, target.id: y})
    layout = Layout(columns, label, classes)
    return TrainingData(
        examples,
        zlib.crc32(repr(layout).encode() + x.tobytes() + y.tobytes()),
        replace(tape, metadata=tape.metadata | {METADATA_KEY: layout.packed()}),
        [path],
        table.notes,
        classes,
        lambda index: f"row {index + 1}",
    )


def read_features(
    table: Table, target: Declaration, known: Collection[str], labels: Collection[str]
) -> tuple[tuple[str, ...], Array]:
    """The ``known`` columns by name, or else all but the ``labels``. Returns their names and the input."""
    if missing := [name for name in known if name not in table.names]:
        raise InputError(
            f"{table.path} lacks the columns {listing(missing)} that the tape was trained on; "
            f"it has {listing(table.names)}"
        )
    others = [name for name in table.names if name not in labels]
    columns, shape = tuple(known or others), target.shape[1:]
    if unused := [name for name in others if name not in columns]:
        table.notes.append(f"not used from {table.path}: {listing(unused)}")
    sizes = [len(columns)] if names_in(*shape) else list(map(int, shape))
    if math.prod(sizes) != len(columns) or not columns:
        raise InputError(
            f"the input {target.id!r} {target.shape} takes {math.prod(sizes) or 'some'} columns, "
            f"but {table.path} has {len(columns)} for it: {listing(columns)}"
        )
    return columns, table.numbers(columns, target.dtype).reshape(len(table), *sizes)


def _features_and_target(program: Program, label: str | None) -> tuple[Declaration, Declaration]:
    """The target has one value for each example. If both inputs have, its name decides, and then its type."""
    single = [each for each in program.inputs.values() if each.shape and all(size == 1 for size in each.shape[1:])]
    if len(program.inputs) != 2 or not single:
        inputs = ", ".join(f"{name!r} {each.ref.type}" for name, each in program.inputs.items())
        raise InputError(
            f"a table gives one input and a label for each row, but program {program.name!r} takes {inputs}"
        )
    target = max(reversed(single), key=lambda each: (each.id == "y", each.id == label, each.dtype in INTEGERS))
    return next(each for each in program.inputs.values() if each is not target), target


def _labels(
    table: Table, name: str, target: Declaration, learned: tuple[str, ...], request: Request
) -> tuple[Array, tuple[str, ...]]:
    """The targets, and the classes' names. There are none where the cells are the classes' numbers."""
    if target.dtype not in INTEGERS:
        return table.numbers([name], target.dtype)[:, 0], ()
    words, positions = table.words(name)
    values = None
    if all(map(is_number, words)):
        values = table.numbers([name], target.dtype)[:, 0]
        numbers, positions = np.unique(values, return_inverse=True)
        words = list(map(str, numbers))
    found = learned_numbers(learned, words)
    if None not in found:
        return np.array(found)[positions], learned
    if values is not None and not (learned and request.training is not None):
        loss, scored = request.class_loss, request.scored_classes
        if loss is None or scored is None:
            return values, ()
        outside = ((values < 0) | (values >= scored)) & (values != loss.ignore_index)
        if not outside.any():
            return values, ()
        if len(words) > scored or request.training is not None:
            table.refuse(int(outside.argmax()), name, f"but the network scores the classes 0 to {scored - 1}")
    if request.training is not None:
        table.refuse(int(np.argmax(positions == found.index(None))), name, "which is no class of the training data")
    request.refuse_more_classes(table.path, words)
    table.notes.append(f"the classes in column {name!r}, from 0: {listing(words)}")
    return positions, tuple(words)
