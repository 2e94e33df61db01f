"""Number formats for matrix products, and the register tile that they all share.

A weight vector holds four bytes for each of its output columns: one float32, two bfloat16, four int8 or eight int4,
for consecutive inputs. One step of a tile multiplies such vectors by those inputs of each row, spread over all lanes.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any

from llvmlite import ir

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.kernels.arithmetic import sum_of_products
from fourfold.backends.cpu.kernels.functions import ROUNDER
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
    constant,
    current,
    fma,
    intrinsic,
    maximum,
    minimum,
    pinned,
    zeros,
)
from fourfold.backends.cpu.target import Target
from fourfold.spec import Precision

TILE_ROWS = 6

# The sixteen values of an int4 weight: the least-squares levels for a normal variable, which rotated weights are.
INT4_LEVELS = (-63, -48, -37, -29, -22, -15, -9, -3, 3, 9, 15, 22, 29, 37, 48, 63)


class Dot:
    """float32, and the shape of every format."""

    depth = 1  # inputs in a step
    parts = 1  # instructions that a step takes for each sum
    sum_type: ir.Type = F32
    integer = False
    narrow = False  # see Int8

    def __init__(self, target: Target) -> None:
        self.target, self.lanes = target, target.lanes

    def input_bytes(self, count: int) -> int:
        return count * 4 * self.parts // self.depth

    def write_inputs(self, row: Pointer, offset: Index, x: Value) -> None:
        (row.view(F32) + offset).store(x)

    def weights(self, at: Pointer, part: int) -> Value:
        return at.view(F32).load(self.lanes)

    def inputs(self, at: Pointer) -> Value:
        return at.view(self.sum_type).load(1).spread(self.lanes)

    def accumulate(self, total: Value, inputs: Value, weights: Value) -> Value:
        return fma(inputs, weights, total)

    def sums(self, rows: int, columns: int) -> list[list[Variable]]:
        return [[Variable(zeros(self.sum_type, self.lanes)) for _ in range(columns)] for _ in range(rows)]

    def step(
        self,
        sums: Sequence[Sequence[Variable]],
        rows: Sequence[Pointer],  # bytes: each row's inputs for this step
        columns: Sequence[Pointer],  # bytes: each vector of weights for this step
    ) -> None:
        for part in range(self.parts):
            # The shorter side of the tile is held in registers while the longer passes through one.
            inputs = cache(lambda row, part=part: self.inputs(rows[row] + 4 * part))
            weights = cache(lambda column, part=part: self.weights(columns[column], part))
            places = product(range(len(rows)), range(len(columns)))
            for row, column in sorted(places, key=lambda place: place[len(rows) < len(columns)]):
                total = sums[row][column]
                total.set(pinned(self.accumulate(total, inputs(row), weights(column))))


class WidenedBFloat16(Dot):
    """bfloat16 weights by float32 inputs, where no instruction multiplies bfloat16."""

    depth = parts = 2

    def weights(self, at: Pointer, part: int) -> Value:
        pairs = at.view(I32).load(self.lanes)
        return (pairs & -65536 if part else pairs << 16).view(F32)


class _BFloat16Type(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _BFloat16Type)

    def __hash__(self) -> int:
        return hash(_BFloat16Type)


class BFloat16(Dot):
    depth = 2

    def write_inputs(self, row: Pointer, offset: Index, x: Value) -> None:
        rounded = call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFloat16Type(), 16), x)
        (row.view(I16) + offset).store(rounded)

    def accumulate(self, total: Value, inputs: Value, weights: Value) -> Value:
        pairs = (Value(current.builder.bitcast(v.raw, ir.VectorType(_BFloat16Type(), 32))) for v in (inputs, weights))
        return call("llvm.x86.avx512bf16.dpbf16ps.512", ir.VectorType(F32, 16), total, *pairs)


class Int16(Dot):
    """Twice as fast as float32 on x86. Each vector is scaled by its length, so that a product of two fits 32 bits.

    Rounding then moves a product by about 1e-5 of the two lengths, which up to a width of some 20,000 is less than
    rounding the inputs to bfloat16 does.
    """

    depth = 2
    sum_type = I32
    integer = True
    LARGEST, WEIGHT_LENGTH = 32700, 64000  # both leave room for rounding

    @classmethod
    def unit(cls, vector: Pointer, width: Index) -> Value:
        """The unit in which a vector's length fits an int16."""
        return maximum(1e-30, intrinsic("sqrt", sum_of_products(width, vector, vector)) * (1 / cls.LARGEST))

    def write_inputs(self, row: Pointer, offset: Index, x: Value) -> None:
        whole = (x + ROUNDER).view(I32) - Value(F32(ROUNDER)).view(I32)
        (row.view(I16) + offset).store(minimum(maximum(whole, -(2**15)), 2**15 - 1).to(I16))

    def weights(self, at: Pointer, part: int) -> Value:
        return at.view(I32).load(self.lanes)

    def accumulate(self, total: Value, inputs: Value, weights: Value) -> Value:
        if self.target.int8 == "vpdpbusd":
            return call(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", total.raw.type, total, inputs, weights)
        return total + call("llvm.x86.avx2.pmadd.wd", total.raw.type, inputs.view(I16), weights.view(I16))


class Int8(Dot):
    """Sums of byte products are exact, so their order is free.

    AVX2 has no instruction for them. `vpmaddubsw` adds products in pairs and saturates at 16 bits, and widening its
    result costs as much again. So there the operands are quantised to keep three promises:

    - two weights that share a pair add up to at most `PAIR_LIMIT` in size, so that nothing saturates;
    - the 16 weights that meet in one 16-bit lane during `RUN` steps have a length of at most `WEIGHT_LENGTH`;
    - so do their inputs, with `INPUT_LENGTH`.

    By Cauchy-Schwarz the sum of such a run fits 16 bits, so it is widened once in eight steps and is still exact.
    Widening multiplies each lane by a small integer at no cost, so each such 16 inputs also get a scale of their own:
    a run of inputs is 32 bytes, then those two int16 multipliers.
    """

    depth = 4
    sum_type = I32
    integer = True
    RUN, RUN_BYTES, PAIR_LIMIT, WEIGHT_LENGTH, INPUT_LENGTH = 8, 36, 128, 168, 195

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.narrow = target.int8 == "vpmaddubsw"
        self.input_zero = 128 if target.machine == "x86_64" else 0  # x86 takes its inputs unsigned

    def input_bytes(self, count: int) -> int:
        return count // (4 * self.RUN) * self.RUN_BYTES if self.narrow else count

    def weights(self, at: Pointer, part: int) -> Value:
        return at.load(4 * self.lanes)

    def inputs(self, at: Pointer) -> Value:
        return super().inputs(at).view(I8)

    def accumulate(self, total: Value, inputs: Value, weights: Value) -> Value:
        kind = ir.VectorType(I32, self.lanes)
        match self.target.int8:
            case "vpdpbusd":
                return call(
                    f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", kind, total, inputs.view(I32), weights.view(I32)
                )
            case "sdot":
                return call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, inputs, weights)
        products = (inputs.to(I16, signed=not self.input_zero) * weights.to(I16)).to(I32)
        for first in range(4):
            total = total + products.shuffle(range(first, products.lanes, 4))
        return total

    def pair_products(self, inputs: Value, weights: Value) -> Value:
        return call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), inputs, weights)

    def narrow_step(
        self, sums: Sequence[Sequence[Variable]], rows: Sequence[Pointer], columns: Sequence[Pointer]
    ) -> None:
        """`step` for two columns of 16-bit sums. As assembly, since it fills every register and LLVM would spill."""
        builder, words, octets = current.builder, ir.VectorType(I16, 16), ir.VectorType(I8, 32)
        signature = ir.FunctionType(ir.LiteralStructType([words] * 3 + [octets]), [words] * 2 + [octets] * 3)
        text = "vpmaddubsw $7, $3, $2; vpmaddubsw $8, $3, $3; vpaddw $2, $0, $0; vpaddw $3, $1, $1"
        for part in range(self.parts):
            weights = [self.weights(column, part).raw for column in columns]
            for row, totals in zip(rows, sums, strict=True):
                operands = [*(total.raw for total in totals), self.inputs(row + 4 * part).raw, *weights]
                results = builder.asm(signature, text, "=x,=x,=&x,=x,0,1,3,x,x", operands, side_effect=True)
                for index, total in enumerate(totals):
                    total.set(Value(builder.extract_value(results, index)))

    def signed_step(self, sums: Sequence[Variable], row: Pointer, columns: Sequence[Pointer]) -> None:
        """`narrow_step` for one row, from zero: moving the inputs' signs to the weights undoes their offset."""
        for part in range(self.parts):
            signed = self.inputs(row + 4 * part) + -self.input_zero
            size = maximum(signed, -signed)
            for total, column in zip(sums, columns, strict=True):
                weights = call("llvm.x86.avx2.psign.b", signed.raw.type, self.weights(column, part), signed)
                total.set(pinned(total + self.pair_products(size, weights)))

    def end_run(self, sums: Sequence[Value], run: Pointer, totals: Sequence[Pointer]) -> None:
        """Add one row's 16-bit sums to its 32-bit totals, which are in memory."""
        multipliers = self.inputs(run + 4 * self.RUN).view(I16)
        for narrow, total in zip(sums, totals, strict=True):
            total.store(total.load(8) + call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), narrow, multipliers))


class Int4(Int8):
    """Each half of a byte picks one of INT4_LEVELS, and the product goes on as int8."""

    depth, parts = 8, 2

    def weights(self, at: Pointer, part: int) -> Value:
        both = at.load(4 * self.lanes)
        codes = ((both.view(I16) >> 4).view(I8) if part else both) & 15
        name = {4: "aarch64.neon.tbl1.v16i8", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[self.lanes]
        return call(f"llvm.{name}", codes.raw.type, constant(I8, INT4_LEVELS * (self.lanes // 4)), codes)


def dot_for(precision: Precision | KVFormat, target: Target) -> Dot:
    bfloat16 = BFloat16 if target.bfloat16 else WidenedBFloat16
    return {"float32": Dot, "bfloat16": bfloat16, "int8": Int8, "int4": Int4, "int16": Int16}[precision](target)
