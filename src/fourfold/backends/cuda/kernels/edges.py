# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""What follows a matrix product: its scale, a bias, a sum and an activation."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.launch import await_inputs, blocks, fixed, launch, program
from fourfold.spec import Activation


class Edges(NamedTuple):
    out: Tensor
    bias: Tensor | None
    addend: Tensor | None
    scale: float
    width: tl.constexpr
    activation: tl.constexpr
    gated: tl.constexpr


def edges_of(
    out: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    scale: float = 1.0,
    activation: Activation | None = None,
    gated: bool = False,
) -> Edges:
    addend = None if addend is None else addend.contiguous()
    return Edges(out, bias, addend, float(scale), fixed(out.shape[1]), fixed(activation), fixed(int(gated)))


def finish_products(products: Tensor, edges: Edges) -> Tensor:
    """`products` has the rows of each split in turn."""
    rows, width = edges.out.shape
    block, together = (1024, 4) if rows > 64 else (512, 1)
    grid = blocks(rows, together), blocks(width, block)
    launch(_finish_rows, grid, products, edges, rows, len(products) // rows, together, block)
    return edges.out


@triton.jit
def tile_outputs(block, edges, OUTPUTS: tl.constexpr):
    """A tile's rows of the weight, and which of them exist. If gated, its second half multiplies its first."""
    SIZE: tl.constexpr = OUTPUTS // 2 if edges.gated else OUTPUTS
    index = tl.arange(0, OUTPUTS)
    column = block * SIZE + index % SIZE
    return (column + index // SIZE * edges.width).to(tl.int64), column < edges.width


@triton.jit
def _gelu(x):
    """By formula 7.1.26 of Abramowitz and Stegun, which gives erf within 1.5e-7 in half the library's instructions."""
    t = 1 / (1 + 0.3275911 * 0.5**0.5 * tl.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return tl.maximum(x, 0.0) - 0.5 * tl.abs(x) * series * tl.exp2(x * x * -0.7213475204444817)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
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
def finish(y, row, real, block, edges):
    """Apply the output's edges to a tile of products, and write its rows that are real."""
    output, exists = tile_outputs(block, edges, y.shape[1])
    y *= edges.scale
    if edges.bias is not None:
        y += tl.load(edges.bias + output, exists).to(tl.float32)[None, :]
    if edges.addend is not None:
        y += tl.load(edges.addend + row * (edges.width << edges.gated) + output[None, :], real & exists[None, :])
    if edges.gated:
        gate, up = y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1).split()
        result = activate(gate, edges.activation) * up
    else:
        result = activate(y, edges.activation)
    column = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(edges.out + row * edges.width + column, result, real & (column < edges.width))


@triton.jit(do_not_specialize=["rows"])
def _finish_rows(products, edges, rows, SPLITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    row, block = program(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    OUTPUTS: tl.constexpr = 2 * BLOCK if edges.gated else BLOCK
    output, exists = tile_outputs(block, edges, OUTPUTS)
    y = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for split in tl.static_range(SPLITS):
        at = (split * rows + row) * (edges.width << edges.gated) + output[None, :]
        y += tl.load(products + at, (row < rows) & exists[None, :])
    finish(y, row, row < rows, block, edges)
