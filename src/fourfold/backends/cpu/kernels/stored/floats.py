"""Products in float32. A weight is decoded exactly, and each lane of a sum takes its inputs in rising order.

One token multiplies weights as they are decoded. Several share a decoded chunk. Scales are powers of two, so it makes
no difference to a product which of its factors they are applied to, and the two ways agree bit for bit.
"""

from llvmlite import ir

from fourfold.backends.cpu.kernels.dots import Dot
from fourfold.backends.cpu.kernels.functions import widen_bfloat16
from fourfold.backends.cpu.kernels.step import Matrix, Table, Thread, kernel
from fourfold.backends.cpu.kernels.stored.formats import BLOCK, E2M1, ROUNDINGS, decode, from_e4m3, from_e8m0, padded
from fourfold.backends.cpu.kernels.stored.strips import AHEAD, BITS, Format, Strip
from fourfold.backends.cpu.language import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Index,
    Pointer,
    Value,
    Variable,
    call,
    cases,
    constant,
    current,
    either,
    fma,
    local,
    loop,
    minimum,
    pinned,
    round_up,
    vectors,
    zeros,
)
from fourfold.backends.cpu.target import Target

TOKENS = 48  # the most in one task
_CHUNK_ROWS, _CHUNK_BLOCKS = 16, 8  # decoded, they take half of L1
_TILE_ROWS = 4
_SHIFTED_ORDER = [4 * lane + byte for byte in (1, 3, 0, 2) for lane in range(8)]
_HALF_WAY = 2.0**60  # shifted weights are too small by its square, which no one factor could make up safely


def shifts(stored: Format, target: Target) -> bool:
    """Whether FP8 is decoded by moving its bits into a float32, which on Zen 3 is 1.7 times as fast as through float16.

    The newer targets include processors that stall on the subnormal numbers that this now and then makes.
    """
    return stored == "fp8" and target.int8 == "vpmaddubsw"


@kernel
def prepare(
    thread: Thread, rows: Table, parts: Value, width: Value, x: Matrix, out: Matrix, *, rounded: bool, shifted: bool
) -> None:
    """Each of a row's parts in whole blocks, in the order in which weights are decoded."""
    for index in thread.share_rows(rows.count * parts, 4 * width):
        row, part = index // parts, index % parts
        for column, mask in vectors(width, BLOCK):
            block = (x[row] + part * width + column).load(BLOCK, mask)
            block = ROUNDINGS["q8"].round(block) if rounded else block
            (out[row] + part * round_up(width, BLOCK) + column).store(
                block.shuffle(_SHIFTED_ORDER) if shifted else block
            )


def _decoded(stored: Format, at: Pointer, scale: Pointer) -> list[Value]:
    """A block's vectors. Those of FP8 are still to be multiplied by `_tile_scale`."""
    lanes = current.target.lanes
    if shifts(stored, current.target):
        codes = at.load(BLOCK)
        even = call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), constant(I8, [16, 0] * 16), codes)
        pairs = (pinned(each & ~0x780F).view(I32) for each in (codes.view(I16).shift_signed(4), even))
        return [half.view(F32) for pair in pairs for half in (pair << 16, pair & -65536)]
    if stored == "fp4":
        halves = (decode(E2M1, at + start, from_e8m0(scale.load(1))) for start in (0, 8))
        return [vector for half in halves for vector in half.split(lanes)]
    return [widened(stored, at, start) for start in range(0, BLOCK, lanes)]


def widened(stored: str, at: Pointer, column: Index, mask: Value | None = None) -> Value:
    """A vector of a row's numbers, from `column` on."""
    element = {"fp8": I8, "bfloat16": I16, "float16": F16, "float32": F32}[stored]
    widen = {"fp8": from_e4m3, "bfloat16": widen_bfloat16}.get(stored, lambda vector: vector.to(F32))
    return widen((at.view(element) + column).load(current.target.lanes, mask))


def read_row(stored: str, table: Pointer, row: Value, width: Value, out: Pointer) -> None:
    """From a table of floats."""
    for column, mask in vectors(width, current.target.lanes):
        (out + column).store(widened(stored, table, row * width + column, mask), mask)


def _tile_scale(strip: Strip, block: Value) -> Value:
    return from_e8m0((strip.row_scales(strip.first) + block).load(1)) * _lift(strip)


def _lift(strip: Strip) -> float:
    return _HALF_WAY if shifts(strip.format, current.target) else 1.0


def multiply(strip: Strip, scratch: Pointer) -> None:
    """`scratch` has room for one input."""
    for alone in either(strip.tokens.equals(1) & (strip.width % BLOCK).equals(0)):
        if alone:
            _one_token(strip, scratch.view(F32))
        else:
            for first in loop(strip.first, strip.stop, _CHUNK_ROWS):
                _tokens(strip, first, minimum(_CHUNK_ROWS, strip.stop - first))


def _one_token(strip: Strip, scratch: Pointer) -> None:
    lanes, x, block_bytes = current.target.lanes, strip.input(0), BLOCK * BITS[strip.format] // 8
    if strip.format == "fp8":
        for block in loop(strip.blocks):
            (scratch + block * BLOCK).store((x + block * BLOCK).load(BLOCK) * _tile_scale(strip, block))
        x = scratch
    for rows in strip.streams():
        streams = [(strip.row(row).held(), strip.row_scales(row), Variable(zeros(F32, lanes))) for row in rows]
        for block in loop(strip.blocks):
            inputs = (x + block * BLOCK).load(BLOCK).split(lanes)
            for values, scales, total in streams:
                at = values + block * block_bytes
                for line in range(0, block_bytes, 64):
                    (at + (AHEAD + line)).prefetch()
                for weights, vector in zip(_decoded(strip.format, at, scales + block), inputs, strict=True):
                    total.set(fma(vector, weights, total))
                total.set(pinned(total))
        for row, (_, _, total) in zip(rows, streams, strict=True):
            strip.result(0)[row] = total.sum() * _lift(strip)


class _LaneByLane(Dot):
    def inputs(self, at: Pointer) -> Value:
        return at.view(F32).load(self.lanes)


def _tokens(strip: Strip, first: Value, rows: Value) -> None:
    dot, block_bytes, chunk = _LaneByLane(current.target), BLOCK * BITS[strip.format] // 8, _CHUNK_BLOCKS * BLOCK
    lanes, height = dot.lanes, 3 * current.target.vectors // 2
    weights, sums = local(F32, _CHUNK_ROWS * chunk), local(F32, TOKENS * _CHUNK_ROWS * lanes)
    for index in loop(strip.tokens * _CHUNK_ROWS):
        (sums + index * lanes).store(zeros(F32, lanes))
    coming = Variable(strip.row(first + rows).address)
    for start in loop(0, strip.blocks, _CHUNK_BLOCKS):
        blocks = minimum(_CHUNK_BLOCKS, strip.blocks - start)
        for index in loop(round_up(rows, _TILE_ROWS)):
            row = first + minimum(index, rows - 1)
            for block in loop(start, start + blocks):
                for line in range(0, block_bytes, 64):
                    (Pointer(coming, I8) + line).prefetch(level=2)
                coming += block_bytes
                at = padded(strip.row(row) + block * block_bytes, strip.row_bytes - block * block_bytes, block_bytes)
                for number, vector in enumerate(_decoded(strip.format, at, strip.row_scales(row) + block)):
                    scaled = vector * _tile_scale(strip, block) if strip.format == "fp8" else vector
                    (weights + index * chunk + (block - start) * BLOCK + number * lanes).store(scaled)
        for token in loop(0, strip.tokens, height):
            for count in cases(minimum(height, strip.tokens - token), range(1, height + 1)):
                inputs = [(strip.input(token + later) + start * BLOCK).held() for later in range(count)]
                for index in loop(0, rows, _TILE_ROWS):
                    corner = sums + (token * _CHUNK_ROWS + index) * lanes
                    _tile(dot, inputs, weights + index * chunk, blocks * BLOCK, corner)
    for token in loop(strip.tokens):
        for index in loop(rows):
            total = (sums + (token * _CHUNK_ROWS + index) * lanes).load(lanes)
            strip.result(token)[first + index] = total.sum() * _lift(strip)


def _tile(dot: Dot, inputs: list[Pointer], weights: Pointer, width: Value, sums: Pointer) -> None:
    places = [[sums + (t * _CHUNK_ROWS + r) * dot.lanes for r in range(_TILE_ROWS)] for t in range(len(inputs))]
    totals = [[Variable(place.load(dot.lanes)) for place in row] for row in places]
    for start in loop(0, width, 2 * dot.lanes):
        for column in (start, start + dot.lanes):
            columns = [weights + column + row * _CHUNK_BLOCKS * BLOCK for row in range(_TILE_ROWS)]
            dot.step(totals, [(x + column).view(I8) for x in inputs], columns)
    for row, row_totals in zip(places, totals, strict=True):
        for place, total in zip(row, row_totals, strict=True):
            place.store(total)
