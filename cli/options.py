"""The arguments and options that several commands share."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tapegraph.cli.models import is_onnx
from tapegraph.files.atomic import check_writable
from tapegraph.files.streams import stream_name
from tapegraph.opcodes.errors import DeviceError, InputError
from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.opcodes.tape_data import Program, TapeData, listing
from tapegraph.runtime.devices import MAX_THREADS, PRECISIONS, byte_count

Command = TypeVar("Command", bound=Callable[..., Any])

# Our own readers report a missing or unreadable file, as a failure and not as wrong usage.
PATH = click.Path(path_type=Path, readable=False)
DEVICE_HELP = "auto, cpu, cuda, cuda:N or reference."


class _Numbers(click.ParamType[tuple[float, ...]]):
    name = "numbers"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            numbers = tuple(map(float, value.split(",")))
        except ValueError:
            numbers = (math.nan,)
        if not all(map(math.isfinite, numbers)):
            self.fail(f"{value!r} is not a number, or numbers between commas", param, ctx)
        return numbers


def _named_sizes(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in texts:
        name, _, digits = (part.strip() for part in text.partition("="))
        if not (name.isidentifier() and re.fullmatch("[0-9]{1,18}", digits) and int(digits)):
            raise click.BadParameter(f"{text!r} is not a name and a number of at least 1, as in length=128")
        if sizes.setdefault(name, int(digits)) != int(digits):
            raise click.BadParameter(f"{name} is given as both {sizes[name]} and {digits}")
    return sizes


def memory_size(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else byte_count(text)
    except DeviceError as error:
        raise click.BadParameter(str(error)) from None


def size_option(help: str) -> Callable[[Command], Command]:
    return click.option("--size", "sizes", multiple=True, callback=_named_sizes, metavar="NAME=N", help=help)


def with_batch(sizes: dict[str, int], batch: int | None) -> dict[str, int]:
    """What ``--size`` and ``--batch`` give together."""
    if batch is not None and sizes.get(BATCH_NAME, batch) != batch:
        raise click.UsageError(f"--batch is {batch}, but --size makes it {sizes[BATCH_NAME]}")
    return sizes if batch is None else {BATCH_NAME: batch, **sizes}


file_argument = click.argument("file", type=PATH)
program_option = click.option("-p", "--program", metavar="NAME", help="Which of the tape's programs.")
device_option = click.option("--device", default="auto", show_default=True, metavar="DEVICE", help=DEVICE_HELP)
threads_option = click.option(
    "--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="CPU threads.  [default: all usable cores]"
)
inputs_option = click.option(
    "-i",
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=ARRAY|ARCHIVE",
    help="An input or a persistent tensor: a .npy file or a photograph. Or several by name: .npz or .safetensors.",
)
mean_option = click.option(
    "--mean", type=_Numbers(), metavar="R,G,B", help="Taken from a photograph's pixels, once scaled to 0..1."
)
std_option = click.option("--std", type=_Numbers(), metavar="R,G,B", help="Then divides them.")


def arithmetic_options(command: Command) -> Command:
    """The settings of a session, as arguments with the names that ``Session`` has for them."""
    precision = click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="float32",
        show_default=True,
        help="With bfloat16, products, convolutions and attention may round their operands, which is faster.",
    )
    tf32 = click.option(
        "--allow-tf32", is_flag=True, help="Let a GPU round the operands of large products to TF32, which is faster."
    )
    winograd = click.option(
        "--no-winograd",
        "allow_winograd",
        flag_value=False,
        default=True,
        help="Compute every convolution as a direct sum, which rounds less.",
    )
    cudnn = click.option(
        "--no-cudnn", "allow_cudnn", flag_value=False, default=True, help="Leave cuDNN unused, even if it is installed."
    )
    memory = click.option(
        "--memory-limit", callback=memory_size, metavar="SIZE", help="Allocate no more, as in 2GiB: recompute to fit."
    )
    return precision(tf32(winograd(cudnn(memory(command)))))


def choose_program(data: TapeData, name: str | None, usual: str | None = None) -> Program:
    """The program that ``-p`` names, else the only one, else the ``usual`` one for the command."""
    if name is not None:
        return data.program(name)
    if not data.programs:
        raise InputError("the tape has no programs")
    if len(data.programs) == 1:
        return next(iter(data.programs.values()))
    if usual is None or usual not in data.programs:
        raise click.UsageError(f"choose a program with -p: the tape has {listing(data.programs)}")
    return data.programs[usual]


def refuse_overwriting(output: Path, *sources: Path) -> None:
    """An output must not replace a file that the command reads."""
    for source in sources if output.exists() else ():
        if source.exists() and os.path.samefile(output, source):
            raise click.UsageError(f"the output would overwrite {str(source)!r}, which this command reads")


def check_outputs(
    file: Path, data_files: list[Path], save: Path | None, other: Path | None, other_is_text: bool = False
) -> None:
    """Before any work is done. ``save`` may replace a tape, and nothing the data. Text may go to a stream."""
    if save is not None:
        refuse_overwriting(save, *data_files, *([file] if file.exists() and is_onnx(file) else []))
        check_writable(save)
    if other is not None:
        refuse_overwriting(other, file, *data_files)
        if not (other_is_text and stream_name(other)):
            check_writable(other)
        if save is not None and os.path.realpath(save) == os.path.realpath(other):
            raise click.UsageError(f"two outputs would both be written to {str(save)!r}")
