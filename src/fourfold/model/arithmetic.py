"""Small general ops that mechanisms are composed from."""

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.model import ops
from fourfold.model.basic import Linear


@ops.op
def multiply(x: Tensor, y: Tensor | float) -> Tensor:
    """By rows like its own, by a weight that has one row or one value, or by a number."""
    return x.float() * y


@ops.op
def concatenate(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=1)


@ops.op
def ones(like: Tensor) -> Tensor:
    """The weight of a norm that has none, from a weight of that shape."""
    return torch.ones_like(like)


@ops.op
def thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A linear op that stays in float32 at every precision."""
    return functional.linear(x.float(), weight.float())


class ThinLinear(Linear):
    """For a few outputs that steer the rest of a layer: rounding them would save little and cost much."""

    def forward(self, x: Tensor) -> Tensor:
        y = thin_linear(x, self.weight)
        return ops.add(self.adapter(x), y) if self.adapter else y
