"""The small modules: those that hold weights, and the residual connection round a sublayer."""

import math

import torch
from torch import Tensor, nn

from fourfold import spec
from fourfold.errors import CheckpointError
from fourfold.model import ops
from fourfold.model.parts import Context, build, builds

_MOST_VALUES = 2**56  # in one weight: PyTorch counts its bytes in 63 bits, even where it allocates none


def parameter(*shape: int) -> nn.Parameter:
    if math.prod(shape) > _MOST_VALUES:
        raise CheckpointError(f"This config calls for a weight of {list(shape)}, which no machine holds. Correct it.")
    return nn.Parameter(torch.empty(shape))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None
        self.adapter: LowRank | None = None

    def forward(self, x: Tensor) -> Tensor:
        change = self.adapter(x) if self.adapter else None
        y = ops.linear(x, self.weight, self.bias)
        return y if change is None else ops.add(y, change)


class LowRank(nn.Module):
    """A LoRA update to a Linear, kept apart from its weight so that requests can choose among several."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.down = nn.Parameter(down)  # [rank, inputs]
        self.up = nn.Parameter(up)  # [outputs, rank]

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.down, None), self.up, None)


@builds(spec.Norm)
class Norm(nn.Module):
    def __init__(self, norm: spec.Norm, width: int) -> None:
        super().__init__()
        self.spec = norm
        self.weight = parameter(width)
        self.bias = parameter(width) if norm.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.normalize(x, self.weight, self.bias, self.spec)


def optional_norm(norm: spec.Norm | None, width: int) -> nn.Module:
    return build(norm, width) if norm else nn.Identity()


class Sublayer(nn.Module):
    """The norms and the residual sum that surround attention and feed-forward alike."""

    def __init__(self, norms: spec.Norms, width: int) -> None:
        super().__init__()
        self.input_norm = optional_norm(norms.input, width)
        self.output_norm = optional_norm(norms.output, width)
        self.total_norm = optional_norm(norms.total, width)

    def join(self, x: Tensor, update: Tensor) -> Tensor:
        return self.total_norm(ops.add(self.output_norm(update), x))


@builds(spec.FeedForward)
class FeedForward(Sublayer):
    def __init__(self, feed_forward: spec.FeedForward, width: int) -> None:
        super().__init__(feed_forward.norms, width)
        self.spec = feed_forward
        self.input = Linear(width, feed_forward.width * (2 if feed_forward.gated else 1), feed_forward.bias)
        self.output = Linear(feed_forward.width, width, feed_forward.bias)

    def forward(self, x: Tensor) -> Tensor:
        inner = ops.activate(self.input(self.input_norm(x)), self.spec.activation, self.spec.gated)
        return self.join(x, self.output(inner))


@builds(spec.Embedding)
class Embedding(nn.Module):
    def __init__(self, embedding: spec.Embedding, width: int) -> None:
        super().__init__()
        self.spec = embedding
        self.tokens = parameter(embedding.vocabulary, width) if embedding.vocabulary else None
        self.segments = parameter(embedding.segments, width) if embedding.segments else None
        self.positions = parameter(embedding.positions, width) if embedding.positions else None
        self.norm = optional_norm(embedding.norm, width)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        batch = context.batch
        x = ops.lookup(tokens, batch, "tokens", scale=self.spec.scale)
        if self.segments is not None:
            x = ops.add(ops.lookup(self.segments, batch, "segments"), x)
        if self.positions is not None:
            x = ops.add(ops.lookup(self.positions, batch, "positions", offset=self.spec.position_offset), x)
        return self.norm(x)
