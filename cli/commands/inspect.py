"""``tapegraph inspect``."""

import json
from functools import partial
from pathlib import Path

import click

from tapegraph.cli.models import read_model
from tapegraph.cli.options import DEVICE_HELP, file_argument, program_option, size_option, with_batch
from tapegraph.cli.output import say
from tapegraph.reports.batches import at_sizes, check_size_names
from tapegraph.reports.contents import describe_tape, tape_listing
from tapegraph.reports.dot import dot_text
from tapegraph.reports.table import stdout_style
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.printer import planning_text


@click.command("inspect")
@file_argument
@program_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--dot", is_flag=True, help="Print the graph for Graphviz, coloured by cost.")
@click.option("--plan", is_flag=True, help="Print the primitives after each pass, then the kernels and the arena.")
@click.option("--device", metavar="DEVICE", help=f"With --plan: {DEVICE_HELP}  [default: cpu]")
@click.option("--batch", type=click.IntRange(1), metavar="N", help="With --plan.  [default: 1, if the program allows]")
@size_option("With --plan or --dot: the value of another free size.")
def command(
    file: Path,
    program: str | None,
    as_json: bool,
    dot: bool,
    plan: bool,
    device: str | None,
    batch: int | None,
    sizes: dict[str, int],
) -> None:
    """List a tape's tensors, programs and commands."""
    if as_json and dot:
        raise click.UsageError("give --json or --dot, not both")
    if plan and (as_json or dot):
        raise click.UsageError("--plan prints text, so it goes with neither --json nor --dot")
    if not plan and (device or batch):
        raise click.UsageError("--device and --batch need --plan")
    if sizes and not (plan or dot):
        raise click.UsageError("--size needs --plan or --dot")
    data = read_model(file, values=False)
    programs = list(data.programs.values()) if program is None else [data.program(program)]
    check_size_names(programs, sizes := with_batch(sizes, batch))
    if as_json:
        click.echo(json.dumps(describe_tape(data, programs), indent=2))
    elif plan:
        target = choose_target(device or "cpu")
        texts = (at_sizes(each, sizes, partial(planning_text, data, each, target=target))[1] for each in programs)
        say("\n\n".join(texts))
    elif dot:
        click.echo(dot_text(data, programs, sizes))
    else:
        click.echo("\n\n".join(tape_listing(data, programs, *stdout_style())))
