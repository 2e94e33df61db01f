# mypy: allow-untyped-defs
"""One softmax from its parts: splits of one source's keys, several sources, or a converted model's three."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels.rows import constant
from fourfold.backends.cuda.launch import await_inputs, channels, launch, program
from fourfold.backends.cuda.step import Pass
from fourfold.batch import Rows
from fourfold.spec import Visibility

MOST_SPLITS = tl.constexpr(64)


@triton.jit
def write_heads(
    out, row, head, channel, mixed, log_total, real, HEADS: tl.constexpr, DIM: tl.constexpr, PARTIAL: tl.constexpr
):
    out += row * (HEADS * (DIM + PARTIAL))
    tl.store(out + head * DIM + channel, mixed, real & (channel < DIM))
    if PARTIAL:
        tl.store(out + HEADS * DIM + head, log_total, real)


@triton.jit(do_not_specialize=["splits"])
def join_splits(parts, out, splits, HEADS: tl.constexpr, DIM: tl.constexpr, PARTIAL: tl.constexpr):
    await_inputs()
    row, head = program(0), tl.program_id(1)
    split, channel = tl.arange(0, MOST_SPLITS), tl.arange(0, channels(DIM))
    part = parts + ((row * HEADS + head) * splits + split) * (DIM + 1)
    log_totals = tl.load(part + DIM, split < splits, float("-inf"))
    values = tl.load(part[:, None] + channel[None, :], (split < splits)[:, None] & (channel < DIM)[None, :], 0.0)
    peak = tl.max(log_totals, 0)
    weights = tl.exp(log_totals - peak)
    total = tl.sum(weights, 0)
    mixed = tl.sum(values * weights[:, None], 0) / total
    write_heads(out, row, head, channel, mixed, peak + tl.log(total), head < HEADS, HEADS, DIM, PARTIAL)


def merge(step: Pass, dtype: torch.dtype, parts: list[Tensor], heads: int) -> Tensor:
    dims = tuple(part.shape[1] // heads - 1 for part in parts)
    out = step.empty(len(parts[0]), heads * sum(dims), dtype)
    launch(
        _merge,
        (len(out),),
        out,
        tuple(part.contiguous() for part in parts),
        heads,
        tuple(map(tl.constexpr, dims)),
        sum(dims),
    )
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
    channel = tl.arange(0, channels(DIM))[None, :]
    at, inside = head * DIM + channel, (head < HEADS) & (channel < DIM)
    tl.store(out + at, tl.load(part + at, inside) * share, inside)


def blend(
    step: Pass,
    dtype: torch.dtype,
    near: Tensor,
    far: Tensor,
    far_totals: Tensor,
    plain: Tensor,
    q: Tensor,
    far_key: Tensor,
    far_bias: Tensor,
    sink_key: Tensor,
    sink_value: Tensor,
    readers: tuple[int, ...],
    visibility: Visibility,
    scale: float,
    rows: Rows,
) -> Tensor:
    (heads, dim), out = sink_key.shape, step.empty(len(q), q.shape[1], dtype)
    numbers = tuple(readers.index(head) if head in readers else -1 for head in range(heads))
    inputs = tuple(each.contiguous() for each in (near, far, far_totals, plain, q))
    weights = far_key, far_bias, sink_key, sink_value, constant(numbers, torch.int32, q.device)
    behind, ahead = limits(visibility)
    sink_seen = step.places(rows).positions, -ahead, behind
    launch(_blend, (len(q),), out, inputs, weights, *sink_seen, float(scale), heads, len(readers), dim)
    return out


def limits(visibility: Visibility) -> tuple[int, int]:
    behind, ahead = (2**30 if limit is None else limit for limit in (visibility.behind, visibility.ahead))
    return behind, ahead


@triton.jit
def _blend(
    out, inputs, weights, positions, first, last, scale, HEADS: tl.constexpr, READERS: tl.constexpr, DIM: tl.constexpr
):
    """The sink is seen from position `first` to `last`."""
    await_inputs()
    near, far, far_totals, plain, q = inputs
    far_key, far_bias, sink_key, sink_value, readers = weights
    row, head = program(0), tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    channel, reader = tl.arange(0, channels(DIM))[None, :], tl.load(readers + head, head < HEADS, -1)
    at, inside = head * DIM + channel, (head < HEADS) & (channel < DIM)
    far_at, far_inside = reader * DIM + channel, (reader >= 0) & (channel < DIM)
    own, position, near = row * HEADS * DIM + at, tl.load(positions + row), near + row * HEADS * (DIM + 1)

    of_near = tl.load(near + HEADS * DIM + head, head < HEADS, 0.0)
    of_sink = tl.sum(tl.load(q + own, inside, 0.0) * tl.load(sink_key + at, inside, 0.0), 1)[:, None] * scale
    of_sink = tl.where((position >= first) & (position <= last), of_sink, float("-inf"))
    of_far = tl.sum(tl.load(plain + own, inside, 0.0) * tl.load(far_key + far_at, far_inside, 0.0), 1)[:, None] * scale
    of_far += tl.load(far_bias + reader, reader >= 0, 0.0)
    of_far += tl.load(far_totals + row * READERS + reader, reader >= 0, float("-inf"))
    peak = tl.maximum(of_near, tl.maximum(of_sink, of_far))
    of_near, of_sink, of_far = tl.exp(of_near - peak), tl.exp(of_sink - peak), tl.exp(of_far - peak)
    mixed = of_near * tl.load(near + at, inside, 0.0) + of_sink * tl.load(sink_value + at, inside, 0.0)
    mixed += of_far * tl.load(far + row * READERS * DIM + far_at, far_inside, 0.0)
    tl.store(out + own, mixed / (of_near + of_sink + of_far), inside)
