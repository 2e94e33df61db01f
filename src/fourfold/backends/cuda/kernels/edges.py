# mypy: allow-untyped-defs
"""What follows a matrix product: its scale, a bias, a sum and an activation."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.launch import await_inputs, blocks, launch, program


def finish_products(products: Tensor, out: Tensor, edges: tuple[Any, ...]) -> Tensor:
    """`products` has the rows of each split in turn."""
    rows, width = out.shape
    block, together, warps = (1024, 4, 4) if rows > 64 else (512, 1, 4)
    grid = blocks(rows, together), blocks(width, block)
    launch(_finish_rows, grid, products, *edges, len(products) // rows, together, block, num_warps=warps)
    return out


@triton.jit
def tile_outputs(block, WIDTH: tl.constexpr, GATED: tl.constexpr, OUTPUTS: tl.constexpr):
    """A tile's rows of the weight, and which of them exist. If gated, its second half multiplies its first."""
    SIZE: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    index = tl.arange(0, OUTPUTS)
    column = block * SIZE + index % SIZE
    return (column + index // SIZE * WIDTH).to(tl.int64), column < WIDTH


@triton.jit
def _gelu(x):
    """By formula 7.1.26 of Abramowitz and Stegun, which gives erf within 1.5e-7 in half the library's instructions."""
    t = 1 / (1 + 0.3275911 * 0.5**0.5 * tl.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return tl.maximum(x, 0.0) - 0.5 * tl.abs(x) * series * tl.exp2(x * x * -0.7213475204444817)


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        x = _gelu(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    else:
        tl.static_assert(ACTIVATION is None)
    return x


@triton.jit
def finish(
    y, row, block, bias, addend, out, rows, scale, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr
):
    """Apply the output's edges to a tile of products, and write it."""
    output, exists = tile_outputs(block, WIDTH, GATED, y.shape[1])
    y *= scale
    if bias is not None:
        y += tl.load(bias + output, exists).to(tl.float32)[None, :]
    if addend is not None:
        y += tl.load(addend + row * (WIDTH + WIDTH * GATED) + output[None, :], (row < rows) & exists[None, :])
    if GATED:
        gate, up = y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1).split()
        result = _activate(gate, ACTIVATION) * up
    else:
        result = _activate(y, ACTIVATION)
    column = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + row * WIDTH + column, result, (row < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _finish_rows(
    products,
    bias,
    addend,
    out,
    rows,
    scale,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    await_inputs()
    row, block = program(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    output, exists = tile_outputs(block, WIDTH, GATED, BLOCK + BLOCK * GATED)
    y = tl.zeros((ROWS, BLOCK + BLOCK * GATED), tl.float32)
    for split in tl.static_range(SPLITS):
        at = (split * rows + row) * (WIDTH + WIDTH * GATED) + output[None, :]
        y += tl.load(products + at, (row < rows) & exists[None, :])
    finish(y, row, block, bias, addend, out, rows, scale, WIDTH, ACTIVATION, GATED)
