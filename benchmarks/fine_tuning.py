"""Fine-tuning ResNet-18 on photographs, from the command line. It needs timm and torchvision.

python -m benchmarks.fine_tuning speed      an epoch on 224x224 JPEGs, against PyTorch with a DataLoader
python -m benchmarks.fine_tuning memory     peak memory, with ten times the photographs
python -m benchmarks.fine_tuning tutorial   the accuracy of docs/tutorial.md, against the same recipe in PyTorch
"""

import argparse
import csv
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.race import ALLOCATOR
from examples.photographs import sample_photograph

ROOT = Path(__file__).parents[1]
TAPEGRAPH = [sys.executable, "-m", "tapegraph.cli"]
PYTORCH = [sys.executable, "-m", "benchmarks.pytorch_recipe"]
PHOTOGRAPHS = 192
RECIPE = shlex.split("--augment flip,crop --batch-size 32 --lr 0.001 --warmup 2 --clip-norm 1")
OURS = [*TAPEGRAPH, "train", "resnet18.tape", *RECIPE, "--device", "cpu", "--save", "out.tape"]
OURS += shlex.split("--loss cross-entropy --new-head 2 --optimizer adamw --schedule cosine")
OURS += shlex.split("--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225")


def tutorial_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text("utf-8"), re.DOTALL)


def make_tape(size):
    """As the tutorial does. In a process of its own, so that PyTorch's memory counts towards no peak."""
    subprocess.run(
        [sys.executable, "-c", tutorial_blocks("python")[0].replace("64, 64", f"{size}, {size}")], check=True
    )


def write_jpegs(folder, count):
    """Random parts of two photographs, each of which is a class."""
    generator = np.random.default_rng(0)
    for name in ("china", "flower"):
        Path(folder, name).mkdir(parents=True)
        with Image.open(sample_photograph(name)) as image:
            for number in range(count // 2):
                left, top = (generator.integers(size - 224) for size in image.size)
                image.crop((left, top, left + 224, top + 224)).save(Path(folder, name, f"{number}.jpg"), quality=90)


def epoch_seconds(command, epochs):
    """From each epoch's line to the next, which includes our saving. So the first epoch is left out."""
    with subprocess.Popen([*command, "--data", "photos", "--epochs", str(epochs)], stdout=subprocess.PIPE) as process:
        ends = [time.perf_counter() for _ in process.stdout]
    if process.returncode or len(ends) != epochs:
        raise SystemExit(f"{shlex.join(command)} failed")
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def speed(options):
    os.environ["GLIBC_TUNABLES"] = ALLOCATOR
    make_tape(224)
    write_jpegs("photos", PHOTOGRAPHS)
    ours = epoch_seconds(OURS, options.epochs)
    print(f"tapegraph: {ours:.2f} s an epoch of {PHOTOGRAPHS} photographs")
    for workers in ("0", "2"):
        theirs = epoch_seconds([*PYTORCH, *RECIPE, "--size", "224", "--workers", workers], options.epochs)
        print(f"PyTorch with {workers} workers: {theirs:.2f} s, {theirs / ours:.2f} times as long")


def memory(options):
    """Only the head trains, which is quicker, and leaves the photographs a larger share of the memory."""
    make_tape(224)
    # The first run may have to compile, which takes memory of its own.
    for run, count in enumerate((PHOTOGRAPHS, PHOTOGRAPHS, 10 * PHOTOGRAPHS)):
        write_jpegs(folder := f"photos{run}", count)
        process = subprocess.Popen([*OURS, "--freeze", "*", "--data", folder], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit("training failed")
        if run:
            print(f"{count:,} photographs: a peak of {usage.ru_maxrss / 1024:,.0f} MiB")


def tutorial(options):
    _, digits, train, answer, export = (shlex.split(each.replace("\\\n", "")) for each in tutorial_blocks("sh"))
    subprocess.run([sys.executable, ROOT / digits[1], *digits[2:]], check=True)
    make_tape(64)
    shared = "--data", "--augment", "--lr", "--warmup", "--clip-norm", "--epochs", "--batch-size", "--validation"
    recipe = [word for flag in shared for word in (flag, train[train.index(flag) + 1])]
    for seed in options.seeds:
        for command in ([*train, "--seed", seed], answer, export):
            subprocess.run([*TAPEGRAPH, *command[1:]], check=True, stdout=sys.stderr)
        with open("answers.csv", encoding="utf-8") as file:
            ours = statistics.mean(row["class"] == row["file"].split("/")[0] for row in csv.DictReader(file))
        printed = subprocess.check_output([*PYTORCH, *recipe, "--size", "64", "--seed", seed, "--test", "new"])
        print(f"seed {seed}: tapegraph {ours:.1%}, PyTorch {float(printed.split()[-1]):.1%}", flush=True)


def main():
    jobs = {job.__name__: job for job in (speed, memory, tutorial)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--epochs", type=int, default=3, help="for speed; the first is not timed")
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"], help="for tutorial")
    parser.add_argument("--folder", type=Path, help="a new one, in which the files are kept")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        if options.folder:
            options.folder.mkdir()
        with chdir(options.folder or scratch):
            jobs[options.job](options)


if __name__ == "__main__":
    main()
