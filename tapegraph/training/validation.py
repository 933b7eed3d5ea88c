"""Scores a tape on the examples that training holds out."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.dart.activations import Sigmoid
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import FLOATS, INT64, INTEGERS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.attention import Attention
from tapegraph.opcodes.native.batch_norm import BatchNorm, BatchNormInference, BatchNormTrack
from tapegraph.opcodes.native.binary_losses import BinaryCrossEntropyLogits
from tapegraph.opcodes.native.randomness import Dropout
from tapegraph.opcodes.sizes import Size, differ, element_count, shapes_differ
from tapegraph.opcodes.tape_data import Phase, Program, Section, TapeData
from tapegraph.runtime.arrays import convert, convert_inputs, first_true, input_sizes
from tapegraph.runtime.devices import Target
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.verifier import decoded
from tapegraph.training.batches import Batches
from tapegraph.training.classes import probabilities
from tapegraph.training.examples import ArrayColumn, FileColumn, fixed_batch
from tapegraph.training.fine_tuning import TRAIN, loss_program
from tapegraph.training.ignored_labels import IgnoredLabels, explains_nan
from tapegraph.training.loop import LOSS, Trainer
from tapegraph.training.modes import modes_of
from tapegraph.training.prediction import Prediction
from tapegraph.training.pruning import tensors_used, without_tensors
from tapegraph.training.source import TrainingData
from tapegraph.training.state import Settings

MISTAKES_KEPT = 12


class Mistake(NamedTuple):
    """``probability`` is the one that the wrong class got."""

    probability: float
    example: int
    label: int
    predicted: int


class _Labels(NamedTuple):
    """The input that holds the labels, and the output that scores them."""

    name: str
    prediction: Prediction
    # If one score a pixel stands for two classes: the score above which it is class 1.
    threshold: float | None = None


@dataclass
class Scores:
    """``confusion`` counts each pair of a label and a prediction. ``mistakes`` are the surest wrong ones, in order."""

    value: float = math.nan
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    mistakes: list[Mistake] = field(default_factory=list)
    # Whether some prediction was NaN, so that there is no best class to score.
    has_nan: bool = False

    def add(self, other: "Scores") -> None:
        self.confusion.update(other.confusion)
        self.has_nan |= other.has_nan
        worst = sorted(self.mistakes + other.mistakes, key=lambda each: (-each.probability, each.example))
        self.mistakes = worst[:MISTAKES_KEPT]

    def accuracy(self) -> float:
        right = sum(count for (label, predicted), count in self.confusion.items() if label == predicted)
        return right / self.confusion.total() if self.confusion else math.nan

    def mean_iou(self) -> float:
        """Of the classes that occur or are predicted, each over all the pixels."""
        unions: Counter[int] = Counter()
        for pair, count in self.confusion.items():
            unions.update(dict.fromkeys(pair, count))
        ratios = [self.confusion[number, number] / union for number, union in unions.items()]
        return math.fsum(ratios) / len(ratios) if ratios else math.nan


class Validation:
    """A classifier's accuracy, or for masks its mean IoU, and otherwise the loss. All are taken in eval mode."""

    def __init__(self, trainer: Trainer, source: TrainingData, indices: Array, settings: Settings) -> None:
        self.source, self._ranks, self._ignored = source, trainer.ranks, trainer.ignored
        data, predictor = source.tape, _predictor(source.tape, settings)
        is_mask = source.mask_white is not None
        self._labels = None if predictor is None else _labels(data, trainer.program, predictor, is_mask)
        if predictor is not None and self._labels is not None:
            self.metric, self._program = "mean_iou" if is_mask else "accuracy", predictor
        elif predictor is not None and settings.loss is not None:
            program = loss_program(data, predictor, settings.loss)
            self._ignored = IgnoredLabels(data, program, program.outputs[LOSS])
            self.metric, self._program = LOSS, replace(program, outputs=program.outputs | self._ignored.outputs)
        else:
            self.metric, self._program = LOSS, _forward_only(data, trainer.program)
        self._batches = Batches.for_program(data, self._program, source.examples, indices, trainer.batch_size)

    @property
    def count(self) -> int:
        return self._batches.used

    def check_examples(self, trained: Program) -> None:
        """For data that no step reads. Its faults would show only after an epoch, or as a wrong score."""
        examples = self.source.examples
        if any(isinstance(column, FileColumn) for column in examples.columns.values()):
            return  # Every file has been read and checked.
        first = examples.take(np.arange(fixed_batch(trained) or 1) % len(examples))
        try:
            input_sizes(trained, [array.shape for array in convert_inputs(trained, trained.inputs, first)])
            if self._labels is not None and isinstance(column := examples.columns.get(self._labels.name), ArrayColumn):
                _check_labels(column.array, self._labels.name, self._labels.prediction, self._ignored.values)
        except InputError as error:
            raise InputError(f"--validation-data: {error}") from None

    def score(self, data: TapeData, target: Target) -> Scores:
        """In a session of its own, so that it moves neither running statistics nor random counters."""
        total = weight = 0.0
        program, own, scores = self._program, Scores(), Scores()
        needed = without_tensors(data, data.tensors.keys() - tensors_used(data, [program]))
        batches = self._batches.in_order()[self._ranks.rank :: self._ranks.size]
        with (
            closing(Executor(replace(needed, programs={program.name: program}), target)) as executor,
            closing(self.source.examples.each(batches)) as read,
        ):
            for indices, batch in zip(batches, read, strict=True):
                results = executor.run(program.name, {name: batch[name] for name in program.inputs})
                if self._labels is not None:
                    name, prediction, threshold = self._labels
                    found = results[prediction.name]
                    if threshold is not None:
                        found = found.reshape(len(found), 1, -1)
                        found = np.concatenate([np.full_like(found, threshold), found], 1)
                    axis = prediction.class_axis if threshold is None else 1
                    own.add(_compared(prediction, found, axis, batch[name], indices, self._ignored.values))
                elif not explains_nan(self._ignored.evidence(results[LOSS], batch, results)):
                    total += float(results[LOSS].mean(dtype=np.float64)) * len(indices)
                    weight += len(indices)
        if self._labels is None:
            total, weight = self._ranks.sums((total, weight))
            return Scores(total / weight if weight else math.nan)
        for each in self._ranks.gather(lambda: own):
            scores.add(each)
        if scores.has_nan:
            return Scores()
        return replace(scores, value=scores.accuracy() if self.metric == "accuracy" else scores.mean_iou())


def spoken(metric: str) -> str:
    """A log's column, such as ``validation_mean_iou``, as words."""
    return metric.replace("_", " ").replace("iou", "IoU")


def _check_labels(array: Array, name: str, prediction: Prediction, ignored: Collection[int]) -> None:
    labels, classes = convert(array, INT64, f"the input {name!r}"), prediction.output.shape[prediction.class_axis]
    if isinstance(classes, int) and (unknown := (labels >= classes) & ~np.isin(labels, list(ignored))).any():
        where = first_true(unknown)
        raise InputError(
            f"the input {name!r} holds {labels[where]} at {list(where)}, "
            f"but the network scores the classes 0 to {classes - 1}"
        )


def _compared(
    prediction: Prediction, scores: Array, axis: int, labels: Array, indices: Array, ignored: Collection[int]
) -> Scores:
    """A label that is negative, or that the loss ignores, is passed over."""
    classes = scores.shape[axis]
    predicted, labels = scores.argmax(axis).ravel(), labels.ravel().astype(np.int64)
    counted = (labels >= 0) & ~np.isin(labels, list(ignored))
    pairs, counts = np.unique(labels[counted] * classes + predicted[counted], return_counts=True)
    found = Scores(
        confusion=Counter({divmod(int(pair), classes): int(count) for pair, count in zip(pairs, counts, strict=True)})
    )
    found.has_nan = bool(np.isnan(scores).any(axis).ravel()[counted].any())
    if len(labels) == len(indices):
        surest = np.nan_to_num(probabilities(prediction, scores.reshape(len(labels), classes)).max(1))
        wrong = np.flatnonzero(counted & (predicted != labels))
        found.mistakes = [
            Mistake(float(surest[at]), int(indices[at]), int(labels[at]), int(predicted[at])) for at in wrong
        ]
    return found


def _predictor(data: TapeData, settings: Settings) -> Program | None:
    """The predicting mode of the program that ``--loss`` derived from, or else ``predict``."""
    others = [name for name in data.programs if name != TRAIN]
    if settings.loss is None:
        return data.programs.get("predict")
    program = data.programs.get(settings.program or (others[0] if len(others) == 1 else "predict"))
    return None if program is None else modes_of(data, program).predicting


def _labels(data: TapeData, trained: Program, predictor: Program, is_mask: bool) -> _Labels | None:
    """None unless the two programs fit the pattern of a classifier."""
    inputs = {each.ref for each in trained.inputs.values()}
    shared = {each.ref for each in predictor.inputs.values()}
    if not (shared <= inputs and len(inputs - shared) == 1 and predictor.outputs):
        return None
    (labels,), prediction = inputs - shared, Prediction(data, predictor)
    scores, axis = prediction.output, prediction.class_axis
    if is_mask and labels.dtype in FLOATS and not differ(element_count(scores.shape), element_count(labels.shape)):
        if any(isinstance(link.instruction, Sigmoid) for link in prediction.tail):
            return _Labels(labels.id, prediction, 0.5)
        if any(isinstance(each, BinaryCrossEntropyLogits) for each in decoded(data, trained).instructions):
            return _Labels(labels.id, prediction, 0.0)
    if labels.dtype not in INTEGERS or scores.dtype not in FLOATS or scores.rank < 2 or scores.shape[axis] == 1:
        return None
    others = [size for index, size in enumerate(scores.shape) if index != axis and size != 1]
    return (
        None if shapes_differ(others, [size for size in labels.shape if size != 1]) else _Labels(labels.id, prediction)
    )


def _forward_only(data: TapeData, program: Program) -> Program:
    """The forward commands up to the one that gives the loss, in eval mode."""
    forward = [each.instruction for each in decoded(data, program).commands if each.phase is Phase.FORWARD]
    writers = [at for at, each in enumerate(forward) if program.outputs[LOSS] in (ref.id for ref in each.writes)]
    if not writers:
        raise InputError(f"cannot validate: the forward phase of program {program.name!r} does not compute its loss")
    table: dict[Size, int] = {}
    commands = b"".join(
        encode(each, table)
        for each in _in_eval_mode(forward)[: writers[-1] + 1]
        if not isinstance(each, BatchNormTrack)
    )
    sections = (Section(len(commands), Phase.FORWARD, ""),)
    return replace(program, commands=commands, sections=sections, loss=None, sizes=tuple(table))


def _in_eval_mode(forward: list[Instruction]) -> list[Instruction]:
    """Nothing is dropped, and a batch norm that keeps running statistics uses them."""
    tracking = {each.x: each for each in forward if isinstance(each, BatchNormTrack)}

    def evaluating(command: Instruction) -> Instruction:
        if isinstance(command, Dropout):
            return Copy(x=command.x, y=command.y)
        if isinstance(command, Attention):
            return command.replace(draw=None, p=0.0)
        if isinstance(command, BatchNorm) and (track := tracking.get(command.x)):
            kept = {name: getattr(command, name) for name in ("x", "weight", "bias", "eps", "y")}
            return BatchNormInference(running_mean=track.running_mean, running_var=track.running_var, **kept)
        return command

    return list(map(evaluating, forward))
