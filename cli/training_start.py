"""Where ``tapegraph train`` starts: from a saved run or anew, and with which examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from tapegraph.cli.inputs import name_and_path, read_training_arrays
from tapegraph.cli.options import choose_program
from tapegraph.files.tables import is_table
from tapegraph.files.tape_file import read_tape
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.reports.batches import check_size_names
from tapegraph.training.examples import Examples
from tapegraph.training.fine_tuning import TRAIN, derive_training
from tapegraph.training.folders import data_in_folder
from tapegraph.training.loop import reporting_loss
from tapegraph.training.masks import data_in_pairs
from tapegraph.training.rates import with_rate
from tapegraph.training.source import Request, TrainingData
from tapegraph.training.state import Progress, RunState, Settings, file_digest, find_saved_run, refuse_foreign_save
from tapegraph.training.tables import data_in_table


@dataclass(frozen=True)
class Files:
    tape: Path
    data: Sequence[str]
    validation_data: Sequence[str]
    save: Path
    best: Path | None
    log: Path | None
    report: Path | None


class Start(NamedTuple):
    """``saved`` is the file that is resumed. Otherwise ``why_new`` says why none is."""

    state: RunState
    data: TrainingData
    validation_data: TrainingData | None
    saved: Path | None = None
    why_new: str = "no saved run to resume"


def new_run(files: Files, given: dict[str, Any]) -> Start:
    tape, settings = read_tape(files.tape), Settings(**given)
    if settings.loss is None:
        trained = choose_program(tape, settings.program, TRAIN).name
    else:
        tape, trained = derive_training(tape, choose_program(tape, settings.program, "predict"), settings), TRAIN
    notes: list[str] = []
    if settings.lr is not None:
        tape, notes = with_rate(tape, reporting_loss(tape, tape.program(trained)), settings.lr)
    data, held_out = _read_data(files, Request(tape, tape.program(trained), settings))
    state = RunState(settings, Progress(), trained, file_digest(files.tape), data.fingerprint, _fingerprint(held_out))
    return Start(state, replace(data, notes=data.notes + notes), held_out)


def resumed_run(files: Files, given: dict[str, Any]) -> Start:
    """An input that other data or options have trained, and that is not to be replaced, begins a new run."""
    found = find_saved_run(files.tape, files.save)
    if found is None:
        return new_run(files, given)
    path, state = found
    try:
        state = replace(state, settings=state.settings.continued(given))
        tape = read_tape(path)
        data, held_out = _read_data(
            files, Request(tape, tape.program(state.trained_program), state.settings, state.data)
        )
        if data.fingerprint != state.data:
            raise InputError(f"cannot resume: {path} was trained on other data; leave out --resume to start anew")
        if _fingerprint(held_out) != state.validation_data:
            began = "without" if state.validation_data is None else "with" if held_out is None else "with other"
            raise InputError(f"cannot resume: the run in {path} began {began} --validation-data")
    except (InputError, click.UsageError):
        if files.save.exists() and files.save.samefile(path):
            raise
    else:
        return Start(state, data, held_out, path)
    refuse_foreign_save(files.tape, files.save)
    return new_run(files, given)._replace(why_new=f"{str(path)!r} comes from a run with other data or options")


def _fingerprint(data: TrainingData | None) -> int | None:
    return None if data is None else data.fingerprint


def _read_data(files: Files, request: Request) -> tuple[TrainingData, TrainingData | None]:
    """The training data, and any for validation."""
    settings = request.settings
    if BATCH_NAME in settings.sizes:
        raise click.UsageError("give the batch with --batch-size, not with --size")
    if settings.validation and files.validation_data:
        raise click.UsageError("give either --validation or --validation-data")
    for flag, value in {"--patience": settings.patience, "--save-best": files.best}.items():
        if value and not (settings.validation or files.validation_data):
            raise click.UsageError(f"{flag} follows the validation score: add --validation or --validation-data")
    check_size_names([request.program], settings.sizes)
    data = _read_source("--data", files.data, request)
    if not files.validation_data:
        return data, None
    request = replace(request, tape=data.tape, resumed=None, training=data)
    return data, _read_source("--validation-data", files.validation_data, request)


def _read_source(flag: str, options: Sequence[str], request: Request) -> TrainingData:
    """What the paths are decides which source reads them."""
    settings, given, training = request.settings, list(map(name_and_path, options)), request.training is None
    (name, path), alone = given[0], len(given) == 1
    folders = {name: path for name, path in given if name is not None and path.is_dir()}
    tabular = alone and name is None and path.is_file() and is_table(path)
    if training and (settings.mean or settings.std) and not path.is_dir():
        raise click.UsageError("--mean and --std apply to photographs, and --data is not a folder")
    if training and settings.label and not tabular:
        raise click.UsageError("--label names a table's column, and --data is not a table")
    if alone and name is None and path.is_dir():
        return data_in_folder(path, request)
    if len(folders) == len(given):
        return data_in_pairs(folders, request)
    if not tabular and any(path.is_dir() or (path.is_file() and is_table(path)) for _, path in given):
        raise click.UsageError(
            f"a table or a folder of classes must be the only {flag}, with no name; for masks give x=IMAGES and y=MASKS"
        )
    data = data_in_table(path, request) if tabular else _data_in_arrays(flag, options, request)
    for size, value in settings.sizes.items():
        if value != data.examples.sizes[size]:
            raise InputError(
                f"--size {size}={value} resizes only photographs, and the arrays have {data.examples.sizes[size]}"
            )
    return data


def _data_in_arrays(flag: str, options: Sequence[str], request: Request) -> TrainingData:
    given = read_training_arrays(flag, options, request.program)
    examples = Examples.from_arrays(request.program, given.inputs)
    return TrainingData(examples, examples.fingerprint(), request.tape, given.paths, given.notes)
