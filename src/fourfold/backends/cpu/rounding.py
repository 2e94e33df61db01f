"""Rounds weights to int8 or int4, so that each error is partly made up for by the weights still to be rounded."""

from collections.abc import Callable

import torch
from torch import Tensor

from fourfold.backends.cpu.kernels.dots import INT4_LEVELS, Int4, Int8

_INT4_DEVIATION = 23.0  # of the normal variable that INT4_LEVELS suit
_GROUPS = 64  # of inputs that are rounded together, at most
_LEVELS = torch.tensor(INT4_LEVELS, dtype=torch.float32)
# Levels meet at multiples of a half, so this table of the level for each such step gives what a search would.
_NEAREST = _LEVELS[torch.bucketize(torch.arange(-128, 128) / 2, (_LEVELS[1:] + _LEVELS[:-1]) / 2)]


class Rounder:
    """Keeps each output's error out of the directions in which inputs vary most: GPTQ, with a low-rank covariance.

    For an error e it lessens |e @ directions|^2 + |e|^2. The error so far is carried as `e @ directions`, and each
    group of inputs is first moved by its part of the best correction that all the remaining inputs could make.
    """

    def __init__(self, dot: Int8, directions: Tensor) -> None:
        self.dot = dot
        self.groups = directions.unflatten(0, (-1, max(16, len(directions) // _GROUPS)))
        groups = self.groups.double()
        remaining = (groups.mT @ groups).flip(0).cumsum(0).flip(0) + torch.eye(directions.shape[1])
        self.gains = torch.cholesky_solve(groups.mT, torch.linalg.cholesky(remaining)).mT.float()

    def __call__(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """[inputs, outputs] as whole numbers, and what one unit of each output's is worth.

        With outputs side by side, every pass over the weights takes whole vectors.
        """
        return self._int4(weights) if isinstance(self.dot, Int4) else self._int8(weights)

    def _int8(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        # Plain rounding adds at most 1 to a pair and 2 to a length. Corrections seldom add more.
        units = self._excess(weights, margin=2).clamp(min=1e-30)
        scaled = weights / units
        rounded = self._round(scaled, lambda group: group.round_().clamp_(-127, 127))
        if self.dot.narrow and (too_large := self._excess(rounded, margin=0) > 1).any():
            rounded[:, too_large] = scaled[:, too_large].round()
        return rounded, units

    def _excess(self, weights: Tensor, margin: float) -> Tensor:
        """By what factor each output's weights exceed the kernel's limits, less a margin."""
        dot, excess = self.dot, _peaks(weights) / 127
        if not dot.narrow:
            return excess
        longest = narrow_sums(weights.square()).amax((0, 1)).sqrt() / (dot.WEIGHT_LENGTH - margin)
        widest = _peaks(weights[0::2] + weights[1::2]) / (dot.PAIR_LIMIT - margin)
        return torch.maximum(excess, torch.maximum(longest, widest))

    def _int4(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        squares = weights.square().sum(0)
        scaled = weights / ((squares / len(weights)).sqrt() / _INT4_DEVIATION).clamp(min=1e-30)
        rounded = self._round(scaled, _nearest_level)
        if self.dot.narrow:  # a run far longer than a normal variable's is drawn in, a level at a time
            runs = rounded.unflatten(0, (-1, Int8.RUN, 2, 2)).permute(0, 2, 4, 1, 3)
            while (long := narrow_sums(rounded.square()) > self.dot.WEIGHT_LENGTH**2).any():
                runs[long] = _nearest_level(runs[long] * 0.85)
        # The least-squares unit would shrink every output a little, which adds up over the layers.
        return rounded, squares / (rounded * weights).sum(0).clamp(min=1e-30)

    def _round(self, weights: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
        error, rounded = weights.new_zeros(self.groups.shape[2], weights.shape[1]), []
        for group, directions, gain in zip(weights.split(self.groups.shape[1]), self.groups, self.gains, strict=True):
            rounded.append(nearest(torch.addmm(group, gain, error, alpha=-1)))
            error.addmm_(directions.T, rounded[-1] - group)
        return torch.cat(rounded)


def narrow_sums(weights: Tensor) -> Tensor:
    """[runs, 2, outputs]: the total of the 16 weights that meet in each of a run's two 16-bit sums."""
    return weights.unflatten(0, (-1, Int8.RUN, 2, 2)).sum(1).sum(2)


def _peaks(weights: Tensor) -> Tensor:
    return torch.maximum(weights.amax(0), -weights.amin(0))


def _nearest_level(weights: Tensor) -> Tensor:
    halves = (weights * 2).nan_to_num_().clamp_(-128, 127).ceil_().add_(128).int()
    return _NEAREST.index_select(0, halves.flatten()).view_as(weights)
