"""Start-up time and peak memory, each in a new process. Usage: python -m benchmarks.footprint"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import contenders
from benchmarks.contenders import Work
from benchmarks.race import require_equal

START, MEMORY = Work("MNIST CNN", 64, "Adam"), Work("ResNet-18", 16, "SGD")
OURS = """
import tapegraph as tg
session, inputs = tg.Session(tg.load({tape!r}), "cpu", {threads}, {options}), contenders.feed(work)
step = lambda: session.run("step", inputs)["result"]
"""
THEIRS = "step = contenders.pytorch_step(work, {weights!r}, {threads}, {options})"
# The kernel's own count, as ru_maxrss would begin at the parent's.
REPORT = """
results = [float(step()) for _ in range({steps})]
print(results[0], next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


class Processes:
    def __init__(self, work, folder, threads):
        self.work, self.folder, self.threads = work, folder, threads
        self.weights, self.tape = str(contenders.save_weights(work, folder)), str(Path(folder, "model.tape"))
        contenders.record(work, self.weights).save(self.tape)

    def run(self, script, steps=1, cold=False, options=""):
        """The first result, the seconds, and the peak resident bytes."""
        settings = {"tape": self.tape, "weights": self.weights, "threads": self.threads, "options": options}
        head = f"from benchmarks import contenders\nwork = contenders.{self.work!r}\n"
        code = head + (script + REPORT).format(steps=steps, **settings)
        empty = tempfile.mkdtemp(dir=self.folder)
        caches = dict.fromkeys(("TAPEGRAPH_CACHE", "TORCHINDUCTOR_CACHE_DIR"), empty) if cold else {}
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | caches, text=True)
        result, kilobytes = map(float, output.split())
        return result, time.perf_counter() - start, 1024 * kilobytes

    def compare(self, peers, rounds, **settings):
        """Ours and the peers in turn. Returns the median seconds and bytes of ours, and of the best peer."""
        sides = {"tapegraph": (OURS, ""), **{options: (THEIRS, options) for options in peers}}
        runs = {name: [] for name in sides}
        for _ in range(rounds):
            for name, (script, options) in sides.items():
                runs[name].append(self.run(script, options=options, **settings))
        require_equal({name: each[0][0] for name, each in runs.items()}, 1e-3)
        ours, *theirs = (
            [statistics.median(column) for column in zip(*each, strict=True)][1:] for each in runs.values()
        )
        return ours, np.min(theirs, axis=0)


def row(what, ours, theirs, unit):
    print(f"| {what} | {ours:.3g} {unit} | {theirs:.3g} {unit} | {ours / theirs:.2f} |", flush=True)


def main():
    from tapegraph.runtime.devices import usable_cores

    eager = "channels_last=False", "channels_last=True"
    print("| Measure | Ours | PyTorch | Ours over theirs |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(START, folder, usable_cores())
        processes.run(OURS)
        ours, theirs = processes.compare(eager[:1], rounds=5)
        row(f"Warm start: {START}", ours[0], theirs[0], "s")
        ours, theirs = processes.compare(["compiled=True"], rounds=1, cold=True)
        row("Cold start, against `torch.compile`", ours[0], theirs[0], "s")
        processes = Processes(MEMORY, folder, usable_cores())
        processes.run(OURS)
        ours, theirs = processes.compare(eager, rounds=1, steps=3)
        row(f"Peak resident memory: {MEMORY}", ours[1] / 1e9, theirs[1] / 1e9, "GB")


if __name__ == "__main__":
    main()
