"""The jobs that take times: training steps beside PyTorch's, and an element-wise chain beside a copy."""

import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np

import tapegraph as tg
from benchmarks import contenders
from benchmarks.contenders import Work
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.executor import Executor
from tapegraph.tape import data_of


class Race(NamedTuple):
    work: Work
    # What is aimed at on an H100: a peer's time over ours.
    targets: dict[str, float]
    allow_tf32: bool = False
    precision: str = "float32"

    def __str__(self):
        return self.work.model + " TF32" * self.allow_tf32 + " bfloat16" * (self.precision == "bfloat16")


# The most telling come first.
RACES = [
    Race(Work("MNIST CNN", 64, "Adam"), {"eager": 2, "graphs": 1.2}),
    Race(Work("MLP", 32, "Adam"), {"eager": 5, "graphs": 1.5}),
    Race(Work("Transformer", 16, "Adam"), {"graphs": 1.2}),
    Race(Work("ResNet-18", 64, "SGD"), {"graphs": 1}),
    Race(Work("ResNet-18", 64, "SGD"), {"graphs": 1}, allow_tf32=True),
    Race(Work("ResNet-18", 64, "SGD"), {}, precision="bfloat16"),
    Race(Work("Transformer", 16, "Adam"), {}, precision="bfloat16"),
    Race(Work("Embedding", 64, "Adam"), {}),
    Race(Work("LeNet-5", 32, "Adam"), {"eager": 5, "graphs": 1.2}),
]
TINY_RACES = [Race(Work("MLP", 2, "Adam"), {"graphs": 1.5})]
# Of a copy's bandwidth, on an H100.
BANDWIDTH_TARGET = 0.8
PEERS = "eager", "graphs"
WITHOUT_CUDNN = "tapegraph without cuDNN"
COMPARED_STEPS = 3


def jobs(tiny):
    peer_device, seconds, repeats = ("cpu", 0.01, 2) if tiny else ("cuda", 0.6, 20)
    found = {str(each): partial(race, each, peer_device, seconds, repeats) for each in (TINY_RACES if tiny else RACES)}
    return found | {"bandwidth": partial(bandwidth, 2**12 if tiny else 2**26, seconds, repeats)}


def median_seconds(steps, seconds, rounds=5):
    """In turn, so that a GPU whose clock drifts treats all alike. Each step waits for its own result."""
    samples = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            end = time.perf_counter() + seconds / rounds
            while (start := time.perf_counter()) < end or not samples[name]:
                step()
                samples[name].append(time.perf_counter() - start)
    return {name: float(np.median(each)) for name, each in samples.items()}


def _executor(tape, **settings):
    """Not a session, which is refused if any kernel fails the self-test. Each job here checks its own results."""
    return closing(Executor(data_of(tape), choose_target("cuda", **settings)))


def race(entry, peer_device, seconds, repeats):
    """Contenders join one at a time, ours first. So one that fails costs none of the figures before it."""
    from benchmarks.on_gpu import launches, pytorch

    work, targets, allow_tf32, precision = entry
    pytorch.configure(allow_tf32)
    yield {"work": str(work), "peer": f"PyTorch {pytorch.torch.__version__} on {peer_device}", "target": targets}
    arrays = contenders.feed(work)
    batch, inputs = pytorch.place(arrays, peer_device)
    steps, losses = {}, {}

    def join(new):
        steps.update(new)
        losses.update({name: [step() for _ in range(COMPARED_STEPS)] for name, step in new.items()})
        return {"losses": losses} | _standings(median_seconds(steps, seconds))

    with tempfile.TemporaryDirectory() as folder:
        weights = contenders.save_weights(work, folder)
        tape = contenders.record(work, weights)
        with ExitStack() as executors:
            for name, key, allow_cudnn in (
                ("tapegraph", "launches", True),
                (WITHOUT_CUDNN, "launches_without_cudnn", False),
            ):
                settings = {"allow_tf32": allow_tf32, "precision": precision, "allow_cudnn": allow_cudnn}
                executor = executors.enter_context(_executor(tape, **settings))
                yield join({name: lambda executor=executor: float(executor.run("step", inputs)["result"])})
                yield {key: (rows := launches.profile(executor, data_of(tape).program("step"), arrays, repeats))}
                if not any(row["kernel"].startswith("cudnn") for row in rows):
                    break
            for peer in PEERS:
                yield join(pytorch.steps(work, weights, batch, peer_device, peer, precision))
    require_alike(losses, rounds=allow_tf32 or precision == "bfloat16")


def _standings(times):
    """A peer counts with its faster layout."""
    peers = [peer for peer in (WITHOUT_CUDNN, *PEERS) if peer in times]
    best = {peer: min(times[name] for name in times if name.startswith(peer)) for peer in peers}
    ratios = {peer: took / times["tapegraph"] for peer, took in best.items()}
    words = [f"{1000 * times['tapegraph']:.4g} ms"]
    words += [f"{ratio:.2f} times as fast as {peer}" for peer, ratio in ratios.items()]
    return {"seconds": times, "speed_up": ratios, "summary": ", ".join(words)}


def require_alike(losses, rounds):
    """A few small steps hardly move a loss, so its change is compared too: that shows the gradients and the update."""
    (first, ours), *others = losses.items()
    tolerance, change = 1e-2 if rounds else 1e-3, ours[-1] - ours[0]
    for name, theirs in others:
        if not (np.allclose(theirs, ours, tolerance, 0) and np.isclose(theirs[-1] - theirs[0], change, 0.1, 0)):
            raise AssertionError(f"the losses are {theirs} for {name}, but {ours} for {first}")


def bandwidth(count, seconds, repeats):
    """An element-wise chain with two reads and a write, beside the driver's own copy."""
    from cuda.bindings import driver

    from tapegraph.runtime.cuda.driver.api import call
    from tapegraph.runtime.cuda.driver.context import context_of
    from tapegraph.runtime.cuda.driver.stream import Stream

    tape, values = tg.Tape(), np.random.default_rng(0).standard_normal((3, count), np.float32)
    a, b, result = map(tape.state, ("a", "b", "result"), values)
    with tape.record("chain"):
        result.copy_(tg.relu(a * 2 + b) * a - 1)
    stream = Stream(context_of(0))
    source, target = stream.allocate(4 * count), stream.allocate(4 * count)

    def copy():
        with stream.context:
            for _ in range(repeats):
                call(driver.cuMemcpyDtoDAsync, target.address, source.address, source.nbytes, stream.handle)
            stream.synchronize()

    with _executor(tape) as executor:
        times = median_seconds(
            {"chain": lambda: list(executor.run_each("chain", [{}] * repeats)), "copy": copy}, seconds
        )
        expected = np.maximum(values[0] * 2 + values[1], 0) * values[0] - 1
        np.testing.assert_allclose(executor.pool.read("result"), expected, rtol=1e-5, atol=1e-5)
    for close in (source.free, target.free, stream.close):
        close()
    rates = {name: arrays * 4 * count * repeats / times[name] for name, arrays in (("chain", 3), ("copy", 2))}
    share = rates["chain"] / rates["copy"]
    summary = f"{rates['chain'] / 1e9:.4g} GB/s, {share:.0%} of a copy's"
    return {"bytes_per_second": rates, "share": share, "target": BANDWIDTH_TARGET, "summary": summary}
