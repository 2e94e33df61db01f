"""Rounds weights to int8 or int4, so that each error is partly made up for by the weights still to be rounded."""

from collections.abc import Callable

import torch
from torch import Tensor

from fourfold.backends.cpu.kernels.dots import INT4_LEVELS, Int4, Int8

_INT4_DEVIATION = 23.0  # of the normal variable that INT4_LEVELS suit
_GROUPS = 64  # of columns that are rounded together, at most


class Rounder:
    """Keeps each row's error out of the directions in which inputs vary most: GPTQ, with a low-rank covariance.

    For an error e it lessens |e @ directions|^2 + |e|^2. The error so far is carried as `e @ directions`, and each
    group of columns is first moved by its part of the best correction that all the remaining columns could make.
    """

    def __init__(self, dot: Int8, directions: Tensor) -> None:
        self.dot = dot
        self.groups = directions.split(max(16, len(directions) // _GROUPS))
        remaining, self.gains = torch.eye(directions.shape[1], dtype=torch.float64), []
        for group in reversed(self.groups):
            remaining += group.T.double() @ group.double()
            self.gains.append(torch.cholesky_solve(group.T.double(), torch.linalg.cholesky(remaining)).T.float())
        self.gains.reverse()

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows as int8, and what one unit of each is worth."""
        return self._int4(rows) if isinstance(self.dot, Int4) else self._int8(rows)

    def _int8(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        # Plain rounding adds at most 1 to a pair and 2 to a length. Corrections seldom add more.
        units = self._excess(rows, margin=2).clamp(min=1e-30)
        scaled = rows / units[:, None]
        rounded = self._round(scaled, lambda columns: columns.round_().clamp_(-127, 127))
        if (too_large := self._excess(rounded, margin=0) > 1).any():
            rounded[too_large] = scaled[too_large].round()
        return rounded.to(torch.int8), units

    def _excess(self, rows: Tensor, margin: float) -> Tensor:
        """By what factor each row exceeds the kernel's limits, less a margin."""
        dot, excess = self.dot, rows.abs().amax(1) / 127
        if not dot.narrow:
            return excess
        runs = rows.square().view(len(rows), -1, dot.RUN, 4).sum(2)
        longest = (runs[..., 0::2] + runs[..., 1::2]).amax((1, 2)).sqrt() / (dot.WEIGHT_LENGTH - margin)
        widest = (rows[:, 0::2] + rows[:, 1::2]).abs().amax(1) / (dot.PAIR_LIMIT - margin)
        return torch.maximum(excess, torch.maximum(longest, widest))

    def _int4(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        levels = torch.tensor(INT4_LEVELS, dtype=torch.float32)
        between, squares = (levels[1:] + levels[:-1]) / 2, rows.square().sum(1)
        scaled = rows / ((squares / rows.shape[1]).sqrt() / _INT4_DEVIATION).clamp(min=1e-30)[:, None]
        rounded = self._round(scaled, lambda columns: levels[torch.bucketize(columns, between)])
        if self.dot.narrow:  # a run far longer than a normal variable's is drawn in, a level at a time
            runs = rounded.view(len(rows), -1, self.dot.RUN, 2, 2).transpose(2, 3)
            while (long := runs.square().sum((3, 4)) > self.dot.WEIGHT_LENGTH**2).any():
                runs[long] = levels[torch.bucketize(runs[long] * 0.85, between)]
        # The least-squares unit would shrink every output a little, which adds up over the layers.
        return rounded.to(torch.int8), squares / (rounded * rows).sum(1).clamp(min=1e-30)

    def _round(self, rows: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
        error, rounded = rows.new_zeros(self.groups[0].shape[1], len(rows)), []
        for columns, group, gain in zip(rows.T.split(len(self.groups[0])), self.groups, self.gains, strict=True):
            rounded.append(nearest(torch.addmm(columns, gain, error, alpha=-1)))
            error.addmm_(group.T, rounded[-1] - columns)
        return torch.cat(rounded).T.contiguous()
