"""Classes: their names and numbers, and their probabilities."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tapegraph.files import photographs, tables
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.tape_data import TapeData
from tapegraph.training.prediction import Prediction


def class_names(data: TapeData) -> tuple[str, ...]:
    """Those that the tape has learned, from a folder or a table."""
    return photographs.Photography.of(data).classes or tables.Layout.of(data).classes


def without_class_names(data: TapeData) -> TapeData:
    cleared = {
        photographs.METADATA_KEY: replace(photographs.Photography.of(data), classes=()).packed(),
        tables.METADATA_KEY: replace(tables.Layout.of(data), classes=()).packed(),
    }
    return replace(data, metadata={key: cleared.get(key, value) for key, value in data.metadata.items()})


def class_name(names: Sequence[str], number: int) -> str:
    return names[number] if number < len(names) else str(number)


def learned_numbers(learned: Sequence[str], names: Iterable[str]) -> list[int | None]:
    """Each name's number among the learned classes."""
    # A Mac may store an accent as a character of its own.
    numbers = {
        unicodedata.normalize(form, name): number for form in ("NFC", "NFD") for number, name in enumerate(learned)
    }
    numbers |= {name: number for number, name in enumerate(learned)}
    return [numbers.get(name) for name in names]


def probabilities(prediction: Prediction, scores: Array) -> Array:
    """For (examples, classes). A network may end in a softmax of any spelling, and then gets no second one."""
    scores = scores.astype(np.float64)
    with np.errstate(invalid="ignore"):  # Scores that are not finite give NaN.
        odds = np.exp(scores - scores.max(1, keepdims=True))
        softmax: Array = odds / odds.sum(1, keepdims=True)
        if prediction.head is not None and all(isinstance(link.instruction, Copy) for link in prediction.tail):
            return softmax
        normalised = (scores >= 0).all(1) & (abs(scores.sum(1) - 1) < 1e-4)
    return np.where(normalised[:, None], scores, softmax)
