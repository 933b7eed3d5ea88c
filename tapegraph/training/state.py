"""What decides a training run, and how far it has come. A saved tape holds both, so that the run can resume."""

import hashlib
import math
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_type_hints

from tapegraph.files.atomic import reading
from tapegraph.files.tape_file import read_tape
from tapegraph.opcodes.errors import FormatError, InputError
from tapegraph.opcodes.tape_data import TapeData

METADATA_KEY = "training"
SCHEDULES = ("constant", "cosine")
AUGMENTATIONS = ("flip", "crop", "rotate", "color")
# A longer history is thinned, as every save holds all of it.
MOST_EPOCHS_KEPT = 256
# The fields that a run of the first release lacks.
_LATER_FIELDS = {
    *("sizes", "warmup", "clip_norm", "weight_decay", "momentum", "augment", "patience", "label"),
    *("validation_data", "best", "history"),
}


@dataclass(frozen=True)
class Settings:
    """The options of ``tapegraph train`` that shape its result, under their names. None is the tape's own."""

    program: str | None = None
    epochs: int = 1
    batch_size: int | None = None
    lr: float | None = None
    schedule: str = "constant"
    seed: int = 0
    validation: float = 0.0
    loss: str | None = None
    optimizer: str = "adam"
    freeze: tuple[str, ...] = ()
    new_head: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    warmup: int = 0
    clip_norm: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    augment: tuple[str, ...] = ()
    patience: int | None = None
    label: str | None = None

    def continued(self, given: dict[str, Any]) -> Self:
        """For a resumed run, which may repeat its options or leave them out, and may add epochs or patience."""
        for name, value in given.items():
            extendable = name == "patience" or (name == "epochs" and self.schedule == "constant")
            if value != (before := getattr(self, name)) and not extendable:
                option = "--size" if name == "sizes" else "--" + name.replace("_", "-")
                began = f"without {option}" if before in (None, (), {}) else f"with {option} {before}"
                raise InputError(f"cannot resume with {option} {value}: the run began {began}")
        return replace(self, **given)


@dataclass(frozen=True)
class Progress:
    """Whole epochs done, then the steps done in the next, with their losses summed over their examples."""

    epoch: int = 0
    step: int = 0
    examples: int = 0
    loss_sum: float = 0.0

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / self.examples if self.examples else math.nan

    def after_step(self, examples: int, loss: float) -> "Progress":
        return Progress(self.epoch, self.step + 1, self.examples + examples, self.loss_sum + loss * examples)


@dataclass(frozen=True)
class Epoch:
    """The results of one, which are None where it had none. ``rate`` is the first learning rate, at its end."""

    number: int
    loss: float | None
    score: float | None
    rate: float | None


@dataclass(frozen=True)
class RunState:
    """``origin``, ``data`` and ``validation_data`` are checksums: of the run's first file, and of its examples."""

    settings: Settings
    progress: Progress
    trained_program: str
    origin: str
    data: int
    validation_data: int | None = None
    best: Epoch | None = None
    history: tuple[Epoch, ...] = ()

    def after_epoch(self, epoch: Epoch, lower_is_better: bool) -> Self:
        """A tie is no improvement."""
        best, sign = self.best, -1 if lower_is_better else 1
        if epoch.score is not None and (best is None or best.score is None or sign * epoch.score > sign * best.score):
            best = epoch
        stride = 1 << ((epoch.number - 1) // MOST_EPOCHS_KEPT).bit_length()
        history = (*(each for each in self.history if (each.number - 1) % stride == 0), epoch)
        return replace(self, progress=Progress(epoch.number), best=best, history=history)

    @property
    def is_out_of_patience(self) -> bool:
        # A run of the first release has no scores from before it was resumed.
        waited = len(self.history) if self.best is None else self.progress.epoch - self.best.number
        return self.settings.patience is not None and waited >= self.settings.patience

    def stored_in(self, data: TapeData) -> TapeData:
        return replace(data, metadata=data.metadata | {METADATA_KEY: asdict(self)})


def find_saved_run(source: Path, save: Path) -> tuple[Path, RunState] | None:
    """The furthest save of the run that ``source`` began, or that it is itself a save of."""
    own = _saved_state(source)
    later = _saved_state(save) if save.exists() else None
    if later is not None and later.origin == file_digest(source):
        return save, later
    if own is None:
        refuse_foreign_save(source, save)
        return None
    if later is not None and (later.origin, later.data) == (own.origin, own.data):
        same_run = replace(later.settings, epochs=own.settings.epochs, patience=own.settings.patience) == own.settings
        if same_run and (later.progress.epoch, later.progress.step) > (own.progress.epoch, own.progress.step):
            return save, later
    return source, own


def refuse_foreign_save(source: Path, save: Path) -> None:
    """Before a new run begins where one was to be resumed."""
    if save.exists() and not save.samefile(source):
        raise InputError(f"cannot resume: {save} was not saved by training {source}; leave out --resume to replace it")


def file_digest(path: Path) -> str:
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _saved_state(path: Path) -> RunState | None:
    stored = read_tape(path, values=False).metadata.get(METADATA_KEY)
    if stored is None:
        return None
    try:
        state: RunState = _unpacked(stored, RunState)
        settings, progress = state.settings, state.progress
        numbers = [progress.epoch, progress.step, settings.seed, settings.lr or 0, settings.validation, settings.warmup]
        in_range = all(0 <= number < math.inf for number in numbers) and settings.validation < 1
        known = settings.schedule in SCHEDULES and set(settings.augment) <= set(AUGMENTATIONS)
        if not (in_range and known) or min(settings.epochs, settings.batch_size or 1) < 1:
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise FormatError(f"{path}: cannot resume: its metadata {METADATA_KEY!r} is malformed") from None
    return state


def _unpacked(value: Any, kind: Any) -> Any:
    """A value from a file as the annotated type, or TypeError."""
    if kind in (RunState, Settings, Progress, Epoch):
        kinds = get_type_hints(kind)
        names = [each.name for each in fields(kind) if each.name in value or each.name not in _LATER_FIELDS]
        return kind(**{name: _unpacked(value[name], kinds[name]) for name in names})
    if kind == dict[str, int] and type(value) is dict:
        return {_unpacked(name, str): _unpacked(size, int) for name, size in value.items()}
    first, *others = getattr(kind, "__args__", [kind])
    if others == [type(None)]:
        return None if value is None else _unpacked(value, first)
    if others == [...] and type(value) is list:
        return tuple(_unpacked(item, first) for item in value)
    if type(value) is not kind:
        raise TypeError
    return value
