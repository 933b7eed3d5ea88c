"""One run of ``tapegraph train``: what it shows and saves as it goes."""

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import click
import numpy as np

from tapegraph.cli.interrupts import stop_requests
from tapegraph.cli.options import check_outputs, refuse_overwriting
from tapegraph.cli.output import despite_hangup, note, say
from tapegraph.cli.progress import progress_bar
from tapegraph.cli.training_start import Files, new_run, resumed_run
from tapegraph.distributed.ranks import Ranks
from tapegraph.files.atomic import write_text
from tapegraph.files.tape_file import write_tape
from tapegraph.opcodes.errors import FileError, FormatError, InputError, TapeError
from tapegraph.opcodes.tape_data import TapeData, listing
from tapegraph.reports.text import counted
from tapegraph.session import Session, executor_of
from tapegraph.training.log import AddRow, epoch_log
from tapegraph.training.loop import LOSS, Trainer
from tapegraph.training.rates import idle_schedulers
from tapegraph.training.report import report_page
from tapegraph.training.state import Epoch, RunState
from tapegraph.training.validation import Scores, Validation, spoken


class TrainingJob:
    """Making one checks all that can be checked before the first step. ``given`` holds the settings that were typed."""

    def __init__(self, files: Files, given: dict[str, Any], resume: bool, ranks: Ranks) -> None:
        self._files, self._ranks = files, ranks
        outputs = [path for path in (files.best, files.log, files.report) if path is not None and ranks.leads]
        if ranks.leads:  # Before the data is read, which may take long.
            _check_outputs(files, outputs)
        start = (resumed_run if resume else new_run)(files, given)
        sources = [start.data, *filter(None, [start.validation_data])]
        for output in (files.save, *outputs):
            refuse_overwriting(output, *(path for source in sources for path in source.paths))
        for message in (message for source in sources for message in source.notes):
            note(message)
        state, data = start.state, start.data.tape
        settings, program = state.settings, data.program(state.trained_program)
        facts = {
            "the data": (state.data, state.validation_data),
            "the options": (settings, files.best is None, files.report is None),
            "the save to resume": state.progress,
        }
        ranks.require_same(lambda: facts, "all must see the same files, and take the same options")
        self._state, self._trainer = state, Trainer(data, program, start.data.examples, settings, ranks)
        self._validation = None
        if start.validation_data is not None:
            everything = np.arange(len(start.validation_data.examples))
            self._validation = Validation(self._trainer, start.validation_data, everything, settings)
            self._validation.check_examples(program)
        elif settings.validation:
            self._validation = Validation(self._trainer, start.data, self._trainer.held_out, settings)
        # Where the last good save is, and how far it had come.
        self._saved = None if start.saved is None else (start.saved, state.progress)
        if resume:
            note(f"{start.why_new}: starting" if start.saved is None else f"resuming {self._last_save()}")
        if idle := idle_schedulers(data, program):
            note(f"the scheduler in program {listing(idle)} is not stepped: only {program.name!r} is run")
        if settings.warmup > self._trainer.schedule.steps:
            note(f"the run has {counted(self._trainer.schedule.steps, 'step')}, so it ends within its warm-up")
        if files.best is not None and state.best is not None and not files.best.exists():
            note(f"{str(files.best)!r} will be written only for an epoch that beats epoch {state.best.number}")

    def run(self, **session_options: Any) -> None:
        batches = self._trainer.batches
        with ExitStack() as stack:
            with self._ranks.together():  # Opening a pipe waits for its reader, and Ctrl-C must end that wait.
                path, done = self._files.log if self._ranks.leads else None, self._state.progress.epoch
                log = None if path is None else stack.enter_context(epoch_log(path, done))
            stop = stack.enter_context(stop_requests())
            session = stack.enter_context(self._trainer.open_session(**session_options))
            try:
                with self._ranks.together():
                    self._introduce(session)
                    finished = self._train(session, stop, log)
            except TapeError as error:
                progress = self._state.progress
                if isinstance(error, InputError | FormatError | FileError) or progress.step == len(batches):
                    self._save_steps_done(session)
                kept = "nothing was saved" if self._saved is None else f"the last good save is {self._last_save()}"
                where = f"epoch {progress.epoch + 1}, step {min(progress.step + 1, len(batches))}"
                raise TapeError(f"{where}: {error}\ntraining stopped; {kept}") from None
        if not finished:
            # Click would show it too, but not if the terminal is gone.
            note(f"Error: interrupted: saved {self._last_save()}; add --resume to go on")
            raise click.exceptions.Exit(1)

    def _introduce(self, session: Session) -> None:
        batches, ranks = self._trainer.batches, self._ranks.size
        place = session.device + (f" in {ranks} ranks" if ranks > 1 else "")
        note(f"training on {place}: {len(batches.indices):,} examples, {counted(len(batches), 'step')} an epoch")
        if left_out := len(batches.indices) - batches.used:
            note(f"the program cannot take a last batch of {left_out}, so each epoch leaves out that many")

    def _train(self, session: Session, stop: Callable[[], bool], log: AddRow | None) -> bool:
        epochs, trainer = self._state.settings.epochs, self._trainer
        if self._state.progress.epoch >= epochs or self._state.is_out_of_patience:
            if self._state.progress.epoch >= epochs:
                note(f"all {epochs} epochs are already done")
            self._save(snapshot := trainer.snapshot(session), self._state)
            self._report(snapshot, self._validate(session, snapshot) if self._files.report else None)
        while (epoch := self._state.progress.epoch + 1) <= epochs and not self._state.is_out_of_patience:
            start = time.perf_counter()
            with progress_bar(f"epoch {epoch}/{epochs}", len(trainer.batches)) as show:
                for progress in trainer.run_epoch(session, self._state.progress, stop):
                    self._state = replace(self._state, progress=progress)
                    show(progress.step, f"loss {progress.mean_loss:.4f}")
            if self._state.progress.step < len(trainer.batches):
                self._save(trainer.snapshot(session), self._state)
                return False
            self._end_epoch(session, log, start)
        self._conclude()
        return True

    def _end_epoch(self, session: Session, log: AddRow | None, start: float) -> None:
        progress, schedule, snapshot = self._state.progress, self._trainer.schedule, self._trainer.snapshot(session)
        number, results = progress.epoch + 1, {"loss": progress.mean_loss}
        if not progress.examples:
            note(f"epoch {number} has no mean loss: in every batch, all the labels of a loss are ignored")
        metric = None if self._validation is None else self._validation.metric
        if (scores := self._validate(session, snapshot)) is not None:
            results[f"validation_{metric}"] = scores.value
        seconds, rate = (
            round(time.perf_counter() - start, 3),
            schedule.last_rate(snapshot, schedule.steps_done(progress)),
        )
        loss, score = (
            each if math.isfinite(each) else None for each in (progress.mean_loss, (scores or Scores()).value)
        )
        state = self._state.after_epoch(Epoch(number, loss, score, rate), lower_is_better=metric == LOSS)
        # These two come before the save: a resumed run repeats an epoch, but cannot supply one that it has passed.
        if log:
            log(number, {**results, "lr": rate, "seconds": seconds})
        if self._files.best is not None and state.best is not None and state.best.number == number:
            self._write(self._files.best, snapshot, state)
        self._save(snapshot, state)
        shown = "  ".join(f"{spoken(name)} {value:.6g}" for name, value in results.items())
        with despite_hangup():
            say(f"epoch {number}/{state.settings.epochs}  {shown}  {seconds:.1f} s")
        self._report(snapshot, scores)

    def _validate(self, session: Session, snapshot: TapeData) -> Scores | None:
        if self._validation is None:
            return None
        executor = executor_of(session)
        if executor.target.memory_limit is not None:  # Validation has an arena of its own.
            executor.release_arena()
        return self._validation.score(snapshot, executor.target)

    def _report(self, snapshot: TapeData, scores: Scores | None) -> None:
        def write(path: Path) -> None:
            write_text(
                path, report_page(self._files.save.name, self._state, snapshot, self._trainer, self._validation, scores)
            )

        if (path := self._files.report) is not None:
            self._ranks.gather(lambda: write(path) if self._ranks.leads else None)

    def _conclude(self) -> None:
        state = self._state
        if state.is_out_of_patience and state.progress.epoch < state.settings.epochs:
            note(f"stopping early: no better validation score in {counted(state.settings.patience or 0, 'epoch')}")
        if self._validation is not None and state.best is not None and (self._files.best or state.settings.patience):
            metric = spoken(self._validation.metric)
            note(f"epoch {state.best.number} has the best validation {metric}, {state.best.score:.6g}")

    def _save_steps_done(self, session: Session) -> None:
        """A bad example, or a failed validation or log, changes no weight, so the steps before it are good."""
        progress = self._state.progress
        if progress.step and (self._saved is None or self._saved[1] != progress):
            with suppress(TapeError), self._ranks.together():  # The first error is the one to show.
                self._save(self._trainer.snapshot(session), self._state)

    def _save(self, snapshot: TapeData, state: RunState) -> None:
        self._write(self._files.save, snapshot, state)
        self._state, self._saved = state, (self._files.save, state.progress)

    def _write(self, path: Path, snapshot: TapeData, state: RunState) -> None:
        self._ranks.gather(lambda: write_tape(path, state.stored_in(snapshot)) if self._ranks.leads else None)

    def _last_save(self) -> str:
        assert self._saved is not None
        path, progress = self._saved
        done = f"step {progress.step} of epoch {progress.epoch + 1}" if progress.step else f"epoch {progress.epoch}"
        return f"{str(path)!r}, after {done}"


def _check_outputs(files: Files, others: list[Path]) -> None:
    check_outputs(files.tape, [], files.save, None)
    for path in others:
        check_outputs(files.tape, [], files.save, path, other_is_text=path is files.log)
    for first, second in combinations(others, 2):
        if os.path.realpath(first) == os.path.realpath(second):
            raise click.UsageError(f"two outputs would both be written to {str(first)!r}")
