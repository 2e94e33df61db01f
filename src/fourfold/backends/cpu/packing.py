"""Lays a linear op's weights out in strips for the matmul kernel, rounding them if the precision is an integer one.

One scale for each row of inputs and each column of outputs keeps the inner loop at its peak, but outliers would
ruin it. So the kernel first subtracts each input channel's mean, balances it against its weights, and rotates
blocks of channels by a Hadamard matrix, which leaves numbers that look normal. All three are undone here.
"""

from collections.abc import Callable, Iterable
from functools import cache, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fourfold.backends.calibration import Inputs
from fourfold.backends.cpu.kernels.dots import INT4_LEVELS, Dot, Int4, Int8, Int16
from fourfold.backends.cpu.kernels.inputs import BLOCK, mixed_blocks
from fourfold.backends.cpu.kernels.matmul import BANK_COLUMNS, BANKS, STRIP
from fourfold.backends.cpu.language.values import ceil_div
from fourfold.backends.cpu.rounding import Rounder, narrow_sums

_CHUNK_VALUES = 1 << 19  # weights packed at a time: few enough for the processor's cache
_USUAL_POWERS = 3  # of two, by which an input channel's weights may differ from the median channel's
_INT4_CODES = torch.bucketize(torch.arange(-128, 128), torch.tensor(INT4_LEVELS), out_int32=True)
Chunk = tuple[Tensor, Tensor | None]  # some whole strips: their banks, and what any 16-bit sums start from


def balance(inputs: Inputs) -> Tensor:
    """[2, padded inputs]: the factor and the term that the kernel applies to each input channel."""
    return _pad(torch.stack([inputs.factor, -inputs.mean * inputs.factor]), BLOCK)


def even_out(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """For int16: the weight with no input channel far from the usual size, and if any was, the inputs' factors.

    Rounding goes by the length of a whole row, so a huge input with tiny weights, or the reverse, would drown the rest.
    """
    chunks = weight.split(max(1, _CHUNK_VALUES // weight.shape[1]))
    sizes = torch.stack([chunk.abs().sum(0, dtype=torch.float64) for chunk in chunks]).sum(0)
    powers = (sizes / sizes[sizes > 0].median()).log2().round().nan_to_num(0).clamp(-40, 40)
    if not (excess := powers - powers.clamp(-_USUAL_POWERS, _USUAL_POWERS)).any():
        return weight, None
    factors = excess.exp2().float()  # powers of two, so nothing is rounded
    return weight / factors, _pad(factors, BLOCK)


def strips(
    dot: Dot,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    gated: bool,
    inputs: Inputs | None,
    map: Callable[..., Iterable[Chunk]] = map,
) -> list[NDArray[np.uint8]]:
    """The packed matrix, in pieces. int8 and int4 need `inputs`. A pool's `map` shares out the work."""
    halves = 2 if gated else 1
    width, chunk = len(weight) // halves, max(1, _CHUNK_VALUES // weight.shape[1] // STRIP) * STRIP
    wholes = [t.unflatten(0, (halves, -1)) for t in (weight, torch.zeros(len(weight)) if bias is None else bias)]
    growth = BLOCK * mixed_blocks(ceil_div(weight.shape[1], BLOCK))  # what rotating both sides multiplies by
    if isinstance(dot, Int8):
        assert inputs
        rounder = Rounder(dot, rotate(inputs.directions.T, dot.lanes) / growth**0.5)

    def pack(start: int) -> Chunk:
        rows, biases = (_interleave(t[:, start : start + chunk]).float() for t in wholes)
        if isinstance(dot, Int16):
            units = torch.maximum(rows.norm(dim=1) / dot.WEIGHT_LENGTH, rows.abs().amax(1) / dot.LARGEST).clamp(1e-30)
            return lay_out(dot, _pad((rows / units[:, None]).round(), BLOCK).T, units * scale, biases)
        if not inputs:
            return lay_out(dot, _pad(rows, BLOCK).T, torch.full_like(biases, scale), biases)
        integers, units = rounder(rotate(rows / inputs.factor, dot.lanes))
        return lay_out(dot, integers, units * (scale / growth), biases + scale * (rows @ inputs.mean))

    return in_order(list(map(pack, range(0, width, chunk))))


def rotate(rows: Tensor, lanes: int) -> Tensor:
    """Pad and rotate each row, as the kernel does its inputs. They come back as columns."""
    blocks = _pad(rows, BLOCK).T.unflatten(0, (-1, BLOCK))
    blocks, mixed = torch.bmm(_hadamard(BLOCK).expand(len(blocks), -1, -1), blocks), mixed_blocks(len(blocks))
    blocks = (_hadamard(mixed) @ blocks.view(mixed, -1)).view_as(blocks)
    return blocks.unflatten(1, (-1, lanes)).transpose(0, 1).flatten(0, 2)


@cache
def _hadamard(size: int) -> Tensor:
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2)) if size > 1 else torch.ones(1, 1)


def lay_out(dot: Dot, weights: Tensor, scales: Tensor, biases: Tensor) -> Chunk:
    """`weights` is [padded inputs, the outputs of whole strips]. Each output has a scale and a bias."""
    starts = -dot.input_zero * weights.sum(0).int() if isinstance(dot, Int8) else torch.zeros_like(scales)
    lines = torch.cat([_steps(dot, weights), *(each.view(torch.int32)[None] for each in (scales, biases, starts))])
    banks = lines.unflatten(1, (-1, BANKS, BANK_COLUMNS)).permute(2, 1, 0, 3).contiguous()
    return banks, _run_starts(dot, weights) if isinstance(dot, Int8) and dot.narrow else None


def in_order(chunks: list[Chunk]) -> list[NDArray[np.uint8]]:
    pieces = [banks[bank] for bank in range(BANKS) for banks, _ in chunks]
    pieces += [starts for _, starts in chunks if starts is not None]
    return [piece.numpy().view(np.uint8) for piece in pieces]


def _steps(dot: Dot, weights: Tensor) -> Tensor:
    """[steps, outputs]: the four bytes that each output has in each step."""
    if isinstance(dot, Int4):
        codes = _INT4_CODES.index_select(0, (weights + 128).int().flatten()).view_as(weights)
        first, second = codes.unflatten(0, (-1, 2, 4)).unbind(1)
        return _words((first | second << 4).flatten(0, 1), 4)
    if isinstance(dot, Int8):
        return _words(weights.int() & 255, 4)
    dtype = torch.int16 if dot.integer else torch.bfloat16 if dot.depth == 2 else torch.float32
    return weights.T.to(dtype).contiguous().view(torch.int32).T


def _words(parts: Tensor, count: int) -> Tensor:
    """Each `count` rows of unsigned numbers as one of 32-bit words, the first at the low end."""
    return reduce(torch.bitwise_or, (parts[index::count] << index * 32 // count for index in range(count)))


def _run_starts(dot: Int8, weights: Tensor) -> Tensor:
    sums = -dot.input_zero * narrow_sums(weights).int()
    return _words(sums.flatten(0, 1) & 0xFFFF, 2).unflatten(1, (-1, STRIP)).transpose(0, 1).contiguous()


def _interleave(halves: Tensor) -> Tensor:
    """[halves, rows, ...] as whole strips, each with an equal share of every half."""
    share = STRIP // len(halves)
    padded = _pad(halves.transpose(1, -1), share).transpose(1, -1)
    return padded.unflatten(1, (-1, share)).transpose(0, 1).flatten(0, 2)


def _pad(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return functional.pad(tensor, (0, missing)) if missing else tensor
