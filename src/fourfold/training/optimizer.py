"""AdamW with clipping, on whole weights or on this process's shards of them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fourfold.training.world import local

_BETAS, _EPSILON = (0.9, 0.98), 1e-8


def schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at a step, counted from 1: straight up, then straight down to nothing."""
    rising = max(1, round(steps * warmup))
    return min(step / rising, (steps + 1 - step) / (steps + 1 - rising))


class AdamW:
    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self.weights, self._decay = weights, decay
        self.moments = {
            f"{kind}.{name}": torch.zeros_like(weight)
            for kind in ("mean", "square")
            for name, weight in weights.items()
        }

    def clear(self) -> None:
        for weight in self.weights.values():
            if weight.grad is None or weight.is_cuda:  # whose allocator keeps freed memory at hand
                weight.grad = None if weight.is_cuda else torch.zeros_like(weight)
            else:
                weight.grad.zero_()

    def squared_norm(self) -> Tensor:
        """Of this process's share of the gradient."""
        gradients = [local(weight.grad) for weight in self.weights.values() if weight.grad is not None]
        if gradients[0].is_cuda:
            return torch.nn.utils.get_total_norm(gradients).square()
        # On a CPU a dot product is several times as fast as a norm.
        return torch.stack([each.flatten() @ each.flatten() for each in gradients]).sum()

    @torch.no_grad()
    def update(self, step: int, rate: float, excess: float) -> None:
        """Divides the gradient by `excess` if that is above 1, in the same pass over memory. `step` counts from 1."""
        for decays in (True, False):
            # Only projections decay: not norms, biases or tables.
            chosen = {
                name: (weight, weight.grad, self.moments[f"mean.{name}"], self.moments[f"square.{name}"])
                for name, weight in self.weights.items()
                if decays == (weight.ndim > 1 and not name.endswith(("tokens", "positions", "segments")))
                and weight.grad is not None
            }
            if not chosen:
                continue
            weights, gradients, means, squares = (
                [local(t) for t in each] for each in zip(*chosen.values(), strict=True)
            )
            device = weights[0].device
            adamw(
                *(weights, gradients, means, squares, []),
                list(torch.full([len(weights)], step - 1.0, device=device)),
                fused=True,
                grad_scale=torch.tensor(excess, device=device) if excess > 1 else None,
                amsgrad=False,
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                lr=rate,
                weight_decay=self._decay * decays,
                eps=_EPSILON,
                maximize=False,
            )
