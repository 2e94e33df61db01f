"""Charts as plain markup in the shell's colours. They need no script, and every label is text."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from fourfold.pages import shell

STYLE = shell.asset("charts.css")

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 560, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 536, 12, 254
_COLOURS = 6
_MOST_TICKS = 7


@dataclass(frozen=True)
class Axis:
    title: str
    label: Callable[[float], str] = "{:g}".format
    log: int = 0  # the base whose powers are the ticks. 0: a linear scale
    zero: bool = True  # whether a linear scale includes 0

    def holds(self, value: float) -> bool:
        return math.isfinite(value) and (value > 0 or not self.log)

    def ticks(self, values: Sequence[float]) -> list[float]:
        """Round numbers that enclose the values."""
        low, high = min(values), max(values)
        if self.log:
            first = math.floor(math.log(low, self.log) + 1e-9)
            powers = max(1, math.ceil(math.log(high, self.log) - 1e-9) - first)
            stride = math.ceil(powers / (_MOST_TICKS - 1))
            return [self.log ** (first + stride * index) for index in range(math.ceil(powers / stride) + 1)]
        return round_ticks(min(low, 0) if self.zero else low, high)

    def place(self, value: float, ticks: Sequence[float]) -> float:
        """From 0 at the first tick to 1 at the last."""
        at, first, last = (math.log(each) if self.log else each for each in (value, ticks[0], ticks[-1]))
        return (at - first) / (last - first)


def round_ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the two."""
    span = max(high - low, 1e-3 * abs(high), 1e-9)
    unit = 10 ** math.floor(math.log10(span / 6))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 6)
    return [gap * index for index in range(math.floor(low / gap), math.ceil((low + span) / gap) + 1)]


def colour(index: int) -> str:
    return f"var(--series-{index % _COLOURS + 1})"


def legend(names: Sequence[str]) -> str:
    keys = (
        f'<span><i style="background:{colour(index)}"></i>{escape(name)}</span>' for index, name in enumerate(names)
    )
    return f'<div class="legend small">{"".join(keys)}</div>'


def lines(series: Mapping[str, Points], x: Axis, y: Axis) -> str:
    """A line through each series, or a dot if it has one point. A log scale leaves out what is not above 0."""
    shown = [[(a, b) for a, b in points if x.holds(a) and y.holds(b)] for points in series.values()]
    if not any(shown):
        return ""
    x_ticks = x.ticks([a for points in shown for a, _ in points])
    y_ticks = y.ticks([b for points in shown for _, b in points])

    def across(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x.place(value, x_ticks), 1)

    def up(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * y.place(value, y_ticks), 1)

    parts = []
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {up(tick)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{up(tick) + 4}" text-anchor="end">{escape(y.label(tick))}</text>')
    for tick in x_ticks:
        parts.append(f'<path class="grid" d="M{across(tick)} {_TOP}V{_BOTTOM}"/>')
        parts.append(f'<text x="{across(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{escape(x.label(tick))}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(x.title)}</text>')
    for index, (name, points) in enumerate(zip(series, shown, strict=True)):
        path = " ".join(f"{across(a)},{up(b)}" for a, b in points)
        parts.append(f'<polyline points="{path}" stroke="{colour(index)}"/>')
        for a, b in points:
            tip = f"<title>{escape(f'{name}: {y.label(b)} at {x.label(a)}')}</title>"
            look = f'class="{"dot" if len(points) == 1 else "knot"}" fill="{colour(index)}"'
            parts.append(f'<circle cx="{across(a)}" cy="{up(b)}" r="5" {look}>{tip}</circle>')
    opening = f'<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(y.title)}">'
    return f'<p class="muted small">{escape(y.title)}</p>{opening}{"".join(parts)}</svg>{legend(list(series))}'


def bars(rows: Sequence[tuple[str, Sequence[float], str]], parts: Sequence[str] = ()) -> str:
    """For each (name, values, caption), its values end to end on one scale. `parts` names the values."""
    longest = max((sum(values) for _, values, _ in rows), default=0) or 1
    cells = []
    for name, values, caption in rows:
        pieces = "".join(
            f'<i style="width:{100 * value / longest:.2f}%;background:{colour(index)}"></i>'
            for index, value in enumerate(values)
            if value
        )
        cells.append(f'<span>{escape(name)}</span><div>{pieces}</div><span class="muted">{escape(caption)}</span>')
    return f'<div class="bars">{"".join(cells)}</div>{legend(parts) if parts else ""}'


def dots(series: Mapping[str, Sequence[float]], x: Axis) -> str:
    """A row for each series: a dot for each value, a stroke at their mean and a band over their range."""
    ticks, left, step = x.ticks([value for values in series.values() for value in values]), 170, 42
    bottom = _TOP + step * len(series)

    def across(value: float) -> float:
        return round(left + (_RIGHT - left) * x.place(value, ticks), 1)

    parts = []
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{across(tick)} {_TOP}V{bottom}"/>')
        parts.append(f'<text x="{across(tick)}" y="{bottom + 18}" text-anchor="middle">{escape(x.label(tick))}</text>')
    parts.append(f'<text x="{(left + _RIGHT) // 2}" y="{bottom + 38}" text-anchor="middle">{escape(x.title)}</text>')
    for index, (name, values) in enumerate(series.items()):
        y, paint = _TOP + step * index + step // 2, colour(index)
        band = f"M{across(min(values))} {y}H{across(max(values))}"
        parts.append(f'<text x="{left - 16}" y="{y + 4}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<path d="{band}" stroke="{paint}" stroke-width="18" stroke-linecap="round" opacity="0.16"/>')
        parts.append(f'<path d="M{across(sum(values) / len(values))} {y - 13}v26" stroke="{paint}" stroke-width="2"/>')
        for value in values:
            tip = f"<title>{escape(x.label(value))}</title>"
            parts.append(f'<circle cx="{across(value)}" cy="{y}" r="4" fill="{paint}">{tip}</circle>')
    opening = f'<svg class="chart" viewBox="0 0 {_WIDTH} {bottom + 44}" role="img" aria-label="{escape(x.title)}">'
    return f"{opening}{''.join(parts)}</svg>"
