import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, Run, Scenario, batched

MEANS, VARIANCES = np.linspace(-1, 1, 9), np.linspace(0.5, 2, 9)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def affine(x, weight, bias):
    return x * weight[:, None, None] + bias[:, None, None]


def running_statistics(dtype):
    tape, rng = tg.Tape(), np.random.default_rng(0)
    mean, variance = np.zeros(3, dtype), np.ones(3, dtype)
    with tape.record("train"):
        x = tape.input("x", ("batch", 3, 5), dtype)
        tape.output("y", tg.batch_norm(x, tape.state("mean", mean), tape.state("variance", variance), training=True))
    runs = []
    for batch in (4, 1):
        values = (rng.standard_normal((batch, 3, 5)) * 2 + 1).astype(dtype)
        exact = np.float64(values)
        mean, variance = (
            0.9 * mean + 0.1 * exact.mean((0, 2)),
            0.9 * np.float64(variance) + 0.1 * exact.var((0, 2), ddof=1),
        )
        runs.append(Run("train", {"x": values}, {"y": standardized(exact, (0, 2)), "mean": mean, "variance": variance}))
    return tape, runs


CASES = [
    Formula(
        "layer_norm",
        lambda x, weight, bias: tg.layer_norm(x, (37,), weight, bias),
        lambda x, weight, bias: standardized(x, -1) * weight + bias,
        (batched((2, 5, 37)), (37,), (37,)),
    ),
    Formula(
        "rms_norm",
        lambda x, weight: tg.rms_norm(x, (3, 6), weight, 1e-3),
        lambda x, weight: x / np.sqrt((x**2).mean((1, 2), keepdims=True) + 1e-3) * weight,
        (batched((5, 3, 6)), (3, 6)),
    ),
    Formula(
        "group_norm",
        lambda x, weight, bias: tg.group_norm(x, 2, weight, bias),
        lambda x, weight, bias: affine(standardized(x.reshape(len(x), 2, -1), 2).reshape(x.shape), weight, bias),
        (batched((3, 6, 4, 5)), (6,), (6,)),
    ),
    Formula(
        "batch_norm of a channels-last image",
        lambda x, weight, bias: tg.batch_norm(x.permute(0, 3, 1, 2), None, None, weight, bias, training=True),
        lambda x, weight, bias: affine(standardized(x.transpose(0, 3, 1, 2), (0, 2, 3)), weight, bias),
        (batched((3, 7, 5, 19)), (19,), (19,)),
    ),
    Formula(
        "batch_norm for inference",
        tg.batch_norm,
        lambda x, mean, variance, weight, bias: affine(
            affine(x, 1 / np.sqrt(variance + 1e-5), -mean / np.sqrt(variance + 1e-5)), weight, bias
        ),
        (batched((2, 9, 3, 4)), MEANS, VARIANCES, (9,), (9,)),
        constant=(1, 2),
    ),
    Scenario("batch_norm moves its running statistics", running_statistics),
]
