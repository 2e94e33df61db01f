"""LoRA as it is trained: each stored matrix inside one of our fused projections has its own pair of factors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fourfold.model.basic import Linear

SCALE = 2  # PEFT's lora_alpha / r


class AdaptedLinear(nn.Module):
    """Takes a Linear's place. `widths` are the outputs of its parts."""

    def __init__(self, linear: Linear, widths: list[int], rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.widths, self.dtype = linear.weight, linear.bias, widths, dtype
        outputs, inputs = linear.weight.shape
        self.down = nn.Parameter(torch.empty(len(widths) * rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        tensors = (
            None if each is None else each.to(self.dtype) for each in (self.weight, self.bias, self.down, self.up)
        )
        return _Adapted.apply(x.to(self.dtype), *tensors, self.widths)


def merged(weight: Tensor, down: Tensor, up: Tensor, widths: list[int]) -> Tensor:
    return torch.addmm(weight.float(), torch.block_diag(*up.split(widths)), down, alpha=SCALE)


class _Adapted(torch.autograd.Function):
    """Adds each update into the projection's own output, so no second tensor of that size is made."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, widths: list[int]
    ) -> Tensor:
        y, low = functional.linear(x, weight, bias), functional.linear(x, down).mul_(SCALE)
        for part, part_low, part_up in zip(
            y.split(widths, 1), low.split(up.shape[1], 1), up.split(widths), strict=True
        ):
            part.addmm_(part_low, part_up.T)
        context.save_for_backward(x, weight, down, up, low)
        context.widths = widths
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = context.saved_tensors
        parts = gradient.split(context.widths, 1)
        for_low = torch.cat([g @ u for g, u in zip(parts, up.split(context.widths), strict=True)], 1).mul_(SCALE)
        for_up = torch.cat([(h.T @ g).T for g, h in zip(parts, low.split(up.shape[1], 1), strict=True)])
        for_x = (gradient @ weight).addmm_(for_low, down) if context.needs_input_grad[0] else None
        return for_x, None, None, for_low.T @ x, for_up, None
