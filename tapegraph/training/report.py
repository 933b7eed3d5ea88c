"""``--report``: a run so far as one web page that needs no network and no script."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template

import numpy as np

from tapegraph import reports
from tapegraph.files.pixels import read_pixels
from tapegraph.opcodes.tape_data import TapeData
from tapegraph.reports.page import card
from tapegraph.reports.table import Table, html_table, html_text
from tapegraph.reports.text import counted, percent
from tapegraph.training.classes import class_name
from tapegraph.training.curves import Curve, chart
from tapegraph.training.loop import LOSS, Trainer
from tapegraph.training.source import TrainingData
from tapegraph.training.state import RunState, Settings
from tapegraph.training.validation import Mistake, Scores, Validation, spoken

MOST_CLASSES = 24
THUMBNAIL_PIXELS = 128
_RATE_POINTS = 400


def report_page(
    name: str,
    state: RunState,
    snapshot: TapeData,
    trainer: Trainer,
    validation: Validation | None,
    scores: Scores | None,
) -> str:
    """``scores`` are those of the last epoch."""
    here, metric = Path(__file__), None if validation is None else validation.metric
    styles = Path(reports.__file__).with_name("page.css"), here.with_suffix(".css")
    classes = ""
    if validation is not None and scores is not None and scores.confusion:
        sections = _confusion(scores, validation) + _mistakes(scores.mistakes, validation.source)
        classes = f'<div class="classes">{sections}</div>'
    return Template(here.with_suffix(".html").read_text("utf-8")).substitute(
        name=html_text(name),
        recipe=html_text(", ".join(_recipe(state.settings, trainer.batch_size))),
        style="".join(path.read_text("utf-8") for path in styles),
        cards="".join(card(*each) for each in _cards(state, trainer, validation)),
        curves="".join(_charts(state, snapshot, trainer, metric)),
        classes=classes,
    )


def _recipe(settings: Settings, batch_size: int) -> Iterator[str]:
    yield f"batch {batch_size:,}"
    if settings.loss is not None:
        yield settings.optimizer
    for name in ("lr", "weight_decay", "momentum", "warmup", "clip_norm"):
        if value := getattr(settings, name):
            yield f"{spoken(name)} {value:g}"
    yield from [settings.schedule] * (settings.schedule != "constant")
    yield from settings.augment


def _cards(state: RunState, trainer: Trainer, validation: Validation | None) -> Iterator[tuple[str, str, str]]:
    def shown(value: float | None, metric: str) -> str:
        return "none" if value is None else f"{value:.4g}" if metric == LOSS else percent(value)

    done, epochs = state.progress.epoch, state.settings.epochs
    steps = f"{counted(len(trainer.batches), 'step')} each"
    yield "Epochs", f"{done:,} of {epochs:,}", "stopped early" if state.is_out_of_patience and done < epochs else steps
    for last in state.history[-1:]:
        yield "Loss", shown(last.loss, LOSS), f"on {counted(trainer.batches.used, 'example')}"
        if validation is not None:
            metric = validation.metric
            yield (
                f"Validation {spoken(metric)}",
                shown(last.score, metric),
                f"on {counted(validation.count, 'example')}",
            )
    if validation is not None and state.best is not None:
        yield (
            f"Best {spoken(validation.metric)}",
            shown(state.best.score, validation.metric),
            f"in epoch {state.best.number:,}",
        )


def _charts(state: RunState, snapshot: TapeData, trainer: Trainer, metric: str | None) -> Iterator[str]:
    epochs, best, schedule = state.progress.epoch, state.best, trainer.schedule

    def points(field: str) -> list[tuple[float, float]]:
        return [(each.number, value) for each in state.history if (value := getattr(each, field)) is not None]

    loss = Curve("training", "forward", points("loss"))
    score = Curve("validation", "backward", points("score"), None if best is None else (best.number, best.score or 0))
    yield chart("Loss", [loss, score] if metric == LOSS else [loss], epochs)
    if metric not in (None, LOSS):
        yield chart(f"Validation {spoken(str(metric))}", [score], epochs)
    rate = Curve("rate", "update", points("rate"))
    if schedule.rates:  # Then every step's rate is known, and a warm-up shows although it is shorter than an epoch.
        last = epochs * len(trainer.batches)
        steps = sorted({*np.linspace(1, last, _RATE_POINTS, dtype=int).tolist(), min(last, state.settings.warmup or 1)})
        known = [(step / len(trainer.batches), schedule.last_rate(snapshot, step) or 0) for step in steps]
        rate = rate._replace(points=known, dotted=len(known) == 1)
    yield chart("Learning rate", [rate], epochs, from_zero=True)


def _confusion(scores: Scores, validation: Validation) -> str:
    """Of many classes, those that take part in the most mistakes."""
    totals: Counter[int] = Counter()
    errors: Counter[int] = Counter()
    for (label, predicted), count in sorted(scores.confusion.items()):
        totals[label] += count
        errors.update(dict.fromkeys((label, predicted), count * (label != predicted)))
    shown = sorted(number for number, _ in errors.most_common(MOST_CLASSES))
    names = {number: class_name(validation.source.classes, number) for number in shown}
    masks = validation.source.mask_white is not None

    def cell(label: int, predicted: int) -> str:
        count = scores.confusion[label, predicted]
        share = count / totals[label] if count else 0
        text = "" if not count else percent(share) if masks else f"{count:,}"
        # The root makes a few mistakes visible beside many right answers.
        style = f'class="{"update" if label == predicted else "backward"}" style="--share:{75 * share**0.5:.0f}%"'
        tip = html_text(f"{names[label]} taken for {names[predicted]}: {count:,}")
        return f'<td {style} title="{tip}">{text}</td>'

    head = "".join(
        f'<th scope="col" title="{html_text(name)}"><span>{html_text(name)}</span></th>' for name in names.values()
    )
    rows = "".join(
        f'<tr><th scope="row" title="{html_text(name)}">{html_text(name)}</th>'
        f"{''.join(cell(label, each) for each in shown)}</tr>"
        for label, name in names.items()
    )
    note = "A row is a true class, and a column a predicted one, on the validation data after the last epoch."
    note += " Each cell is a share of its row's pixels." * masks
    if len(errors) > len(shown):
        note += f" These are the {len(shown)} of {len(errors):,} classes that take part in the most mistakes."
    long = " long" if len(shown) > 3 and max(map(len, names.values())) > 4 else ""
    table = f'<table class="confusion{long}"><thead><tr><th></th>{head}</tr></thead><tbody>{rows}</tbody></table>'
    return f'<section><h2>Confusion matrix</h2><div class="scrolls">{table}</div><p>{note}</p></section>'


def _mistakes(mistakes: Sequence[Mistake], source: TrainingData) -> str:
    if not mistakes:
        return ""
    title, note = "Worst mistakes", "The wrong answers that the network was surest of."
    rows = [
        (
            source.name_of(each.example),
            *(class_name(source.classes, number) for number in each[2:]),
            percent(each.probability),
        )
        for each in mistakes
    ]
    if not source.photographs:
        headings = ["Example", "True class", "Taken for", "Probability"]
        return f"<section>{html_table(Table(title, 'lllr', headings, rows, note))}</section>"
    figures = "".join(
        f'<figure><img alt="" src="{_thumbnail(source.photographs[each.example])}"><figcaption>'
        f"<b>{html_text(label)}</b> taken for <b>{html_text(predicted)}</b>, {odds}<small>{html_text(name)}</small>"
        "</figcaption></figure>"
        for each, (name, label, predicted, odds) in zip(mistakes, rows, strict=True)
    )
    return f'<section><h2>{title}</h2><div class="mistakes">{figures}</div><p>{note}</p></section>'


def _thumbnail(path: Path) -> str:
    from PIL import Image

    pixels = read_pixels(path, 3, THUMBNAIL_PIXELS, THUMBNAIL_PIXELS, draft=True)
    Image.fromarray(np.rint(pixels * 255).astype(np.uint8)).save(encoded := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
