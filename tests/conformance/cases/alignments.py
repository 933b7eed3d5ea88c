"""The loss of connectionist temporal classification, against a sum over all paths."""

import itertools

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, Free, batched

# The second repeats a label, the third is empty, and the last has too few frames. -1 is padding.
TARGETS = np.array([[1, 2, 1], [2, 2, -1], [-1, -1, -1], [1, 1, 2]])
FRAMES, LENGTHS = np.array([5, 4, 2, 3]), np.array([3, 2, 0, 3])


def over_all_paths(logits, targets, frames, lengths):
    chances = np.exp(logits) / np.exp(logits).sum(2, keepdims=True)
    totals = np.zeros(len(targets))
    for example, (target, count, length) in enumerate(zip(targets, frames, lengths, strict=True)):
        for path in itertools.product(range(logits.shape[2]), repeat=count):
            if [label for label, _ in itertools.groupby(path) if label] == list(target[:length]):
                totals[example] += chances[range(count), example, path].prod()
    return np.where(totals > 0, -np.log(totals), 0)


CASES = [
    Formula(
        "ctc_loss",
        lambda logits, *others: tg.ctc_loss(logits.log_softmax(2), *others, reduction="none", zero_infinity=True),
        over_all_paths,
        (Free((5, 4, 3), batch=1), batched(TARGETS), batched(FRAMES), batched(LENGTHS)),
    ),
]
