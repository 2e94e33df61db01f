"""The passes over a whole vocabulary that decoding needs. None sorts it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fourfold.backends.base import Logits

_GROUP = 64
_BLOCK = 256
_CACHED_VALUES = 2**17  # the scratch for this many stays in a core's own cache
_LOWEST = float(np.finfo(np.float32).min)


def log_sum_exp(rows: Logits) -> NDArray[np.float32]:
    """The log of each row's softmax denominator."""
    step = max(1, _CACHED_VALUES // rows.shape[1])
    if len(rows) > step:
        return np.concatenate([log_sum_exp(rows[first : first + step]) for first in range(0, len(rows), step)])
    peaks = rows.max(1)
    shifted = rows - peaks[:, None]
    return np.log(np.exp(shifted, out=shifted).sum(1)) + peaks


def top(rows: Logits, count: int, offsets: Sequence[float] | None = None) -> tuple[list[float], list[int]]:
    """The `count` highest of all `rows[i, token] + offsets[i]`, best first, with their `i * vocabulary + token`.

    Ties go to the lower index. There are fewer when too few are above minus infinity.
    """
    width = rows.shape[1]
    shifts = np.zeros((1, 1)) if offsets is None else np.array(offsets)[:, None]
    groups = width // _GROUP
    floors: float | Logits = _LOWEST
    if len(rows) * groups >= count:
        # The best of `count` separate groups are `count` values, so nothing below the least of them is wanted.
        maxima = (rows[:, : groups * _GROUP].reshape(-1, _GROUP, groups).max(1) + shifts).ravel()
        maxima.partition(-count)
        floor = maxima[-count]
        if floor > _LOWEST:
            floors = (floor - 1e-6 - shifts).astype(np.float32)  # the margin covers rounding in the shifts
    places = (rows >= floors).ravel().nonzero()[0]
    row, token = np.divmod(places, width)
    values = rows[row, token] if offsets is None else rows[row, token] + shifts[row, 0]
    best = (-values).argsort(kind="stable")[:count]
    return values[best].tolist(), places[best].tolist()


def weights(row: Logits, temperature: float) -> Logits:
    """The softmax, less its division: the likeliest token weighs 1. It takes the row's place."""
    row -= row.max()
    row *= np.float32(1 / temperature)
    return np.exp(row, out=row)


def draw(weights: Logits, uniform: float) -> int:
    """The index at which the running sum passes `uniform` of the total. Found by block first: cumsum is slow."""
    totals = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    target = uniform * totals[-1]
    block = _passing(totals, target)
    within = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
    return block * _BLOCK + _passing(within, target - totals[block - 1] if block else target)


def _passing(sums: NDArray[np.float64], target: float) -> int:
    """Rounding can leave the target past the last sum, and then the answer is the last item with any weight."""
    return int(sums.searchsorted(target, "right") if target < sums[-1] else sums.searchsorted(sums[-1]))
