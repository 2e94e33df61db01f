# mypy: allow-untyped-defs
"""Products with weights that stay as a checkpoint stores them, in FP4, FP8 or floats, and experts made of them.

A block of weights is widened in registers. An FP4 or FP8 number times a power of two is exact in bfloat16, so with an
input that is rounded to eight bits, tensor cores lose nothing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels.codes import block_size, decode, load_blocks, scale_code, split_blocks, value_code
from fourfold.backends.cuda.kernels.edges import activate
from fourfold.backends.cuda.launch import await_inputs, blocks, find_group, fixed, launch, program
from fourfold.backends.cuda.step import Pass
from fourfold.backends.cuda.weights import Stored
from fourfold.families.mapped import BLOCK
from fourfold.spec import Activation

_FEW_CHOICES = 32  # up to so many, each choice of an expert is a tile of its own, and nothing is sorted


class Matrices(NamedTuple):
    data: Tensor
    scales: Tensor | None
    rounding: tl.constexpr  # None: floats
    inputs: tl.constexpr
    outputs: tl.constexpr
    row_size: tl.constexpr  # in elements of `data`
    sharing: tl.constexpr  # how many rows have the same scales


class Choices(NamedTuple):
    """Each choice of an expert by a token. The experts' products have a row for each."""

    experts: Tensor | None = None  # None: there are no experts, only one matrix
    order: Tensor | None = None  # the choices by expert, if they are many
    firsts: Tensor | None = None  # where each expert's start in that order, then their count


_NO_CHOICES = Choices()


def _multiply(
    step: Pass,
    x: Tensor,
    weight: Stored,
    operand: torch.dtype,  # of the product, unless the weight rounds its input
    groups: int = 1,
    choices: Choices = _NO_CHOICES,
    each: int = 1,  # rows of the result for each row of x
) -> Tensor:
    count, outputs, row_size = weight.values.shape
    rounding = None if weight.format is None else "q4idx" if weight.format == "fp4" else "q8"
    sizes = weight.inputs, outputs, row_size, BLOCK if weight.format == "fp8" else 1
    matrices = Matrices(weight.values, weight.scales, *map(fixed, (rounding, *sizes)))
    rows, narrow = len(x) * each, weight.rounds_inputs or operand == torch.bfloat16
    tile = 64 if narrow and rows > 16 * count else 16
    tiles = blocks(rows, tile) if choices.experts is None else rows if choices.order is None else count + rows // tile
    out, grid = step.empty(rows, outputs, torch.float32), (tiles, blocks(outputs // groups, 64), groups)
    shapes = {"EACH": each, "GROUPS": groups, "ROWS": tile, "BLOCK": 128 if narrow else 32}
    options = {"OPERAND": tl.bfloat16 if narrow else tl.float32, "num_stages": 3}
    launch(_products, grid, x.contiguous(), matrices, out, choices, rows, count, **shapes, **options)
    return out


@triton.jit(do_not_specialize=["rows", "count"])
def _products(
    x,
    weight,
    out,
    choices,
    rows,
    count,
    EACH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERAND: tl.constexpr,
):
    await_inputs()
    tile, index = tl.program_id(0), tl.arange(0, ROWS)[:, None]
    if choices.experts is None:
        matrix, row = tile * 0, tile * ROWS + index
        real = row < rows
    elif choices.order is None:
        matrix, row, real = tl.load(choices.experts + tile), tile + index, index == 0
    else:
        matrix, tile = find_group(choices.firsts, tile, count, 1, 1, ROWS)
        start, stop = tl.load(choices.firsts + matrix) + tile * ROWS, tl.load(choices.firsts + matrix + 1)
        if start >= stop:
            return
        real = start + index < stop
        row = tl.load(choices.order + start + index, real, 0)
    row, matrix, group = row.to(tl.int64), matrix.to(tl.int64), tl.program_id(2)
    output = tl.program_id(1) * 64 + tl.arange(0, 64)
    output, exists = group * (weight.outputs // GROUPS) + output, output < weight.outputs // GROUPS
    x += (row // EACH * GROUPS + group) * weight.inputs
    values = weight.data + (matrix * weight.outputs + output[:, None]) * weight.row_size
    y = tl.zeros((ROWS, 64), tl.float32)
    for first in range(0, weight.inputs, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        if weight.rounding is None:
            block = tl.load(values + column, exists[:, None] & (column < weight.inputs), 0.0)
        else:
            scale_row = matrix * triton.cdiv(weight.outputs, weight.sharing) + output[:, None] // weight.sharing
            scales = weight.scales + scale_row * (weight.inputs // block_size(weight.rounding))
            block = load_blocks(values, scales, exists[:, None], first, weight.inputs, BLOCK, weight.rounding)
        inputs = tl.load(x + column, real & (column < weight.inputs), 0.0)
        y = tl.dot(inputs.to(OPERAND), block.to(OPERAND).T, y, input_precision="ieee")
    tl.store(out + row * weight.outputs + output[None, :], y, real & exists[None, :])


def _input_of(step: Pass, x: Tensor, weight: Stored) -> Tensor:
    if not weight.rounds_inputs:
        return x
    out = step.empty(len(x), x.shape[1], torch.bfloat16)
    launch(_round, (blocks(x.numel(), 2048),), x.contiguous(), out, x.numel(), "q8", 2048)
    return out


@triton.jit(do_not_specialize=["size"])
def _round(x, out, size, ROUNDING: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    at = program(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    codes, scales = split_blocks(tl.load(x + at, at < size, 0.0), ROUNDING)
    rounded = decode(codes, value_code(ROUNDING)) * decode(scales, scale_code(ROUNDING))[:, :, None]
    tl.store(out + at, rounded.reshape(1, BLOCK), at < size)


def project(step: Pass, dtype: torch.dtype, x: Tensor, weight: Stored, groups: int) -> Tensor:
    return _multiply(step, _input_of(step, x, weight), weight, torch.float32, groups)


def clamped_gate(
    step: Pass,
    dtype: torch.dtype,
    gate: Tensor,
    up: Tensor,
    activation: Activation,
    limit: float | None,
    shares: Tensor | None = None,  # of each row
) -> Tensor:
    out, limit = step.empty(len(gate), gate.shape[1], dtype), None if limit is None else float(limit)
    inputs = gate.contiguous(), up.contiguous(), shares
    launch(
        _clamped_gate, (blocks(out.numel(), 1024),), *inputs, out, out.numel(), out.shape[1], limit, activation, 1024
    )
    return out


@triton.jit(do_not_specialize=["size"])
def _clamped_gate(gates, ups, shares, out, size, width, limit, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    at = program(0) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(gates + at, at < size, 0.0), tl.load(ups + at, at < size, 0.0)
    if limit is not None:
        gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    y = activate(gate, ACTIVATION) * up
    if shares is not None:
        y *= tl.load(shares + at // width, at < size, 0.0)
    tl.store(out + at, y, at < size)


def experts(
    step: Pass,
    dtype: torch.dtype,
    x: Tensor,
    routes: Tensor,
    gate: Stored,
    up: Stored,
    down: Stored,
    activation: Activation,
    limit: float | None,
) -> Tensor:
    """Nothing here waits for the GPU, so it can be part of a graph."""
    (numbers, shares), count = routes.chunk(2, dim=1), len(gate.values)
    active, shares = numbers.shape[1], (shares * (numbers >= 0)).flatten()
    chosen = numbers.int().clamp(0, count - 1).flatten()
    choices = Choices(chosen)
    if len(chosen) > _FEW_CHOICES:
        by_expert, order = chosen.sort()
        every = torch.arange(count + 1, dtype=torch.int32, device=x.device)
        choices = Choices(chosen, order, torch.searchsorted(by_expert, every, out_int32=True))
    inputs = _input_of(step, x, gate)
    gates = _multiply(step, inputs, gate, step.dtype, 1, choices, active)
    inputs = inputs if up.rounds_inputs == gate.rounds_inputs else _input_of(step, x, up)
    ups = _multiply(step, inputs, up, step.dtype, 1, choices, active)
    inner = _input_of(step, clamped_gate(step, torch.float32, gates, ups, activation, limit, shares), down)
    return _multiply(step, inner, down, step.dtype, 1, choices).unflatten(0, (len(x), active)).sum(1)
