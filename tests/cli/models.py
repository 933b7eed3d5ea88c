"""Small tapes and data for the tests of the commands."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

import tapegraph as tg
from tapegraph.tape import data_of

ROOT = Path(__file__).parents[2]
REFERENCE = ("--device", "reference")


def layer(tape, name, *shape):
    generator = np.random.default_rng([len(tape.parameters()), *shape])
    weight, bias = (generator.normal(0, 0.4, size).astype(np.float32) for size in (shape, shape[0]))
    return tape.parameter(f"{name}.weight", weight), tape.parameter(f"{name}.bias", bias)


def classifier(optimizer=tg.optim.Adam, batch="batch", between=tg.relu):
    """4-8-3, with ``predict`` and, given an optimizer, ``train``."""
    tape = tg.Tape()
    hidden, last = layer(tape, "hidden", 8, 4), layer(tape, "fc", 3, 8)
    with tape.record("predict"):
        tape.output("logits", tg.linear(tg.relu(tg.linear(tape.input("x", (batch, 4)), *hidden)), *last))
    if optimizer is not None:
        with tape.record("train"):
            logits = tg.linear(between(tg.linear(tape.input("x", (batch, 4)), *hidden)), *last)
            loss = tg.cross_entropy(logits, tape.input("y", (batch,), "int64"))
            loss.backward()
            optimizer(tape.parameters(), lr=0.05).step()
            tape.output("loss", loss)
    return tape


def classifier_logits(weights, x):
    hidden = np.maximum(x.astype(np.float64) @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
    return hidden @ weights["fc.weight"].T + weights["fc.bias"]


def blobs(count=50, classes=3):
    """Points that lie near the corner which their label names."""
    y = np.arange(count) % classes
    return {"x": (3 * np.eye(4)[y] + np.random.default_rng(1).normal(0, 0.5, (count, 4))).astype(np.float32), "y": y}


def values(path):
    return data_of(tg.load(path)).values


def sparse_labels():
    """In batches of two, at least half have only ignored labels."""
    return {"x": blobs(8)["x"], "y": np.array([1, *[-100] * 6, 0])}


def log_rows():
    return list(csv.DictReader(Path("log.csv").read_text().splitlines()))


def picture_network(size=8, classes=3, channels=3):
    """Only ``predict``: a linear layer on the pixels."""
    tape = tg.Tape()
    weights = layer(tape, "fc", classes, channels * size * size)
    with tape.record("predict"):
        tape.output("logits", tg.linear(tape.input("x", ("batch", channels, size, size)).flatten(1), *weights))
    return tape


def write_photographs(folder, count=6, names=("blue", "green", "red"), seed=0):
    """Noise, in which a class's own channel is brighter."""
    generator = np.random.default_rng(seed)
    for channel, name in enumerate(names):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(200, size=(12, 16, 3), dtype=np.uint8)
            pixels[..., channel % 3] += 30
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))


def table_rows(text):
    return list(csv.reader(text.splitlines()))
