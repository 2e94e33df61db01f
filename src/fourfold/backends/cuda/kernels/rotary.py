# mypy: allow-untyped-defs
"""Turning heads by their positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels.rows import constant
from fourfold.backends.cuda.launch import await_inputs, blocks, launch, program
from fourfold.backends.cuda.step import Pass
from fourfold.batch import Rows
from fourfold.spec import Rotary


def pairs_of(rotation: Tensor | None) -> int:
    return 0 if rotation is None else rotation.shape[1] // 2


@triton.jit
def load_rotated(heads, channel, inside, rotation, row, PAIRS: tl.constexpr):
    """Channels of the heads that start at those pointers, turned by a row of `rotation` if there is one."""
    x = tl.load(heads + channel, inside, 0.0)
    if PAIRS:
        turns = inside & (channel < 2 * PAIRS)
        partner = tl.load(heads + (channel + PAIRS) % (2 * PAIRS), turns, 0.0).to(tl.float32)
        angle = rotation + row * (2 * PAIRS) + channel % PAIRS
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + PAIRS, turns, 0.0)
        x = x.to(tl.float32) * cos + partner * tl.where(channel < PAIRS, -sin, sin)
    return x


@triton.jit
def move_heads(source, target, rotation, row, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    channel = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    inside = (head < HEADS) & (channel < DIM)
    x = load_rotated(source + head * DIM, channel, inside, rotation, row, PAIRS)
    tl.store(target + head * DIM + channel, x, inside)


def rotate(step: Pass, dtype: torch.dtype, x: Tensor, rotation: Tensor, head_dim: int) -> Tensor:
    rows, width = x.shape
    out = step.empty(rows, width, dtype)
    launch(_rotate, (rows,), x, rotation, out, x.stride(0), width // head_dim, head_dim, pairs_of(rotation))
    return out


@triton.jit
def _rotate(x, rotation, out, stride, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    await_inputs()
    row = program(0)
    move_heads(x + row * stride, out + row * HEADS * DIM, rotation, row, HEADS, DIM, PAIRS)


def rotate_pairs(
    step: Pass, dtype: torch.dtype, x: Tensor, rows: Rows, rotary: Rotary, head_dim: int, lag: int, backward: bool
) -> Tensor:
    out, frequencies = step.empty(len(x), x.shape[1], dtype), constant(rotary.frequencies, torch.float32, x.device)
    turning = step.places(rows).positions, frequencies, lag, -1.0 if backward else 1.0
    grid = len(x), blocks(x.shape[1], 1024)
    launch(_rotate_pairs, grid, x.contiguous(), out, *turning, x.shape[1], head_dim, len(frequencies), 1024)
    return out


@triton.jit(do_not_specialize=["lag"])
def _rotate_pairs(
    x, out, positions, frequencies, lag, way, width, DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr
):
    await_inputs()
    row, column = program(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, channel = row * width + column, column % DIM - (DIM - 2 * PAIRS)
    turns, side = (column < width) & (channel >= 0), 2 * (channel & 1) - 1
    angle = (tl.load(positions + row) - lag).to(tl.float32) * tl.load(frequencies + channel // 2, turns, 0.0)
    partner = tl.load(x + at - side, turns, 0.0) * (side * way)
    tl.store(out + at, tl.load(x + at, column < width) * tl.cos(angle) + partner * tl.sin(angle), column < width)
