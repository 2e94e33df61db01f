# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Attention over packed batches, in one pass over the keys with a running softmax.

One kernel serves every neighbourhood: full, causal and window differ in two numbers, and cross-attention in which
page table it reads. A tile's rows are (query, head) pairs that share one head of keys, so each key is read once for
its whole group. When there are too few tiles to fill the GPU, several programs split a tile's keys between them.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels import packed
from fourfold.backends.cuda.kernels.merging import MOST_SPLITS, join_splits, limits, write_heads
from fourfold.backends.cuda.kernels.rotary import load_rotated, pairs_of
from fourfold.backends.cuda.launch import await_inputs, channels, find_group, fixed, launch, power_of_two
from fourfold.backends.cuda.step import PAGE, Paging, Pass
from fourfold.backends.cuda.tables import COUNT, FIRST, FLOOR, LENGTH, PAGES, RECORD, START
from fourfold.batch import Rows
from fourfold.model.disentangled import table_rows
from fourfold.spec import FULL, Keys, RelativePositions, Visibility
from fourfold.spec.packing import padded

LOG2_E = tl.constexpr(math.log2(math.e))

_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
_SPLIT_KEYS = 128  # fewer keys than this are not worth a program of their own


class Vectors(NamedTuple):
    """Keys or values."""

    data: Tensor
    stride: tl.constexpr  # from one token to the next
    dim: tl.constexpr
    head_stride: tl.constexpr
    packing: tl.constexpr = None
    predicted: tl.constexpr = None  # if packed, whether a page has one more slot, for its base


def _in_rows(x: Tensor, dim: int) -> Vectors:
    return Vectors(x, fixed(x.stride(0)), fixed(dim), fixed(dim))


def _in_pages(pool: Tensor, dim: int, packing: str | None) -> Vectors:
    sizes = pool.stride(1), padded(dim) if packing else dim, pool.stride(2)
    return Vectors(pool, *map(fixed, (*sizes, packing, int(pool.shape[1] > PAGE.value))))


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def _tile(single: bool, group: int, dim: int, widened: bool, paged: bool) -> Tile:
    """Within the 99 KB of shared memory that smaller GPUs have. `widened` keys are float32 at some point."""
    least = max(16, power_of_two(group))
    if dim > 256:
        return Tile(least if single else 16, 16, 8, 1)
    if widened:
        return Tile(least if single else 32, 32 if dim <= 128 else 16, 4, 2)
    if single:
        return Tile(least, 128 if dim <= 128 else 64, 4, 2)
    return Tile(64, 64 if dim <= 128 else 32, 4, 3 if dim <= 64 and not paged else 2)


def attend(
    step: Pass,
    dtype: torch.dtype,
    q: Tensor,
    owner: str,
    keys: Keys,
    visibility: Visibility,
    scale: float,
    rows: Rows,
    cross: bool,
    distance_bias: Tensor | None,
    partial: bool,
    q_rows: Rows,  # more than `rows`, if the queries are yet to be selected
    rotation: Tensor | None = None,  # of the queries
    k: Tensor | None = None,  # an encoder's keys and values, which are in no page
    v: Tensor | None = None,
    relative: tuple[Tensor, Tensor, Tensor] | None = None,  # see `attend_disentangled`
) -> Tensor:
    shape, heads, packing = step.shape, q.shape[1] // keys.key_dim, None
    if k is not None and v is not None:
        vectors = _in_rows(k, keys.key_dim), _in_rows(v, keys.value_dim)
        paging = Paging(None, step.records("tokens"))
    else:
        store, paging = step.store(owner), step.paging(owner, cross)
        packing, (k, v) = step.cache.kv if owner in store.packed else None, store.tensors[owner]
        vectors = _in_pages(k, keys.key_dim, packing), _in_pages(v, keys.value_dim, packing)
    key_dim, value_dim = (each.dim.value for each in vectors)
    if packing:  # its vectors are spread over their channels, so the queries are too, and the result is gathered back
        q, rotation = packed.spread(step, step.dtype, q, heads, keys.key_dim, key_dim, rotation), None

    (_, count, single), group = shape.extents[shape.place(rows)], heads // keys.heads
    widened = bool(packing) or torch.float32 in (step.dtype, k.dtype)
    tile = _tile(single, group, max(key_dim, value_dim), widened, paging.tables is not None)
    tiles = shape.sequences + (0 if single else count * group // tile.queries)
    behind, ahead = limits(visibility)
    depth = min(shape.source_depth if cross else shape.own_depth, behind + ahead + 1)
    programs = tiles * keys.heads
    splits = 1 if programs >= _ENOUGH_PROGRAMS // 2 else _ENOUGH_PROGRAMS // programs
    splits = max(1, min(splits, depth // _SPLIT_KEYS, MOST_SPLITS.value))

    out = step.empty(count, heads * (value_dim + partial), torch.float32 if packing else dtype)
    parts = step.empty(count * heads * splits if splits > 1 else 1, value_dim + 1, torch.float32)
    launch(
        _attend,
        (tiles, keys.heads, splits),
        *(q, *vectors, rotation, distance_bias, relative, step.records(rows), step.records(q_rows), paging),
        *(out, parts, float(scale), shape.sequences, behind, ahead, q.stride(0)),
        HEADS=heads,
        GROUP=group,
        PAIRS=pairs_of(rotation),
        REACH=0 if distance_bias is None else distance_bias.shape[1] // 2,
        TABLE_ROWS=relative[0].shape[2] if relative else 0,
        PARTIAL=partial,
        SINGLE=single,
        OPERAND=tl.float32 if step.dtype == torch.float32 else tl.bfloat16,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        launch(join_splits, (count, heads), parts, out, splits, heads, value_dim, partial)
    return packed.spread(step, dtype, out, heads, value_dim, keys.value_dim, partial=partial) if packing else out


def attend_disentangled(
    step: Pass,
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    by_distance: Tensor,
    positions: RelativePositions,
    heads: int,
    scale: float,
    rows: Rows,
) -> Tensor:
    """Score every query and every key against each row of the table first, for attention to pick from."""
    dim, depth = q.shape[1] // heads, step.shape.own_depth
    position_queries, position_keys = by_distance.to(q.dtype).view(-1, 2, heads, dim).permute(1, 2, 3, 0)
    products = []
    for x, table in ((q, position_keys), (k.to(q.dtype), position_queries)):
        products.append(q.new_empty(len(x), heads, len(by_distance)))
        torch.bmm(x.unflatten(1, (heads, dim)).transpose(0, 1), table, out=products[-1].transpose(0, 1))
    relative = products[0], products[1], _table_rows(positions, depth, q.device)[depth:]
    keys = Keys(heads, dim, dim)
    return attend(step, dtype, q, "", keys, FULL, scale, rows, False, None, False, rows, None, k, v, relative)


@cache  # graphs hold their addresses
def _table_rows(positions: RelativePositions, depth: int, device: torch.device) -> Tensor:
    return table_rows(torch.arange(depth, -depth, -1), positions).to(device, torch.int32)


@triton.jit
def _relative(relative, q_row, k_row, distance, head, inside, HEADS: tl.constexpr, TABLE_ROWS: tl.constexpr):
    of_queries, of_keys, row_by_distance = relative
    at = head * TABLE_ROWS + tl.load(row_by_distance + distance, inside, 0)
    of_query = tl.load(of_queries + q_row * (HEADS * TABLE_ROWS) + at, inside, 0.0).to(tl.float32)
    return of_query + tl.load(of_keys + k_row * (HEADS * TABLE_ROWS) + at, inside, 0.0).to(tl.float32)


@triton.jit
def _load(vectors, head, page, slot, exists):
    """[keys, channels]. The keys are whole pages."""
    data = vectors.data + head * vectors.head_stride
    if vectors.packing is not None:
        x = packed.read(data, page, exists, vectors.stride, vectors.dim, vectors.packing, vectors.predicted)
    else:
        channel = tl.arange(0, channels(vectors.dim))[None, :]
        x = tl.load(data + slot[:, None] * vectors.stride + channel, exists[:, None] & (channel < vectors.dim), 0.0)
    return x


@triton.jit
def absorb(scores, values, peak, total, mixed, PRECISION: tl.constexpr):
    """Add a block of keys to a running softmax, whose scores are in bits."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision=PRECISION)
    return higher, total * decay + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["sequences", "behind", "ahead"])
def _attend(
    q,
    k,
    v,
    rotation,
    distance_bias,
    relative,
    records,
    q_records,
    paging,
    out,
    parts,
    scale,
    sequences,
    behind,
    ahead,
    q_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    REACH: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    PARTIAL: tl.constexpr,
    SINGLE: tl.constexpr,
    OPERAND: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    await_inputs()
    if SINGLE:
        span, tile = tl.program_id(0), 0
    else:  # backwards, so that the causal tiles with most keys start first
        last = tl.num_programs(0) - 1
        span, tile = find_group(records + FIRST, last - tl.program_id(0), sequences, RECORD, GROUP, QUERIES)
    record, q_record, cache = records + span * RECORD, q_records + span * RECORD, paging.records + span * RECORD
    first_row, count, start = tl.load(record + FIRST), tl.load(record + COUNT), tl.load(record + START)
    pages, length, floor = tl.load(cache + PAGES), tl.load(cache + LENGTH), tl.load(cache + FLOOR)
    first_query, key_head = tl.load(q_record + FIRST) + start - tl.load(q_record + START), tl.program_id(1)
    if tile * QUERIES >= count * GROUP:
        return

    pair = tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    index, head = pair // GROUP, key_head * GROUP + pair % GROUP
    real, position = index < count, start + index
    key_channel, value_channel = tl.arange(0, channels(k.dim))[None, :], tl.arange(0, channels(v.dim))[None, :]
    q_row = (first_query + index).to(tl.int64)
    q_heads = q + q_row * q_stride + head * k.dim
    query = load_rotated(q_heads, key_channel, real & (key_channel < k.dim), rotation, q_row, PAIRS).to(OPERAND)

    earliest = start + tile * QUERIES // GROUP
    latest = start + tl.minimum(count - 1, (tile * QUERIES + QUERIES - 1) // GROUP)
    floor = tl.maximum(floor, (earliest - behind) // PAGE * PAGE)  # a window has given back the pages before
    low = floor // KEYS
    high = tl.maximum(low, tl.cdiv(tl.minimum(latest + ahead + 1, length), KEYS))
    split, splits = tl.program_id(2), tl.num_programs(2)
    share = tl.cdiv(high - low, splits)
    low += split * share
    high = tl.minimum(high, low + share)

    peak = tl.full((QUERIES,), -1e30, tl.float32)  # finite, so that a block with no visible key adds zeros
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, channels(v.dim)), tl.float32)
    for block in range(low, high):
        key = block * KEYS + tl.arange(0, KEYS)
        exists = (key >= floor) & (key < length)
        if paging.tables is None:
            page, slot = key, (pages + key).to(tl.int64)
        else:
            page = tl.load(paging.tables + pages + key // PAGE, exists, 0).to(tl.int64)
            slot = page * PAGE + key % PAGE
        keys, values = _load(k, key_head, page, slot, exists), _load(v, key_head, page, slot, exists)
        scores = tl.dot(query, keys.to(OPERAND).T, input_precision="ieee") * (scale * LOG2_E)
        distance = key[None, :] - position
        if REACH:
            nearest = tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(distance_bias + head * (2 * REACH + 1) + REACH + nearest) * LOG2_E
        if relative is not None:
            inside = real & exists[None, :]
            scores += _relative(relative, q_row, slot[None, :], distance, head, inside, HEADS, TABLE_ROWS) * (
                scale * LOG2_E
            )
        seen_from, seen_until = tl.maximum(latest - behind, floor), tl.minimum(earliest + ahead + 1, length)
        if (block * KEYS < seen_from) | (block * KEYS + KEYS > seen_until):
            scores = tl.where(exists[None, :] & (distance >= -behind) & (distance <= ahead), scores, float("-inf"))
        peak, total, mixed = absorb(scores, values.to(OPERAND), peak, total, mixed, "ieee")

    total = tl.maximum(total, 1e-30)[:, None]
    mixed *= 1 / total
    log_total = (peak[:, None] + tl.log2(total)) / LOG2_E
    row = (first_row + index).to(tl.int64)
    if splits == 1:
        write_heads(out, row, head, value_channel, mixed, log_total, real, HEADS, v.dim, PARTIAL)
    else:
        part = parts + ((row * HEADS + head) * splits + split) * (v.dim + 1)
        tl.store(part + value_channel, mixed, real & (value_channel < v.dim))
        tl.store(part + v.dim, log_total, real)
