# mypy: allow-untyped-defs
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

from fourfold.backends.cuda.kernels.cache import load_rotated, pairs_of
from fourfold.backends.cuda.launch import await_inputs, launch, power_of_two, program
from fourfold.backends.cuda.step import PAGE, Pass
from fourfold.backends.cuda.tables import COUNT, FIRST, LENGTH, OWN, PAGES, READ, RECORD, SOURCE, START, TOKENS
from fourfold.batch import Rows
from fourfold.model.disentangled import table_rows
from fourfold.spec import FULL, Keys, RelativePositions, Visibility

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_LIMIT = 2**30
_FIELDS = {"tokens": TOKENS.value, "read": READ.value}

_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
_SPLIT_KEYS = 128  # fewer keys than this are not worth a program of their own
_MOST_SPLITS = tl.constexpr(64)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def _tile(single: bool, group: int, dim: int, dtype: torch.dtype, paged: bool) -> Tile:
    """Tuned on an H100, within the 99 KB of shared memory that smaller GPUs have."""
    if dtype == torch.float32:
        return Tile(max(16, power_of_two(group)) if single else 32, 32 if dim <= 128 else 16, 4, 2)
    if single:
        return Tile(max(16, power_of_two(group)), 128 if dim <= 128 else 64, 4, 2)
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
    q_rows: Rows,  # "tokens" when `rows` is "read", if the queries are yet to be selected
    rotation: Tensor | None = None,  # of the queries
    k: Tensor | None = None,  # an encoder's keys and values, which are in no page
    v: Tensor | None = None,
    relative: tuple[Tensor, Tensor, Tensor] | None = None,  # see `attend_disentangled`
) -> Tensor:
    shape, paged = step.shape, k is None
    if k is None or v is None:
        k, v = (pages.flatten(0, 1) for pages in step.cache.pages[owner])
    heads, count = q.shape[1] // keys.key_dim, shape.rows(rows)
    group = heads // keys.heads
    single = shape.one_token if rows == "tokens" else shape.one_read
    widest = torch.promote_types(step.dtype, k.dtype)
    tile = _tile(single, group, max(keys.key_dim, keys.value_dim), widest, paged)
    tiles = shape.sequences + (0 if single else count * group // tile.queries)
    behind, ahead = (_NO_LIMIT if limit is None else limit for limit in (visibility.behind, visibility.ahead))
    depth = min(shape.source_depth if cross else shape.own_depth, behind + ahead + 1)
    programs = tiles * keys.heads
    splits = 1 if programs >= _ENOUGH_PROGRAMS // 2 else _ENOUGH_PROGRAMS // programs
    splits = max(1, min(splits, depth // _SPLIT_KEYS, _MOST_SPLITS.value))

    out = step.empty(count, heads * (keys.value_dim + partial), dtype)
    parts = step.empty(count * heads * splits if splits > 1 else 1, keys.value_dim + 1, torch.float32)
    launch(
        _attend,
        (tiles, keys.heads, splits),
        *(q, k, v, rotation, distance_bias, relative, step.tables, out, parts, float(scale)),
        *(shape.sequences, _FIELDS[rows], _FIELDS[q_rows], (SOURCE if cross else OWN).value, behind, ahead),
        *(q.stride(0), k.stride(0), v.stride(0)),
        HEADS=heads,
        GROUP=group,
        KEY_DIM=keys.key_dim,
        VALUE_DIM=keys.value_dim,
        PAIRS=pairs_of(rotation),
        REACH=0 if distance_bias is None else distance_bias.shape[1] // 2,
        TABLE_ROWS=relative[0].shape[2] if relative else 0,
        PAGED=paged,
        PARTIAL=partial,
        SINGLE=single,
        OPERAND=tl.float32 if step.dtype == torch.float32 else tl.bfloat16,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        launch(_join_splits, (count, heads), parts, out, splits, heads, keys.value_dim, partial)
    return out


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
def _find_span(firsts, tile, sequences, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """The span that a tile serves, and which of its tiles this is.

    Span s starts at tile `first row * GROUP // QUERIES + s`, which leaves each enough, and needs no table of tiles.
    """
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(firsts + middle * RECORD) * GROUP // QUERIES + middle <= tile
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low, tile - low - tl.load(firsts + low * RECORD) * GROUP // QUERIES


@triton.constexpr_function
def _channels(dim):
    return max(16, triton.next_power_of_2(dim))  # the least that tensor cores multiply


@triton.jit(do_not_specialize=["sequences", "rows_field", "q_field", "keys_field", "behind", "ahead"])
def _attend(
    q,
    k,
    v,
    rotation,
    distance_bias,
    relative,
    tables,
    out,
    parts,
    scale,
    sequences,
    rows_field,
    q_field,
    keys_field,
    behind,
    ahead,
    q_stride,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    REACH: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    PAGED: tl.constexpr,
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
        span, tile = _find_span(tables + rows_field + FIRST, last - tl.program_id(0), sequences, GROUP, QUERIES)
    record, key_head = tables + span * RECORD, tl.program_id(1)
    count, start = tl.load(record + rows_field + COUNT), tl.load(record + rows_field + START)
    length, pages = tl.load(record + keys_field + LENGTH), tables + tl.load(record + keys_field + PAGES)
    first_row, first_token = tl.load(record + rows_field + FIRST), tl.load(record + TOKENS + FIRST)
    first_query = tl.load(record + q_field + FIRST) + start - tl.load(record + q_field + START)
    if tile * QUERIES >= count * GROUP:
        return

    pair = tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    index, head = pair // GROUP, key_head * GROUP + pair % GROUP
    real, position = index < count, start + index
    key_channel = tl.arange(0, _channels(KEY_DIM))[None, :]
    value_channel = tl.arange(0, _channels(VALUE_DIM))[None, :]
    q_row = (first_query + index).to(tl.int64)
    q_heads = q + q_row * q_stride + head * KEY_DIM
    query = load_rotated(q_heads, key_channel, real & (key_channel < KEY_DIM), rotation, q_row, PAIRS).to(OPERAND)

    earliest = start + tile * QUERIES // GROUP
    latest = start + tl.minimum(count - 1, (tile * QUERIES + QUERIES - 1) // GROUP)
    low, high = tl.maximum(earliest - behind, 0) // KEYS, tl.cdiv(tl.minimum(latest + ahead + 1, length), KEYS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    share = tl.cdiv(high - low, splits)
    low += split * share
    high = tl.minimum(high, low + share)

    peak = tl.full((QUERIES,), -1e30, tl.float32)  # finite, so that a block with no visible key adds zeros
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, _channels(VALUE_DIM)), tl.float32)
    k, v = k + key_head * KEY_DIM + key_channel, v + key_head * VALUE_DIM + value_channel
    for block in range(low, high):
        key = block * KEYS + tl.arange(0, KEYS)
        exists = key < length
        slot = tl.load(pages + key // PAGE, exists, 0) * PAGE + key % PAGE if PAGED else first_token + key
        slot = slot.to(tl.int64)[:, None]
        keys = tl.load(k + slot * K_STRIDE, exists[:, None] & (key_channel < KEY_DIM), 0.0)
        values = tl.load(v + slot * V_STRIDE, exists[:, None] & (value_channel < VALUE_DIM), 0.0)
        scores = tl.dot(query, keys.to(OPERAND).T, input_precision="ieee") * (scale * _LOG2_E)
        if REACH:
            distance = tl.minimum(tl.maximum(key[None, :] - position, -REACH), REACH)
            scores += tl.load(distance_bias + head * (2 * REACH + 1) + REACH + distance) * _LOG2_E
        if relative is not None:
            inside = real & exists[None, :]
            scores += _relative(relative, q_row, slot.T, key[None, :] - position, head, inside, HEADS, TABLE_ROWS) * (
                scale * _LOG2_E
            )
        if (block * KEYS < latest - behind) | (block * KEYS + KEYS > tl.minimum(earliest + ahead + 1, length)):
            seen = exists[None, :] & (key[None, :] >= position - behind) & (key[None, :] <= position + ahead)
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(OPERAND), values.to(OPERAND), mixed * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)[:, None]
    mixed *= 1 / total
    log_total = (peak[:, None] + tl.log2(total)) / _LOG2_E
    row, inside = (first_row + index).to(tl.int64), real & (value_channel < VALUE_DIM)
    if splits == 1:
        _write(out, row, head, value_channel, mixed, log_total, real, HEADS, VALUE_DIM, PARTIAL)
    else:
        part = parts + ((row * HEADS + head) * splits + split) * (VALUE_DIM + 1)
        tl.store(part + value_channel, mixed, inside)
        tl.store(part + VALUE_DIM, log_total, real)


@triton.jit
def _write(
    out, row, head, channel, mixed, log_total, real, HEADS: tl.constexpr, DIM: tl.constexpr, PARTIAL: tl.constexpr
):
    out += row * (HEADS * (DIM + PARTIAL))
    tl.store(out + head * DIM + channel, mixed, real & (channel < DIM))
    if PARTIAL:
        tl.store(out + HEADS * DIM + head, log_total, real)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(parts, out, splits, HEADS: tl.constexpr, DIM: tl.constexpr, PARTIAL: tl.constexpr):
    await_inputs()
    row, head = program(0), tl.program_id(1)
    split, channel = tl.arange(0, _MOST_SPLITS), tl.arange(0, _channels(DIM))
    part = parts + ((row * HEADS + head) * splits + split) * (DIM + 1)
    log_totals = tl.load(part + DIM, split < splits, float("-inf"))
    values = tl.load(part[:, None] + channel[None, :], (split < splits)[:, None] & (channel < DIM)[None, :], 0.0)
    peak = tl.max(log_totals, 0)
    weights = tl.exp(log_totals - peak)
    total = tl.sum(weights, 0)
    mixed = tl.sum(values * weights[:, None], 0) / total
    _write(out, row, head, channel, mixed, peak + tl.log(total), head < HEADS, HEADS, DIM, PARTIAL)


def merge(step: Pass, dtype: torch.dtype, parts: list[Tensor], heads: int) -> Tensor:
    dims = tuple(part.shape[1] // heads - 1 for part in parts)
    out = step.empty(len(parts[0]), heads * sum(dims), dtype)
    launch(_merge, (len(out),), out, tuple(parts), heads, tuple(map(tl.constexpr, dims)), sum(dims))
    return out


@triton.jit
def _merge(out, parts, HEADS: tl.constexpr, DIMS, TOTAL_DIM: tl.constexpr):
    await_inputs()
    row, head = program(0), tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    peak, total = tl.full(head.shape, -1e30, tl.float32), tl.zeros(head.shape, tl.float32)
    for index in tl.static_range(len(parts)):
        log_total = tl.load(parts[index] + (row * (DIMS[index] + 1) + DIMS[index]) * HEADS + head, head < HEADS)
        higher = tl.maximum(peak, log_total)
        peak, total = higher, total * tl.exp(peak - higher) + tl.exp(log_total - higher)
    out += row * HEADS * TOTAL_DIM
    for index in tl.static_range(len(parts)):
        _weigh(parts[index], out, row, head, peak, total, HEADS, DIMS[index])
        out += HEADS * DIMS[index]


@triton.jit
def _weigh(part, out, row, head, peak, total, HEADS: tl.constexpr, DIM: tl.constexpr):
    part += row * HEADS * (DIM + 1)
    share = tl.exp(tl.load(part + HEADS * DIM + head, head < HEADS) - peak) / total
    channel = tl.arange(0, _channels(DIM))[None, :]
    at, inside = head * DIM + channel, (head < HEADS) & (channel < DIM)
    tl.store(out + at, tl.load(part + at, inside) * share, inside)
