"""Two ranks of one thread against one, and against PyTorch on gloo. Usage: python -m benchmarks.distributed"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tapegraph as tg
from benchmarks import contenders
from benchmarks.race import ALLOCATOR, require_equal
from tapegraph.distributed.ranks import Ranks

WORK = contenders.Work("MNIST CNN", 128, "Adam")
RANKS = 2
ALONE = "tapegraph, 1 process of 1 thread"


def own_slice(ranks):
    return {name: np.array_split(array, ranks.size)[ranks.rank] for name, array in contenders.feed(WORK).items()}


def tapegraph_step(ranks, weights):
    session, inputs = tg.Session(contenders.record(WORK, weights), "cpu", 1, comm=ranks.comm), own_slice(ranks)
    return lambda: session.run("step", inputs)["result"]


def pytorch_step(ranks, weights, channels_last):
    """Its loss is that of this rank's slice."""
    import torch

    torch.set_num_threads(1)
    if not torch.distributed.is_initialized():
        store = weights.with_name("store").as_uri()
        torch.distributed.init_process_group("gloo", store, rank=ranks.rank, world_size=ranks.size)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    module = contenders.pytorch_module(WORK, weights).to(memory_format=layout)
    parallel = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, static_graph=True)
    x, y = map(torch.from_numpy, own_slice(ranks).values())
    x = x.contiguous(memory_format=layout)
    optimizer = torch.optim.Adam(module.parameters(), fused=True, **contenders.OPTIMIZERS[WORK.optimizer])

    def step():
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(parallel(x), y)).backward()
        optimizer.step()
        return loss.item()

    return step


def timed(step, count):
    step()  # Warms the caches, and brings the ranks into step.
    marks = [time.perf_counter()]
    for _ in range(count):
        step()
        marks.append(time.perf_counter())
    return np.diff(marks)


def race(weights, rounds):
    """On each rank. While rank 0 runs a contender by itself, the other sleeps."""
    from mpi4py import MPI

    ranks = Ranks(MPI.COMM_WORLD)
    steps = {
        ALONE: contenders.tapegraph_step(WORK, weights, 1) if ranks.leads else None,
        f"tapegraph, 1 process of {RANKS} threads": contenders.tapegraph_step(WORK, weights, RANKS)
        if ranks.leads
        else None,
        f"tapegraph, {RANKS} ranks of 1 thread": tapegraph_step(ranks, weights),
        f"PyTorch DDP on gloo, {RANKS} ranks of 1 thread": pytorch_step(ranks, weights, channels_last=False),
        "The same, channels-last": pytorch_step(ranks, weights, channels_last=True),
    }
    losses = {}
    for name, step in steps.items():
        # Three steps, so that the later ones show the updates.
        gathered = ranks.gather(lambda step=step: step and [step() for _ in range(3)])
        losses[name] = np.mean([each for each in gathered if each], axis=0)
    require_equal(losses, 1e-4)
    samples = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name] += ranks.gather(lambda step=step: step and list(timed(step, 4)))[0]
    if ranks.leads:
        seconds = {name: np.median(each) for name, each in samples.items()}
        print("| Contender | ms a step | Speed |\n| --- | ---: | ---: |")
        for name, each in seconds.items():
            print(f"| {name} | {each * 1e3:.1f} | {seconds[ALONE] / each:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="how often each contender takes its turn")
    parser.add_argument("--weights", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.weights:
        race(options.weights, options.rounds)
        return
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    settings = {
        "GLIBC_TUNABLES": ALLOCATOR,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, "-m", "mpi4py", "-m", __spec__.name, f"--rounds={options.rounds}"]
        rank.append(f"--weights={contenders.save_weights(WORK, folder)}")
        sys.exit(subprocess.run([mpiexec, "-n", str(RANKS), *rank], env=os.environ | settings).returncode)


if __name__ == "__main__":
    main()
