"""The second half of a linear op: prepared rows times packed weights, with the bias, sum and activation fused.

A task is a strip of 64 output columns. Each quarter of a strip lies in a different bank of the matrix, as one cache
line for each step, then a line each of scales, biases and starting values for integer sums. Reading four long
streams at once draws up to 1.7 times the memory bandwidth of reading one. A gated strip is 32 columns of the gate,
then the same 32 of what it multiplies.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fourfold.backends.cpu.kernels.dots import TILE_ROWS, Dot, Int8, dot_for
from fourfold.backends.cpu.kernels.functions import ACTIVATIONS
from fourfold.backends.cpu.kernels.inputs import HEADER
from fourfold.backends.cpu.kernels.step import Bytes, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    cases,
    ceil_div,
    constant,
    current,
    either,
    fma,
    local,
    loop,
    maximum,
    minimum,
    when,
    zeros,
)
from fourfold.spec import Activation, Precision

BANKS, BANK_COLUMNS = 4, 16
STRIP = BANKS * BANK_COLUMNS
_LINE = 4 * BANK_COLUMNS
_SCALES, _BIASES, _STARTS, _TAIL_LINES = range(4)
_BLOCK_ROWS = 43 * TILE_ROWS
_BLOCK_BYTES = 256 * 1024  # of prepared rows, which stay in L2 while the weights stream past
_STREAM_AHEAD = 512  # bytes. Further is slower: it takes the place of the hardware's own prefetching


def tiles(rows: Value) -> Iterator[tuple[Value, Value]]:
    """Split rows into tiles of nearly equal height, as (first row, height)."""
    count = ceil_div(rows, TILE_ROWS)
    short, taller = rows // count, rows % count
    for index in loop(count):
        yield index * short + minimum(index, taller), short + (index < taller).to(I64, signed=False)


@dataclass
class _Strip:
    dot: Dot
    first: Pointer
    bank_bytes: Value
    steps: Value

    def line(self, bank: Index, step: Index) -> Pointer:
        return self.first + self.bank_bytes * bank + step * _LINE

    def vectors(self, bank: Index, step: Index, count: int) -> list[Pointer]:
        """At one step, `count` vectors of columns, starting with a bank's first."""
        columns = (divmod(index * self.dot.lanes, BANK_COLUMNS) for index in range(count))
        return [self.line(bank + later, step) + 4 * column for later, column in columns]


class _Prefetcher:
    """Fetches the next strip at an even pace, so that memory is busy throughout this one."""

    def __init__(self, strip: _Strip, calls: Value) -> None:
        lines = strip.steps + _TAIL_LINES
        self.strip, self.next, self.pace = strip, Variable(lines << 16), ceil_div(lines << 16, calls)

    def __call__(self) -> None:
        start = self.next >> 16
        self.next += self.pace
        for step in loop(start, self.next >> 16):
            for bank in range(BANKS):
                self.strip.line(bank, step).prefetch(level=2)


@kernel
def matmul(
    thread: Thread,
    rows: Table,
    inputs: Matrix,
    weights: Bytes,
    steps: Value,
    width: Value,
    addend: Matrix,
    out: Matrix,
    *,
    precision: Precision,
    activation: Activation | None,
    gated: bool,
) -> None:
    dot = dot_for(precision, current.target)
    strip_width, strip_bytes = STRIP // 2 if gated else STRIP, (steps + _TAIL_LINES) * _LINE
    strips = ceil_div(width, strip_width)
    most_rows = minimum(_BLOCK_ROWS, maximum(8 * TILE_ROWS, _BLOCK_BYTES // (4 * inputs.stride)))
    blocks = ceil_div(rows.count, most_rows)
    sums = local(dot.sum_type, _BLOCK_ROWS * STRIP)
    for task in thread.share(blocks * strips):
        block, number = task // strips, task % strips
        first = rows.count * block // blocks
        count = rows.count * (block + 1) // blocks - first
        strip = _Strip(dot, weights + number * strip_bytes, strips * strip_bytes, steps)
        block_inputs = Matrix((inputs[first].view(I8) + HEADER).address, inputs.stride)
        for single in either(count.equals(1)):
            if single:
                _one_row(strip, block_inputs[0].view(I8), sums)
            else:
                _many_rows(strip, block_inputs, count, sums, thread.scratch)

        scales, biases = (local(F32, STRIP) for _ in range(2))
        for bank in range(BANKS):
            for copy, line in ((scales, _SCALES), (biases, _BIASES)):
                (copy + bank * BANK_COLUMNS).store(strip.line(bank, steps + line).view(F32).load(BANK_COLUMNS))
        for index in loop(count):
            row, column, halves = first + index, number * strip_width, []
            for at in range(0, STRIP, strip_width):
                y = (sums + index * STRIP + at).load(strip_width).to(F32)
                y = y * inputs[row][0] if dot.integer else y
                halves.append(total := Variable(fma(y, (scales + at).load(y.lanes), (biases + at).load(y.lanes))))
                with when(given(addend)):
                    total += (addend[row] + (width if at else 0) + column).load(strip_width)
            y = ACTIVATIONS[activation](halves[0].get())
            (out[row] + column).store(y * halves[1] if gated else y)


def _start(strip: _Strip, bank: Index, rows: int, count: int) -> list[list[Variable]]:
    """Integer sums begin by undoing the offset of unsigned inputs."""
    if not strip.dot.integer:
        return strip.dot.sums(rows, count)
    starts = strip.vectors(bank, strip.steps + _STARTS, count)
    return [[Variable(start.view(I32).load(strip.dot.lanes)) for start in starts] for _ in range(rows)]


def _spill(totals: list[list[Variable]], sums: Pointer) -> None:
    for row, vectors in enumerate(totals):
        for index, total in enumerate(vectors):
            (sums + row * STRIP + index * total.lanes).store(total)


def _one_row(strip: _Strip, inputs: Pointer, sums: Pointer) -> None:
    """As fast as the weights arrive, so all the banks are read together."""
    dot = strip.dot
    totals = _start(strip, 0, 1, STRIP // dot.lanes)
    for step in loop(strip.steps):
        for bank in range(BANKS):
            (strip.line(bank, step) + _STREAM_AHEAD).prefetch()
        dot.step(totals, [inputs + step * (4 * dot.parts)], strip.vectors(0, step, STRIP // dot.lanes))
    _spill(totals, sums)


def _many_rows(strip: _Strip, inputs: Matrix, count: Value, sums: Pointer, scratch: Pointer) -> None:
    dot, target = strip.dot, strip.dot.target
    narrow, run = isinstance(dot, Int8) and dot.narrow, Int8.RUN // dot.parts
    prefetch = _Prefetcher(strip, STRIP // target.panel * ceil_div(count, TILE_ROWS) * (strip.steps // run))
    for bank in loop(0, BANKS, target.panel // BANK_COLUMNS):
        if narrow:
            _narrow_starts(strip, bank, scratch.view(I16))
        for row, height in tiles(count):
            results = sums + row * STRIP + bank * BANK_COLUMNS
            for rows in cases(height, range(2, TILE_ROWS + 1)):
                starts = [inputs[row + index].view(I8) for index in range(rows)]
                if narrow:
                    _narrow_tile(strip, bank, starts, scratch.view(I16), results, prefetch)
                    continue
                totals = _start(strip, bank, rows, target.vectors)
                for begin in loop(0, strip.steps, run):
                    prefetch()
                    for first in loop(begin, begin + run, 2):
                        for step in (first, first + 1):
                            row_inputs = [start + step * (4 * dot.parts) for start in starts]
                            dot.step(totals, row_inputs, strip.vectors(bank, step, target.vectors))
                _spill(totals, results)


def _narrow_starts(strip: _Strip, bank: Value, out: Pointer) -> None:
    """What each run's 16-bit sums start from, so that they wrap round to the sum of signed products."""
    dot = strip.dot
    assert isinstance(dot, Int8)
    run, offset = dot.RUN // dot.parts, constant(I8, [-128] * 32)
    for index in loop(strip.steps // run):
        for vector, column in enumerate(strip.vectors(bank, index * run, 2)):
            total = zeros(I16, 16)
            for step in range(run):
                for part in range(dot.parts):
                    total = total - dot.pair_products(offset, dot.weights(column + step * _LINE, part))
            (out + (index * 2 + vector) * 16).store(total)


def _narrow_tile(
    strip: _Strip, bank: Value, inputs: list[Pointer], starts: Pointer, sums: Pointer, prefetch: _Prefetcher
) -> None:
    """The 16-bit sums fill the registers, so the 32-bit ones are kept in memory."""
    dot = strip.dot
    assert isinstance(dot, Int8)
    run = dot.RUN // dot.parts
    _spill(dot.sums(len(inputs), 2), sums)
    for index in loop(strip.steps // run):
        prefetch()
        begin = [(starts + (index * 2 + vector) * 16).load(16) for vector in range(2)]
        totals = [[Variable(vector) for vector in begin] for _ in inputs]
        rows, columns = [row + index * (4 * dot.RUN) for row in inputs], strip.vectors(bank, index * run, 2)
        for step in range(run):
            dot.narrow_step(totals, [row + 4 * dot.parts * step for row in rows], [c + _LINE * step for c in columns])
        for row, vectors in enumerate(totals):
            for vector, total in enumerate(vectors):
                wide = sums + row * STRIP + vector * 8
                wide.store(wide.load(8) + dot.widen(total))
