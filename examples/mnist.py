"""Records the classic MNIST network as a tape, then trains, runs and costs it from the command line.

python examples/mnist.py build/demo
"""

import argparse
import math
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from digits import CREDIT, load_digits

import tapegraph as tg


def record_network(seed=0):
    tape = tg.Tape(seed)
    generator = np.random.default_rng(seed)

    def layer(name, *shape):
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        weight, bias = (generator.uniform(-bound, bound, size).astype(np.float32) for size in (shape, shape[0]))
        return tape.parameter(f"{name}.weight", weight), tape.parameter(f"{name}.bias", bias)

    conv1, conv2 = layer("conv1", 32, 1, 3, 3), layer("conv2", 64, 32, 3, 3)
    fc1, fc2 = layer("fc1", 128, 9216), layer("fc2", 10, 128)

    def network():
        x = tape.input("x", ("batch", 1, 28, 28))
        with tape.scope("conv1"):
            x = tg.relu(tg.conv2d(x, *conv1))
        with tape.scope("conv2"):
            x = tg.max_pool2d(tg.relu(tg.conv2d(x, *conv2)), 2)
        with tape.scope("fc1"):
            x = tg.relu(tg.linear(x.flatten(1), *fc1))
        with tape.scope("fc2"):
            return tg.linear(x, *fc2)

    with tape.record("train"):
        loss = tg.cross_entropy(network(), tape.input("y", ("batch",), dtype="int64"))
        loss.backward()
        tg.optim.Adam(tape.parameters(), lr=3e-3).step()
        tape.output("loss", loss)

    with tape.record("predict"):
        tape.output("logits", network())
    return tape


def tapegraph(*arguments):
    words = [str(argument) for argument in arguments]
    print(f"\n$ tapegraph {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "tapegraph.cli", *words]).returncode:
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the tapes and the data go")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--train", type=int, default=4000, help="how many digits to train on")
    parser.add_argument("--test", type=int, default=1000, help="how many others to test on")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    folder, device = options.folder, ("--device", options.device)
    if options.precision != "float32":
        device += "--precision", options.precision

    folder.mkdir(parents=True, exist_ok=True)
    untrained, trained, data = folder / "cnn.tape", folder / "trained.tape", folder / "train.npz"
    images, results = folder / "test_images.npy", folder / "results.npz"
    train, test = load_digits(options.train, options.test)
    np.savez(data, **train)
    np.save(images, test["x"])
    record_network().save(untrained)
    print(f"{CREDIT}\nRecorded the network, its backward pass and Adam in {untrained}")

    course = "--epochs", options.epochs, "--schedule", "cosine"
    tapegraph("train", untrained, "--data", data, *course, *device, "--save", trained)
    tapegraph("run", trained, "-i", f"x={images}", *device, "-o", results)
    tapegraph("cost", trained, "-p", "train", "--batch", 64, "--sort", "flops", "--top", 8)

    accuracy = np.mean(np.load(results)["logits"].argmax(axis=1) == test["y"])
    print(f"\nAccuracy on {options.test:,} digits that it has not seen: {accuracy:.1%}")


if __name__ == "__main__":
    main()
