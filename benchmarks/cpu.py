"""Whole models on the CPU. Usage: python -m benchmarks.cpu [--threads N] [--avx2] [WORD ... | --timm NAME ...]"""

import argparse
import os
import sys
import tempfile
from functools import partial

from benchmarks import contenders, published
from benchmarks.contenders import Work
from benchmarks.models import MODELS
from benchmarks.published import Published
from benchmarks.race import track

MINILM = "MiniLM inference, 128 tokens"
VIT = "vit_tiny_patch16_224"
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
    *(Published(name, 1) for name in ("resnet50", "efficientnet_b0", VIT, "DistilBERT", "GPT-2")),
    Published(VIT, 8, "Adam"),
    Published("GPT-2", 4, "Adam"),
    *(Published(name, 1, precision="bfloat16") for name in ("resnet50", VIT, "DistilBERT")),
    Published(VIT, 8, "Adam", "bfloat16"),
    Published("GPT-2", 4, "Adam", "bfloat16"),
]
# How far the libraries' results may lie apart.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
# Each library's switch for AVX2. ONNX Runtime has none, and so stays out of such a race.
AVX2 = {
    "TAPEGRAPH_VECTOR_BITS": "256",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # What torch.compile has cached for wider vectors would give NaN.
    "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("build/torchinductor-avx2"),
}


def field(work, folder, threads):
    """The FLOPs of a step, and each library's step."""
    import tapegraph as tg

    if work == MINILM:
        names = "tapegraph", "PyTorch", "ONNX Runtime"
        steps = {name: partial(contenders.minilm_step, name, 128, threads) for name in names}
        return tg.cost(contenders.minilm_tape(128), "predict").flops, steps
    tape, steps = (published.field if isinstance(work, Published) else own_field)(work, folder, threads)
    return tg.cost(tape, "step", batch=work.batch).flops, steps


def own_field(work, folder, threads):
    settings = work, contenders.save_weights(work, folder), threads
    steps = {"tapegraph": contenders.tapegraph_step, "PyTorch": contenders.pytorch_step}
    if len(MODELS[work.model].shape) >= 3:
        steps["PyTorch, channels-last"] = partial(contenders.pytorch_step, channels_last=True)
    if work.optimizer is None:
        steps["ONNX Runtime"] = contenders.onnx_runtime_step
    return contenders.record(work), {name: partial(step, *settings) for name, step in steps.items()}


def chosen_works(options):
    from tapegraph.runtime.cpu.machine import host_machine

    if options.timm:
        return [Published(name, *rest) for name in options.timm for rest in ((1,), (8, "Adam"))]
    works = [work for work in WORKS if not options.words or any(word in str(work) for word in options.words)]
    return [work for work in works if "avx512_bf16" in host_machine().features or "bfloat16" not in str(work)]


def main():
    from benchmarks.peak import peak_flops
    from tapegraph.runtime.devices import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--timm", nargs="+", metavar="NAME", help="time these models, in inference and training")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    options = parser.parse_args()
    os.environ.update(AVX2 if options.avx2 else {})
    rows, peak = [], 0
    for work in chosen_works(options):
        # A virtual machine's two cores may for a while be one real core, so the peak is the best of many moments.
        peak = max(peak, peak_flops(options.threads))
        with tempfile.TemporaryDirectory() as folder, track() as race:
            flops, steps = field(work, folder, options.threads)
            if options.avx2:
                steps.pop("ONNX Runtime", None)
            seconds = race(steps, tolerance=TOLERANCES[getattr(work, "precision", "float32")])
        print(work, *(f"{name} {each * 1e3:.4g} ms" for name, each in seconds.items()), sep="; ", file=sys.stderr)
        ours, peer = seconds.pop("tapegraph"), min(seconds, key=seconds.get)
        cells = f"{work} | {ours * 1e3:.3g} | {peer} | {seconds[peer] * 1e3:.4g} | {seconds[peer] / ours:.2f}"
        rows.append((cells, flops / ours))
    print(f"{options.threads} threads, with an FMA peak of {peak / 1e9:.0f} GFLOP/s\n")
    print("| Work | Ours, ms | Fastest peer | Peer, ms | Ratio | Share of peak |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    for cells, rate in rows:
        print(f"| {cells} | {rate / peak:.0%} |")


if __name__ == "__main__":
    main()
