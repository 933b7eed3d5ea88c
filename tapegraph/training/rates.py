"""A run's learning rates: what ``--lr`` makes of a tape's, and how ``--warmup`` and ``--schedule`` scale them."""

import math
from dataclasses import replace

import numpy as np

from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import Kind, Program, TapeData
from tapegraph.optim.groups import BASE_SUFFIX, RATE_ID, UNROUNDED_SUFFIX
from tapegraph.runtime.verifier import decoded
from tapegraph.training.state import Progress, Settings


class Schedule:
    """``rates`` are those that the factors scale. It is empty where the run leaves the tape's rates alone."""

    def __init__(self, data: TapeData, program: Program, settings: Settings, steps_in_epoch: int) -> None:
        self._settings, self._steps_in_epoch = settings, steps_in_epoch
        self.steps = settings.epochs * steps_in_epoch
        scales = settings.warmup or settings.schedule != "constant"
        ids = [name for group in _rate_ids(data, program, bool(scales)).values() for name in group]
        if scales and any(_has_scheduler(data, program, name) for name in ids):
            raise InputError(
                f"program {program.name!r} steps a scheduler of its own: leave out --schedule and --warmup"
            )
        self.rates = {name: data.values[name] for name in ids if scales}
        self._first = next(iter(ids), None)

    def factor(self, done: int) -> float:
        """For the step after ``done`` steps. The warm-up's last step has the full rate, as has the one after it."""
        warmup = self._settings.warmup
        if done < warmup:
            return (done + 1) / warmup
        if self._settings.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (done - warmup) / (self.steps - warmup))) / 2

    def steps_done(self, progress: Progress) -> int:
        return progress.epoch * self._steps_in_epoch + progress.step

    def last_rate(self, snapshot: TapeData, done: int) -> float | None:
        """The first rate in the last of ``done`` steps. A program that changes its own rate has moved on by one."""
        return None if self._first is None else float(snapshot.values[self._first]) * self.factor(done - 1)


def with_rate(data: TapeData, program: Program, lr: float) -> tuple[TapeData, list[str]]:
    """The tape with that rate for each optimizer's first group, and any note. Other groups keep their ratio to it."""
    values, before = dict(data.values), {}
    for first, ids in _rate_ids(data, program, needed=True).items():
        anchor = ids[0] + BASE_SUFFIX if _has_scheduler(data, program, ids[0]) else ids[0]
        followers = (name + suffix for name in ids for suffix in ("", BASE_SUFFIX, UNROUNDED_SUFFIX))
        old, new = data.values[anchor], np.full_like(data.values[anchor], lr)
        if old:
            values |= {name: _scaled(data, name, float(new) / float(old)) for name in followers if name in values}
        elif len(ids) > 1 or anchor != ids[0]:
            raise InputError(f"--lr scales all of an optimizer's rates by its first, but {anchor!r} is 0")
        values[anchor], before[first] = new, (float(old), float(new))
    notes = []
    if len(before) > 1 and any(old != new for old, new in before.values()):
        listed = ", ".join(f"{name!r} was {old:g}" for name, (old, _) in before.items())
        notes.append(f"--lr {lr:g} replaces the rates of all {len(before)} optimizers: {listed}")
    return replace(data, values=values), notes


def idle_schedulers(data: TapeData, program: Program) -> list[str]:
    """The other programs that step a scheduler of this one's rates, where it steps none itself."""
    ids = [name for name in _rate_ids(data, program, needed=False) if name + BASE_SUFFIX in data.tensors]
    unscheduled = [name for name in ids if not _has_scheduler(data, program, name)]
    return [
        each.name for each in data.programs.values() if any(_has_scheduler(data, each, name) for name in unscheduled)
    ]


def _scaled(data: TapeData, name: str, factor: float) -> Array:
    return np.array(float(data.values[name]) * factor, data.values[name].dtype)


def _has_scheduler(data: TapeData, program: Program, rate_id: str) -> bool:
    return rate_id + UNROUNDED_SUFFIX in decoded(data, program).changed and rate_id + BASE_SUFFIX in data.tensors


def _rate_ids(data: TapeData, program: Program, needed: bool) -> dict[str, list[str]]:
    """By the id of an optimizer's first rate, those of its groups. An optimizer counts if the program reads any."""
    groups: dict[str, list[str]] = {}
    for name, tensor in data.tensors.items():
        is_rate = (name == "lr" or tensor.kind is Kind.OPTIMIZER) and tensor.shape == () and tensor.dtype in FLOATS
        if is_rate and name not in program.tensors and (match := RATE_ID.fullmatch(name)):
            groups.setdefault(match["first"], []).append(name)
    reads = decoded(data, program).reads
    found = {first: ids for first, ids in groups.items() if any(name in reads for name in ids)}
    if needed and not found:
        raise InputError(f"program {program.name!r} reads no tensor 'lr', so its learning rate cannot be set")
    return found
