"""``train --report``."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import pytest

from tapegraph.training.curves import ticks
from tests.cli.models import REFERENCE, blobs, classifier_logits, log_rows, picture_network, values, write_photographs


def section(title):
    return next(each for each in Path("report.html").read_text("utf-8").split("<section>") if f">{title}</h" in each)


def cells(html):
    return [re.findall(r"<td[^>]*>([^<]*)", row) for row in html.split("<tr>")[2:]]


def plotted(title):
    """The first curve's values, as its axis gives them."""
    (low, bottom), *_, (high, top) = (
        (float(text), float(y)) for y, text in re.findall(r'y="([\d.]+)%" dy="4"[^>]*>([^<]+)', section(title))
    )
    places = [float(point.split(",")[1]) for point in re.search(r'points="([^"]+)', section(title))[1].split()]
    return [low + (high - low) * (place - bottom) / (top - bottom) for place in places]


def test_the_page_shows_the_run_s_numbers(cli, model):
    words = "--validation-data", "data.npz", "--epochs", 3, "--batch-size", 25, "--lr", 0.004, "--warmup", 4
    cli(
        "train",
        model,
        "--data",
        "data.npz",
        *words,
        "--log",
        "log.csv",
        "--report",
        "report.html",
        "--save",
        "out.tape",
        *REFERENCE,
    )

    for title, column in {"Loss": "loss", "Validation accuracy": "validation_accuracy"}.items():
        np.testing.assert_allclose(plotted(title), [float(row[column]) for row in log_rows()], atol=1e-3)
    np.testing.assert_allclose(plotted("Learning rate"), np.array([1, 2, 3, 4, 4, 4]) / 1000, atol=1e-6)
    odds, labels = np.exp(classifier_logits(values("out.tape"), blobs()["x"])), blobs()["y"]
    counts = [[np.sum((labels == true) & (odds.argmax(1) == taken)) for taken in range(3)] for true in range(3)]
    assert [[int(cell or 0) for cell in row] for row in cells(section("Confusion matrix"))] == counts
    sureness = odds.max(1) / odds.sum(1) * (odds.argmax(1) != labels)
    worst = [
        [f"example {at}", str(labels[at]), str(odds[at].argmax()), f"{sureness[at]:.1%}"]
        for at in np.argsort(-sureness)[:12]
    ]
    assert cells(section("Worst mistakes")) == worst


def test_names_are_text_and_photographs_are_inside(cli):
    picture_network().save("net.tape")
    write_photographs("photos", 4, ["a&b", "c'd", "$e"])
    words = "--loss", "cross-entropy", "--data", "photos", "--validation", 0.5, "--report", "report.html"
    cli("train", "net.tape", *words, "--save", "out.tape", *REFERENCE)

    names = re.findall(r'scope="row"[^>]*>([^<]*)', section("Confusion matrix"))
    assert names != list(map(unescape, names)) == ["$e", "a&b", "c'd"]
    assert {source[:11] for source in re.findall(r'src="([^"]*)', section("Worst mistakes"))} == {"data:image/"}


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (1, 1), (-3, -3), (0.31, 0.97), (0, 1e-7), (-2e30, 9e30), (5, 5 + 1e-12)]
)
def test_an_axis_covers_any_values(low, high):
    levels = ticks(low, high)
    assert 2 <= len({f"{level:.5g}" for level in levels}) == len(levels) <= 8
    assert levels[0] <= low + 1e-9 * abs(low)
    assert levels[-1] >= high - 1e-9 * max(1, high)
