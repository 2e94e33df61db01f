"""Attention as one softmax over a list of sources, and the projections that write keys and values."""

import math
from itertools import accumulate

import torch
from torch import Tensor, nn

from fourfold import spec
from fourfold.batch import Rows
from fourfold.model import ops
from fourfold.model.basic import Linear, Sublayer, optional_norm, parameter
from fourfold.model.parts import Context, builds


def split(x: Tensor, widths: list[int]) -> list[Tensor]:
    return [ops.columns(x, start, width) for start, width in zip(accumulate(widths, initial=0), widths, strict=False)]


def _kv_widths(keys: spec.Keys) -> list[int]:
    return [keys.heads * keys.key_dim, keys.heads * keys.value_dim]


@builds(spec.Attention)
class Attention(Sublayer):
    """`input` projects each source's query, then the layer's own keys and values if it has any."""

    def __init__(self, attention: spec.Attention, width: int, name: str, cross: bool = False) -> None:
        super().__init__(attention.norms, width)
        self.spec, self.name, self.cross = attention, name, cross
        keys = [source.keys for source in attention.sources]
        self.widths = [attention.heads * each.key_dim for each in keys]
        if attention.own:
            self.widths += self.written_widths(attention.own.keys)
            self.key_norm = optional_norm(attention.own.keys.norm, attention.own.keys.key_dim)
        self.query_norms = nn.ModuleList(optional_norm(each.norm, each.key_dim) for each in keys)
        self.input = Linear(width, sum(self.widths), attention.input_bias)
        self.output = Linear(attention.heads * sum(each.value_dim for each in keys), width, attention.output_bias)

    def written_widths(self, keys: spec.Keys) -> list[int]:
        """Those of the projections that `write` takes."""
        return _kv_widths(keys)

    def write(self, projected: list[Tensor], keys: spec.Keys, context: Context) -> None:
        k, v = projected
        context.store(context.rotate(self.key_norm(k), keys), v, self.name, keys)

    def forward(self, x: Tensor, context: Context, rows: Rows) -> Tensor:
        """Every row of x writes its keys and values, but only `rows` go on."""
        sources = self.spec.sources
        projected = split(self.input(self.input_norm(x)), self.widths)
        if own := self.spec.own:
            self.write(projected[len(sources) :], own.keys, context)
        sets = zip(sources, self.query_norms, projected, strict=False)
        *queries, x = context.narrow(rows, *(context.rotate(norm(q), source.keys) for source, norm, q in sets), x)
        parts = [
            ops.attend(
                q,
                context.batch,
                context.cache,
                source.owner or self.name,
                source.keys,
                source.visibility,
                self.spec.scale,
                rows,
                cross=self.cross,
                distance_bias=None if source.owner else context.distance_bias,
                partial=len(sources) > 1,
            )
            for source, q in zip(sources, queries, strict=True)
        ]
        return self.join(x, self.output(ops.merge(parts, self.spec.heads) if len(parts) > 1 else parts[0]))


@builds(spec.Memory)
class Memory(nn.Module):
    """Projects the encoder's output into keys and values for the decoder."""

    def __init__(self, memory: spec.Memory, width: int, name: str) -> None:
        super().__init__()
        self.keys, self.name = memory.keys, name
        self.input = Linear(width, sum(_kv_widths(memory.keys)), memory.bias)
        self.key_norm = optional_norm(memory.keys.norm, memory.keys.key_dim)

    def forward(self, encoded: Tensor, context: Context) -> None:
        k, v = split(self.input(encoded), _kv_widths(self.keys))
        context.store(context.rotate(self.key_norm(k), self.keys), v, self.name, self.keys)


@ops.op
def bias_by_distance(table: Tensor, bias: spec.RelativeBias) -> Tensor:
    """Spread [buckets, heads] over distances: near ones have a bucket each, far ones share on a log scale."""
    distance = torch.arange(-bias.max_distance, bias.max_distance + 1, device=table.device)
    buckets = bias.buckets // 2 if bias.bidirectional else bias.buckets
    first = (distance > 0) * buckets if bias.bidirectional else 0
    far = distance.abs() if bias.bidirectional else (-distance).clamp(min=0)
    exact = buckets // 2
    shared = exact + (torch.log(far.clamp(min=1) / exact) / math.log(bias.max_distance / exact) * (buckets - exact))
    return table[first + torch.where(far < exact, far, shared.long().clamp(max=buckets - 1))].T.float()


class RelativeBias(nn.Module):
    def __init__(self, bias: spec.RelativeBias, heads: int) -> None:
        super().__init__()
        self.spec = bias
        self.weight = parameter(bias.buckets, heads)

    def forward(self) -> Tensor:
        return bias_by_distance(self.weight, self.spec)
