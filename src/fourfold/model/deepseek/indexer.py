"""The indexer: a cheap score for every global entry, so that attention need read only the best few.

Scores only choose. Of two that are equal, the earlier entry wins, so a choice never depends on the batch.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.model.attention import split
from fourfold.model.cache import KVCache
from fourfold.model.deepseek.entries import read_entries, rotated, rounded, runs
from fourfold.model.parts import Context
from fourfold.model.projection import Projection
from fourfold.spec import deepseek
from fourfold.spec.deepseek import Candidates, RoundedEntries

SCORES_AT_ONCE = 2**22


def best(scores: Tensor, count: int) -> Tensor:
    """[rows, count]: where each row's highest scores are, rising, and padded with -1. None that is -inf is chosen."""
    values, places = (each[:, :count] for each in scores.sort(dim=1, descending=True, stable=True))
    absent = scores.shape[1]
    places = places.masked_fill(values == -math.inf, absent).sort(dim=1).values
    return functional.pad(places.masked_fill(places == absent, -1), (0, count - places.shape[1]), value=-1)


def index_scores(q: Tensor, head_weights: Tensor, keys: Tensor) -> Tensor:
    """[rows, keys], from q [rows, heads, dim] and keys that are [keys, dim], or each row's own [rows, keys, dim]."""
    weights = head_weights / math.sqrt(q.shape[1] * q.shape[2])
    return (weights[:, None] @ (q @ keys.mT).relu())[:, 0]


def visible_scores(q: Tensor, head_weights: Tensor, seen: Tensor, read_keys: Callable[[Tensor], Tensor]) -> Tensor:
    """Each row's scores of the first `seen` entries, then -inf. Keys are read a slice at a time."""
    numbers = torch.arange(max(1, int(seen[-1])), device=q.device)
    step = max(1, SCORES_AT_ONCE // max(len(q) * q.shape[1], q.shape[2]))
    slices = numbers.masked_fill(numbers >= seen[-1], -1).split(step)
    scores = torch.cat([index_scores(q, head_weights, read_keys(each)) for each in slices], dim=1)
    return scores.masked_fill_(numbers >= seen[:, None], -math.inf)


def best_blocks(scores: Tensor, seen: Tensor, candidates: Candidates) -> Tensor:
    """A block is as good as its best entry, but that of the newest entry is always taken."""
    padded = functional.pad(scores, (0, -scores.shape[1] % candidates.size), value=-math.inf)
    ratings = padded.unflatten(1, (-1, candidates.size)).amax(2)
    newest = torch.arange(ratings.shape[1], device=scores.device) == ((seen - 1) // candidates.size)[:, None]
    return best(ratings.masked_fill(newest, math.inf), candidates.blocks)


def within(pool: Tensor, entries: int, candidates: Candidates) -> Tensor:
    """[rows, entries]: whether each entry's block is in each row's pool."""
    blocks = torch.arange(entries, device=pool.device) // candidates.size
    held = pool.new_zeros(len(pool), 2 + (entries - 1) // candidates.size, dtype=torch.bool)
    return held.scatter_(1, 1 + pool.long(), True)[:, 1 + blocks]


@ops.op
def select_entries(
    q: Tensor,  # [rows, heads * dim]
    head_weights: Tensor,  # [rows, heads]
    pool: Tensor | None,  # [rows, candidates.blocks]: the only blocks to choose from
    batch: Batch,
    cache: KVCache,
    rows: Rows,
    owner: str,
    entries: RoundedEntries,
    count: int,
    candidates: Candidates | None,  # with no pool given, one is built, and follows the selection
) -> Tensor:  # [rows, count (+ candidates.blocks)]: numbers of entries (and of blocks), rising, padded with -1
    """A few rows are scored at a time, so that memory stays bounded however long the context is."""
    chosen = q.new_empty(len(q), count + (candidates.blocks if candidates and pool is None else 0))
    if q.is_meta:
        return chosen
    q = rounded(q, cache, entries).unflatten(1, (-1, entries.key_dim))
    for index, span, positions, part in runs(batch, rows, lambda span: SCORES_AT_ONCE // span.stop):
        # An entry is seen from the token that ends its group.
        seen = (torch.arange(positions.start, positions.stop, device=q.device) + 1) // entries.ratio
        read_keys = partial(read_entries, cache, owner, entries, index, span)
        with torch.no_grad():
            scores = visible_scores(q[part], head_weights[part], seen, read_keys)
        if candidates and pool is None:
            chosen[part, count:] = best_blocks(scores, seen, candidates)
        elif candidates and pool is not None:
            scores = scores.masked_fill(~within(pool[part], scores.shape[1], candidates), -math.inf)
        chosen[part, :count] = best(scores, count)
    return chosen


class Indexer(nn.Module):
    def __init__(self, indexer: deepseek.Indexer, width: int, query_rank: int, owner: str) -> None:
        super().__init__()
        self.spec, self.owner = indexer, owner
        self.query = Projection(query_rank, indexer.heads * indexer.keys.key_dim)
        self.head_weights = Projection(width, indexer.heads)

    def forward(self, x: Tensor, query_latent: Tensor, context: Context) -> None:
        """Leaves the selection, and the pool if it builds one, for the layers above."""
        spec, pool = self.spec, context.carried.get("pool")
        q = rotated(self.query(query_latent), context, spec.keys)
        where = context.batch, context.cache, context.rows, self.owner, spec.keys
        selected = select_entries(q, self.head_weights(x), pool, *where, spec.count, spec.candidates)
        if spec.candidates and pool is None:
            selected, context.carried["pool"] = split(selected, [spec.count, spec.candidates.blocks])
        context.carried["selected"] = selected
