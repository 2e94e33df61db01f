"""Products in float32. A weight is decoded exactly, and each lane of a sum takes its inputs in rising order.

A few tokens multiply weights as they are decoded. Many share a decoded chunk. Scales are powers of two, so it makes
no difference to a product which of its factors they are applied to, and the two ways agree bit for bit.
"""

from itertools import product

from llvmlite import ir

from fourfold.backends.cpu.kernels.dots import Dot
from fourfold.backends.cpu.kernels.functions import widen_bfloat16
from fourfold.backends.cpu.kernels.step import Matrix, Table, Thread, kernel
from fourfold.backends.cpu.kernels.stored.formats import BLOCK, E2M1, ROUNDINGS, decode, from_e4m3, from_e8m0, padded
from fourfold.backends.cpu.kernels.stored.strips import AHEAD, BITS, Format, Strip
from fourfold.backends.cpu.language.control import cases, either, loop, vectors
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Index,
    Value,
    Variable,
    call,
    ceil_div,
    constant,
    current,
    fma,
    minimum,
    pinned,
    round_up,
    select,
    zeros,
)
from fourfold.backends.cpu.target import Target

TOKENS = 48  # the most in one task
_CHUNK_ROWS, _CHUNK_BLOCKS = 16, 8  # decoded, they take half of L1
_TILE_ROWS = 4
_FEW_TOKENS, _AT_ONCE, _SUMS = 12, 3, 9  # as many sums as leave registers for decoding
_STREAMS = 4  # rows that a few tokens read at once, far apart: several streams draw more bandwidth than one
_SHIFTED_ORDER = [4 * lane + byte for byte in (1, 3, 0, 2) for lane in range(8)]
_HALF_WAY = 2.0**60  # shifted weights are too small by its square, which no one factor could make up safely


def shifts(stored: str, target: Target) -> bool:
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


def _shifted(codes: Value) -> list[Value]:
    """Each byte of a lane moves to the top, and then down four bits. Multiplying does half of the shifts, as it has
    pipes of its own."""
    second = call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), codes.view(I16), constant(I16, [4096, 0] * 8))
    even = call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), constant(I8, [16, 0] * 16), codes).view(I32)
    moved = second, codes.view(I32).shift_signed(4), even << 16, even
    return [(each & ~0x780FFFFF).view(F32) for each in moved]


def _decoded(stored: Format, at: Pointer, scale: Pointer) -> list[Value]:
    """A block's vectors. Those of FP8 are still to be multiplied by `_tile_scale`."""
    lanes = current.target.lanes
    if shifts(stored, current.target):
        return _shifted(at.load(BLOCK))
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


def scratch_bytes(width: int) -> int:
    return 4 * _AT_ONCE * round_up(width, BLOCK)


def multiply(strip: Strip, scratch: Pointer) -> None:
    for few in either((strip.tokens <= _FEW_TOKENS) & (strip.width % (2 * BLOCK)).equals(0)):
        if few:
            passes = ceil_div(strip.tokens, _AT_ONCE)
            for number in loop(passes):
                first, stop = (strip.tokens * each // passes for each in (number, number + 1))
                for count in cases(stop - first, range(1, _AT_ONCE + 1)):
                    _few_tokens(strip, [first + later for later in range(count)], scratch.view(F32))
        else:
            for first in loop(strip.first, strip.stop, _CHUNK_ROWS):
                _many_tokens(strip, first, minimum(_CHUNK_ROWS, strip.stop - first))


def _few_tokens(strip: Strip, tokens: list[Value], scratch: Pointer) -> None:
    lanes, block_bytes = current.target.lanes, BLOCK * BITS[strip.format] // 8
    inputs = [strip.input(token) for token in tokens]
    if strip.format == "fp8":
        scaled = [scratch + index * strip.width for index in range(len(tokens))]
        for block in loop(strip.blocks):
            scale = _tile_scale(strip, block)
            for x, out in zip(inputs, scaled, strict=True):
                (out + block * BLOCK).store((x + block * BLOCK).load(BLOCK) * scale)
        inputs = scaled
    count = min(_STREAMS, _SUMS // len(tokens))
    run = ceil_div(strip.stop - strip.first, count)
    for turn in loop(run):
        rows = [minimum(strip.first + turn + run * stream, strip.stop - 1) for stream in range(count)]
        streams = [(strip.row(row).held(), [Variable(zeros(F32, lanes)) for _ in tokens]) for row in rows]
        # From the end of a stream to where it goes on, in the next strip.
        leap = select(turn.equals(run - 1), (strip.stop - strip.first - run) * strip.row_bytes, 0)
        for first in loop(0, strip.blocks, 2):
            ahead = first * block_bytes + AHEAD
            for (values, _), line in product(streams, range(0, 2 * block_bytes, 64)):
                (values + (ahead + select(ahead < strip.row_bytes, 0, leap)) + line).prefetch()
            for block in (first, first + 1):
                # One token's inputs fit in registers.
                held = (inputs[0] + block * BLOCK).load(BLOCK).split(lanes) if len(tokens) == 1 else None
                for row, (values, totals) in zip(rows, streams, strict=True):
                    decoded = _decoded(strip.format, values + block * block_bytes, strip.row_scales(row) + block)
                    for index, weights in enumerate(decoded):
                        for x, total in zip(inputs, totals, strict=True):
                            vector = held[index] if held else (x + block * BLOCK + index * lanes).load(lanes)
                            total.set(pinned(fma(vector, weights, total)))
        for row, (_, totals) in zip(rows, streams, strict=True):
            for token, total in zip(tokens, totals, strict=True):
                strip.result(token)[row] = total.sum() * _lift(strip)


class _LaneByLane(Dot):
    def inputs(self, at: Pointer) -> Value:
        return at.view(F32).load(self.lanes)


def _many_tokens(strip: Strip, first: Value, rows: Value) -> None:
    dot, chunk = _LaneByLane(current.target), _CHUNK_BLOCKS * BLOCK
    lanes, height = dot.lanes, 3 * current.target.vectors // 2
    weights, sums = local(F32, _CHUNK_ROWS * chunk), local(F32, TOKENS * _CHUNK_ROWS * lanes)
    for index in loop(strip.tokens * _CHUNK_ROWS):
        (sums + index * lanes).store(zeros(F32, lanes))
    for index in loop(rows * chunk, round_up(rows, _TILE_ROWS) * chunk, lanes):
        (weights + index).store(zeros(F32, lanes))
    coming = Variable(strip.row(first + rows).address)
    for start in loop(0, strip.blocks, _CHUNK_BLOCKS):
        blocks = minimum(_CHUNK_BLOCKS, strip.blocks - start)
        for block in loop(start, start + blocks):
            _decode_block(strip, first, rows, block, weights + (block - start) * BLOCK, coming)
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


def _decode_block(strip: Strip, first: Value, rows: Value, block: Value, out: Pointer, coming: Variable) -> None:
    """One block of each of a chunk's rows. Meanwhile as many bytes of the rows that follow are fetched."""
    size = BLOCK * BITS[strip.format] // 8
    left, scale = strip.row_bytes - block * size, _tile_scale(strip, block) if strip.format == "fp8" else None
    for partial in either(left < size):
        for index in loop(rows):
            for line in range(0, size, 64):
                (Pointer(coming, I8) + line).prefetch(level=2)
            coming += size
            at, scales = strip.row(first + index) + block * size, strip.row_scales(first + index) + block
            for number, vector in enumerate(_decoded(strip.format, padded(at, left, size) if partial else at, scales)):
                place = out + index * (_CHUNK_BLOCKS * BLOCK) + number * vector.lanes
                place.store(vector if scale is None else vector * scale)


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
