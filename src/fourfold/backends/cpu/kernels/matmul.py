"""The second half of a linear op: prepared rows times packed weights, with the bias, sum and activation fused.

Weights are packed in strips of 64 output columns, a strip being one task's worth. A strip holds its panels, each
[steps, panel columns, 4 bytes], and then 64 scales, 64 biases and 64 starting values for integer sums. A gated
strip is 32 columns of the gate, then the same 32 of what it multiplies.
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
    zeros,
)
from fourfold.spec import Activation, Precision

STRIP = 64
STRIP_TAIL = 3 * 4 * STRIP
_BLOCK_ROWS = 43 * TILE_ROWS
_BLOCK_BYTES = 256 * 1024  # of prepared rows, which stay in L2 while the weights stream past
_LINE = 64


def tiles(rows: Value) -> Iterator[tuple[Value, Value]]:
    """Split rows into tiles of nearly equal height, as (first row, height)."""
    count = ceil_div(rows, TILE_ROWS)
    short, taller = rows // count, rows % count
    for index in loop(count):
        yield index * short + minimum(index, taller), short + (index < taller).to(rows.raw.type, signed=False)


@dataclass
class _Strip:
    dot: Dot
    weights: Pointer
    steps: Value

    @property
    def tail(self) -> Pointer:
        return (self.weights + self.steps * (4 * STRIP)).view(F32)

    def columns(self, first: Value, step: Value, count: int) -> list[Pointer]:
        """At one step, `count` vectors of weights, from the column that starts a panel."""
        target = self.dot.target
        at = self.weights + (first * self.steps + step * target.panel) * 4
        panels = (at + self.steps * (4 * target.panel * index) for index in range(count // target.vectors))
        return [panel + 4 * target.lanes * vector for panel in panels for vector in range(target.vectors)]


class _Prefetcher:
    """Fetches the weights ahead at an even pace, so that memory is busy during all of a panel's tiles."""

    def __init__(self, start: Pointer, line_count: Value, calls: Value) -> None:
        self.next, self.lines = Variable(start.address), ceil_div(line_count, calls)

    def __call__(self) -> None:
        for _ in loop(self.lines):
            Pointer(self.next, I8).prefetch(level=2)
            self.next += _LINE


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
    dot, panel = dot_for(precision, current.target), current.target.panel
    strip_width, strip_bytes = STRIP // 2 if gated else STRIP, steps * (4 * STRIP) + STRIP_TAIL
    strips = ceil_div(width, strip_width)
    most_rows = minimum(_BLOCK_ROWS, maximum(8 * TILE_ROWS, _BLOCK_BYTES // (4 * inputs.stride)))
    blocks = ceil_div(rows.count, most_rows)
    sums = local(dot.sum_type, _BLOCK_ROWS * STRIP)
    for task in thread.share(blocks * strips):
        block, column = task // strips, task % strips * strip_width
        first = rows.count * block // blocks
        count = rows.count * (block + 1) // blocks - first
        strip = _Strip(dot, weights + task % strips * strip_bytes, steps)
        block_inputs = Matrix((inputs[first].view(I8) + HEADER).address, inputs.stride)
        for single in either(count.equals(1)):
            if single:
                _stream(strip, block_inputs[0].view(I8), sums)
                continue
            for start in loop(0, STRIP, panel):
                _panel(strip, start, block_inputs, count, sums, thread.scratch)
        for summed in either(given(addend)):
            for index in loop(count):
                row, results = first + index, sums + index * STRIP
                for at in loop(0, strip_width, dot.lanes):
                    halves = []
                    for half in range(2 if gated else 1):
                        y = _scaled(strip, results, at + half * strip_width, inputs[row][0])
                        halves.append(y + (addend[row] + half * width + column + at).load(dot.lanes) if summed else y)
                    y = ACTIVATIONS[activation](halves[0])
                    (out[row] + column + at).store(y * halves[1] if gated else y)


def _scaled(strip: _Strip, sums: Pointer, column: Value, row_scale: Value) -> Value:
    lanes = strip.dot.lanes
    total = (sums + column).load(lanes).to(F32)
    scale, bias = (strip.tail + column).load(lanes), (strip.tail + STRIP + column).load(lanes)
    return fma(total * row_scale if strip.dot.integer else total, scale, bias)


def _start(strip: _Strip, first: Value, rows: int, count: int) -> list[list[Variable]]:
    """Sums that begin by undoing the offset of unsigned inputs."""
    dot = strip.dot
    if not dot.integer:
        return dot.sums(rows, count)
    starts = strip.tail.view(I32) + 2 * STRIP + first
    return [[Variable((starts + v * dot.lanes).load(dot.lanes)) for v in range(count)] for _ in range(rows)]


def _spill(totals: list[list[Variable]], sums: Pointer) -> None:
    for row, vectors in enumerate(totals):
        for index, total in enumerate(vectors):
            (sums + row * STRIP + index * total.lanes).store(total)


def _stream(strip: _Strip, inputs: Pointer, sums: Pointer) -> None:
    """One row, which is as fast as the weights arrive. Floats take several panels at once, to hide their latency."""
    dot = strip.dot
    count = dot.target.vectors if dot.integer else min(8, STRIP // dot.lanes)
    span = count * dot.lanes
    for first in loop(0, STRIP, span):
        totals = _start(strip, first, 1, count)
        distance = 2048 if span == dot.target.panel else strip.steps * (4 * span)
        for step in loop(0, strip.steps, 2):
            for unrolled in range(2):
                columns = strip.columns(first, step + unrolled, count)
                for column in columns[:: _LINE // (4 * dot.lanes)]:
                    (column + distance).prefetch()
                dot.step(totals, [inputs + (step + unrolled) * (4 * dot.parts)], columns)
        _spill(totals, sums + first)


def _panel(strip: _Strip, first: Value, inputs: Matrix, count: Value, sums: Pointer, scratch: Pointer) -> None:
    dot, target = strip.dot, strip.dot.target
    narrow, run = isinstance(dot, Int8) and dot.narrow, Int8.RUN // dot.parts
    panel_bytes = strip.steps * (4 * target.panel)
    lines = (panel_bytes + STRIP_TAIL * target.panel // STRIP) // _LINE
    following = strip.weights + (first + target.panel) * strip.steps * 4
    prefetch = _Prefetcher(following, lines, ceil_div(count, TILE_ROWS) * (strip.steps // run))
    if narrow:
        _narrow_starts(strip, first, scratch.view(I16))
    for row, height in tiles(count):
        results = sums + row * STRIP + first
        for rows in cases(height, range(2, TILE_ROWS + 1)):
            starts = [inputs[row + index].view(I8) for index in range(rows)]
            if narrow:
                _narrow_tile(strip, first, starts, scratch.view(I16), results, prefetch)
                continue
            totals = _start(strip, first, rows, target.vectors)
            for begin in loop(0, strip.steps, run):
                prefetch()
                for step in loop(begin, begin + run, 2):
                    for at in (step, step + 1):
                        row_inputs = [start + at * (4 * dot.parts) for start in starts]
                        dot.step(totals, row_inputs, strip.columns(first, at, target.vectors))
            _spill(totals, results)


def _narrow_starts(strip: _Strip, first: Value, out: Pointer) -> None:
    """What each run's 16-bit sums start from, so that they wrap round to the sum of signed products."""
    dot = strip.dot
    assert isinstance(dot, Int8)
    run, offset = dot.RUN // dot.parts, constant(I8, [-128] * 32)
    for begin in loop(0, strip.steps, run):
        for vector in range(2):
            total = zeros(I16, 16)
            for step in range(run):
                column = strip.columns(first, begin + step, 2)[vector]
                for part in range(dot.parts):
                    total = total - dot.pair_products(offset, dot.weights(column, part))
            (out + (begin // run * 2 + vector) * 16).store(total)


def _narrow_tile(
    strip: _Strip, first: Value, inputs: list[Pointer], starts: Pointer, sums: Pointer, prefetch: _Prefetcher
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
        for step in range(run):
            at = index * run + step
            row_inputs = [row + at * (4 * dot.parts) for row in inputs]
            dot.step(totals, row_inputs, strip.columns(first, at, 2), dot.accumulate_narrow)
        for row, vectors in enumerate(totals):
            for vector, total in enumerate(vectors):
                wide = sums + row * STRIP + vector * 8
                wide.store(wide.load(8) + dot.widen(total))
