"""Planning, each time in a new process. Usage: python -m benchmarks.planning [--against CHECKOUT] [WORD ...]

With ``--against``, the same work also runs on the tapegraph in another folder, such as an earlier release's.
"""

import argparse
import gc
import inspect
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of

BATCH, THREADS = 16, 2


def resnet():
    return record(Work("ResNet-50", BATCH, "SGD"))


def many_commands():
    """25,000 small residual layers, of four commands each."""
    tape = tg.Tape()
    weight, bias = tape.parameter("w", np.eye(16, dtype=np.float32)), tape.parameter("b", np.zeros(16, np.float32))
    with tape.record("step"):
        x = tape.input("x", ("batch", 16))
        for _ in range(25_000):
            x = x + tg.tanh(x @ weight + bias)
        tape.output("result", x)
    return tape


def lstm():
    tape = tg.Tape(seed=0)
    module = tape.add(tg.nn.LSTM(32, 64, batch_first=True, bidirectional=True))
    with tape.record("step"):
        y, _ = module(tape.input("x", ("batch", 200, 32)))
        loss = (y * y).mean()
        loss.backward()
        tg.optim.Adam(tape.parameters()).step()
        tape.output("result", loss)
    return tape


def plan(tape):
    # Release 0.1 has no size but the batch.
    sizes = {"batch": BATCH} if "sizes" in inspect.signature(make_plan).parameters else BATCH
    return make_plan(data_of(tape), data_of(tape).programs["step"], sizes, choose_target("cpu", THREADS))


def plan_as_a_session(tape):
    """It looks on disk first, where the release can."""
    if (plan_cache := sys.modules.get("tapegraph.runtime.plan_cache")) is None:
        return plan(tape)
    cache = plan_cache.PlanCache(data_of(tape), choose_target("cpu", THREADS))
    return cache.plan(data_of(tape).programs["step"], {"batch": BATCH}, ())


def first_step(tape):
    session = tg.Session(tape, "cpu", THREADS)
    return session, session.run("step", {"x": np.ones((BATCH, 200, 32), np.float32)})


# How the tape is recorded, what is timed, and whether the process finds an earlier one's plans.
WORKS = {
    "Planning a ResNet-50 training step": (resnet, plan, False),
    "The ResNet's plan in a second process": (resnet, plan_as_a_session, True),
    "Planning 100,000 commands": (many_commands, plan, False),
    "First training step of a 200-step bidirectional LSTM": (lstm, first_step, False),
    "The LSTM's first step in a second process": (lstm, first_step, True),
}


def print_seconds(work, plans):
    """Plans go to a folder of the benchmark's own. Kernels stay in the usual cache."""
    if plan_cache := sys.modules.get("tapegraph.runtime.plan_cache"):
        plan_cache.FOLDER = plans
    recorded, timed, _ = WORKS[work]
    tape = recorded()
    # Neither importing nor the recording's garbage is part of the time.
    choose_target("cpu").module("planning")
    gc.collect()
    start = time.perf_counter()
    made = timed(tape)
    print(time.perf_counter() - start)
    del made  # Freeing it is no part of the time.


def seconds_in(checkout, work, plans):
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['print_seconds'](*sys.argv[2:])"
    return float(subprocess.check_output([sys.executable, "-c", code, __file__, work, plans], cwd=checkout))


def median_seconds(checkouts, work, rounds):
    _, timed, shares_plans = WORKS[work]
    with tempfile.TemporaryDirectory() as folder:
        if timed is not plan:  # This compiles the kernels, and stores the plan.
            for checkout in checkouts:
                seconds_in(checkout, work, folder)
        folders = [folder if shares_plans else str(Path(folder, str(number))) for number in range(rounds)]
        samples = [[seconds_in(checkout, work, plans) for checkout in checkouts] for plans in folders]
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *filter(None, [options.against])]
    columns = ["Seconds", *(["The other, seconds", "Ratio"] if options.against else [])]
    print(f"| Work | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for work in WORKS:
        if not options.words or any(word in work for word in options.words):
            ours, *other = median_seconds(checkouts, work, options.rounds)
            cells = ours, *other, *(each / ours for each in other)
            print(f"| {work} | {' | '.join(f'{cell:.3g}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
