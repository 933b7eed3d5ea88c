"""``tapegraph train``."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import click

from tapegraph.cli import options
from tapegraph.cli.training_job import TrainingJob
from tapegraph.cli.training_start import Files
from tapegraph.distributed.launch import abort_at_exit, launched_processes, world
from tapegraph.distributed.ranks import Ranks
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.tape_data import listing
from tapegraph.training.batches import DEFAULT_BATCH_SIZE
from tapegraph.training.fine_tuning import LOSSES, OPTIMIZERS
from tapegraph.training.state import AUGMENTATIONS, SCHEDULES

COUNT = click.IntRange(1, 2**31)
AMOUNT = click.FloatRange(0, 1e30)
FRACTION = click.FloatRange(0, 1, max_open=True)
# The first option under each heading of the help.
HEADINGS = {
    "data": "Data",
    "epochs": "Recipe",
    "loss": "Fine-tuning",
    "validation": "Validation",
    "save": "Outputs",
    "distributed": "Running",
}


class _GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: list[tuple[str, list[tuple[str, str]]]] = []
        for parameter in self.get_params(ctx):
            if parameter.name in HEADINGS:
                groups.append((HEADINGS[parameter.name], []))
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)) is not None:
                groups[-1][1].append(record)
        for heading, records in groups:
            with formatter.section(heading):
                formatter.write_dl(records, col_max=24)


def _augmentations(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[str, ...]:
    names = [] if text is None else [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in AUGMENTATIONS]:
        raise click.BadParameter(f"there is no {listing(unknown)}; join any of {listing(AUGMENTATIONS)} with commas")
    return tuple(name for name in AUGMENTATIONS if name in names)


# Settings have no defaults here: one that is left out of a resumed run keeps its saved value.
@click.command("train", cls=_GroupedCommand)
@options.file_argument
@click.option(
    "--data",
    multiple=True,
    required=True,
    metavar="[NAME=]PATH",
    help="A .npz or .safetensors file, a .npy file for each input, a CSV or Parquet table, photographs in a subfolder "
    "for each class, or the two folders x=IMAGES and y=MASKS.",
)
@click.option("--label", metavar="COLUMN", help="A table's column of labels.  [default: y]")
@click.option("--augment", callback=_augmentations, metavar="LIST", help=f"Any of {','.join(AUGMENTATIONS)}.")
@options.size_option("For photographs: the value of a free height or width.")
@options.mean_option
@options.std_option
@click.option("--epochs", type=COUNT, metavar="N", help="Passes over the data.  [default: 1]")
@click.option("--batch-size", type=COUNT, metavar="N", help=f"Examples a step.  [default: {DEFAULT_BATCH_SIZE}]")
@click.option("--lr", type=AMOUNT, metavar="X", help="The learning rate.  [default: the tape's]")
@click.option("--warmup", type=click.IntRange(0, 2**62), metavar="STEPS", help="Raise the rate linearly at first.")
@click.option("--schedule", type=click.Choice(SCHEDULES), help="How the rate changes then.  [default: constant]")
@click.option(
    "--clip-norm", type=click.FloatRange(0, min_open=True), metavar="X", help="Limit the gradients' joint norm."
)
@click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="For shuffling and augmenting.  [default: 0]"
)
@options.program_option
@click.option("--loss", type=click.Choice(LOSSES), help="Derive the training program, with the target y.")
@click.option("--optimizer", type=click.Choice(list(OPTIMIZERS)), help="With --loss.  [default: adam]")
@click.option("--weight-decay", type=AMOUNT, metavar="X", help="With --loss.  [default: 0.01 for adamw, else 0]")
@click.option("--momentum", type=FRACTION, metavar="X", help="With --loss: SGD's, or Adam's first beta.")
@click.option("--freeze", multiple=True, metavar="GLOB", help="With --loss: leave these parameters as they are.")
@click.option("--new-head", type=COUNT, metavar="CLASSES", help="With --loss: replace the last layer.")
@click.option(
    "--validation",
    type=FRACTION,
    metavar="FRACTION",
    help="Hold out this share of the data, and score it after each epoch.",
)
@click.option("--validation-data", multiple=True, metavar="[NAME=]PATH", help="Or score this, given as for --data.")
@click.option("--patience", type=COUNT, metavar="EPOCHS", help="Stop after this many with no better score.")
@click.option("--save", required=True, type=options.PATH, metavar="FILE", help="Written after each epoch.")
@click.option("--save-best", type=options.PATH, metavar="FILE", help="Written after each epoch with a better score.")
@click.option("--log", type=options.PATH, metavar="FILE.csv", help="Write a row for each epoch.")
@click.option("--report", type=options.PATH, metavar="OUT.html", help="Write a page with curves after each epoch.")
@click.option("--resume", is_flag=True, help="Go on from where the last save of this run stopped.")
@click.option("--distributed", is_flag=True, help="Split each batch among the ranks that mpiexec started.")
@options.device_option
@options.threads_option
@options.arithmetic_options
def command(
    file: Path,
    data: tuple[str, ...],
    validation_data: tuple[str, ...],
    save: Path,
    save_best: Path | None,
    log: Path | None,
    report: Path | None,
    resume: bool,
    distributed: bool,
    device: str,
    threads: int | None,
    precision: str,
    allow_tf32: bool,
    allow_winograd: bool,
    allow_cudnn: bool,
    memory_limit: int | None,
    **settings: Any,
) -> None:
    """Train a tape on data, saving it after each epoch and on Ctrl-C."""
    processes, variable = launched_processes()
    if processes > 1 and not distributed:
        raise click.UsageError(
            f"this is one of {processes} processes, which would each train alone and overwrite {str(save)!r}: "
            f"add --distributed, or unset {variable} if they are separate runs"
        )
    ranks = world() if distributed else Ranks()
    with _reported_once(ranks):
        with ranks.together():
            files = Files(file, data, validation_data, save, save_best, log, report)
            job = TrainingJob(files, _given(settings), resume, ranks)
        job.run(
            device=device,
            threads=threads,
            precision=precision,
            allow_tf32=allow_tf32,
            allow_winograd=allow_winograd,
            allow_cudnn=allow_cudnn,
            memory_limit=memory_limit,
        )


@contextmanager
def _reported_once(ranks: Ranks) -> Iterator[None]:
    """Only the first rank prints. All raise the same error, so none is lost."""
    try:
        with ExitStack() as stack:
            if not ranks.leads:
                nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
                stack.enter_context(redirect_stdout(nowhere))
                stack.enter_context(redirect_stderr(nowhere))
            yield
    except (click.ClickException, TapeError, OSError, MemoryError) as error:
        if ranks.leads:
            raise
        raise click.exceptions.Exit(getattr(error, "exit_code", 1)) from None
    except KeyboardInterrupt:
        if ranks.size > 1:
            abort_at_exit()
        raise


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value not in (None, (), {})}
    for name, value in given.items():
        option = "--" + name.replace("_", "-")
        if isinstance(value, float) and math.isnan(value):
            raise click.UsageError(f"{option} must be a number, not nan")
        if name in ("optimizer", "weight_decay", "momentum", "freeze", "new_head") and "loss" not in given:
            raise click.UsageError(f"{option} shapes a derived training program, so it needs --loss")
    return given
