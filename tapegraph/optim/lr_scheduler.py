"""Learning-rate schedulers. ``step()`` records commands, so a tape holds its schedule and its place in it.

As in PyTorch, each rate follows from the one before. So schedulers can be chained, and go on from a written rate.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tapegraph.arguments import as_choice, as_float, as_int
from tapegraph.opcodes.dtypes import FLOAT64, INT64, Array
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.tape_data import Phase
from tapegraph.ops.choices import clamp, where
from tapegraph.ops.functions import cos, sin
from tapegraph.optim.groups import BASE_SUFFIX, UNROUNDED_SUFFIX, Group, non_negative
from tapegraph.optim.optimizers import Optimizer
from tapegraph.tensor import Tensor, recorder_of

__all__ = ["CosineAnnealingLR", "ExponentialLR", "LinearLR", "MultiStepLR", "OneCycleLR", "SequentialLR", "StepLR"]


class _Values(NamedTuple):
    """A group's values, in float64. It has a ``momentum`` only where that is cycled."""

    lr: Tensor
    base: Tensor
    momentum: Tensor | None

    def unless(self, condition: Tensor, other: "_Values") -> "_Values":
        momentum = self.momentum
        if momentum is not None and other.momentum is not None:
            momentum = where(condition, other.momentum, momentum)
        return _Values(where(condition, other.lr, self.lr), self.base, momentum)


class _Scheduler:
    def __init__(self, optimizer: Optimizer, last_epoch: int) -> None:
        self._optimizer, self._groups = optimizer, _groups_of(optimizer)
        if last_epoch != -1:
            raise TapeError(f"last_epoch must be -1, not {last_epoch!r}: a saved tape holds its place in the schedule")
        self._initial = [group.initial_lr for group in self._groups]
        self._begin()

    def step(self) -> None:
        """Record one step of the schedule: it is taken in every run of the program."""
        optimizer = self._optimizer
        recorder = recorder_of(*optimizer._parameters)
        if self not in optimizer._schedulers:
            optimizer._schedulers.append(self)
        number = optimizer._schedulers.index(self)
        with recorder.section(Phase.UPDATE):
            count = self._tensor(f"last_epoch.{number}" if number else "last_epoch", np.zeros((), INT64))
            done = count.copy_(count + 1).to(FLOAT64)
            for group in self._groups:
                self._step_group(group, done)

    def _step_group(self, group: Group, done: Tensor) -> None:
        optimizer = self._optimizer
        rate = Tensor(optimizer._builder, optimizer._rate(group))
        momentum = Tensor(optimizer._builder, optimizer._momentum(group)) if group.cycles_momentum else None
        base = self._tensor(group.rate_id + BASE_SUFFIX, np.array(group.base_lr))
        # In float32 a slow schedule would round back to the same rate at every step.
        unrounded = self._tensor(group.rate_id + UNROUNDED_SUFFIX, np.array(group.settings["lr"]))
        before = where(unrounded.to(rate.dtype) == rate, unrounded, rate.to(FLOAT64))
        after = self._next(group, done, _Values(before, base, None if momentum is None else momentum.to(FLOAT64)))
        unrounded.copy_(after.lr)
        rate.copy_(after.lr.to(rate.dtype))
        if momentum is not None and after.momentum is not None:
            momentum.copy_(after.momentum.to(momentum.dtype))

    def _tensor(self, suffix: str, value: Array) -> Tensor:
        return Tensor(self._optimizer._builder, self._optimizer._set_anew(suffix, value))

    def _begin(self) -> None:
        """Give the groups the rates of the first step."""
        for group in self._groups:
            group.settings["lr"] *= self._first_factor()

    def _first_factor(self) -> float:
        return 1.0

    def _restarted(self, group: Group, done: Tensor, before: _Values) -> _Values:
        """The values with which it takes over in a sequence. ``done`` is 0."""
        return before._replace(lr=self._initial_rate(group, before) * self._first_factor())

    def _initial_rate(self, group: Group, values: _Values) -> Tensor:
        """In proportion to the base, so that a new base scales the whole schedule."""
        return values.base * (self._initial[group.number] / group.base_lr if group.base_lr else 1.0)

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        """The values after ``done`` steps, which is at least 1."""
        raise NotImplementedError


def _groups_of(optimizer: Optimizer) -> list[Group]:
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise TapeError(f"a scheduler takes an optimizer of tg.optim, not {kind.__module__}.{kind.__name__}")
    return optimizer._groups


def _count(value: int | None, what: str, least: int = 1) -> int:
    if (number := as_int(value, what)) < least:
        raise TapeError(f"{what} must be at least {least}, not {value}")
    return number


def _fraction(value: float, what: str) -> float:
    if not 0 <= (number := as_float(value, what)) <= 1:
        raise TapeError(f"{what} must be from 0 to 1, not {value}")
    return number


class StepLR(_Scheduler):
    """Multiplies the rate by ``gamma`` after every ``step_size`` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._step_size, self._gamma = _count(step_size, "step_size"), non_negative(gamma, "gamma")
        super().__init__(optimizer, last_epoch)

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        return before._replace(lr=where(done % self._step_size == 0, before.lr * self._gamma, before.lr))


class MultiStepLR(_Scheduler):
    """Multiplies the rate by ``gamma`` at each of the ``milestones``."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        gamma = non_negative(gamma, "gamma")
        self._factors = {step: gamma**times for step, times in Counter(_milestones(milestones)).items()}
        super().__init__(optimizer, last_epoch)

    def _first_factor(self) -> float:
        return self._factors.get(0, 1.0)

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        rate = before.lr
        for step, factor in self._factors.items():
            rate = where(done == step, before.lr * factor, rate)
        return before._replace(lr=rate)


def _milestones(steps: Iterable[Any]) -> list[int]:
    if not isinstance(steps, Iterable):
        raise TapeError(f"milestones must be a list of steps, not {steps!r}")
    # They are often written as a share of the run, as in 0.5 * epochs.
    return [
        _count(int(step) if isinstance(step, float) and step % 1 == 0 else step, "a milestone", 0) for step in steps
    ]


class ExponentialLR(_Scheduler):
    """Multiplies the rate by ``gamma`` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self._gamma = non_negative(gamma, "gamma")
        super().__init__(optimizer, last_epoch)

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        return before._replace(lr=before.lr * self._gamma)


class LinearLR(_Scheduler):
    """Scales the rate by a factor that goes from ``start_factor`` to ``end_factor`` in ``total_iters`` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1.0 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._start, self._end = _fraction(start_factor, "start_factor"), _fraction(end_factor, "end_factor")
        if not self._start:
            raise TapeError("start_factor must be above 0, as each rate is a multiple of the one before")
        self._steps = _count(total_iters, "total_iters", 0)
        super().__init__(optimizer, last_epoch)

    def _first_factor(self) -> float:
        return self._start

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        now, earlier = (self._start * (self._steps - step) + self._end * step for step in (done, done - 1))
        return before._replace(lr=where(done > self._steps, before.lr, before.lr * (now / earlier)))


class CosineAnnealingLR(_Scheduler):
    """Takes the rate down to ``eta_min`` along half a cosine of ``T_max`` steps. After those it rises again."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803  PyTorch's name.
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self._steps, self._lowest = _count(T_max, "T_max"), non_negative(eta_min, "eta_min")
        super().__init__(optimizer, last_epoch)

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        # (1 + cos(x)) / 2 as a squared sine, which keeps its digits near the bottom.
        to_bottom = self._steps - done % (2 * self._steps)
        now, earlier = (sin(steps * (math.pi / 2 / self._steps)) ** 2 for steps in (to_bottom, to_bottom + 1))
        falling = self._lowest + (before.lr - self._lowest) * (now / earlier)
        # No factor leads up from the bottom.
        rising = before.lr + (self._initial_rate(group, before) - self._lowest) * now
        return before._replace(lr=where((done - 1) % (2 * self._steps) == self._steps, rising, falling))


class OneCycleLR(_Scheduler):
    """Raises the rate to ``max_lr`` and lowers it again, while the momentum does the opposite.

    Where PyTorch raises an error, after ``total_steps``, it keeps the last step's values.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        count = len(_groups_of(optimizer))
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise TapeError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
            total_steps = _count(epochs, "epochs") * _count(steps_per_epoch, "steps_per_epoch")
        if cycle_momentum and optimizer._has_stepped:
            raise TapeError("make OneCycleLR before the optimizer's step() is recorded, or that keeps a fixed momentum")
        if not (non_negative(div_factor, "div_factor") and non_negative(final_div_factor, "final_div_factor")):
            raise TapeError(f"div_factor and final_div_factor must be above 0, not {div_factor} and {final_div_factor}")
        self._last = _count(total_steps, "total_steps") - 1
        rise = _fraction(pct_start, "pct_start") * (self._last + 1) - 1
        self._cosine = as_choice(anneal_strategy, ["linear", "cos"], "anneal_strategy") == 1
        # The steps at which its phases begin and end. There, the rate as a multiple of the first, and the momentum.
        self._turns = [0, rise, *[2 * rise] * three_phase, self._last]
        self._multiples = [1, div_factor, *[1] * three_phase, 1 / final_div_factor]
        self._peaks = _for_each_group(max_lr, "max_lr", count)
        lows = _for_each_group(base_momentum, "base_momentum", count, below=1)
        highs = _for_each_group(max_momentum, "max_momentum", count, below=1)
        momenta = [[high, low, *[high] * three_phase, high] for low, high in zip(lows, highs, strict=True)]
        self._momenta = momenta if cycle_momentum else None
        super().__init__(optimizer, last_epoch)

    def _begin(self) -> None:
        self._initial = [peak / self._multiples[1] for peak in self._peaks]
        for group, peak, initial in zip(self._groups, self._peaks, self._initial, strict=True):
            group.initial_lr, group.base_lr = initial, peak
            group.settings["lr"] = initial * self._at_start(self._multiples)
            if self._momenta is not None:
                group.cycles_momentum = True
                group.settings["momentum"] = self._at_start(self._momenta[group.number])

    def _restarted(self, group: Group, done: Tensor, before: _Values) -> _Values:
        return self._next(group, done, before)

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        step = clamp(done, max=float(self._last))
        momentum = before.momentum if self._momenta is None else self._at(step, self._momenta[group.number])
        return _Values(self._initial_rate(group, before) * self._at(step, self._multiples), before.base, momentum)

    def _phases(self, levels: Sequence[float]) -> list[tuple[float, float, float, float]]:
        """The first and last step and level of each. A phase of no length has no step of its own."""
        phases = zip(pairwise(self._turns), pairwise(levels), strict=True)
        return [(*steps, *ends) for steps, ends in phases if steps[1] > steps[0]] or [(0, 1, levels[0], levels[0])]

    def _at_start(self, levels: Sequence[float]) -> float:
        """A rise that is shorter than a step is already over."""
        first, last, start, end = next((each for each in self._phases(levels) if each[1] >= 0), (0, 1, *levels[:2]))
        share = -first / (last - first)
        return start + (end - start) * ((1 - math.cos(math.pi * share)) / 2 if self._cosine else share)

    def _at(self, step: Tensor, levels: Sequence[float]) -> Tensor:
        def within(first: float, last: float, start: float, end: float) -> Tensor:
            left = (last - step) / (last - first)
            return end + (start - end) * ((1 - cos(left * math.pi)) / 2 if self._cosine else left)

        *earlier, final = self._phases(levels)
        value = within(*final)
        for phase in reversed(earlier):
            value = where(step <= phase[1], within(*phase), value)
        return value


def _for_each_group(values: float | Sequence[float], what: str, count: int, below: float = math.inf) -> list[float]:
    listed = values if isinstance(values, Sequence) else [values] * count
    if len(listed) != count:
        raise TapeError(f"{what} needs a value for each of the {count} parameter groups, and has {len(listed)}")
    return [non_negative(value, what, below) for value in listed]


class SequentialLR(_Scheduler):
    """Each of the ``schedulers`` in turn. At each milestone the next takes over, from the initial rate."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[_Scheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._parts, self._starts = list(schedulers), [0, *_milestones(milestones)]
        if not all(isinstance(part, _Scheduler) and part._optimizer is optimizer for part in self._parts):
            raise TapeError("SequentialLR takes schedulers of its own optimizer")
        if len(self._starts) != len(self._parts) or self._starts != sorted(self._starts):
            raise TapeError(
                "SequentialLR needs a milestone between each two schedulers, in rising order: "
                f"it has {len(self._parts)} schedulers and the milestones {self._starts[1:]}"
            )
        self._first = self._parts[bisect_right(self._starts, 0) - 1]
        super().__init__(optimizer, last_epoch)

    def _begin(self) -> None:
        for group in self._groups:
            group.settings["lr"] = group.initial_lr
        self._first._begin()

    def _restarted(self, group: Group, done: Tensor, before: _Values) -> _Values:
        return self._first._restarted(group, done, before)

    def _next(self, group: Group, done: Tensor, before: _Values) -> _Values:
        after = self._parts[0]._next(group, done, before)
        for part, start in zip(self._parts[1:], self._starts[1:], strict=True):
            own = done - start
            after = after.unless(own > 0, part._next(group, own, before))
            after = after.unless(own == 0, part._restarted(group, own, before))
        return after
