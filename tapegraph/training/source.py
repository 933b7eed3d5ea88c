"""The interface of a data source: a function from its paths and a ``Request`` to ``TrainingData``."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tapegraph.files.photographs import Photography
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.native.losses import OverClasses
from tapegraph.opcodes.tape_data import Program, TapeData, listing
from tapegraph.runtime.verifier import decoded
from tapegraph.training.examples import Examples
from tapegraph.training.state import Settings


@dataclass(frozen=True)
class TrainingData:
    """What ``--data`` gives. ``tape`` is the one to train, which may have gained metadata, such as class names."""

    examples: Examples
    fingerprint: int
    tape: TapeData
    # All that was read, so that no output replaces it.
    paths: list[Path]
    notes: list[str]
    classes: tuple[str, ...] = ()
    # What to call an example in a report, and its file if it is a photograph.
    name_of: Callable[[int], str] = "example {}".format
    photographs: Sequence[Path] = ()
    # The label that 255 stands for. It is None unless the labels are masks.
    mask_white: int | None = None


@dataclass(frozen=True)
class Request:
    tape: TapeData
    program: Program
    settings: Settings
    # The fingerprint of the data in a run that is resumed.
    resumed: int | None = None
    # When validation data is read: the training data, whose classes and columns it must have.
    training: TrainingData | None = None

    @property
    def photography(self) -> Photography:
        return Photography.of(self.tape, self.settings.mean, self.settings.std)

    @property
    def class_loss(self) -> OverClasses | None:
        return class_loss(self.tape, self.program)

    @property
    def scored_classes(self) -> int | None:
        """How many classes the network scores, if its loss tells."""
        loss = self.class_loss
        return count if loss is not None and isinstance(count := loss.logits.shape[1], int) else None

    def refuse_more_classes(self, place: Path, names: Sequence[str]) -> None:
        if (scored := self.scored_classes) is not None and scored < len(names):
            raise InputError(
                f"{place} has {len(names)} classes, but the network scores {scored}: "
                f"add --loss cross-entropy --new-head {len(names)}\nthe classes are {listing(names)}"
            )


def class_loss(data: TapeData, program: Program) -> OverClasses | None:
    """Its loss over class labels. Of several, the one with the fewest classes, as a label must suit them all."""
    losses = [each for each in decoded(data, program).instructions if isinstance(each, OverClasses) and each.has_labels]
    return min(
        losses,
        key=lambda each: each.logits.shape[1] if isinstance(each.logits.shape[1], int) else math.inf,
        default=None,
    )
