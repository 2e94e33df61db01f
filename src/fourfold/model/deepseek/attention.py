"""Compressed sparse attention: one softmax over the layer's own window and the global entries selected for a token.

A cached row is both key and value, for every head. However long the context is, a token reads a fixed number of them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fourfold.batch import Batch, Rows, Span
from fourfold.model import ops
from fourfold.model.basic import optional_norm, parameter
from fourfold.model.cache import KVCache
from fourfold.model.deepseek.compressor import Compressor
from fourfold.model.deepseek.entries import keep, last_positions, read_entries, rotated, runs
from fourfold.model.deepseek.indexer import Indexer
from fourfold.model.parts import Context
from fourfold.model.projection import Projection
from fourfold.spec import Source, deepseek

VALUES_AT_ONCE = 2**23


class Attended(NamedTuple):
    """What a run of one span's queries read."""

    span: int
    queries: slice  # their rows
    numbers: list[Tensor]  # for each source, [queries, keys]: window positions or entry numbers, and -1 for none
    values: Tensor  # [queries, keys of all sources, dim]
    weights: Tensor  # [queries, heads, keys of all sources]


def weights_with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score of each head, with no value: a head that finds nothing can leave its weight there."""
    return torch.cat([scores, sinks.float()[:, None].expand(len(scores), -1, 1)], dim=2).softmax(2)[:, :, :-1]


def attended(
    q: Tensor,
    sinks: Tensor,
    selected: Tensor | None,
    batch: Batch,
    cache: KVCache,
    rows: Rows,
    sources: tuple[Source, ...],
    scale: float,
) -> Iterator[Attended]:
    window, q = sources[0], q.unflatten(1, (-1, sources[0].keys.key_dim))
    assert window.owner and window.visibility.behind is not None
    length = window.visibility.behind + 1
    most = length + (0 if selected is None else selected.shape[1])

    def longest(span: Span) -> int:
        return VALUES_AT_ONCE // (min(most, 2 * span.stop) * max(q.shape[1:]))

    for index, span, positions, part in runs(batch, rows, longest):
        numbers = [last_positions(positions, length, cache.floor(window.owner, span), q.device)]
        if selected is not None:
            numbers.append(selected[part, : positions.stop].long())
        read = zip(sources, numbers, strict=True)
        values = torch.cat([read_entries(cache, *owned(source), index, span, each) for source, each in read], dim=1)
        scores = (q[part] @ values.mT * scale).masked_fill(torch.cat(numbers, dim=1)[:, None] < 0, -math.inf)
        yield Attended(index, part, numbers, values, weights_with_sinks(scores, sinks))


def owned(source: Source) -> tuple[str, deepseek.RoundedEntries]:
    return cast(str, source.owner), cast(deepseek.RoundedEntries, source.keys)


@ops.op
def attend_sparse(
    q: Tensor,  # [rows, heads * dim]
    sinks: Tensor,  # [heads]
    selected: Tensor | None,  # [rows, count]: numbers of the second source's entries, padded with -1
    batch: Batch,
    cache: KVCache,
    rows: Rows,
    sources: tuple[Source, ...],  # the window, then any global cache. Each names its owner
    scale: float,
) -> Tensor:  # [rows, heads * dim]
    if q.is_meta or not len(q):
        return torch.empty_like(q)
    found = attended(q, sinks, selected, batch, cache, rows, sources, scale)
    return torch.cat([(run.weights @ run.values).flatten(1) for run in found])


class SparseAttention(nn.Module):
    def __init__(self, attention: deepseek.SparseAttention, width: int, name: str) -> None:
        super().__init__()
        self.spec, self.name = attention, name
        self.sources = (replace(attention.sources[0], owner=name), *attention.sources[1:])
        self.keys = keys = owned(self.sources[0])[1]
        inner, groups = attention.heads * keys.key_dim, attention.output_groups
        self.query_down = Projection(width, attention.query_rank)
        self.query_norm = optional_norm(keys.norm, attention.query_rank)
        self.query_up = Projection(attention.query_rank, inner)
        self.window, self.window_norm = Projection(width, keys.key_dim), optional_norm(keys.norm, keys.key_dim)
        self.sinks = parameter(attention.heads)
        self.output_down = Projection(inner, groups * attention.output_rank, groups)
        self.output_up = Projection(groups * attention.output_rank, width)
        compressor, indexer, index = attention.compressor, attention.indexer, f"{self.sources[-1].owner}.index"
        self.compressor = Compressor(compressor, width, f"{name}.compressor") if compressor else None
        self.indexer = Indexer(indexer, width, attention.query_rank, index) if indexer else None

    def remember(self, x: Tensor, context: Context) -> None:
        """Write what later tokens will read."""
        keep(self.window_norm(self.window(x)), context, self.name, self.keys)
        if self.compressor:
            self.compressor(x, context)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        latent = self.query_norm(self.query_down(x))
        if self.indexer:
            self.indexer(x, latent, context)
        mixed = self.attend(rotated(self.query_up(latent), context, self.keys), x, context)
        # The values were rotated, being the keys too. Turning back leaves them depending on distance alone.
        return self.output_up(self.output_down(rotated(mixed, context, self.keys, backward=True)))

    def attend(self, q: Tensor, x: Tensor, context: Context) -> Tensor:
        selected = context.carried["selected"] if len(self.sources) > 1 else None
        where = context.batch, context.cache, context.rows, self.sources
        return attend_sparse(q, self.sinks, selected, *where, self.spec.scale)
