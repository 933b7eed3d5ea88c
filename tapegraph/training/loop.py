"""The training loop: the steps of an epoch, and the tape that results."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

import numpy as np

from tapegraph.distributed.executor import checksums, empty_shape
from tapegraph.distributed.independence import has_batch
from tapegraph.distributed.ranks import Ranks
from tapegraph.distributed.stages import split_program
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError, TapeError
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime.verifier import decoded
from tapegraph.session import Session, executor_of
from tapegraph.tape import tape_of
from tapegraph.training.augmentation import Augmentation
from tapegraph.training.batches import Batches, batch_size, fewest_examples, slice_for, split
from tapegraph.training.clipping import with_clipping
from tapegraph.training.examples import Examples
from tapegraph.training.ignored_labels import IgnoredLabels, explains_nan
from tapegraph.training.rates import Schedule
from tapegraph.training.state import Progress, Settings

LOSS = "loss"


class DivergedError(TapeError):
    """Training has reached NaN or infinity."""


class Trainer:
    """One program, its examples and its settings. The session and the progress are the caller's."""

    def __init__(self, data: TapeData, program: Program, examples: Examples, settings: Settings, ranks: Ranks) -> None:
        self._examples, self._settings, self.ranks = examples, settings, ranks
        reporting = reporting_loss(data, program)
        self.ignored = IgnoredLabels(data, program, reporting.outputs[LOSS])
        if settings.clip_norm is not None:
            reporting = with_clipping(data, reporting, settings.clip_norm)
        self._data, self.program = data, replace(reporting, outputs=reporting.outputs | self.ignored.outputs)
        # Splitting it now refuses a program that cannot be split, before any work is done.
        sized = self.program.with_sizes(examples.sizes)
        self._loss_is_local = ranks.comm is not None and has_batch(split_program(data, sized).results[LOSS])
        self._fewest = fewest_examples(data, program, examples) if ranks.size > 1 else 1
        self.batch_size = batch_size(program, settings)
        trained, self.held_out = split(len(examples), settings)
        self.batches = Batches.for_program(data, program, examples, trained, self.batch_size)
        self.schedule = Schedule(data, program, settings, len(self.batches))
        self._augmentation = Augmentation(program, examples, settings, min(self.ignored.values, default=0))

    def open_session(self, **options: Any) -> Session:
        programs = self._data.programs | {self.program.name: self.program}
        return Session(tape_of(replace(self._data, programs=programs)), comm=self.ranks.comm, **options)

    def run_epoch(self, session: Session, progress: Progress, stop: Callable[[], bool]) -> Iterator[Progress]:
        """Run the rest of an epoch, and yield after each step. Once any rank's ``stop()`` is true, none begins."""
        batches = self.batches.shuffled(self._settings.seed, progress.epoch)
        slices = [slice_for(self.ranks, batch, self._fewest) for batch in batches[progress.step :]]
        examples, before = self._augmentation.in_epoch(progress.epoch), self.schedule.steps_done(progress)
        # The inputs of the steps that have begun, and whose results are still to come.
        begun: deque[dict[str, Array]] = deque()

        def inputs(read: Iterator[dict[str, Array]]) -> Iterator[dict[str, Array]]:
            steps = takewhile(lambda _: not any(self.ranks.gather(stop)), range(len(slices)))
            for factor, group in groupby(steps, lambda step: self.schedule.factor(before + step)):
                # A device that runs ahead queues the write behind the steps that it has begun.
                for name, rate in self.schedule.rates.items():
                    session.write(name, float(rate) * factor)
                for step in group:
                    begun.append(next(read) if len(slices[step]) else self._empty_inputs())
                    yield begun[-1]

        with closing(examples.each(filter(len, slices))) as read:
            for results in executor_of(session).run_each(self.program.name, inputs(read)):
                loss, given = self._mean(results[LOSS]), begun.popleft()
                if math.isfinite(loss):
                    progress = progress.after_step(len(batches[progress.step]), loss)
                elif explains_nan(self.ranks.sums(self.ignored.evidence(results[LOSS], given, results))):
                    progress = progress.after_step(0, 0.0)
                else:
                    raise DivergedError(f"the loss is {loss}")
                yield progress

    def snapshot(self, session: Session) -> TapeData:
        """The tape as it is now. A step whose loss is finite can still ruin the weights, so they are checked."""
        # It holds the rates that the schedule scales, and never scaled ones.
        values = executor_of(session).snapshot().values | self.schedule.rates
        for name, value in values.items():
            if not np.isfinite(value).all() and np.isfinite(self._data.values[name]).all():
                raise DivergedError(f"{name!r} is no longer finite")
        if self.ranks.size > 1:
            self.ranks.require_same(lambda: checksums(values), "their hardware or libraries round differently")
        return replace(self._data, values=values)

    def _empty_inputs(self) -> dict[str, Array]:
        declared = self.program.with_sizes(self._examples.sizes).inputs.items()
        return {name: np.empty(empty_shape(each.ref), each.dtype) for name, each in declared} | self._examples.whole

    def _mean(self, loss: Array) -> float:
        """A loss with a batch axis is returned for this rank's examples only."""
        own = float(loss.sum(dtype=np.float64)), loss.size
        total, count = self.ranks.sums(own) if self._loss_is_local else own
        return total / count if count else math.nan


def reporting_loss(data: TapeData, program: Program) -> Program:
    """A training program with its loss as its only output, or an error that says what it lacks."""
    loss = program.outputs.get(LOSS, program.loss)
    if not decoded(data, program).changed or loss is None:
        lack = "has no output 'loss' and no backward pass" if loss is None else "updates nothing"
        raise InputError(
            f"program {program.name!r} {lack}: choose another with -p, "
            "or derive a training program with --loss cross-entropy or --loss mse"
        )
    if not program.inputs:
        raise InputError(f"program {program.name!r} takes no inputs to feed: repeat it with `tapegraph run --repeat`")
    return replace(program, outputs={LOSS: loss})
