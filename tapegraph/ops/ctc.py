"""The loss of connectionist temporal classification (CTC), for labels that are not aligned with the frames."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from tapegraph.arguments import SizeLike, as_choice, as_int
from tapegraph.opcodes.dtypes import INTEGERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.alignments import CtcPaths
from tapegraph.opcodes.native.losses import REDUCTIONS
from tapegraph.opcodes.rules import common_dtype, require_count, require_rank, require_shape
from tapegraph.opcodes.sizes import Dim, known_below, smaller
from tapegraph.ops.choices import clamp, where
from tapegraph.ops.creation import counting
from tapegraph.ops.functions import exp
from tapegraph.ops.lookups import gather, take_along_dim
from tapegraph.ops.reductions import amax, cumsum, logsumexp
from tapegraph.ops.spatial import pad
from tapegraph.tensor import Tensor, checked_positions, emitted, integer_tensor, recorder_of, required

Lengths: TypeAlias = Tensor | Sequence[SizeLike]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of all paths of classes that give a target once repeats and then blanks are dropped.

    ``log_probs`` is (frames, batch, classes) or (frames, classes), from ``log_softmax``. ``targets`` is
    (batch, longest) with any padding, or all targets end to end. ``"mean"`` first divides by the targets' lengths.
    A target that no path gives has the loss infinity, or with ``zero_infinity`` 0, and no gradient.
    """
    require_rank("ctc_loss: log_probs", required(log_probs)._ref, 2, 3)
    require_rank("ctc_loss: the targets", required(targets)._ref, 1, 2)
    common_dtype(log_probs._ref)
    common_dtype(targets._ref, allowed=INTEGERS)
    as_choice(reduction, REDUCTIONS, "the reduction")
    x = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    frames, batch, classes = x.shape
    if as_int(blank, "blank") < 0 or known_below(classes - 1, blank):
        raise ShapeError(f"ctc_loss: blank is {blank}, which is not a class of {log_probs._ref}")
    durations = _lengths(x, input_lengths, frames, "input_lengths")
    lengths = _lengths(x, target_lengths, targets.shape[-1], "target_lengths")
    if targets.ndim == 1:
        targets = _in_rows(targets, lengths, frames) if log_probs.ndim == 3 else targets.unsqueeze(0)
    require_shape("ctc_loss: the targets", targets._ref, (batch, targets.shape[1]))
    losses = _losses(x, targets, durations, lengths, blank, 0 if zero_infinity else math.inf)
    if reduction == "none":
        return losses if log_probs.ndim == 3 else losses.reshape()
    return losses.sum() if reduction == "sum" else (losses / clamp(lengths, 1)).mean()


def _lengths(x: Tensor, given: Lengths, most: Dim, what: str) -> Tensor:
    """An int64 vector with one for each example."""
    lengths = given if isinstance(given, Tensor) else integer_tensor(recorder_of(x), given, what)
    common_dtype(lengths._ref, allowed=INTEGERS)
    require_count(f"ctc_loss: {what}", lengths._ref, x.shape[1])
    return checked_positions(lengths, most + 1).reshape(x.shape[1])


def _in_rows(labels: Tensor, lengths: Tensor, frames: Dim) -> Tensor:
    """Targets that lie end to end, each in a row. No path gives more labels than frames, so the rest is left out."""
    total, ends = labels.shape[0], cumsum(lengths, 0)
    # Lengths that do not add up to the total fail the run.
    starts = ends - lengths + checked_positions(lengths.sum() - total, 1)
    places = starts.unsqueeze(1) + counting(recorder_of(labels), (smaller(total, frames),))
    return labels[clamp(places, max=total - 1)]


def _losses(x: Tensor, targets: Tensor, durations: Tensor, lengths: Tensor, blank: int, impossible: float) -> Tensor:
    recorder, (frames, batch, classes), longest = recorder_of(x), x.shape, targets.shape[1]
    # What lies beyond a length may be anything.
    x = where(counting(recorder, (frames, 1, 1)) < durations.unsqueeze(1), x, -math.inf)
    labels = checked_positions(where(counting(recorder, (longest,)) < lengths.unsqueeze(1), targets, blank), classes)
    # The states are the labels, with a blank before each and after the last.
    states = pad(pad(labels.unsqueeze(2), (1, 0), value=blank).flatten(1), (0, 1), value=blank)
    skips = states != pad(states, (2, 0), value=blank)[:, : 2 * longest + 1]
    totals = emitted(CtcPaths, scores=take_along_dim(x, states.unsqueeze(0), 2), skips=skips)
    last = gather(totals, 0, durations.reshape(1, batch, 1).expand(1, batch, 2 * longest + 1)).squeeze(0)
    # A path ends in the last blank, or in the label before it.
    ends = 2 * lengths.unsqueeze(1) - counting(recorder, (2,))
    arrived = where((ends >= 0) & (ends <= 2 * longest), gather(last, 1, clamp(ends, 0, 2 * longest)), -math.inf)
    possible = amax(arrived.detach(), 1) != -math.inf
    # PyTorch's gradient already has the term that log_softmax would add. This adds it too, and nothing to the value.
    mass = exp(x).sum((0, 2))
    losses = (mass - mass.detach()) - logsumexp(where(possible.unsqueeze(1), arrived, 0), 1)
    return where(possible, losses, impossible)
