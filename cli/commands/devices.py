"""``tapegraph devices``."""

import platform
import warnings

import click

from tapegraph.cli.output import say
from tapegraph.runtime.devices import choose_target, cuda_devices, cuda_problem, usable_cores
from tapegraph.self_test.comparison import run_trials
from tapegraph.self_test.trials import TRIALS
from tapegraph.self_test.versions import versions


@click.command("devices")
@click.option(
    "--check", is_flag=True, help="Try every kind of kernel on each device, and print what a bug report needs."
)
def command(check: bool) -> None:
    """List the devices that can run a tape here."""
    say(f"cpu        {platform.machine()}, threads: {usable_cores()}")
    say("reference  plain NumPy, for checking the others")
    gpus = dict(line.split(maxsplit=1) for line in cuda_devices())
    for name, description in gpus.items():
        say(f"{name:<10} {description}")
    if (problem := cuda_problem()) is not None:
        say(f"cuda       not usable: {problem}")
    say(f"auto       means {choose_target('auto').name}")
    if check:
        say("\n" + "\n".join(f"{name:<17} {version}" for name, version in versions().items()))
        usable = [name for ordinal, name in enumerate(gpus) if cuda_problem(ordinal) is None]
        if failures := sum(map(_check, ["cpu", *usable])):
            raise click.ClickException(f"{failures} of the trials failed: please report it, with all of this output")


def _check(device: str) -> int:
    """Print a line for each trial, and return how many failed."""
    failures = 0
    say("")
    with warnings.catch_warnings():
        # A session would go on with our own kernels, and so hide the fault.
        warnings.filterwarnings("error", "(cuBLAS|cuDNN) failed")
        for trial, kernels, fault in run_trials(TRIALS, choose_target(device)):
            line = f"{device:<7} {'FAILED' if fault else 'ok':<7} {trial:<30} {', '.join(kernels)}"
            say(line if fault is None else f"{line}: {fault}")
            failures += fault is not None
    return failures
