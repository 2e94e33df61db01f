"""Lays a linear op's weights out in strips for the matmul kernel, rounding them if the precision is an integer one.

One scale for each row of inputs and each column of outputs keeps the inner loop at its peak, but outliers would
ruin it. So the kernel first subtracts each input channel's mean, balances it against its weights, and rotates
blocks of channels by a Hadamard matrix, which leaves numbers that look normal. All three are undone here.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fourfold.backends.calibration import Inputs
from fourfold.backends.cpu.kernels.dots import INT4_LEVELS, Dot, Int4, Int8
from fourfold.backends.cpu.kernels.inputs import BLOCK, mixed_blocks
from fourfold.backends.cpu.kernels.matmul import BANK_COLUMNS, BANKS, STRIP
from fourfold.backends.cpu.language.values import ceil_div
from fourfold.backends.cpu.rounding import Rounder

_CHUNK_VALUES = 1 << 21  # weights packed at a time, so that a large matrix is never copied whole
Chunk = tuple[Tensor, Tensor, Tensor]  # whole strips' rows, padded, with each row's scale and bias


def balance(inputs: Inputs) -> Tensor:
    """[2, padded inputs]: the factor and the term that the kernel applies to each input channel."""
    return _pad(torch.stack([inputs.factor, -inputs.mean * inputs.factor]), BLOCK)


def strips(
    dot: Dot, weight: Tensor, bias: Tensor | None, scale: float, gated: bool, inputs: Inputs | None
) -> list[NDArray[np.uint8]]:
    """The packed matrix, in pieces. Integer formats need `inputs`."""
    halves = 2 if gated else 1
    width, chunk = len(weight) // halves, max(1, _CHUNK_VALUES // weight.shape[1] // STRIP) * STRIP
    wholes = [t.unflatten(0, (halves, -1)) for t in (weight, torch.zeros(len(weight)) if bias is None else bias)]
    parts = ([_interleave(t[:, start : start + chunk]).float() for t in wholes] for start in range(0, width, chunk))
    if not isinstance(dot, Int8):
        return lay_out(dot, ((_pad(rows, BLOCK), torch.full_like(biases, scale), biases) for rows, biases in parts))
    assert inputs
    growth = BLOCK * mixed_blocks(ceil_div(weight.shape[1], BLOCK))  # what rotating both sides multiplies by
    rounder = Rounder(dot, rotate(inputs.directions.T, dot.lanes).T / growth**0.5)

    def rounded(rows: Tensor, biases: Tensor) -> Chunk:
        integers, units = rounder(rotate(rows / inputs.factor, dot.lanes))
        return integers, units * (scale / growth), biases + scale * (rows @ inputs.mean)

    return lay_out(dot, (rounded(*part) for part in parts))


def rotate(rows: Tensor, lanes: int) -> Tensor:
    """Pad and rotate, as the kernel does its inputs."""
    blocks = _pad(rows, BLOCK).unflatten(1, (-1, BLOCK)) @ _hadamard(BLOCK)
    mixed = mixed_blocks(blocks.shape[1])
    blocks = (_hadamard(mixed) @ blocks.view(len(rows), mixed, -1)).view_as(blocks)
    return blocks.unflatten(2, (-1, lanes)).transpose(1, 2).flatten(1)


@cache
def _hadamard(size: int) -> Tensor:
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2)) if size > 1 else torch.ones(1, 1)


def lay_out(dot: Dot, chunks: Iterable[Chunk]) -> list[NDArray[np.uint8]]:
    banked, run_starts = [], []
    for rows, scales, biases in chunks:
        starts = torch.zeros_like(scales)
        if isinstance(dot, Int8):
            starts = -dot.input_zero * rows.sum(1, dtype=torch.int32)
            run_starts += [_run_starts(dot, rows)] if dot.narrow else []
        columns = [_stored(dot, rows), scales[:, None], biases[:, None], starts[:, None]]
        lines = torch.cat([each.contiguous().view(torch.int32) for each in columns], dim=1)
        banked.append(lines.unflatten(0, (-1, BANKS, BANK_COLUMNS)).permute(1, 0, 3, 2).contiguous())
    pieces = [*(banks[bank] for bank in range(BANKS) for banks in banked), *run_starts]
    return [piece.numpy().view(np.uint8) for piece in pieces]


def _stored(dot: Dot, rows: Tensor) -> Tensor:
    if isinstance(dot, Int4):
        codes = torch.bucketize(rows, torch.tensor(INT4_LEVELS, dtype=torch.int8)).to(torch.uint8)
        first, second = codes.unflatten(1, (-1, 2, 4)).unbind(2)
        return (first | second << 4).flatten(1)
    return rows.bfloat16() if dot.depth == 2 else rows


def _run_starts(dot: Int8, rows: Tensor) -> Tensor:
    sums = rows.view(-1, STRIP, rows.shape[1] // (4 * dot.RUN), dot.RUN, 2, 2).sum((3, 5), dtype=torch.int32)
    return (-dot.input_zero * sums).to(torch.int16).transpose(1, 2).contiguous()


def _interleave(halves: Tensor) -> Tensor:
    """[halves, rows, ...] as whole strips, each with an equal share of every half."""
    share = STRIP // len(halves)
    padded = _pad(halves.transpose(1, -1), share).transpose(1, -1)
    return padded.unflatten(1, (-1, share)).transpose(0, 1).flatten(0, 2)


def _pad(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return functional.pad(tensor, (0, missing)) if missing else tensor
