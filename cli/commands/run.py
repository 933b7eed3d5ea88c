"""``tapegraph run``."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from tapegraph.cli import options
from tapegraph.cli.answering import has_many_examples, read_questions, write_answers
from tapegraph.cli.inputs import read_inputs
from tapegraph.cli.launcher import refuse_shared_output
from tapegraph.cli.models import read_model
from tapegraph.cli.output import note, say
from tapegraph.files.arrays import write_npz
from tapegraph.files.photographs import Photography
from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import Program, TapeData, listing
from tapegraph.reports.faults import check_finite
from tapegraph.reports.text import printable
from tapegraph.session import Session
from tapegraph.tape import tape_of
from tapegraph.training.answers import Answers, Questions
from tapegraph.training.batches import DEFAULT_BATCH_SIZE

SHOWN_VALUES = 100
SHOWN_CLASSES = 5


@click.command("run")
@options.file_argument
@click.option("-p", "--program", "names", multiple=True, metavar="NAME", help="A program; several run in order.")
@options.inputs_option
@click.option("-o", "--output", type=options.PATH, metavar="OUT.npz|OUT.csv", help="Write the results here.")
@click.option(
    "--batch-size",
    type=click.IntRange(1, 2**31),
    metavar="N",
    help=f"Run this many examples at a time.  [default for a folder or a table: {DEFAULT_BATCH_SIZE}]",
)
@options.device_option
@options.threads_option
@options.arithmetic_options
@click.option("--repeat", type=click.IntRange(1), default=1, metavar="N", help="Run all of it N times.")
@click.option("--keep", multiple=True, metavar="ID", help="Add any tensor to the results.")
@click.option("--save", type=options.PATH, metavar="FILE", help="Save the tape as the run leaves it.")
@click.option("--check-finite", "checked", is_flag=True, help="Name the first command that makes a NaN or an infinity.")
@options.mean_option
@options.std_option
def command(
    file: Path,
    names: tuple[str, ...],
    inputs: tuple[str, ...],
    output: Path | None,
    batch_size: int | None,
    device: str,
    threads: int | None,
    repeat: int,
    keep: tuple[str, ...],
    save: Path | None,
    checked: bool,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    **settings: Any,
) -> None:
    """Run a tape's programs, and print or write their outputs.

    -i may also be a folder of photographs, or a CSV or Parquet table. The results are then a table too.
    """
    suffix = None if output is None else output.suffix.lower()
    if output is not None and suffix not in (".npz", ".csv"):
        raise click.UsageError(
            f"-o writes an archive or a table, so its name must end in .npz or .csv, not {output.name!r}"
        )
    in_batches = suffix == ".csv" or batch_size is not None or has_many_examples(inputs)
    if in_batches and (len(names) > 1 or repeat > 1 or keep or save or checked):
        raise click.UsageError("a run in batches takes one program, and no --repeat, --keep, --save or --check-finite")
    for path in filter(None, [save, output]):
        refuse_shared_output(path)
    data = read_model(file)
    tape = tape_of(data)
    programs = [options.choose_program(data, name, "predict") for name in names or [None]]
    _check_kept(keep, data, programs)
    photography = Photography.of(data, mean, std)
    open_session = partial(Session, tape, device, threads, **settings)
    given = (
        read_questions(inputs, data, programs[0], photography)
        if in_batches
        else read_inputs(inputs, data, programs, photography)
    )
    if (mean or std) and not given.has_photograph:
        raise click.UsageError("--mean and --std apply to photographs, and -i gives none")
    options.check_outputs(file, given.paths, save, output)
    if isinstance(given, Questions):
        answers = Answers(data, programs[0], given, batch_size)
        with open_session() as session:
            write_answers(answers, given, session, output)
        return

    with open_session() as session:
        given.write_persistent(session)
        runs = [
            (each.name, given.inputs_of(each), [name for name in keep if name in each.tensors]) for each in programs
        ]
        results: dict[str, Array] = {}
        ends = []
        for _ in range(repeat):
            for program, arrays, kept in runs:
                if checked:
                    check_finite(session, program, arrays)
                results |= session.run(program, arrays, kept)
            ends.append(time.perf_counter())
        results |= {name: session.read(name) for name in keep if name not in results}
        if output is not None:
            write_npz(output, results)
        if save is not None:
            session.save(save)
        if repeat > 1 and not checked:
            note(f"{repeat:,} runs on {session.device}: median {np.median(np.diff(ends)) * 1e3:.3f} ms after the first")
    for name, value in results.items():
        say(f"{name}: {value.dtype} {value.shape}")
        if given.has_photograph and value.dtype in FLOATS and value.size > 1 and value.shape[:2] == (1, value.size):
            say(_best_classes(value.ravel(), photography.classes))
        elif output is None:
            say(np.array2string(value, threshold=SHOWN_VALUES, max_line_width=120))
    if not results and save is None:
        note("there are no outputs: use --keep ID to see a tensor, or --save FILE to keep the changes")


def _check_kept(keep: Sequence[str], data: TapeData, programs: Sequence[Program]) -> None:
    known = {*data.tensors, *(name for program in programs for name in (*program.tensors, *program.outputs))}
    if unknown := [name for name in keep if name not in known]:
        raise InputError(f"--keep: no tensor has the id {listing(unknown)}; `tapegraph inspect` lists the ids")


def _best_classes(scores: Array, names: Sequence[str]) -> str:
    best = np.argsort(-scores, kind="stable")[:SHOWN_CLASSES]
    return "\n".join(
        f"  {scores[index]:10.4f}  class {index}" + (f"  {printable(names[index])}" if index < len(names) else "")
        for index in best
    )
