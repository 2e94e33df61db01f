"""Differentiable attention over packed sequences: those of like length are padded together, and no others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.spec import CAUSAL, FULL, Visibility
from fourfold.training.dropout import drop

# By device: the scores on padding that cost as much as one more call, and the queries in a tile.
_WASTE = {"cpu": 2**11, "cuda": 2**21}
_TILE = {"cpu": 64, "cuda": 512}
_KEPT_KEYS = 512  # scores over more keys are computed again in the backward pass, so memory is not quadratic

# What is added to a bucket's scores, from its queries and keys.
Bias = Callable[["Bucket", Tensor, Tensor], Tensor]


class Tile(NamedTuple):
    """A run of one sequence's queries, and the run of keys that they read."""

    queries: int
    keys: int
    first_query: int  # rows of the packed tensors
    first_key: int
    lead: int  # the first query's position less the first key's


class Bucket:
    """Tiles that are padded to one shape."""

    def __init__(self, tiles: list[Tile], visibility: Visibility, device: torch.device) -> None:
        self.visibility, self.device, self.size = visibility, device, len(tiles)
        self.query_counts, self.key_counts, first_queries, first_keys, self.leads = np.array(tiles).T[:, :, None]
        self.queries, self.keys = int(self.query_counts.max()), int(self.key_counts.max())
        # Padding repeats a tile's last row, so that every query has a key to see.
        self._query_steps = np.minimum(np.arange(self.queries), self.query_counts - 1)
        self.query_rows = first_queries + self._query_steps
        self.key_rows = first_keys + np.minimum(np.arange(self.keys), self.key_counts - 1)
        self.causal = visibility == CAUSAL and not self.leads.any()

    @cached_property
    def distances(self) -> Tensor:
        """Key position less query position, [tiles or 1, queries, keys]."""
        leads = self.leads[:1] if (self.leads == self.leads[0]).all() else self.leads
        return self._distances(leads + np.arange(self.queries))

    @cached_property
    def mask(self) -> Tensor | None:
        """0 where a query sees a key and -inf elsewhere, [tiles, 1, queries or 1, keys]."""
        if self.visibility == FULL and (self.key_counts == self.keys).all():
            return None
        seen = torch.from_numpy(np.arange(self.keys) < self.key_counts).to(self.device)[:, None]
        if self.visibility != FULL:
            seen = seen & ops.visible(self._distances(self.leads + self._query_steps), self.visibility)
        return torch.where(seen, 0.0, -math.inf)[:, None]

    def _distances(self, positions: np.ndarray) -> Tensor:
        return torch.arange(self.keys, device=self.device) - torch.from_numpy(positions).to(self.device)[:, :, None]


class Layout:
    """How one kind of attention arranges a batch. The layers that attend alike share it."""

    def __init__(
        self, batch: Batch, rows: Rows, cross: bool, visibility: Visibility, tiled: bool, device: torch.device
    ):
        tiles = list(_tiles(batch, rows, cross, visibility, _TILE[device.type] if tiled else None))
        groups = _grouped(sorted(tiles, key=lambda tile: (-tile.keys, -tile.queries)), _WASTE[device.type])
        self.buckets = [Bucket(group, visibility, device) for group in groups]
        query_rows = np.concatenate([np.empty(0, int), *(bucket.query_rows.ravel() for bucket in self.buckets)])
        key_rows = np.concatenate([np.empty(0, int), *(bucket.key_rows.ravel() for bucket in self.buckets)])
        places = np.full(sum(batch.lengths(rows)), len(query_rows))  # a query that sees no key takes a blank row
        seeing, firsts = np.unique(query_rows, return_index=True)
        places[seeing], self._blank = firsts, len(seeing) < len(places)
        self._query_rows, self._key_rows, self._places = (
            None if np.array_equal(index, np.arange(len(index))) else torch.from_numpy(index).to(device)
            for index in (query_rows, key_rows, places)
        )

    def attend(
        self,
        q: Tensor,  # [rows, heads, key_dim]
        k: Tensor,  # [tokens, kv_heads, key_dim]
        v: Tensor,  # [tokens, kv_heads, value_dim]
        scale: float,
        dropout: float,
        bias: Bias | None,
        partial: bool,
    ) -> Tensor:  # as ops.attend
        queries = self._padded(q, self._query_rows, [bucket.queries for bucket in self.buckets])
        keys, values = (self._padded(x, self._key_rows, [bucket.keys for bucket in self.buckets]) for x in (k, v))
        outputs = []
        for bucket, q_part, k_part, v_part in zip(self.buckets, queries, keys, values, strict=True):
            inputs = q_part, k_part, v_part
            if not needs_scores(q.device, dropout, bias, partial):
                output = _fused(bucket, *inputs, scale, dropout)
            elif bucket.keys > _KEPT_KEYS and torch.is_grad_enabled():
                output = checkpoint(_scored, bucket, *inputs, scale, dropout, bias, partial, use_reentrant=False)
            else:
                output = _scored(bucket, *inputs, scale, dropout, bias, partial)
            outputs.append(output.flatten(0, 1))
        if self._blank:
            outputs.append(q.new_zeros(1, q.shape[1] * v.shape[2]))
            if partial:
                outputs[-1] = functional.pad(outputs[-1].float(), (0, q.shape[1]), value=ops.UNSEEN)
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return _take(joined, self._places, len(q))

    def _padded(self, x: Tensor, rows: Tensor | None, lengths: list[int]) -> list[Tensor]:
        """Each bucket's [tiles, heads, length, dim]."""
        sizes = [bucket.size * length for bucket, length in zip(self.buckets, lengths, strict=True)]
        x = _take(x, rows, sum(sizes))
        parts = x.split(sizes) if len(sizes) > 1 else [x] * len(sizes)
        return [part.unflatten(0, (-1, length)).transpose(1, 2) for part, length in zip(parts, lengths, strict=True)]


def needs_scores(device: torch.device, dropout: float, bias: Bias | None, partial: bool) -> bool:
    """PyTorch's fused kernels give no gradient for the denominator, and on a CPU none for a bias, and no dropout."""
    return partial or bias is not None or (dropout > 0 and device.type == "cpu")


def _take(x: Tensor, rows: Tensor | None, count: int) -> Tensor:
    """Those rows. None is the first `count`."""
    if rows is not None:
        return x.index_select(0, rows)
    return x if len(x) == count else x[:count]


def _tiles(batch: Batch, rows: Rows, cross: bool, visibility: Visibility, most: int | None) -> Iterator[Tile]:
    query_row = key_row = 0
    for span, start, count in zip(batch.spans, batch.starts(rows), batch.lengths(rows), strict=True):
        length, step = span.source_length if cross else span.stop, most or count
        for done in range(max(0, -(visibility.ahead or 0) - start), count, step):
            position, queries = start + done, min(step, count - done)
            first, stop = visibility.keys(position, length).start, visibility.keys(position + queries - 1, length).stop
            yield Tile(queries, stop - first, query_row + done, key_row + first, position - first)
        query_row, key_row = query_row + count, key_row + length


def _grouped(tiles: list[Tile], waste: int) -> Iterator[list[Tile]]:
    """Runs of tiles, which come with the most keys first, whose padding holds at most `waste` scores."""
    group: list[Tile] = []
    queries = scores = 0
    for tile in tiles:
        queries, scores = max(queries, tile.queries), scores + tile.queries * tile.keys
        if group and (len(group) + 1) * queries * group[0].keys - scores > waste:
            yield group
            group, queries, scores = [], tile.queries, tile.queries * tile.keys
        group.append(tile)
    if group:
        yield group


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _fused(bucket: Bucket, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
    mask = None if bucket.causal or bucket.mask is None else bucket.mask.to(q.dtype)
    if q.is_cuda:  # where the kernel that takes a mask shares no heads
        k, v = _for_each_head(k, q.shape[1]), _for_each_head(v, q.shape[1])
    output = functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=bucket.causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )
    return output.transpose(1, 2).flatten(2)


def _scored(
    bucket: Bucket, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, bias: Bias | None, partial: bool
) -> Tensor:
    k, v = _for_each_head(k, q.shape[1]), _for_each_head(v, q.shape[1])
    scores = ((q if scale == 1 else q * scale) @ k.mT).float()
    if bias:
        scores = scores + bias(bucket, q, k)
    if bucket.mask is not None:
        scores = scores + bucket.mask
    weights, denominator = _Softmax.apply(scores) if partial else (scores.softmax(3), None)
    output = (drop(weights.to(v.dtype), dropout) @ v).transpose(1, 2).flatten(2)
    return output if denominator is None else torch.cat([output, denominator.transpose(1, 2)], dim=2)


class _Softmax(torch.autograd.Function):
    """A softmax and the log of its denominator, for one pass of exponentials in place of three."""

    @staticmethod
    def forward(context: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
        weights = scores.softmax(-1)
        context.save_for_backward(weights)
        return weights, scores.amax(-1) - weights.amax(-1).log()

    @staticmethod
    def backward(context: Any, weights_gradient: Tensor, denominator_gradient: Tensor) -> Tensor:
        (weights,) = context.saved_tensors
        weighted = weights_gradient * weights
        return weighted.addcmul_(weights, (denominator_gradient - weighted.sum(-1))[..., None])
