"""Alternating updates (AltUp): several residual streams side by side, of which each layer runs on only one."""

from functools import reduce

import torch
from torch import Tensor, nn

from fourfold.batch import Rows
from fourfold.model import ops
from fourfold.model.arithmetic import concatenate, multiply
from fourfold.model.attention import split
from fourfold.model.basic import Embedding, Linear, Norm, parameter
from fourfold.model.gemma.layers import PerLayerGate, PerLayerTable, ThinLinear, scaled_norm
from fourfold.model.parts import Context, builds
from fourfold.model.transformer import Layer
from fourfold.spec import gemma

_LEAST_MEAN_SQUARE = 1e-5


@ops.op
def rescale(x: Tensor, like: Tensor, floor: float) -> Tensor:
    """Give each row the root mean square of that of `like`. Its own mean square counts as at least `floor`."""
    own, wanted = (each.float().square().mean(1, keepdim=True) for each in (x, like))
    return x * (wanted / own.clamp(min=floor)).sqrt()


@ops.op
def mix_streams(x: Tensor, shares: Tensor, streams: int) -> Tensor:
    """Add a share of every stream to each. A row of `shares` is a matrix, with a row for each stream that receives."""
    stacked = x.unflatten(1, (streams, -1))
    return torch.baddbmm(stacked, shares.float().unflatten(1, (streams, -1)), stacked).flatten(1)


@ops.op
def correct_streams(
    predicted: Tensor,  # [rows, streams * width]
    expected: Tensor,  # [rows, width]
    actual: Tensor,  # [rows, width]
    gains: Tensor,  # [rows, streams]: how much more than all of the error each stream takes
    update: Tensor | None = None,  # [rows, width], for every stream but the first
) -> Tensor:
    errors = (gains[:, :, None].float() + 1) * (actual - expected)[:, None]
    if update is not None:
        errors[:, 1:] += update[:, None]
    return predicted + errors.flatten(1)


def _projections(streams: int, width: int) -> nn.ModuleList:
    return nn.ModuleList(Linear(width, width) for _ in range(streams - 1))


@builds(gemma.WideEmbedding)
class WideEmbedding(Embedding):
    def __init__(self, embedding: gemma.WideEmbedding, width: int) -> None:
        super().__init__(embedding, width)
        self.per_layer = PerLayerTable(embedding.per_layer, width) if embedding.per_layer else None
        self.streams = _projections(embedding.streams, width)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        x = super().forward(tokens, context)
        if self.per_layer:
            self.per_layer(x, context, len(tokens))
        others = [rescale(project(x), x, _LEAST_MEAN_SQUARE) for project in self.streams]
        return concatenate([x, *others]) if others else x


@builds(gemma.MergingNorm)
class MergingNorm(Norm):
    def __init__(self, norm: gemma.MergingNorm, width: int) -> None:
        super().__init__(norm, width)
        self.streams = _projections(norm.streams, width)
        self.widths = [width] * norm.streams

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = split(x, self.widths)
        others = [rescale(project(y), first, _LEAST_MEAN_SQUARE) for project, y in zip(self.streams, rest, strict=True)]
        return super().forward(multiply(reduce(ops.add, others, first), 1 / len(self.widths)))


class Laurel(nn.Module):
    def __init__(self, layer: gemma.AltUpLayer, width: int) -> None:
        super().__init__()
        self.input = Linear(width, layer.rank)
        self.output = Linear(layer.rank, width)
        self.norm = Norm(layer.norm, width)

    def forward(self, x: Tensor) -> Tensor:
        return ops.add(self.norm(self.output(self.input(x))), x)


@builds(gemma.AltUpLayer)
class AltUpLayer(Layer):
    def __init__(self, layer: gemma.AltUpLayer, width: int, name: str, positions: None) -> None:
        super().__init__(layer, width, name, positions)
        self.spec, self.width = layer, width
        self.router_norm = Norm(layer.norm, width)
        self.router = ThinLinear(width, layer.streams)
        self.prediction = ThinLinear(layer.streams, layer.streams**2)
        self.correction = ThinLinear(layer.streams, layer.streams)
        self.laurel = Laurel(layer, width)
        self.output_scale = parameter(width) if layer.scaled else None
        self.per_layer = PerLayerGate(layer.per_layer, width)

    def forward(self, x: Tensor, context: Context, rows: Rows) -> Tensor:
        predicted = mix_streams(x, self.prediction(self._route(self._active(x))), self.spec.streams)
        context.carried["predicted"] = predicted  # attention may go on with fewer rows
        attended = self.attention(self._active(predicted), context, rows)
        predicted = context.carried.pop("predicted")
        expected = self._active(predicted)
        beside = self.laurel(self.attention.input_norm(expected))
        actual = self.feed_forward(multiply(ops.add(attended, beside), 0.5**0.5))

        gains = self.correction(self._route(actual))
        corrected = correct_streams(expected, expected, actual, ops.columns(gains, self.spec.active, 1))
        corrected = corrected if self.output_scale is None else multiply(corrected, self.output_scale)
        return correct_streams(predicted, expected, actual, gains, self.per_layer(corrected, context))

    def _active(self, streams: Tensor) -> Tensor:
        return ops.columns(streams, self.spec.active * self.width, self.width)

    def _route(self, x: Tensor) -> Tensor:
        return ops.activate(self.router(scaled_norm(self.router_norm, x, 1 / self.width)), "tanh")
