"""Matrix products with their edges fused: a norm before, and a bias, a sum and an activation after.

One row is bound by memory, and gets a kernel with no tensor cores. A few rows get tensor cores, and still read each
weight once, as it is stored. Many rows go to cuBLAS, and one more kernel does the edges.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourfold.backends.cuda.kernels.edges import edges_of, finish_products
from fourfold.backends.cuda.kernels.products import matmul, matvec, operand_of, unpack
from fourfold.backends.cuda.kernels.rows import normalize
from fourfold.backends.cuda.launch import blocks, launch, power_of_two
from fourfold.backends.cuda.step import Pass
from fourfold.backends.cuda.weights import Matrix
from fourfold.spec import Activation, Norm

FEW_ROWS = 64
_ENOUGH_OUTPUTS = 2**14  # to keep every multiprocessor busy unpacking


class Tile(NamedTuple):
    rows: int
    outputs: int
    words: int  # of a row of the weight: floats, or packed integers
    warps: int
    stages: int
    splits: int = 1  # of the inputs between programs, where there are too few outputs to fill the GPU


def _tile(rows: int, weight: Matrix) -> Tile:
    """Tuned on an H100, within the 99 KB of shared memory that smaller GPUs have."""
    outputs, words = weight.values.shape
    if rows == 1 and weight.bits:
        tile = Tile(1, 4, 512, 4, 1) if outputs <= 4096 else Tile(1, 8, 256, 2, 1)
    elif rows == 1:
        tile = Tile(1, 2, 2048, 4, 1) if outputs <= 4096 or words <= 2048 else Tile(1, 4, 1024, 4, 1)
    elif weight.bits:
        splits = min(8, power_of_two(_ENOUGH_OUTPUTS // outputs), power_of_two(words // 128))
        tile = Tile(16, 32, 64, 4, 3, splits) if rows <= 16 else Tile(64, 64, 32, 4, 2, splits)
    elif weight.values.dtype == torch.float32:
        tile = Tile(16, 32, 64, 4, 3)
    else:
        tile = Tile(16, 32, 256, 4, 4) if rows <= 16 else Tile(64, 32, 128, 4, 4)
    return tile._replace(words=min(tile.words, max(16, power_of_two(words))))


def linear(
    step: Pass,
    dtype: torch.dtype,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    scale: float,
    norm: Norm | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    addend: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    rows, outputs = len(x), len(weight.values)
    if norm and norm_weight is not None and (rows > 1 or norm.kind != "rms"):
        normal: Any = normalize(step, step.dtype, x, norm_weight, norm_bias, norm)
        x, norm, norm_weight = normal, None, None
    x = (x if rows == 1 else x.to(step.dtype)).contiguous()
    width = outputs // 2 if gated else outputs
    out = step.empty(rows, width, dtype)
    edges = edges_of(out, bias, addend, scale, activation, gated)

    if rows > FEW_ROWS and (step.dtype != torch.float32 or not _library_rounds_float32()):
        values = _expand(step, weight) if weight.bits else weight.values
        if addend is None and activation is None and scale == 1 and (bias is None or dtype == x.dtype):
            return _multiply(x, values, bias, out)
        # A head's scores are not rounded to bfloat16, where the best few would often tie.
        inner = step.empty(rows, outputs, dtype if addend is None else x.dtype)
        return finish_products(_multiply(x, values, None, inner), edges)

    tile, operand = _tile(rows, weight), operand_of(weight)
    options = {"OUTPUTS": tile.outputs, "BLOCK": tile.words, "num_warps": tile.warps, "num_stages": tile.stages}
    columns = blocks(width, tile.outputs // 2 if gated else tile.outputs)
    if rows == 1:
        norming = (norm_weight, norm.eps, float(norm.offset)) if norm else (None, 0.0, 0.0)
        launch(matvec, (columns,), x, *norming, operand, edges, **options)
    elif tile.splits == 1:
        launch(
            matmul, (blocks(rows, tile.rows) * columns, 1), x, rows, operand, edges, **options, ROWS=tile.rows, SPLITS=1
        )
    else:
        parts = step.empty(tile.splits * rows, outputs, torch.float32)
        grid = blocks(rows, tile.rows) * blocks(outputs, tile.outputs), tile.splits
        launch(matmul, grid, x, rows, operand, edges_of(parts), **options, ROWS=tile.rows, SPLITS=tile.splits)
        finish_products(parts, edges)
    return out


def _library_rounds_float32() -> bool:
    """Whether the program has let cuBLAS use TF32. That is its choice for its own tensors, not for ours."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    if bias is not None:
        return torch.addmm(bias, x, weight.T, out=out)
    return torch.mm(x, weight.T, out=out) if out.dtype == x.dtype else torch.mm(x, weight.T, out.dtype, out=out)


def _expand(step: Pass, weight: Matrix) -> Tensor:
    outputs, words = weight.values.shape
    out = step.empty(outputs, weight.inputs, step.dtype)
    grid = blocks(outputs, 8), blocks(words, 128)
    launch(unpack, grid, out, operand_of(weight), outputs, 8, 128)
    return out
