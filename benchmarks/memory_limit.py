"""Training steps under a memory limit, beside torch.utils.checkpoint. Usage: python -m benchmarks.memory_limit"""

import tempfile
from functools import partial

import tapegraph as tg
from benchmarks import contenders
from benchmarks.contenders import Work
from benchmarks.footprint import OURS, THEIRS, Processes
from benchmarks.race import track
from tapegraph.runtime.devices import usable_cores

# With the share of its temporary bytes that each must fit into.
WORKS = {Work("ResNet-50", 24, "SGD"): 0.4, Work("ViT-tiny", 32, "Adam"): 0.25}


def compare(work, share, folder, threads):
    processes = Processes(work, folder, threads)
    tape = tg.load(processes.tape)
    usual = tg.cost(tape, "step", batch=work.batch)
    limit = usual.memory.session_bytes - int((1 - share) * usual.temporary_bytes)
    sides = {
        "tapegraph": (contenders.tapegraph_step, OURS, {"memory_limit": None}),
        f"tapegraph in {share:.0%}": (contenders.tapegraph_step, OURS, {"memory_limit": limit}),
        "PyTorch": (contenders.pytorch_step, THEIRS, {"channels_last": True}),
        "PyTorch, each block checkpointed": (
            contenders.pytorch_step,
            THEIRS,
            {"channels_last": True, "checkpointed": True},
        ),
    }
    peaks = {name: processes.run(script, 2, options=f"**{options}")[2] for name, (_, script, options) in sides.items()}
    with track() as race:
        steps = {
            name: partial(step, work, processes.weights, threads, **options)
            for name, (step, _, options) in sides.items()
        }
        seconds = race(steps, rounds=2)
    for name, (_, script, options) in sides.items():
        planned = tg.cost(tape, "step", batch=work.batch, **options).memory.session_bytes if script is OURS else None
        cells = f"{planned / 1e9:.2f}" if planned else "", f"{peaks[name] / 1e9:.2f}", f"{seconds[name]:.2f}"
        print(f"| {work} | {name} | {' | '.join(cells)} | {seconds[name] / seconds['tapegraph']:.2f} |", flush=True)


def main():
    print("| Work | Run by | Session, GB | Process's peak, GB | Seconds | Over ours with no limit |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for work, share in WORKS.items():
        with tempfile.TemporaryDirectory() as folder:
            compare(work, share, folder, usable_cores())


if __name__ == "__main__":
    main()
