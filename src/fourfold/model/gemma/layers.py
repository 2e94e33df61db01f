"""Per-layer inputs, normalised values, sparse gates, scaled layers and capped logits."""

from statistics import NormalDist

import torch
from torch import Tensor, nn
from torch.nn import functional

from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.model.arithmetic import multiply, ones
from fourfold.model.attention import Attention
from fourfold.model.basic import FeedForward, Linear, Norm, parameter
from fourfold.model.parts import Context, builds
from fourfold.model.projection import project
from fourfold.model.transformer import Dense, Layer
from fourfold.spec import Activation, Keys, gemma

_PER_LAYER = "per-layer inputs"


class ThinLinear(Linear):
    """Never quantised. Its few outputs steer a whole layer, so rounding them would save little and cost much."""

    def forward(self, x: Tensor) -> Tensor:
        y = project(x, self.weight)
        return ops.add(self.adapter(x), y) if self.adapter else y


def scaled_norm(norm: Norm, x: Tensor, scale: float) -> Tensor:
    """The scale goes into the weight, where a plan applies it once."""
    return ops.normalize(x, multiply(norm.weight, scale), None, norm.spec)


@ops.op
def lookup_or_first(table: Tensor, batch: Batch, scale: float) -> Tensor:
    """Each token's row of a table that stops short of the vocabulary. Those past its end read the first."""
    ids = torch.tensor([token if token < len(table) else 0 for token in batch.tokens], device=table.device)
    return functional.embedding(ids, table).float() * scale


class PerLayerTable(nn.Module):
    def __init__(self, table: gemma.PerLayerTable, width: int) -> None:
        super().__init__()
        self.spec = table
        self.table = parameter(table.vocabulary, table.layers * table.width)
        self.input = Linear(width, table.layers * table.width)
        self.norm = Norm(table.norm, table.width)

    def forward(self, x: Tensor, context: Context, vocabulary: int) -> None:
        """The two terms are weighted equally, and so that their sum keeps their size."""
        batch, scale = context.batch, (self.spec.width / 2) ** 0.5
        projected = scaled_norm(self.norm, self.input(multiply(x, x.shape[1] ** -0.5)), 0.5**0.5)
        if self.spec.vocabulary < vocabulary:
            looked_up = lookup_or_first(self.table, batch, scale)
        else:
            looked_up = ops.lookup(self.table, batch, "tokens", scale)
        context.carried[_PER_LAYER] = ops.add(looked_up, projected)


class PerLayerGate(nn.Module):
    def __init__(self, gate: gemma.PerLayerGate, width: int) -> None:
        super().__init__()
        self.spec = gate
        self.input = Linear(width, gate.width)
        self.output = Linear(gate.width, width)
        self.norm = Norm(gate.norm, width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        own = ops.columns(context.carried[_PER_LAYER], self.spec.index * self.spec.width, self.spec.width)
        return self.norm(self.output(multiply(ops.activate(self.input(x), self.spec.activation), own)))


@builds(gemma.NormedAttention)
class NormedAttention(Attention):
    spec: gemma.NormedAttention
    key_norm: Norm

    def written_widths(self, keys: Keys) -> list[int]:
        return self.spec.widths[len(self.spec.sources) :]

    def write(self, projected: list[Tensor], keys: Keys, context: Context) -> None:
        values = ops.normalize(projected[-1], ones(self.key_norm.weight), None, self.key_norm.spec)
        super().write([projected[0], values], keys, context)


@ops.op
def sparse_gate(x: Tensor, activation: Activation, deviations: float) -> Tensor:
    """As a gated `activate`, of the gate's excess over that many standard deviations above its row's mean."""
    gate, up = x.float().chunk(2, dim=1)
    mean = gate.mean(1, keepdim=True)  # not `std_mean`, which warns when a step leaves this layer no rows
    deviation = torch.linalg.vector_norm(gate - mean, dim=1, keepdim=True) * gate.shape[1] ** -0.5
    return ops.OPS["activate"](functional.relu(gate - (mean + deviation * deviations)), activation) * up


@builds(gemma.SparseFeedForward)
class SparseFeedForward(FeedForward):
    def __init__(self, feed_forward: gemma.SparseFeedForward, width: int) -> None:
        super().__init__(feed_forward, width)
        self.deviations = NormalDist().inv_cdf(feed_forward.sparsity)

    def forward(self, x: Tensor) -> Tensor:
        inner = sparse_gate(self.input(self.input_norm(x)), self.spec.activation, self.deviations)
        return self.join(x, self.output(inner))


@builds(gemma.ScaledLayer)
class ScaledLayer(Layer):
    def __init__(self, layer: gemma.ScaledLayer, width: int, name: str, positions: None) -> None:
        super().__init__(layer, width, name, positions)
        self.per_layer = PerLayerGate(layer.per_layer, width) if layer.per_layer else None
        self.scale = parameter(1)

    def forward(self, x: Tensor, context: Context, rows: Rows) -> Tensor:
        x = super().forward(x, context, rows)
        return multiply(ops.add(self.per_layer(x, context), x) if self.per_layer else x, self.scale)


@builds(gemma.CappedDense)
class CappedDense(Dense):
    def __init__(self, dense: gemma.CappedDense, inputs: int) -> None:
        super().__init__(dense, inputs)
        self.cap = dense.cap

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        y = ops.linear(x, tokens if self.weight is None else self.weight, None, self.spec.scale / self.cap)
        return multiply(ops.activate(y, "tanh"), self.cap)
