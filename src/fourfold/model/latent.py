"""The attention of a decoder that was converted to read one global cache."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.model.attention import Attention, Memory, split
from fourfold.model.basic import Linear, parameter
from fourfold.model.parts import Context, builds
from fourfold.spec import Visibility, latent

_TOKEN_BEFORE = Visibility(behind=1, ahead=-1)


@ops.op
def map_heads(
    x: Tensor,  # [rows, heads * inputs]
    table: Tensor,  # [chosen, inputs, outputs]
    bias: Tensor,  # [chosen, outputs]
    chosen: tuple[int, ...],
) -> Tensor:  # [rows, chosen * outputs]
    """A linear map of its own for each of some heads."""
    heads = x.float().unflatten(1, (x.shape[1] // table.shape[1], table.shape[1]))[:, list(chosen)]
    return (torch.einsum("thi,hio->tho", heads, table.float()) + bias).flatten(1)


@ops.op
def blend(
    near: Tensor,  # [rows, heads * dim + heads]: partial attention to the window
    far: Tensor,  # [rows, readers * dim]: attention to the global cache
    far_totals: Tensor,  # [rows, readers]: the log of its denominator
    plain: Tensor,  # [rows, heads * dim]: the queries before rotation
    q: Tensor,  # and after
    far_key: Tensor,  # [readers, dim]: what all distant keys have in common, which the cache is spared
    far_bias: Tensor,  # [readers]
    sink_key: Tensor,  # [heads, dim]
    sink_value: Tensor,  # [heads, dim]
    batch: Batch,
    readers: tuple[int, ...],
    visibility: Visibility,  # of the global cache
    scale: float,
    rows: Rows,
) -> Tensor:  # [rows, heads * dim]
    """Make one softmax of the window's, the global cache's and the sink."""
    (heads, dim), chosen = sink_key.shape, torch.tensor(readers, device=q.device)
    positions = torch.tensor(batch.positions_of(rows), device=q.device)
    sink = (q.float().unflatten(1, (heads, dim)) * sink_key).sum(2) * scale
    sink = sink.masked_fill(~ops.visible(-positions[:, None], visibility), -math.inf)
    common = (plain.float().unflatten(1, (heads, dim))[:, chosen] * far_key).sum(2) * scale + far_bias
    distant = torch.full_like(sink, -math.inf).index_copy(1, chosen, far_totals + common)
    of_near, of_sink, of_far = torch.stack([near[:, -heads:], sink, distant]).softmax(0)[..., None]
    mixed = of_near * near[:, :-heads].unflatten(1, (heads, dim)) + of_sink * sink_value
    return mixed.index_add(1, chosen, of_far[:, chosen] * far.unflatten(1, (len(readers), dim))).flatten(1)


@builds(latent.LatentAttention)
class LatentAttention(Attention):
    """`input` and `output` are those of the layer that it was converted from."""

    def __init__(self, attention: latent.LatentAttention, width: int, name: str) -> None:
        self.near, self.far = attention.sources
        super().__init__(replace(attention, sources=(self.near,)), width, name)
        self.spec, self.readers = attention, attention.readers
        dim, keys, readers = self.near.keys.key_dim, self.far.keys, len(attention.readers)
        self.query_map, self.query_bias = parameter(readers, dim, keys.key_dim), parameter(readers, keys.key_dim)
        self.value_map, self.value_bias = parameter(readers, keys.value_dim, dim), parameter(readers, dim)
        self.far_key, self.far_bias = parameter(readers, dim), parameter(readers)
        self.sink_key, self.sink_value = parameter(attention.heads, dim), parameter(attention.heads, dim)

    def forward(self, x: Tensor, context: Context, rows: Rows) -> Tensor:
        q, *written = split(self.input(self.input_norm(x)), self.widths)
        self.write(written, self.near.keys, context)
        q, x = context.narrow(rows, q, x)
        plain, readers, scale = self.query_norms[0](q), self.readers, self.spec.scale
        queries = (
            context.rotate(plain, self.near.keys),
            context.rotate(map_heads(plain, self.query_map, self.query_bias, readers), self.far.keys),
        )
        batch, cache = context.batch, context.cache
        near, far = (
            ops.attend(q, batch, cache, each.owner or self.name, each.keys, each.visibility, scale, rows, partial=True)
            for q, each in zip(queries, self.spec.sources, strict=True)
        )
        latents, totals = split(far, [len(readers) * self.far.keys.value_dim, len(readers)])
        far = map_heads(latents, self.value_map, self.value_bias, tuple(range(len(readers))))
        weights = self.far_key, self.far_bias, self.sink_key, self.sink_value
        mixed = blend(near, far, totals, plain, queries[0], *weights, batch, readers, self.far.visibility, scale, rows)
        return self.join(x, self.output(mixed))


@builds(latent.PairedMemory)
class PairedMemory(Memory):
    def __init__(self, memory: latent.PairedMemory, width: int, name: str) -> None:
        super().__init__(memory, width, name)
        self.handed_on = memory.handed_on
        self.previous = Linear(width, self.handed_on.value_dim)

    def forward(self, encoded: Tensor, context: Context) -> None:
        owner, keys, share = f"{self.name}.previous", self.keys, self.previous(encoded)
        # Attention to one token gives its value, whatever the query and the key.
        anything = ops.columns(share, 0, self.handed_on.key_dim)
        context.store(anything, share, owner, self.handed_on)
        before = ops.attend(
            anything, context.batch, context.cache, owner, self.handed_on, _TOKEN_BEFORE, 1.0, context.rows
        )
        k, v = split(ops.add(self.input(encoded), before), [keys.heads * keys.key_dim, keys.heads * keys.value_dim])
        context.store(context.rotate(self.key_norm(k), keys), v, self.name, keys)
