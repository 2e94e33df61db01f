# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The ops that treat each row, or each sequence's rows, alone."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.launch import await_inputs, blocks, launch, power_of_two, program
from fourfold.backends.cuda.step import Pass
from fourfold.backends.cuda.tables import COUNT, FIRST, RECORD, START
from fourfold.batch import Rows
from fourfold.spec import Norm, Pooling, Rotary


def columns(step: Pass, dtype: torch.dtype, x: Tensor, start: int, width: int) -> Tensor:
    """A view, so every kernel that might read one takes a row stride."""
    return x[:, start : start + width]


def lookup(
    step: Pass, dtype: torch.dtype, table: Tensor, by: str, scale: float, offset: int, addend: Tensor | None = None
) -> Tensor:
    ids = step.places("tokens").positions if by == "positions" else getattr(step, by)
    return _gather(step, dtype, table[offset:], ids, "tokens", scale, None if addend is None else addend.contiguous())


def lookup_or_first(step: Pass, dtype: torch.dtype, table: Tensor, scale: float) -> Tensor:
    return lookup(step, dtype, table, "tokens", scale, 0)


def select(step: Pass, dtype: torch.dtype, x: Tensor, rows: Rows, among: Rows) -> Tensor:
    if step.shape.place(rows) == step.shape.place(among):
        return x
    spans, positions = step.places(rows)
    return _gather(step, dtype, x, positions, rows, 1.0, None, (spans, step.records(among)))


def _gather(
    step: Pass,
    dtype: torch.dtype,
    table: Tensor,
    ids: Tensor,  # one that is past the table's end reads its first row
    rows: Rows,
    scale: float,
    addend: Tensor | None,
    within: tuple[Tensor, Tensor] | None = None,  # if the ids are positions: their spans, and the table's records
) -> Tensor:
    (size, width), out = table.shape, step.empty(step.shape.rows(rows), table.shape[1], dtype)
    grid = len(out), blocks(width, 1024)
    launch(_take_rows, grid, table, ids, within, addend, out, float(scale), size, table.stride(0), width, 1024)
    return out


@triton.jit(do_not_specialize=["size"])
def _take_rows(table, ids, within, addend, out, scale, size, stride, width, BLOCK: tl.constexpr):
    await_inputs()
    row, column = program(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chosen = tl.load(ids + row)
    if within is not None:
        record = within[1] + tl.load(within[0] + row) * RECORD
        chosen += tl.load(record + FIRST) - tl.load(record + START)
    table += tl.where(chosen < size, chosen, 0).to(tl.int64) * stride
    x = tl.load(table + column, column < width).to(tl.float32) * scale
    if addend is not None:
        x += tl.load(addend + row * width + column, column < width)
    tl.store(out + row * width + column, x, column < width)


def normalize(
    step: Pass,
    dtype: torch.dtype,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm,
    addend: Tensor | None = None,  # added to x first
    narrow_copy: Any = None,  # if given, the result is followed by a copy for matrix products to read
) -> Tensor | tuple[Tensor, Tensor]:
    rows, width = x.shape
    out = step.empty(rows, width, dtype)
    copy = step.empty(rows, width, step.dtype) if narrow_copy else None
    size, addend = len(weight), None if addend is None else addend.contiguous()
    block = power_of_two(size)
    together = max(1, 512 // block)
    runs = rows * (width // size)
    launch(
        _normalize,
        (blocks(runs, together),),
        *(x, addend, weight, bias, out, copy, runs, x.stride(0), norm.eps, float(norm.offset)),
        PER_ROW=width // size,
        SIZE=size,
        CENTRE=norm.kind == "layer",
        TOGETHER=together,
        BLOCK=block,
        num_warps=4 if block <= 2048 else 8,
    )
    return out if copy is None else (out, copy)


@triton.jit(do_not_specialize=["runs"])
def _normalize(
    x,
    addend,
    weight,
    bias,
    out,
    copy,
    runs,
    stride,
    eps,
    offset,
    PER_ROW: tl.constexpr,
    SIZE: tl.constexpr,
    CENTRE: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
):
    run, column = program(0) * TOGETHER + tl.arange(0, TOGETHER)[:, None], tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < SIZE) + offset
    await_inputs()
    inside, at = (run < runs) & (column < SIZE), run * SIZE + column
    y = tl.load(x + run // PER_ROW * stride + run % PER_ROW * SIZE + column, inside, 0.0).to(tl.float32)
    if addend is not None:
        y += tl.load(addend + at, inside, 0.0)
    if CENTRE:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / SIZE, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / SIZE + eps) * gain
    if bias is not None:
        y += tl.load(bias + column, column < SIZE)
    tl.store(out + at, y, inside)
    if copy is not None:
        tl.store(copy + at, y, inside)


def rotation(step: Pass, dtype: torch.dtype, like: Tensor, rotary: Rotary, rows: Rows) -> Tensor:
    positions, pairs = step.places(rows).positions, len(rotary.frequencies)
    out = step.empty(len(positions), 2 * pairs, dtype)
    frequencies = constant(rotary.frequencies, torch.float32, out.device)
    block = power_of_two(pairs)
    launch(_rotation, (len(out),), positions, frequencies, out, float(rotary.scale), pairs, block, num_warps=2)
    return out


@cache  # graphs hold their addresses
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


@triton.jit
def _rotation(positions, frequencies, out, scale, PAIRS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    row, pair = program(0), tl.arange(0, BLOCK)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS)
    tl.store(out + 2 * row * PAIRS + pair, tl.cos(angle) * scale, pair < PAIRS)
    tl.store(out + (2 * row + 1) * PAIRS + pair, tl.sin(angle) * scale, pair < PAIRS)


def pool(step: Pass, dtype: torch.dtype, x: Tensor, poolings: tuple[Pooling, ...]) -> Tensor:
    sequences, width, x, records = step.shape.sequences, x.shape[1], x.contiguous(), step.records("read")
    out = step.empty(sequences, len(poolings) * width, dtype)
    for kind, part in zip(poolings, out.split(width, dim=1), strict=True):
        launch(_pool, (sequences, blocks(width, 64)), x, records, part, out.stride(0), width, kind, 32, 64)
    return out


@triton.jit
def _pool(x, records, out, stride, width, KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    record, column = records + tl.program_id(0) * RECORD, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, count = tl.load(record + FIRST).to(tl.int64), tl.load(record + COUNT)
    if KIND == "last":
        first += count - 1
    if KIND == "first" or KIND == "last":
        count = tl.minimum(count, 1)
    NOTHING: tl.constexpr = float("-inf") if KIND == "max" else 0.0
    totals = tl.full((ROWS, BLOCK), NOTHING, tl.float32)
    for block in range(0, count, ROWS):
        row = block + tl.arange(0, ROWS)[:, None]
        y = tl.load(x + (first + row) * width + column[None, :], (row < count) & (column[None, :] < width), NOTHING)
        if KIND == "weighted_mean":
            y *= row + 1
        totals = tl.maximum(totals, y) if KIND == "max" else totals + y
    total = tl.max(totals, 0) if KIND == "max" else tl.sum(totals, 0)
    size = tl.maximum(count, 1).to(tl.float32)
    if KIND == "mean":
        total /= size
    elif KIND == "mean_sqrt":
        total /= tl.sqrt(size)
    elif KIND == "weighted_mean":
        total /= size * (size + 1) / 2
    tl.store(out + program(0) * stride + column, total, column < width)
