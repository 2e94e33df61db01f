# mypy: allow-untyped-defs
"""DeepSeek-V4.1's caches: writing their rounded rows, and one softmax over a window and the selected entries."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels.attention import LOG2_E, absorb
from fourfold.backends.cuda.kernels.codes import (
    block_size,
    bytes_of,
    load_blocks,
    scale_code,
    split_blocks,
    store_codes,
    value_code,
)
from fourfold.backends.cuda.launch import await_inputs, blocks, channels, fixed, launch, program
from fourfold.backends.cuda.step import PAGE, Paging, Pass, destination
from fourfold.backends.cuda.tables import FLOOR, LENGTH, PAGES, RECORD
from fourfold.batch import Rows
from fourfold.model.deepseek.attention import owned
from fourfold.spec import Source
from fourfold.spec.deepseek import RoundedEntries

_TILE = tl.constexpr(16)  # heads, keys, and rows that are written together
_PRECISION = tl.constexpr("tf32x3")  # three products on tensor cores, which together are about as exact as float32


class Rowed(NamedTuple):
    """A cache of `Entries`."""

    pool: Tensor
    paging: Paging
    rounding: tl.constexpr  # None: float32
    dim: tl.constexpr
    ratio: tl.constexpr
    slots: tl.constexpr  # in a page
    size: tl.constexpr  # of a row, in the pool's elements


def _rowed(step: Pass, owner: str, entries: RoundedEntries) -> Rowed:
    pool = step.store(owner).tensors[owner][0]
    sizes = entries.key_dim, entries.ratio, pool.shape[1], pool.shape[3]
    return Rowed(pool, step.paging(owner), fixed(entries.format if pool.itemsize == 1 else None), *map(fixed, sizes))


@triton.jit
def _rows_at(cache, page, position):
    return (cache.pool + (page * cache.slots + position % PAGE // cache.ratio) * cache.size)[:, None]


def store_entries(step: Pass, dtype: torch.dtype, x: Tensor, rows: Rows, owner: str, entries: RoundedEntries) -> None:
    grid = (blocks(len(x), _TILE.value),)
    launch(_store_entries, grid, x, step.places(rows), _rowed(step, owner, entries), len(x), x.stride(0), num_warps=8)


@triton.jit(do_not_specialize=["rows"])
def _store_entries(x, places, cache, rows, stride):
    await_inputs()
    row, channel = program(0) * _TILE + tl.arange(0, _TILE), tl.arange(0, channels(cache.dim))[None, :]
    position, page, fresh = destination(places, cache.paging, row, row < rows)
    target, wanted = _rows_at(cache, page, position), (fresh & ((position + 1) % cache.ratio == 0))[:, None]
    values = tl.load(x + row[:, None] * stride + channel, wanted & (channel < cache.dim), 0.0)
    if cache.rounding is None:
        tl.store(target + channel, values, wanted & (channel < cache.dim))
    else:
        codes, scales = split_blocks(values, cache.rounding)
        store_codes(target, wanted, codes.reshape(values.shape), cache.dim, value_code(cache.rounding))
        target += bytes_of(cache.dim, value_code(cache.rounding))
        store_codes(target, wanted, scales, cache.dim // block_size(cache.rounding), scale_code(cache.rounding))


def attend_sparse(
    step: Pass,
    dtype: torch.dtype,
    q: Tensor,
    sinks: Tensor,
    selected: Tensor | None,
    rows: Rows,
    sources: tuple[Source, ...],
    scale: float,
) -> Tensor:
    window, far = (*(_rowed(step, *owned(source)) for source in sources), None)[:2]
    out, grid = step.empty(len(q), q.shape[1], dtype), (len(q), blocks(len(sinks), _TILE.value))
    chosen = (None, 0, 0) if selected is None else (selected, selected.stride(0), selected.shape[1])
    inputs = q.contiguous(), sinks, out, step.places(rows), window, far, *chosen
    launch(
        _attend_sparse, grid, *inputs, float(scale), sources[0].visibility.behind, len(sinks), num_warps=8, num_stages=1
    )
    return out


@triton.jit
def _read(cache, span, position, exists, query, peak, total, mixed):
    """Add the rows that end at some positions to a running softmax. Each is both key and value."""
    table = cache.paging.tables + tl.load(cache.paging.records + span * RECORD + PAGES)
    rows = _rows_at(cache, tl.load(table + position // PAGE, exists, 0).to(tl.int64), position)
    if cache.rounding is None:
        channel = tl.arange(0, channels(cache.dim))[None, :]
        values = tl.load(rows + channel, exists[:, None] & (channel < cache.dim), 0.0)
    else:
        scales = rows + bytes_of(cache.dim, value_code(cache.rounding))
        values = load_blocks(rows, scales, exists[:, None], 0, cache.dim, channels(cache.dim), cache.rounding)
    scores = tl.where(exists[None, :], tl.dot(query, values.T, input_precision=_PRECISION), float("-inf"))
    return absorb(scores, values, peak, total, mixed, _PRECISION)


@triton.jit(do_not_specialize=["stride", "count", "behind"])
def _attend_sparse(q, sinks, out, places, window, far, selected, stride, count, scale, behind, HEADS: tl.constexpr):
    await_inputs()
    row, head = program(0), tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    span, position = tl.load(places.spans + row), tl.load(places.positions + row)
    record, channel = window.paging.records + span * RECORD, tl.arange(0, channels(window.dim))[None, :]
    at, inside = (row * HEADS + head[:, None]) * window.dim + channel, (head < HEADS)[:, None] & (channel < window.dim)
    query = tl.load(q + at, inside, 0.0) * (scale * LOG2_E)
    # The softmax starts with the sink, which has a score and no value.
    peak, total = tl.load(sinks + head, head < HEADS, 0.0) * LOG2_E, tl.full((_TILE,), 1.0, tl.float32)
    mixed, stop = tl.zeros(query.shape, tl.float32), tl.minimum(position + 1, tl.load(record + LENGTH))
    for first in range(tl.maximum(position - behind, tl.load(record + FLOOR)), stop, _TILE):
        key = first + tl.arange(0, _TILE)
        peak, total, mixed = _read(window, span, key, key < stop, query, peak, total, mixed)
    if selected is not None:
        for first in range(0, tl.minimum(count, stop), _TILE):
            index = first + tl.arange(0, _TILE)
            number = tl.load(selected + row * stride + index, index < count, -1.0).to(tl.int32)
            key = (number + 1) * far.ratio - 1
            peak, total, mixed = _read(far, span, key, (number >= 0) & (key < stop), query, peak, total, mixed)
    tl.store(out + at, mixed / total[:, None], inside)
