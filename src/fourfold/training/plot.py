"""The loss curve as an SVG picture."""

from __future__ import annotations

import numpy as np

from fourfold.pages.charts import round_ticks
from fourfold.training.history import History

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 690, 40, 350
_MOST_POINTS = 300
_TRAINING, _VALIDATION = "#2563eb", "#d9480f"


def loss_plot(history: History) -> str:
    """Each training point is the mean of a run of steps, where there are too many to draw."""
    steps = len(history.losses)
    runs = np.array_split(np.array([range(1, steps + 1), history.losses]), min(steps, _MOST_POINTS), axis=1)
    training = [tuple(run.mean(1)) for run in runs]
    validation = [(each.step, each.loss) for each in history.validations]
    losses = [loss for _, loss in training + validation]
    levels = round_ticks(min(losses), max(losses))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps, 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - levels[0]) / (levels[-1] - levels[0]), 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#e5e5e5"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(level) + 4}" text-anchor="end">{level:.4g}</text>')
    for step in round_ticks(0, steps):
        if step <= steps and step == int(step):
            parts.append(f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 38}" text-anchor="middle">step</text>')
    curves = [("training loss", _TRAINING, training), ("validation loss", _VALIDATION, validation)]
    for index, (name, colour, points) in enumerate(curve for curve in curves if curve[2]):
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<text x="{_LEFT + 170 * index}" y="22" fill="{colour}">{name} {points[-1][1]:.4g}</text>')
    parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{_VALIDATION}"/>' for step, loss in validation]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif"'
    return "\n".join([f'{opening} font-size="13"><title>Loss by step</title>', *parts, "</svg>\n"])
