"""What one task of a product works on: a few rows of one matrix, and the tokens that pass through them."""

import mmap
from dataclasses import dataclass
from typing import Literal

from fourfold.backends.cpu.kernels.stored.formats import BLOCK
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import F32, I32, Index, Value, call, ceil_div

Format = Literal["fp4", "fp8", "bfloat16", "float16", "float32"]
BITS: dict[str, int] = {"fp4": 4, "fp8": 8, "bfloat16": 16, "float16": 16, "float32": 32}
AHEAD = 1024  # bytes by which a stream is prefetched


def will_need(start: Pointer, size: Value) -> None:
    """Have the system begin to read these bytes of a mapped file, unless they are in memory."""
    skipped = start.address % mmap.PAGESIZE
    call("madvise", I32, start + -skipped, size + skipped, Value(I32(mmap.MADV_WILLNEED)))


@dataclass
class Strip:
    """Rows `first` to `stop` of a matrix, which lie within one FP8 tile."""

    format: Format
    values: Pointer
    scales: Pointer
    width: Value
    first: Value
    stop: Value
    tokens: Value
    inputs: Pointer  # the address of each token's prepared input
    results: Pointer  # the address that each token's result for row 0 would have

    @property
    def blocks(self) -> Value:
        return ceil_div(self.width, BLOCK)

    @property
    def row_bytes(self) -> Value:
        return self.width * BITS[self.format] // 8

    def row(self, row: Value) -> Pointer:
        return self.values + row * self.row_bytes

    def row_scales(self, row: Value) -> Pointer:
        return self.scales + (row // BLOCK if self.format == "fp8" else row) * self.blocks

    def input(self, token: Index) -> Pointer:
        return Pointer(self.inputs[token], F32)

    def result(self, token: Index) -> Pointer:
        return Pointer(self.results[token], F32)
