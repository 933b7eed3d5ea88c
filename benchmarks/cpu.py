"""Whole models on the CPU. Usage: python -m benchmarks.cpu [--threads N] [WORD ...]"""

import argparse
import tempfile
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import Work
from benchmarks.models import MODELS
from benchmarks.race import track

MINILM = "MiniLM inference, 128 tokens"
WORKS = [
    Work("MLP", 32, "Adam"),
    Work("LeNet-5", 32, "Adam"),
    Work("MNIST CNN", 64, "Adam"),
    Work("ResNet-18", 16, "SGD"),
    Work("U-Net", 4, "Adam"),
    Work("3-D U-Net", 2, "Adam"),
    Work("Mixed CNN", 16, "Adam"),
    Work("ResNet-18", 1),
    Work("ResNet-18", 16),
    Work("ResNet-50", 1),
    Work("MobileNetV2", 1),
    MINILM,
]


def field(work, folder, threads):
    if work == MINILM:
        return {
            name: partial(contenders.minilm_step, name, 128, threads)
            for name in ("tapegraph", "PyTorch", "ONNX Runtime")
        }
    settings = work, contenders.save_weights(work, folder), threads
    steps = {"tapegraph": contenders.tapegraph_step, "PyTorch": contenders.pytorch_step}
    if len(MODELS[work.model].shape) >= 3:
        steps["PyTorch, channels-last"] = partial(contenders.pytorch_step, channels_last=True)
    if work.optimizer is None:
        steps["ONNX Runtime"] = contenders.onnx_runtime_step
    return {name: partial(step, *settings) for name, step in steps.items()}


def flops(work):
    import tapegraph as tg

    if work == MINILM:
        return tg.cost(contenders.minilm_tape(128), "predict").flops
    return tg.cost(contenders.record(work), "step", batch=work.batch).flops


def main():
    from benchmarks.peak import peak_flops
    from tapegraph.runtime.devices import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    rows, peak = [], 0
    for work in WORKS:
        if options.words and not any(word in str(work) for word in options.words):
            continue
        # A virtual machine's two cores may for a while be one real core, so the peak is the best of many moments.
        peak = max(peak, peak_flops(options.threads))
        with tempfile.TemporaryDirectory() as folder, track() as race:
            seconds = race(field(work, folder, options.threads))
        ours, peer = seconds.pop("tapegraph"), min(seconds, key=seconds.get)
        rows.append(
            (
                f"{work} | {ours * 1e3:.3g} | {peer} | {seconds[peer] * 1e3:.4g} | {seconds[peer] / ours:.2f}",
                flops(work) / ours,
            )
        )
    print(f"{options.threads} threads, with an FMA peak of {peak / 1e9:.0f} GFLOP/s\n")
    print("| Work | Ours, ms | Fastest peer | Peer, ms | Ratio | Share of peak |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    for cells, rate in rows:
        print(f"| {cells} | {rate / peak:.0%} |")


if __name__ == "__main__":
    main()
