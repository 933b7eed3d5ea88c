"""``tapegraph run`` on many examples: a folder, a table, or arrays in batches."""

import csv
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click
import numpy as np

from tapegraph.cli.inputs import name_and_path, read_inputs
from tapegraph.cli.output import note
from tapegraph.cli.progress import progress_bar
from tapegraph.files.arrays import write_npz
from tapegraph.files.atomic import replacing
from tapegraph.files.photographs import Photography
from tapegraph.files.tables import is_table
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import Program, TapeData, listing
from tapegraph.reports.text import counted
from tapegraph.session import Session
from tapegraph.training.answers import Answers, Questions, arrays_as_examples, photographs_in, rows_in


def has_many_examples(inputs: Sequence[str]) -> bool:
    return any(path.is_dir() or (path.is_file() and is_table(path)) for _, path in map(name_and_path, inputs))


def read_questions(inputs: Sequence[str], data: TapeData, program: Program, photography: Photography) -> Questions:
    if not has_many_examples(inputs):
        given = read_inputs(inputs, data, [program], photography)
        if given.persistent:
            raise click.UsageError(f"a run in batches takes only inputs, and not {listing(given.persistent)}")
        if given.has_photograph and len(given.paths) > len(program.inputs):
            raise click.UsageError("to answer several photographs, give -i their folder")
        files = [given.paths[0].name] if given.has_photograph and len(given.paths) == 1 else None
        return Questions(arrays_as_examples(program, given.inputs), given.paths, [], files)
    name, path = name_and_path(inputs[0])
    if len(inputs) > 1:
        raise click.UsageError("a folder or a table must be the only -i")
    if len(program.inputs) != 1 or name not in (None, *program.inputs):
        raise InputError(f"{path} gives one input, but program {program.name!r} takes {listing(program.inputs)}")
    (target,) = program.inputs.values()
    return photographs_in(path, target, photography) if path.is_dir() else rows_in(path, data, program, target)


def write_answers(answers: Answers, questions: Questions, session: Session, output: Path | None) -> None:
    """As CSV, to stdout unless there is a file. An archive gets the outputs as they are."""
    for message in questions.notes:
        note(message)
    if answers.left_out:
        note(f"left out, as their first axis is not the batch: {listing(answers.left_out)}")
    count = len(questions.examples)
    # On a terminal, the rows themselves show the progress.
    with progress_bar("answering", count, hidden=output is None and sys.stdout.isatty()) as show:
        batches = answers.batches(session, show)
        if output is None:
            _write_csv(answers.rows(batches), lambda text: click.echo(text, nl=False))
        elif output.suffix.lower() == ".csv":
            with replacing(output) as file:
                _write_csv(answers.rows(batches), lambda text: file.write(text.encode()))
        else:
            write_npz(output, _joined(list(batches), questions))
    if output is not None:
        note(f"wrote {counted(count, 'answer')} to {output}")


def _write_csv(rows: Iterable[Sequence[object]], write: Callable[[str], object]) -> None:
    for row in rows:
        csv.writer(line := io.StringIO(), lineterminator="\n").writerow(row)
        write(line.getvalue())


def _joined(batches: list[dict[str, Array]], questions: Questions) -> dict[str, Array]:
    joined = {} if questions.files is None else {"file": np.array(questions.files)}
    for name in batches[0]:
        if len({batch[name].shape[1:] for batch in batches}) > 1:
            raise InputError(f"the output {name!r} differs in size between photographs: run them one by one")
        joined[name] = np.concatenate([batch[name] for batch in batches])
    return joined
