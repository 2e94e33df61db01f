"""Lays a linear op's weights out in strips for the matmul kernel, rounding them if the precision is an integer one.

One scale for each row of inputs and each column of outputs keeps the inner loop at its peak, but outliers would
ruin it. So the kernel first subtracts each input channel's mean, balances it against its weights, and rotates
blocks of channels by a Hadamard matrix, which leaves numbers that look normal. All three are undone here.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fourfold.backends.calibration import Channels
from fourfold.backends.cpu.kernels.dots import INT4_LEVELS, Dot, Int4, Int8
from fourfold.backends.cpu.kernels.inputs import BLOCK
from fourfold.backends.cpu.kernels.matmul import BANK_COLUMNS, BANKS, STRIP

_CHUNK_VALUES = 1 << 20  # weights packed at a time: they stay in cache, and a large matrix is never copied whole


def balance(weight: Tensor, channels: Channels | None) -> Tensor:
    """[2, padded inputs]: the factor and the term that the kernel applies to each input channel."""
    if channels is None:
        channels = Channels(torch.zeros(weight.shape[1]), torch.ones(weight.shape[1]))
    squares = sum(part.float().square().sum(0) for part in weight.split(_chunk_rows(weight)))
    # The floors keep a channel that the sample text left silent from being turned up without bound.
    variance = (channels.square - channels.mean.square()).clamp(min=0)
    inputs, weights = (each + 0.05 * each.median() + 1e-3 * each.mean() + 1e-30 for each in (variance, squares))
    factor = (weights / weights.mean() * inputs.mean() / inputs) ** 0.25
    return _pad(torch.stack([factor, -channels.mean * factor]).nan_to_num(0.0, 0.0, 0.0), BLOCK)


def strips(
    dot: Dot, weight: Tensor, bias: Tensor | None, scale: float, gated: bool, balanced: Tensor | None
) -> list[NDArray[np.uint8]]:
    """The packed matrix, in pieces."""
    halves = 2 if gated else 1
    width, chunk = len(weight) // halves, _chunk_rows(weight)
    biases = torch.zeros(len(weight)) if bias is None else bias.float()
    chunks, run_starts = [], []
    for start in range(0, width, chunk):
        rows, chunk_biases = (
            _interleave(t.unflatten(0, (halves, -1))[:, start : start + chunk]) for t in (weight, biases)
        )
        rows, scales, starts = _pad(rows.float(), BLOCK), torch.full([len(rows)], scale), torch.zeros(len(rows)).int()
        if isinstance(dot, Int8):
            assert balanced is not None
            rows = rows / balanced[0].where(balanced[0] > 0, 1.0)
            chunk_biases = chunk_biases - scale * rows @ balanced[1]
            rows, units = (round_to_int4 if isinstance(dot, Int4) else round_to_int8)(dot, rotate(rows, dot.lanes))
            scales, starts = scales * units / BLOCK, -dot.input_zero * rows.sum(1, dtype=torch.int32)
            if dot.narrow:
                run_starts.append(_run_starts(dot, rows))
        chunks.append(_lay_out(dot, rows, scales, chunk_biases, starts))
    return [*(banks[bank] for bank in range(BANKS) for banks in chunks), *run_starts]


def rotate(rows: Tensor, lanes: int) -> Tensor:
    """As the kernel does to its inputs. Done to both sides, it multiplies their product by BLOCK."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < BLOCK:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    blocks = rows.unflatten(1, (-1, BLOCK)) @ hadamard
    return blocks.unflatten(2, (-1, lanes)).transpose(1, 2).flatten(1)


def round_to_int8(dot: Int8, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows as int8 within the limits that `dot` sets, and what one unit of each row is worth."""
    units = rows.abs().amax(1) / 127
    if dot.narrow:  # each limit is less what rounding can add
        runs = rows.view(len(rows), -1, dot.RUN, 2, 2)
        longest = runs.square().sum(2).sum(3).amax((1, 2)).sqrt() / (dot.WEIGHT_LENGTH - 2.01)
        widest = (rows[:, 0::2] + rows[:, 1::2]).abs().amax(1) / (dot.PAIR_LIMIT - 0.01)
        units = torch.maximum(units, torch.maximum(longest, widest))
    units = units.clamp(min=1e-30)
    return (rows / units[:, None]).round().to(torch.int8), units


def round_to_int4(dot: Int8, rows: Tensor) -> tuple[Tensor, Tensor]:
    levels = torch.tensor(INT4_LEVELS, dtype=torch.float32)
    units = (rows.square().mean(1).sqrt() / _INT4_DEVIATION).clamp(min=1e-30)
    rounded = levels[torch.bucketize(rows / units[:, None], (levels[1:] + levels[:-1]) / 2)]
    return rounded.to(torch.int8), (rounded * rows).sum(1) / rounded.square().sum(1)


_INT4_DEVIATION = 23.0  # of the normal variable that INT4_LEVELS suit


def _lay_out(dot: Dot, rows: Tensor, scales: Tensor, biases: Tensor, starts: Tensor) -> NDArray[np.uint8]:
    if isinstance(dot, Int4):
        codes = torch.bucketize(rows, torch.tensor(INT4_LEVELS, dtype=torch.int8)).to(torch.uint8)
        first, second = codes.unflatten(1, (-1, 2, 4)).unbind(2)
        rows = (first | second << 4).flatten(1)
    elif dot.depth == 2:
        rows = rows.bfloat16()
    words = rows.contiguous().view(torch.int32)
    lines = torch.cat([words, *(each.view(torch.int32)[:, None] for each in (scales, biases, starts))], dim=1)
    return lines.unflatten(0, (-1, BANKS, BANK_COLUMNS)).permute(1, 0, 3, 2).contiguous().numpy().view(np.uint8)


def _run_starts(dot: Int8, rows: Tensor) -> NDArray[np.uint8]:
    sums = rows.view(-1, STRIP, rows.shape[1] // (4 * dot.RUN), dot.RUN, 2, 2).sum((3, 5), dtype=torch.int32)
    return (-dot.input_zero * sums).to(torch.int16).transpose(1, 2).contiguous().numpy().view(np.uint8)


def _interleave(halves: Tensor) -> Tensor:
    """[halves, rows, ...] as whole strips, each with an equal share of every half."""
    share = STRIP // len(halves)
    padded = _pad(halves.transpose(1, -1), share).transpose(1, -1)
    return padded.unflatten(1, (-1, share)).transpose(0, 1).flatten(0, 2)


def _pad(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return functional.pad(tensor, (0, missing)) if missing else tensor


def _chunk_rows(weight: Tensor) -> int:
    return max(1, _CHUNK_VALUES // weight.shape[1] // STRIP) * STRIP
