"""What window rows, global entries and index keys have in common: each is rotated, rounded and kept as one row."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.batch import Batch, Rows, Span
from fourfold.model import ops
from fourfold.model.cache import KVCache
from fourfold.model.formats import FORMATS
from fourfold.model.parts import Context
from fourfold.spec import Keys, Rotary
from fourfold.spec.deepseek import RoundedEntries


@ops.op
def rotate_pairs(
    x: Tensor, batch: Batch, rows: Rows, rotary: Rotary, head_dim: int, lag: int = 0, backward: bool = False
) -> Tensor:
    """Turn the last channels of each head, in pairs of neighbours, for the position `lag` before the token's."""
    positions = [position - lag for position in batch.positions_of(rows)]
    frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32, device=x.device)
    angles = torch.tensor(positions, dtype=torch.float32, device=x.device)[:, None, None] * frequencies
    cos, sin, turned = angles.cos(), -angles.sin() if backward else angles.sin(), 2 * len(frequencies)
    rest, pairs = x.unflatten(1, (-1, head_dim)).split([head_dim - turned, turned], dim=2)
    first, second = pairs.unflatten(2, (-1, 2)).unbind(3)
    pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=3).flatten(2)
    return torch.cat([rest, pairs], dim=2).flatten(1)


def rotated(x: Tensor, context: Context, keys: Keys, lag: int = 0, backward: bool = False) -> Tensor:
    assert keys.rotary
    return rotate_pairs(x, context.batch, context.rows, keys.rotary, keys.key_dim, lag, backward)


def rounded(x: Tensor, cache: KVCache, entries: RoundedEntries) -> Tensor:
    """As the cache would give it back."""
    return FORMATS[entries.format].round(x) if entries.format and cache.packs_entries else x


@ops.op
def store_entries(x: Tensor, batch: Batch, cache: KVCache, rows: Rows, owner: str, entries: RoundedEntries) -> None:
    """x has a row for every token. Of those, the cache keeps the ones that end a group."""
    if entries.format and cache.packs_entries:
        # Pages hold the codes. Training has no pages, and needs the values, with their gradients.
        x = FORMATS[entries.format].encode(x) if cache.is_paged(owner) else rounded(x, cache, entries)
    cache.write(owner, x[:, None], x[:, None, :0], batch, rows)


def keep(x: Tensor, context: Context, owner: str, entries: RoundedEntries) -> None:
    """Cache rows, each rotated for the first position of the group that it stands for."""
    x = rotated(x, context, entries, lag=entries.ratio - 1)
    store_entries(x, context.batch, context.cache, context.rows, owner, entries)


def read_entries(
    cache: KVCache, owner: str, entries: RoundedEntries, index: int, span: Span, numbers: Tensor
) -> Tensor:
    """[*numbers.shape, width]: the rows with those numbers in the batch's span `index`, and zeros for a -1."""
    wanted, places = numbers.unique(return_inverse=True)
    rows = cache.take(owner, index, span, (wanted[wanted >= 0] + 1) * entries.ratio - 1)
    if entries.format and rows.dtype == torch.uint8:
        rows = FORMATS[entries.format].decode(rows)
    return functional.embedding(places, functional.pad(rows, (0, 0, len(wanted) - len(rows), 0)))


def runs(batch: Batch, rows: Rows, longest: Callable[[Span], int]) -> Iterator[tuple[int, Span, range, slice]]:
    """A tensor's rows, a few at a time to bound memory: their span's number, that span, their positions, and them."""
    done = 0
    for index, span in enumerate(batch.spans):
        positions, step = span.positions(rows), max(1, longest(span))
        for first in range(0, len(positions), step):
            run = positions[first : first + step]
            yield index, span, run, slice(done, done + len(run))
            done += len(run)


def last_positions(positions: range, count: int, floor: int, device: torch.device) -> Tensor:
    """[positions, up to count]: each position, after those before it. Any below the floor is -1."""
    back = torch.arange(max(0, min(count, positions.stop - floor)), device=device).flip(0)
    recent = torch.arange(positions.start, positions.stop, device=device)[:, None] - back
    return recent.masked_fill(recent < floor, -1)
