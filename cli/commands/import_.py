"""``tapegraph import``."""

import re
from pathlib import Path

import click

from tapegraph.arguments import SizeLike
from tapegraph.cli import options
from tapegraph.cli.models import is_onnx
from tapegraph.cli.output import note, say, summary
from tapegraph.dart_import import from_commands
from tapegraph.files.arrays import read_archive
from tapegraph.files.atomic import reading
from tapegraph.onnx.importer import from_onnx
from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.tape import Tape, data_of
from tapegraph.training_notes import training_notes

Shapes = dict[str, list[SizeLike]]


def _shapes(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> Shapes:
    shapes: Shapes = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        if not name or not all(size.isidentifier() or re.fullmatch("[0-9]{1,18}", size) for size in sizes):
            raise click.BadParameter(f"{text!r} is not of the form NAME={BATCH_NAME},3,224,224")
        shapes[name] = [size if size.isidentifier() else int(size) for size in sizes]
    return shapes


@click.command("import")
@click.argument("sources", nargs=-1, required=True, type=options.PATH, metavar="MODEL.onnx|A.bin...")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_shapes,
    metavar="NAME=batch,3,224,224",
    help="An ONNX input's sizes, as numbers or names: to fix or rename open ones, or to free a fixed batch.",
)
@click.option("--tensors", "pool", type=options.PATH, metavar="POOL", help="The raw tapes' tensors, as an archive.")
@click.option("-o", "--output", required=True, type=options.PATH, metavar="FILE", help="The tape to write.")
def command(sources: tuple[Path, ...], shapes: Shapes, pool: Path | None, output: Path) -> None:
    """Make a tape from an ONNX model, or from raw Dart tapes."""
    options.refuse_overwriting(output, *sources, *filter(None, [pool]))
    if any(source.suffix.lower() == ".onnx" or is_onnx(source) for source in sources):
        if len(sources) > 1 or pool is not None:
            raise click.UsageError("an ONNX model is imported by itself, with no other file and no --tensors")
        tape = from_onnx(sources[0], shapes)
    elif pool is None:
        raise click.UsageError("raw tapes need --tensors POOL, a .safetensors or .npz file with a tensor for every id")
    elif shapes:
        raise click.UsageError("--shape is for ONNX models: raw tapes take their shapes from --tensors")
    else:
        tape = _from_raw_tapes(sources, pool)
    tape.save(output)
    for each in training_notes(data_of(tape)):
        note(f"note for training: {each}")
    say(f"{output}: {summary(data_of(tape))}")


def _from_raw_tapes(sources: tuple[Path, ...], pool: Path) -> Tape:
    programs: dict[str, bytes] = {}
    for source in sources:
        if source.stem in programs:
            raise click.UsageError(f"two files would both give the program {source.stem!r}: rename one")
        with reading(source) as file:
            programs[source.stem] = file.read()
    return from_commands(programs, read_archive(pool))
