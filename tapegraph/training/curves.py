"""Line charts as SVG, with no script. Places are percentages, so a chart fits any width and its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tapegraph.reports.table import html_text

MOST_DOTS = 40
_MOST_TICKS = 5


class Curve(NamedTuple):
    """``colour`` is a class of the style sheet. Each point is an epoch and a value, and ``best`` gets a ring."""

    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    best: tuple[float, float] | None = None
    dotted: bool = True


def chart(title: str, curves: Sequence[Curve], epochs: int, from_zero: bool = False) -> str:
    """A section of the page. It is empty if there are no points."""
    curves = [curve for curve in curves if curve.points]
    if not curves:
        return ""
    values = [value for curve in curves for _, value in (*curve.points, *filter(None, [curve.best]))] + [
        0.0
    ] * from_zero
    levels = ticks(min(values), max(values))
    step = max(1, round(_tick_step(epochs)))

    def x(epoch: float) -> float:
        return round(100 * epoch / epochs, 2)

    def y(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

    parts = [
        f'<line class="grid" x2="100%" y1="{y(level)}%" y2="{y(level)}%"/>'
        f'<text x="-6" y="{y(level)}%" dy="4" text-anchor="end">{level:.5g}</text>'
        for level in levels
    ]
    parts += [
        f'<text x="{x(epoch)}%" y="100%" dy="17" text-anchor="middle">{epoch:,}</text>'
        for epoch in range(0, epochs + 1, step)
    ]
    parts.append('<text x="50%" y="100%" dy="33" text-anchor="middle">epoch</text>')
    parts += [_drawn(curve, x, y) for curve in curves]
    names = "".join(f'<span class="{curve.colour}">{html_text(curve.name)}</span>' for curve in curves)
    legend = f'<p class="legend">{names}</p>' if len(curves) > 1 else ""
    svg = f'<svg class="chart" role="img" aria-label="{html_text(title)} over the epochs">{"".join(parts)}</svg>'
    return f'<section>{legend}<h2>{html_text(title)}</h2><div class="plot">{svg}</div></section>'


def _drawn(curve: Curve, x: Callable[[float], float], y: Callable[[float], float]) -> str:
    def dot(epoch: float, value: float, attributes: str) -> str:
        tip = f"<title>epoch {epoch:g}: {html_text(curve.name)} {value:.6g}</title>"
        return f'<circle cx="{x(epoch)}%" cy="{y(value)}%" {attributes}>{tip}</circle>'

    line = " ".join(f"{x(epoch)},{y(value)}" for epoch, value in curve.points)
    dots = [dot(*point, 'r="3.5"') for point in curve.points if curve.dotted and len(curve.points) <= MOST_DOTS]
    if curve.best is not None:
        dots.append(dot(*curve.best, 'r="5" class="best"'))
    stretched = f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{line}"/></svg>'
    return f'<g class="{curve.colour}">{stretched}{"".join(dots)}</g>'


def ticks(low: float, high: float) -> list[float]:
    """Round numbers at even steps, from at most ``low`` to at least ``high``. There are two or more."""
    step = _tick_step(max(high - low, 1e-3 * max(abs(low), abs(high))) or 1)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [index * step for index in range(first - (first == last > 0), last + 1 + (first == last <= 0))]


def _tick_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _MOST_TICKS))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * _MOST_TICKS >= span * (1 - 1e-9))
