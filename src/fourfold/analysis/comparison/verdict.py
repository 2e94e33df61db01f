"""Which differences are real, and what follows from them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fourfold.analysis.comparison.results import Gap, Recommendation, Result, Spread

# Student's t for a 95% interval, by degrees of freedom. It is nearly a straight line in their reciprocal.
_T = {math.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303, 1.5: 6.017, 1.2: 8.649, 1: 12.706}
_NOTABLY_FASTER = 1.05


def spread(values: Sequence[float] | NDArray[np.float64]) -> Spread:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Spread(float(np.mean(values)), deviation, tuple(map(float, values)))


def gap(ahead: NDArray[np.float64], behind: NDArray[np.float64], weights: NDArray[np.float64]) -> Gap:
    """Between two sets of marks, each [seeds, rows], where higher is better.

    Other seeds would give another gap, and so would other rows. Welch's interval takes in both.
    """
    shares, by_row = weights / weights.sum(), ahead.mean(0) - behind.mean(0)
    size, rows = float(by_row @ shares), len(shares)
    if min(len(ahead), len(behind), rows) < 2:
        return Gap(size, None)
    parts = [(np.var(marks @ shares, ddof=1) / len(marks), len(marks) - 1) for marks in (ahead, behind)]
    parts.append((np.sum((shares * (by_row - size)) ** 2) * rows / (rows - 1), rows - 1))
    variance = sum(part for part, _ in parts)
    if not variance:
        return Gap(size, 0.0)
    reciprocal = sum((part / variance) ** 2 / freedom for part, freedom in parts)
    return Gap(size, float(np.interp(reciprocal, [1 / freedom for freedom in _T], list(_T.values())) * variance**0.5))


def figure(value: float, metric: str) -> str:
    if metric in ("accuracy", "exact match"):
        return f"{value:.1f}%"
    return f"{value:.1f}" if metric == "chrF" else f"{value:#.4g}"


def difference(value: float, metric: str) -> str:
    return f"{value:.1f}" if metric in ("accuracy", "exact match", "chrF") else f"{value:#.2g}"


def recommend(results: Sequence[Result], metric: str, over_baseline: Gap, baseline_method: str) -> Recommendation:
    """Quality decides. Among those that it cannot tell from the best, speed does, and then the cache."""
    best, *others = sorted(results, key=lambda result: result.behind_best.size)
    tied = [best, *(result for result in others if not result.behind_best.is_clear)]
    chosen, decided_by, score = best, "quality", figure(best.quality.mean, metric)
    lines = []
    if over_baseline.size <= (over_baseline.margin or 0):
        lines.append(
            f"None did clearly better than {baseline_method}, so these figures say little: give more data or --tokens."
        )
    if others and others[0].behind_best.margin is None:
        lines.append(
            f"The {best.architecture} had the best {metric}, {score}. With one seed or one held-out row there is no "
            "spread, so that may be chance."
        )
    elif len(tied) == 1:
        lines.append(f"Choose the {best.architecture}: its {metric}, {score}, is the best by more than the spread.")
    else:
        chosen, decided_by, reason = _tie_broken(tied)
        lines.append(f"The differences in {metric} between {_listed(tied)} are within the spread. {reason}")
    lines += [
        f"The {result.architecture} is behind the {best.architecture} by {difference(behind.size, metric)} "
        f"± {difference(behind.margin or 0, metric)}."
        for result in others
        if (behind := result.behind_best).is_clear
    ]
    fastest = max(results, key=lambda result: result.speed.mean)
    if _faster(fastest, chosen):
        lines.append(f"The {fastest.architecture} is {fastest.speed.mean / chosen.speed.mean:.1f}x as fast.")
    names = tuple(result.architecture for result in tied)
    return Recommendation(chosen.architecture, decided_by, names, " ".join(lines))


def _tie_broken(tied: list[Result]) -> tuple[Result, str, str]:
    fastest = max(tied, key=lambda result: result.speed.mean)
    quick = [result for result in tied if not _faster(fastest, result)]
    if len(quick) == 1:
        ratio = fastest.speed.mean / max(result.speed.mean for result in tied if result is not fastest)
        return fastest, "speed", f"Choose the {fastest.architecture}: it is {ratio:.2f}x as fast as the next of them."
    least = min(result.cache_bytes for result in quick)
    chosen, *alike = (result for result in quick if result.cache_bytes == least)
    if len(alike) + 1 < len(quick):
        reason = f"In speed, {_listed(quick)} are level. Choose the {chosen.architecture}, for the smallest cache."
        return chosen, "cache", reason
    reason = f"Neither speed nor cache separates {_listed(quick)}. The {chosen.architecture} has the best mean."
    return chosen, "nothing", reason


def _faster(one: Result, other: Result) -> bool:
    """Notably on the whole, and in nearly every round. The rounds were taken in turns, so they pair up."""
    ratios = np.divide(one.speed.values, other.speed.values)
    return bool(one.speed.mean > _NOTABLY_FASTER * other.speed.mean and np.mean(ratios > 1) >= 0.85)


def _listed(results: Sequence[Result]) -> str:
    *first, last = (f"the {result.architecture}" for result in results)
    return f"{', '.join(first)} and {last}"
