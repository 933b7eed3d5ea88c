"""``tapegraph diff``."""

from pathlib import Path
from typing import Any

import click

from tapegraph.cli.inputs import read_inputs
from tapegraph.cli.options import (
    DEVICE_HELP,
    arithmetic_options,
    choose_program,
    file_argument,
    inputs_option,
    program_option,
)
from tapegraph.cli.output import say
from tapegraph.files.tape_file import read_tape
from tapegraph.reports.difference import describe_difference, first_difference
from tapegraph.reports.text import counted
from tapegraph.reports.watch import WatchedRun, place_of, with_values
from tapegraph.runtime.devices import choose_target


@click.command("diff")
@file_argument
@program_option
@inputs_option
@click.option("--device", required=True, metavar="DEVICE", help=f"The device in doubt: {DEVICE_HELP}")
@click.option("--against", required=True, metavar="DEVICE", help="The device to compare it with.")
@arithmetic_options
def command(
    file: Path, program: str | None, inputs: tuple[str, ...], device: str, against: str, **switches: Any
) -> None:
    """Name the first command that differs between two devices."""
    # No self-test: a device that fails it is the one to examine.
    first, second = choose_target(device, None, **switches), choose_target(against)
    data = read_tape(file)
    chosen = choose_program(data, program, usual="predict")
    given = read_inputs(inputs, data, [chosen])
    run = WatchedRun(with_values(data, given.persistent), chosen.name, given.inputs)
    found = first_difference(run, first, second)
    if found is not None and found.wrong:
        say(f"program {chosen.name!r}: {describe_difference(found, first, second)}")
        raise click.exceptions.Exit(1)
    say(f"program {chosen.name!r}: {first.name} and {second.name} agree on {counted(len(run.commands), 'command')}")
    if found is not None and found.error:
        say(f"  closest: {place_of(found.command)}\n  error {found.error:.3g}, tolerance {found.tolerance:.3g}")
