"""Hyper-connections. A token's state is several streams, side by side in one row.

A sublayer reads one blend of them and adds its result to each, while they are mixed among themselves. The mixing matrix
is doubly stochastic, so no depth of layers can make the streams grow or fade.
"""

import torch
from torch import Tensor, nn

from fourfold.model import ops
from fourfold.model.basic import parameter
from fourfold.model.parts import Context
from fourfold.model.projection import project
from fourfold.spec.deepseek import Streams


@ops.op
def stream_weights(x: Tensor, projected: Tensor, base: Tensor, scale: Tensor, streams: Streams) -> Tensor:
    """For each token: how the next sublayer reads, how this one writes, and the mixing matrix [source, target]."""
    n, guard = streams.count, streams.guard
    normalized = projected * torch.rsqrt(x.square().mean(1, keepdim=True) + streams.eps)
    # Tokens go last, because sums along a short last axis are slow.
    parts = zip(normalized.T.contiguous().split([n, n, n * n]), scale.float(), base.split([n, n, n * n]), strict=True)
    read, write, mixing = (factor * part + offset[:, None] for part, factor, offset in parts)
    mixing = mixing.unflatten(0, (n, n)).softmax(1) + guard
    for axis in [0, *[1, 0] * (streams.iterations - 1)]:  # Sinkhorn: columns and rows in turn are made to sum to 1
        mixing = mixing / (mixing.sum(axis, keepdim=True) + guard)
    return torch.cat([read.sigmoid() + guard, 2 * write.sigmoid(), mixing.flatten(0, 1)]).T.contiguous()


@ops.op
def read_streams(x: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, :, None] * x.unflatten(1, (weights.shape[1], -1))).sum(1)


@ops.op
def average_streams(x: Tensor, count: int) -> Tensor:
    return x.unflatten(1, (count, -1)).mean(1)


@ops.op
def write_streams(x: Tensor, update: Tensor, weights: Tensor) -> Tensor:
    n = x.shape[1] // update.shape[1]
    _, write, mixing = weights.split([n, n, n * n], dim=1)
    mixed = mixing.unflatten(1, (n, n)).mT @ x.unflatten(1, (n, -1))
    return mixed.addcmul(write[:, :, None], update[:, None]).flatten(1)


def read(x: Tensor, context: Context, width: int) -> Tensor:
    """The blend that the sublayer before chose. The first sublayer has none before it, and reads the first stream."""
    return read_streams(x, context.carried["read"]) if "read" in context.carried else ops.columns(x, 0, width)


class Connection(nn.Module):
    """Writes one sublayer's result to the streams, and chooses what the next will read."""

    def __init__(self, streams: Streams, width: int) -> None:
        super().__init__()
        self.spec, n = streams, streams.count
        self.weight, self.base, self.scale = parameter(n * (n + 2), n * width), parameter(n * (n + 2)), parameter(3)

    def forward(self, x: Tensor, update: Tensor, context: Context) -> Tensor:
        weights = stream_weights(x, project(x, self.weight), self.base, self.scale, self.spec)
        context.carried["read"] = ops.columns(weights, 0, self.spec.count)
        return write_streams(x, update, weights)
