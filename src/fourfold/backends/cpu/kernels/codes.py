"""The codes of packed caches, and the products that read them without writing them out.

Every code stands for a whole number that fits 16 bits. A word's codes lie so that shifts of its two halves give them
in pairs: see `Code.place`.
"""

from collections.abc import Iterator, Sequence

from llvmlite import ir

from fourfold.backends.cpu.kernels.dots import Dot, Int16, dot_for
from fourfold.backends.cpu.kernels.functions import ROUNDER
from fourfold.backends.cpu.kernels.stored.formats import E2M1, E4M3, doubled_e2m1, from_e4m3, lookup_bytes, nibbles
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I16,
    I32,
    Index,
    Value,
    Variable,
    call,
    intrinsic,
    maximum,
    minimum,
    pinned,
    select,
)
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.backends.cpu.target import Target
from fourfold.spec.packing import LEAST_E4M3


class Code:
    """int8, and the shape of every code."""

    bits = 8
    gain = 256  # what `pairs` gives for a number of 1
    largest = 127

    def place(self, index: Index) -> Index:
        """The first bit of a word's code with that number."""
        return 16 * (index % 2) + 8 * (index // 2 % 2) + 4 * (index // 4)

    def round(self, x: Value) -> Value:
        return (minimum(maximum(x, -127.0), 127.0) + ROUNDER) - ROUNDER

    def encode(self, x: Value) -> Value:
        """The nearest number's code, at the low end of 32 bits."""
        return self.round(x).to(I32) & 255

    def decode(self, codes: Value) -> Value:
        """Sixteen codes, a byte each, as float32."""
        return codes.to(F32)

    def pairs(self, octets: Value) -> Iterator[Value]:
        """A register of words as int16: the first two numbers of each word, then the next two, and so on."""
        yield octets.view(I16) << 8
        yield octets.view(I16) & -256


class _Fp4(Code):
    bits, gain, largest = 4, 512, 6

    def round(self, x: Value) -> Value:
        return E2M1.round(x)

    def encode(self, x: Value) -> Value:
        return E2M1.encode(x)

    def decode(self, codes: Value) -> Value:
        return doubled_e2m1(codes).to(F32) * 0.5

    def pairs(self, octets: Value) -> Iterator[Value]:
        for half in nibbles(octets):
            yield from super().pairs(doubled_e2m1(half))


class _Fp8(Code):
    """A code's low half is a mantissa and the exponent's last bit; its high half a signed power of four."""

    gain, largest = 4, 448
    _LOW = tuple((8 + index % 8) << index // 8 for index in range(16))
    _HIGH = tuple(sign * size for sign in (1, -1) for size in (0, 0, 0, 0, 1, 4, 16, 64))

    def _flushed(self, x: Value) -> Value:
        return select(abs(x) < LEAST_E4M3 / 2, 0.0, intrinsic("copysign", maximum(abs(x), LEAST_E4M3), x))

    def round(self, x: Value) -> Value:
        return E4M3.round(self._flushed(x))

    def encode(self, x: Value) -> Value:
        return E4M3.encode(self._flushed(x))

    def decode(self, codes: Value) -> Value:
        return from_e4m3(codes)

    def pairs(self, octets: Value) -> Iterator[Value]:
        low, high = map(lookup_bytes, (self._LOW, self._HIGH), nibbles(octets))
        if octets.lanes > 16:  # x86
            name = "avx2.pmadd.ub.sw" if octets.lanes == 32 else "avx512.pmaddubs.w.512"
            for mask in (255, -256):
                yield call(
                    f"llvm.x86.{name}", ir.VectorType(I16, octets.lanes // 2), (low.view(I16) & mask).view(I8), high
                )
        else:
            yield (low.view(I16) & 255) * (high.view(I16) << 8).shift_signed(8)
            yield (low.view(I16) >> 8) * high.view(I16).shift_signed(8)


CODES = {"int8": Code(), "fp8": _Fp8(), "fp4": _Fp4()}


class Packed(Dot):
    """Decodes its weights in registers. Its inputs, its sums and their order are those of `plain`."""

    def __init__(self, code: Code, plain: Dot) -> None:
        super().__init__(plain.target)
        self.code, self.plain, self.sum_type, self.integer = code, plain, plain.sum_type, plain.integer
        self.depth = 32 // code.bits
        self.parts = self.depth // plain.depth

    def write_inputs(self, row: Pointer, offset: Index, x: Value) -> None:
        self.plain.write_inputs(row, offset, x)

    def expanded(self, at: Pointer) -> Iterator[Value]:
        """A vector of words as the weights of `parts` plain steps."""
        for pairs in self.code.pairs(at.load(4 * self.lanes)):
            words = pairs.view(I32)
            yield from [words] if self.integer else (half.shift_signed(16).to(F32) for half in (words << 16, words))

    def step(self, sums: Sequence[Sequence[Variable]], rows: Sequence[Pointer], columns: Sequence[Pointer]) -> None:
        together = 1 if len(rows) > 4 and self.target.vectors == 2 else 2  # columns: as many as the registers allow
        for first in range(0, len(columns), together):
            for part, weights in enumerate(zip(*map(self.expanded, columns[first : first + together]), strict=True)):
                for row, totals in zip(rows, sums, strict=True):
                    inputs = self.plain.inputs(row + 4 * part)
                    for total, each in zip(totals[first:], weights, strict=False):
                        total.set(pinned(self.plain.accumulate(total, inputs, each)))


def plain_dot(target: Target) -> Dot:
    """What multiplies decoded numbers fastest."""
    return Int16(target) if target.int8 in ("vpdpbusd", "vpmaddubsw") else Dot(target)


def cache_dot(layout: HeadLayout, target: Target) -> Dot:
    return Packed(CODES[layout.kv], plain_dot(target)) if layout.packing else dot_for(layout.kv, target)
