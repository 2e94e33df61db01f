"""The writer of a global cache. Only a few layers have one, and the layers above each read what it wrote."""

import math

import torch
from torch import Tensor, nn

from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.model.arithmetic import concatenate
from fourfold.model.basic import optional_norm
from fourfold.model.cache import KVCache
from fourfold.model.deepseek.entries import keep, last_positions, read_entries, store_entries
from fourfold.model.parts import Context, builds
from fourfold.model.projection import Projection
from fourfold.spec import deepseek


@ops.op
def pool_group(
    x: Tensor,  # [rows, 2 * width]: values, then gates. They have just been stored under `owner`
    batch: Batch,
    cache: KVCache,
    rows: Rows,
    owner: str,
    entries: deepseek.RoundedEntries,
    ratio: int,
) -> Tensor:  # [rows, width]
    """For each token, the mean of its last `ratio` tokens' values, with each channel weighed by a softmax of gates."""
    if x.is_meta:
        return x.new_empty(len(x), x.shape[1] // 2)
    pooled = []
    for index, span in enumerate(batch.spans):
        group = last_positions(span.positions(rows), ratio, cache.floor(owner, span), x.device)
        values, gates = read_entries(cache, owner, entries, index, span, group).chunk(2, dim=2)
        pooled.append((gates.masked_fill(group[:, :, None] < 0, -math.inf).softmax(1) * values).sum(1))
    return torch.cat(pooled)


class IndexKeys(nn.Module):
    """What indexers know an entry by: far narrower than the entry, since a token scores them all."""

    def __init__(self, keys: deepseek.RoundedEntries, inputs: int) -> None:
        super().__init__()
        self.projection, self.norm = Projection(inputs, keys.key_dim), optional_norm(keys.norm, keys.key_dim)

    def forward(self, latent: Tensor) -> Tensor:
        return self.norm(self.projection(latent))


@builds(deepseek.Compressor)
class Compressor(nn.Module):
    def __init__(self, compressor: deepseek.Compressor, width: int, name: str) -> None:
        super().__init__()
        self.spec, self.name, keys = compressor, name, compressor.keys
        self.value = Projection(width, keys.key_dim)
        self.gate = Projection(width, keys.key_dim) if keys.ratio > 1 else None
        self.norm = optional_norm(keys.norm, keys.key_dim)
        self.index_keys = IndexKeys(compressor.index_keys, keys.key_dim)

    def forward(self, x: Tensor, context: Context) -> None:
        latent = self.value(x)
        if self.gate:  # a group may have begun in an earlier step, so its tokens meet in a cache
            waiting = context.batch, context.cache, context.rows, f"{self.name}.group", self.spec.group
            both = concatenate([latent, self.gate(x)])
            store_entries(both, *waiting)
            latent = pool_group(both, *waiting, self.spec.keys.ratio)
        latent = self.norm(latent)
        keep(latent, context, self.name, self.spec.keys)
        keep(self.index_keys(latent), context, f"{self.name}.index", self.spec.index_keys)
