"""Numbers of eight and four bits, and the formats that store a vector as blocks of them with a scale for each.

E4M3 has a sign, four bits of exponent and three of mantissa. E2M1 has a sign and eight magnitudes. E8M0 is a power of
two. Rounding is to the nearest, with ties to the even code, and saturates.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E2M1_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1)  # by byte: the low half's value, then the high half's
# The midpoints between magnitudes. One that lies above an odd code is lowered a hair, so that a tie goes up.
_E2M1_BOUNDS = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
_E2M1_BOUNDS[1::2] = _E2M1_BOUNDS[1::2].nextafter(torch.zeros(()))
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
_E8M0 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu).float()


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.to(codes.device).index_select(0, codes.flatten().int()).view(*codes.shape, *table.shape[1:])


def to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes: Tensor) -> Tensor:
    return _looked_up(_E4M3, codes)


def to_e2m1(x: Tensor) -> Tensor:
    """Two values to a byte, the first in its low half."""
    codes = (torch.bucketize(x.abs().contiguous(), _E2M1_BOUNDS.to(x.device)) + 8 * x.signbit()).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def from_e2m1(codes: Tensor) -> Tensor:
    return _looked_up(_E2M1_PAIRS, codes).flatten(-2)


def to_e8m0(x: Tensor) -> Tensor:
    """The least power of two that is not below x, from the float's own bits: a logarithm can be off by one."""
    return ((x.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)


def from_e8m0(codes: Tensor) -> Tensor:
    return _looked_up(_E8M0, codes)


@dataclass(frozen=True)
class Code:
    bits: int
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


E4M3, E2M1, E8M0 = Code(8, to_e4m3, from_e4m3), Code(4, to_e2m1, from_e2m1), Code(8, to_e8m0, from_e8m0)


@dataclass(frozen=True)
class Blocks:
    """A vector in blocks, each scaled so that its largest magnitude fits. A row's bytes are its codes, then scales."""

    size: int
    values: Code
    scales: Code
    scale_for: Callable[[Tensor], Tensor]  # from a block's largest magnitude

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and the scales of float32 vectors, which lie along the last axis."""
        blocks = x.unflatten(-1, (-1, self.size))
        scales = self.scales.encode(self.scale_for(blocks.abs().amax(-1)))
        return self.values.encode((blocks / self.scales.decode(scales)[..., None]).flatten(-2)), scales

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        blocks = self.values.decode(codes).unflatten(-1, (-1, self.size))
        return blocks.mul_(self.scales.decode(scales)[..., None]).flatten(-2)

    def encode(self, x: Tensor) -> Tensor:
        return torch.cat(self.split(x), dim=-1)

    def decode(self, rows: Tensor) -> Tensor:
        scales = rows.shape[-1] // (self.size * self.values.bits // 8 + 1)
        return self.join(rows[..., :-scales], rows[..., -scales:])

    def round(self, x: Tensor) -> Tensor:
        """What x comes back as. Its gradient passes straight through."""
        rounded = self.join(*self.split(x.detach().float()))
        return rounded + (x - x.detach()) if x.requires_grad else rounded


# DeepSeek-V4.1's. The first two multiply by a reciprocal and the last divides, which decides some ties.
Q8 = Blocks(32, E4M3, E8M0, lambda largest: largest.clamp(min=1e-4) * (1 / 448))
Q4_INDEX = Blocks(32, E2M1, E8M0, lambda largest: largest.clamp(min=6 * 2.0**-126) * (1 / 6))
Q4_KV = Blocks(16, E2M1, E4M3, lambda largest: largest.clamp(min=6 * 2.0**-9) / largest.new_tensor(6))

FORMATS = {"q8": Q8, "q4idx": Q4_INDEX, "q4kv": Q4_KV}
