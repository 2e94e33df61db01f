"""Weights as the kernels read them: floats, integers with a scale for every 32, or as a checkpoint stores them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.families.mapped import Format
from fourfold.families.packed import Packed

GROUP = 32

_CHUNK = 2**26  # weights quantised at a time, which bounds the memory that it takes
# How far past the most negative level a group's largest weight may fall. Clipping it a little, or leaving a level
# unused, often fits the other 31 better.
_STRETCHES = {8: (0.0,), 4: (0.0, -1.0, -0.67, -0.33, 0.33, 0.67, 1.0)}


@dataclass(frozen=True)
class Matrix:
    """Integers are packed in 32-bit words, by plane: field p of word w is the weight of input `p * words + w`.

    So a kernel that shifts one field out of a run of words has a run of inputs, with nothing to interleave.
    """

    values: Tensor  # [outputs, inputs] floats, or [outputs, words]
    inputs: int
    bits: int = 0  # 0: floats
    scales: Tensor | None = None  # [outputs, groups]; a group is `bits` neighbouring words


@dataclass(frozen=True)
class Stored:
    """One matrix, or one for each expert, with nothing rounded."""

    values: Tensor  # [matrices, outputs, inputs] floats, or [matrices, outputs, bytes]
    inputs: int
    format: Format | None = None  # None: floats
    scales: Tensor | None = None
    rounds_inputs: bool = False  # whether what it multiplies is first rounded to eight bits


def stack(weight: Packed, device: torch.device) -> Stored:
    """Copied from the files a matrix at a time, so that the host never holds them all."""
    mapped, matrices = weight.mapped, [weight.expert(number) for number in range(len(weight.mapped.names))]
    parts = [torch.empty(len(matrices), *part.shape, dtype=part.dtype, device=device) for part in matrices[0].stored]
    for number, matrix in enumerate(matrices):
        for whole, part in zip(parts, matrix.stored, strict=True):
            whole[number] = part
    if not mapped.quantised:
        return Stored(parts[0].view(getattr(torch, mapped.format)), weight.shape[-1])
    return Stored(parts[0], weight.shape[-1], mapped.format, parts[1], weight.rounds_inputs)


def bits_of(name: str, precision: str) -> int:
    """An error in a head's weight reaches the result undiluted, so those keep 8 bits."""
    return {"int8": 8, "int4": 4 if ".layers." in name else 8}.get(precision, 0)


def quantize(weight: Tensor, bits: int, device: torch.device) -> Matrix:
    outputs, inputs = weight.shape
    groups = -(-inputs // GROUP)
    values = torch.empty((outputs, groups * bits), dtype=torch.int32, device=device)
    scales = torch.empty((outputs, groups), dtype=torch.bfloat16, device=device)
    rows = max(1, _CHUNK // inputs)
    for part, words, scale in zip(weight.split(rows), values.split(rows), scales.split(rows), strict=True):
        padded = functional.pad(part.to(device).float(), (0, groups * GROUP - inputs))
        grouped = padded.unflatten(1, (32 // bits, groups, bits)).transpose(1, 2).flatten(2)
        scale[:] = _best_scales(grouped, bits)[..., 0]
        fields = _levels(grouped, scale[..., None], bits).int() + 2 ** (bits - 1)
        shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=device)[:, None]
        words[:] = (fields.unflatten(2, (-1, bits)) << shifts).sum(2, dtype=torch.int32).flatten(1)
    return Matrix(values, inputs, bits, scales)


def dequantize(matrix: Matrix) -> Tensor:
    """The weight that the kernels multiply by, in plain PyTorch."""
    assert matrix.scales is not None
    bits, scales = matrix.bits, matrix.scales.float().repeat_interleave(matrix.bits, 1)
    planes = [(matrix.values >> shift & 2**bits - 1) - 2 ** (bits - 1) for shift in range(0, 32, bits)]
    return torch.cat([plane * scales for plane in planes], 1)[:, : matrix.inputs]


def _levels(grouped: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (grouped / scales).nan_to_num(0.0).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_scales(grouped: Tensor, bits: int) -> Tensor:
    """Signed, so that a group's largest weight lands on the side that has one more level."""
    largest = grouped.gather(2, grouped.abs().argmax(2, keepdim=True))
    options = torch.cat([largest / -(2 ** (bits - 1) + stretch) for stretch in _STRETCHES[bits]], 2).bfloat16()
    errors = [(_levels(grouped, each, bits) * each - grouped).square().sum(2) for each in options.split(1, 2)]
    return options.gather(2, torch.stack(errors, 2).argmin(2, keepdim=True))
