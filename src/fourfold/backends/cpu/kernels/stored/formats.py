"""FP8 and FP4 numbers, and the roundings that give a block of them one scale. All of it is exact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fourfold.backends.cpu.language.control import loop, when
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Value,
    Variable,
    call,
    constant,
    current,
    intrinsic,
    maximum,
    minimum,
    zeros,
)

BLOCK = 32  # weights that share a scale
_EXPONENT = 0x7F800000
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Minifloat:
    bits: int
    mantissa: int  # bits
    least: int  # the exponent of the smallest normal number
    largest: float

    def _anchored(self, x: Value) -> tuple[Value, Value]:
        """A power of two so large that adding it to |x| rounds away all but our mantissa, and that sum."""
        size = minimum(self.largest, abs(x))
        anchor = maximum((size.view(I32) & _EXPONENT).view(F32), 2.0**self.least) * 2.0 ** (23 - self.mantissa)
        return anchor, size + anchor

    def round(self, x: Value) -> Value:
        """The nearest number, with ties to the even code."""
        anchor, total = self._anchored(x)
        return intrinsic("copysign", total - anchor, x)

    def encode(self, x: Value) -> Value:
        """The nearest number's code, at the low end of 32 bits."""
        anchor, total = (each.view(I32) for each in self._anchored(x))
        binade = (anchor >> 23) - (127 + self.least + 23 - self.mantissa)
        return (total - anchor + (binade << self.mantissa)) | x.view(I32) >> 31 << (self.bits - 1)


E4M3, E2M1 = Minifloat(8, 3, -6, 448.0), Minifloat(4, 1, 0, 6.0)


def from_e4m3(codes: Value) -> Value:
    """By way of float16, whose subnormal numbers line up with these."""
    return ((codes.to(I16) << 7) & ~0x4000).view(F16).to(F32) * 256.0


def from_e8m0(codes: Value) -> Value:
    return (codes.to(I32, signed=False) << 23).view(F32)


def lookup_bytes(table: Sequence[int], codes: Value) -> Value:
    """Each code's entry among sixteen, for up to a register of bytes."""
    x86 = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[codes.lanes]
    name = f"x86.{x86}" if current.target.machine == "x86_64" else "aarch64.neon.tbl1.v16i8"
    return call(f"llvm.{name}", codes.raw.type, constant(I8, [*table] * (codes.lanes // 16)), codes)


def doubled_e2m1(codes: Value, offset: int = 0) -> Value:
    """Twice each code's value, which is a whole number, plus `offset`."""
    return lookup_bytes([number + offset for number in _DOUBLED_E2M1], codes)


def nibbles(octets: Value) -> tuple[Value, Value]:
    """The low half of each byte, and the high."""
    return octets & 15, (octets.view(I16) >> 4).view(I8) & 15


def decode(element: Minifloat, at: Pointer, scale: Value) -> Value:
    """Sixteen consecutive numbers."""
    if element is E4M3:
        return from_e4m3(at.load(16)) * scale
    low, high = nibbles(at.load(8))
    return doubled_e2m1(low.shuffle((lane // 2 + lane % 2 * 8 for lane in range(16)), high)).to(F32) * (scale * 0.5)


def _power_above(x: Value) -> Value:
    return ((x.view(I32) + 0x7FFFFF) & _EXPONENT).view(F32)


@dataclass(frozen=True)
class Rounding:
    element: Minifloat
    block: int
    scale_for: Callable[[Value], Value]  # a block's largest magnitude
    powers: bool = True  # whether scales are E8M0, or else E4M3

    def scale(self, x: Value) -> Value:
        return self.scale_for(abs(x).reduce(maximum))

    def round(self, x: Value) -> Value:
        scale = self.scale(x)
        return self.element.round(x / scale) * scale

    def write(self, x: Pointer, width: Value | int, codes: Pointer, scales: Pointer) -> None:
        for index in loop(width // self.block):
            block = (x + index * self.block).load(self.block)
            scale = self.scale(block)
            bits = self.element.encode(block / scale)
            if self.element is E2M1:
                bits = bits.shuffle(range(0, self.block, 2)) | bits.shuffle(range(1, self.block, 2)) << 4
            (codes + index * bits.lanes).store(bits.to(I8))
            scales[index] = scale.view(I32) >> 23 if self.powers else E4M3.encode(scale)

    def read(self, codes: Pointer, scales: Pointer, width: Value | int, out: Pointer) -> None:
        for index in loop(width // self.block):
            scale = (from_e8m0 if self.powers else from_e4m3)((scales + index).load(1))
            for column in (index * self.block + later for later in range(0, self.block, 16)):
                (out + column).store(decode(self.element, codes + column * self.element.bits // 8, scale))


ROUNDINGS = {
    "q8": Rounding(E4M3, 32, lambda top: _power_above(maximum(top, 1e-4) * (1 / 448))),
    "q4idx": Rounding(E2M1, 32, lambda top: _power_above(maximum(top, 6 * 2.0**-126) * (1 / 6))),
    "q4kv": Rounding(E2M1, 16, lambda top: E4M3.round(maximum(top, 6 * 2.0**-9) / 6.0), powers=False),
}


def padded(at: Pointer, left: Value, size: int) -> Pointer:
    """`size` bytes, of which only `left` may exist: a mapped file may end there. The others read as zero."""
    address = Variable(at.address)
    with when(left < size):
        copy = local(I8, size)
        copy.store(zeros(I8, size))
        for index in loop(left):
            copy[index] = at[index]
        address.set(copy.address)
    return Pointer(address, I8)
