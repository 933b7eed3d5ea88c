"""The error of ``cost --estimate`` against the clock. Usage: python -m benchmarks.estimates [WORD ...]"""

import argparse
import tempfile
import time

import numpy as np

import tapegraph as tg
from benchmarks.contenders import Work, feed, record
from tapegraph.reports import calibration
from tapegraph.runtime.devices import choose_target

BATCHES = {
    "MLP": 32,
    "MNIST CNN": 64,
    "ResNet-18": 8,
    "ResNet-50": 4,
    "U-Net": 4,
    "Mixed CNN": 16,
    "MobileNetV2": 8,
    "ViT-tiny": 8,
    "Transformer": 32,
}
WORKS = [
    work
    for model, batch in BATCHES.items()
    for work in (Work(model, 1), Work(model, batch), Work(model, batch, "Adam"))
]


def median_seconds(tape, inputs):
    with tg.Session(tape, "cpu") as session:
        session.run("step", inputs)
        samples = []
        while len(samples) < 3 or sum(samples) < 0.5:
            start = time.perf_counter()
            session.run("step", inputs)
            samples.append(time.perf_counter() - start)
    return float(np.median(samples))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    words = parser.parse_args().words
    start, errors = time.perf_counter(), []
    calibration.calibration_of(choose_target("cpu"))
    print(f"Calibrated in {time.perf_counter() - start:.1f} s\n")
    print("| Work | Estimate, ms | Clock, ms | Error |\n| --- | ---: | ---: | ---: |")
    for work in WORKS:
        if not words or any(word in str(work) for word in words):
            tape = record(work)
            estimate = tg.cost(tape, "step", batch=work.batch, estimate=True).estimated_seconds
            clock = median_seconds(tape, feed(work))
            errors.append(estimate / clock - 1)
            print(f"| {work} | {estimate * 1e3:.3g} | {clock * 1e3:.3g} | {errors[-1]:+.0%} |", flush=True)
    print(f"\nThe median error is {np.median(np.abs(errors)):.0%}, and the worst {np.abs(errors).max():.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as calibration.FOLDER:  # A calibration of this run's own.
        main()
