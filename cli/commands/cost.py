"""``tapegraph cost``."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from tapegraph.cli.inputs import read_inputs
from tapegraph.cli.models import read_model
from tapegraph.cli.options import (
    DEVICE_HELP,
    PATH,
    arithmetic_options,
    choose_program,
    file_argument,
    inputs_option,
    memory_size,
    program_option,
    refuse_overwriting,
    size_option,
    threads_option,
    with_batch,
)
from tapegraph.cli.output import note
from tapegraph.files.atomic import write_text
from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.opcodes.tape_data import Program
from tapegraph.reports.batches import at_sizes, check_size_names, fit_batch, has_batch_axis, other_sizes
from tapegraph.reports.cost import describe_cost
from tapegraph.reports.findings import Findings
from tapegraph.reports.measure import measure_plan
from tapegraph.reports.table import stdout_style, terminal_text
from tapegraph.reports.traffic import describe_traffic
from tapegraph.reports.watch import with_values
from tapegraph.runtime.arrays import input_sizes
from tapegraph.runtime.collector import collector_paused
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.self_test.trust import trusted_target


@click.command("cost")
@file_argument
@program_option
@click.option(
    "--batch", type=click.IntRange(1), metavar="N", help="The batch size.  [default: 1, if the program allows]"
)
@size_option("The value of another free size.")
@click.option("--fit", callback=memory_size, metavar="SIZE", help="Use the largest batch that fits, as in --fit 2GiB.")
@click.option("--device", default="cpu", show_default=True, metavar="DEVICE", help=DEVICE_HELP)
@threads_option
@arithmetic_options
@click.option("--ranks", type=click.IntRange(1, 2**31), metavar="N", help="Add the bytes that a step on N ranks sends.")
@click.option("--estimate", is_flag=True, help="Predict the time on this machine, without running the program.")
@click.option("--measure", "timed", is_flag=True, help="Run the program, on a copy of the tape, and time each kernel.")
@inputs_option
@click.option("--trace", "trace_path", type=PATH, metavar="FILE", help="Measure, and write a trace for Perfetto.")
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Fold the rows to layers of this depth.")
@click.option(
    "--sort", type=click.Choice(["index", "flops", "bytes", "intensity", "parameters", "time"]), help="Order the rows."
)
@click.option("--top", type=click.IntRange(1), metavar="N", help="Show only the first N rows of that order.")
@click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv", "html"]), default="table", show_default=True
)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Write the report here, not to stdout.")
@collector_paused()
def command(
    file: Path,
    program: str | None,
    batch: int | None,
    sizes: dict[str, int],
    fit: int | None,
    device: str,
    threads: int | None,
    ranks: int | None,
    estimate: bool,
    timed: bool,
    inputs: tuple[str, ...],
    trace_path: Path | None,
    depth: int | None,
    sort: str | None,
    top: int | None,
    form: str,
    output: Path | None,
    **switches: Any,
) -> None:
    """Report a program's FLOPs, memory and time.

    Without --measure or --estimate nothing runs, and the device need not be present.
    """
    timed = timed or trace_path is not None
    sizes = with_batch(sizes, batch)
    if (BATCH_NAME in sizes) + (fit is not None) + bool(inputs) > 1:
        raise click.UsageError("--batch, --fit and -i each set the batch size: give only one of them")
    if sizes and inputs:
        raise click.UsageError("--size and -i each set the sizes: give only one of them")
    if inputs and not timed:
        raise click.UsageError("-i needs --measure")
    if sort == "time" and not (timed or estimate):
        raise click.UsageError("--sort time needs --measure or --estimate")
    if output is not None and trace_path is not None and output.resolve() == trace_path.resolve():
        raise click.UsageError("-o and --trace name the same file")
    if ranks is not None and form not in ("table", "json"):
        raise click.UsageError(f"--ranks is shown in a table or in JSON, not in {form.upper()}")
    if form == "html":
        depth = None  # The page holds every layer, and folds them itself.
    target = (trusted_target if timed or estimate else choose_target)(device, threads, **switches)
    data = read_model(file, values=timed)
    show_all = program is None and form == "table" and trace_path is None and bool(data.programs)
    programs = list(data.programs.values()) if show_all else [choose_program(data, program)]
    check_size_names(programs, sizes)
    if fit is not None:
        programs = [each for each in programs if has_batch_axis(each)] or programs
    given = read_inputs(inputs, data, programs) if inputs else None
    for path in filter(None, (output, trace_path)):
        refuse_overwriting(path, file, *(given.paths if given else ()))
    if given is not None:
        data = with_values(data, given.persistent)

    def examine(chosen: Program) -> Findings:
        arrays = None if given is None else given.inputs_of(chosen)
        wanted = sizes if arrays is None else input_sizes(chosen, [array.shape for array in arrays.values()])
        if fitted := None if fit is None else fit_batch(data, chosen, sizes, target, fit):
            wanted = {BATCH_NAME: fitted.batch, **sizes}
        found, plan = at_sizes(chosen, wanted, partial(make_plan, data, chosen, target=target))
        measured = measure_plan(data, chosen, plan, arrays) if timed else None
        traffic = (
            None if ranks is None else describe_traffic(data, chosen.with_sizes(other_sizes(chosen, found)), ranks)
        )
        return Findings(describe_cost(data, chosen, found, plan, measured, depth, estimate), fitted, sort, top, traffic)

    if sizes.get(BATCH_NAME, 1) > 1 and not any(map(has_batch_axis, programs)):
        note(
            f"no input has a {BATCH_NAME!r} axis, so the figures are for the sizes that the file fixes. "
            "`tapegraph import --shape` frees an ONNX model's batch"
        )
    first, *others = map(examine, programs)
    if form == "table":
        tables = [table for findings in (first, *others) for table in findings.tables()]
        text = terminal_text(tables, *(stdout_style() if output is None else ()))
    else:
        text = {"json": first.json, "csv": first.csv, "html": first.html}[form]()
    if output is None:
        click.echo(text)
    else:
        write_text(output, text + "\n")
    if trace_path is not None:
        write_text(trace_path, first.trace() + "\n")
