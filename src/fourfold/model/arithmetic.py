"""Small general ops that mechanisms are composed from."""

import torch
from torch import Tensor

from fourfold.model import ops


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
