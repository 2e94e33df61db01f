"""The second half of a linear op: prepared rows times packed weights, with the bias, sum and activation fused.

A task is a strip of 64 output columns. Each quarter of a strip lies in a different bank of the matrix, as one cache
line for each step, then a line each of scales, biases and starting values for integer sums. Reading four long
streams at once draws up to 1.7 times the memory bandwidth of reading one. A gated strip is 32 columns of the gate,
then the same 32 of what it multiplies.

Where sums are 16 bits wide (see `Int8`), the banks are followed by a line for each strip, run and bank: what the
run's sums start from, so that they wrap round to the sum of signed products.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fourfold.backends.cpu.kernels.dots import TILE_ROWS, Dot, Int8, dot_for
from fourfold.backends.cpu.kernels.functions import ACTIVATIONS, ROUGH_ACTIVATIONS
from fourfold.backends.cpu.kernels.inputs import HEADER
from fourfold.backends.cpu.kernels.step import Bytes, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language.control import cases, either, loop, when
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Index,
    Value,
    Variable,
    ceil_div,
    current,
    fma,
    minimum,
    select,
    value,
    zeros,
)
from fourfold.spec import Activation, Precision

BANKS, BANK_COLUMNS = 4, 16
STRIP = BANKS * BANK_COLUMNS
_LINE = 4 * BANK_COLUMNS
_SCALES, _BIASES, _STARTS, _TAIL_LINES = range(4)
_BLOCK_ROWS = 43 * TILE_ROWS  # that share each read of the weights. Fewer, to fit L2, measured 2 to 6% slower
_FEW_ROWS = 8 * TILE_ROWS
_CHUNK, _SHORT_CHUNK = 128, 16  # steps. Their weights stay in L2, or L1, for every tile
_SEGMENT = 32  # steps of a float32 sum. It divides every chunk
_STREAM_AHEAD = 512  # bytes. Further is slower: it takes the place of the hardware's own prefetching


def extent(width: Any, steps: Any, gated: bool) -> tuple[Any, Any]:
    """A matrix's strips, and the bytes that each takes in a bank. For values or integers."""
    return ceil_div(width, STRIP // 2 if gated else STRIP), (steps + _TAIL_LINES) * _LINE


class Tiles:
    """Rows split into tiles of nearly equal height. A loop over it gives each one's first row and height."""

    def __init__(self, rows: Value) -> None:
        self.count = ceil_div(rows, TILE_ROWS)
        self.short, self.taller = rows // self.count, rows % self.count

    def __iter__(self) -> Iterator[tuple[Value, Value]]:
        row = Variable(0)
        for index in loop(self.count):
            height = self.short + (index < self.taller).to(I64, signed=False)
            yield row.get(), height
            row += height


@dataclass
class _Strip:
    dot: Dot
    first: Pointer
    bank_bytes: Value
    steps: Value
    run_starts: Pointer

    def line(self, bank: Index, step: Index) -> Pointer:
        return self.first + self.bank_bytes * bank + step * _LINE

    def vectors(self, bank: Index, step: Index, count: int) -> list[Pointer]:
        """At one step, `count` vectors of columns, starting with a bank's first."""
        columns = (divmod(index * self.dot.lanes, BANK_COLUMNS) for index in range(count))
        return [self.line(bank + later, step) + 4 * column for later, column in columns]

    def starts(self, count: int) -> list[Value]:
        """Integer sums begin by undoing the offset of unsigned inputs."""
        if self.dot.narrow or not self.dot.integer:
            return [zeros(self.dot.sum_type, self.dot.lanes)] * count
        return [at.view(I32).load(self.dot.lanes) for at in self.vectors(0, self.steps + _STARTS, count)]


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
    strip_width, (strips, strip_bytes) = STRIP // 2 if gated else STRIP, extent(width, steps, gated)
    blocks = ceil_div(rows.count, _BLOCK_ROWS)
    sums = local(dot.sum_type, _BLOCK_ROWS * STRIP)
    for task in thread.share(blocks * strips):
        block, number = task // strips, task % strips
        first = rows.count * block // blocks
        count = rows.count * (block + 1) // blocks - first
        run_starts = weights + (strips * strip_bytes + number * (steps * dot.parts // Int8.RUN) * _LINE) * BANKS
        strip = _Strip(dot, weights + number * strip_bytes, strips * strip_bytes, steps, run_starts)
        block_inputs = Matrix((inputs[first].view(I8) + HEADER).address, inputs.stride)
        with when(count.equals(1)):
            _one_row(strip, block_inputs[0].view(I8), sums)
        with when(count > 1):
            for few in either(count <= _FEW_ROWS):
                _rows(strip, block_inputs, count, sums, few)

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
            y = (ROUGH_ACTIVATIONS if isinstance(dot, Int8) else ACTIVATIONS)[activation](halves[0].get())
            (out[row] + column).store(y * halves[1] if gated else y)


def _one_row(strip: _Strip, inputs: Pointer, sums: Pointer) -> None:
    """As fast as the weights arrive, so all the banks are read together."""
    dot, count = strip.dot, STRIP // strip.dot.lanes
    for index, start in enumerate(strip.starts(count)):
        (sums + index * dot.lanes).store(start)
    places = [sums + index * dot.lanes for index in range(count)]

    def weights(step: Value) -> list[Pointer]:
        for bank in range(BANKS):
            (strip.line(bank, step) + _STREAM_AHEAD).prefetch()
        return strip.vectors(0, step, count)

    if isinstance(dot, Int8) and dot.narrow:
        steps = dot.RUN // dot.parts
        for number in loop(strip.steps // steps):
            run, narrow = inputs + number * dot.RUN_BYTES, [Variable(zeros(I16, 16)) for _ in places]
            for step in loop(steps):
                dot.signed_step(narrow, run + step * (4 * dot.parts), weights(number * steps + step))
            dot.end_run(narrow, run, places)
        return
    for first, stop, totals in _segments(dot, value(0), strip.steps, [places]):
        for step in loop(first, stop):
            dot.step(totals, [inputs + step * (4 * dot.parts)], weights(step))


def _segments(
    dot: Dot, first: Value, stop: Value, sums: list[list[Pointer]]
) -> Iterator[tuple[Value, Value, list[list[Variable]]]]:
    """Ranges of steps, each with registers to add its products to, which then go back to `sums`.

    float32 starts each short segment from zero: one long sum would round several times worse than PyTorch's.
    """
    afresh = dot.depth == 1
    for begin in loop(first, stop, _SEGMENT) if afresh else [first]:
        totals = [[Variable(zeros(F32, dot.lanes) if afresh else at.load(dot.lanes)) for at in row] for row in sums]
        yield begin, begin + _SEGMENT if afresh else stop, totals
        for place, total in zip(chain(*sums), chain(*totals), strict=True):
            place.store(place.load(dot.lanes) + total if afresh else total)


def _rows(strip: _Strip, inputs: Matrix, count: Value, sums: Pointer, few: bool) -> None:
    """A chunk of steps at a time. While the tiles work on it, they fetch the next at an even pace between them."""
    dot, target = strip.dot, strip.dot.target
    starts = strip.starts(STRIP // dot.lanes)
    for row in loop(count):
        for index, start in enumerate(starts):
            (sums + row * STRIP + index * dot.lanes).store(start)
    tiles, banks = Tiles(count), target.panel // BANK_COLUMNS
    fetching = few or not dot.narrow  # 16-bit sums leave no slot free for an instruction that seldom helps
    short = _SEGMENT if dot.depth == 1 else _SHORT_CHUNK
    chunk = select(tiles.count > 4, 3 * short, short) if few else value(_CHUNK if fetching else 3 * _CHUNK)
    pace = ceil_div(_LINE, tiles.count)
    for first in loop(0, strip.steps, chunk):
        stop = minimum(first + chunk, strip.steps)
        ahead = Variable(stop * _LINE)
        for row, height in tiles:
            for rows in cases(height, range(2 if few else TILE_ROWS - 1, TILE_ROWS + 1)):
                row_inputs = [inputs[row + index].view(I8).held() for index in range(rows)]
                for bank in loop(0, BANKS, banks):
                    corner = sums + row * STRIP + bank * BANK_COLUMNS
                    places = [
                        [corner + (r * STRIP + v * dot.lanes) for v in range(target.vectors)] for r in range(rows)
                    ]
                    tile = _Tile(strip, bank, row_inputs, places, ahead if fetching else None, pace)
                    tile.add_narrow(first, stop) if dot.narrow else tile.add(first, stop)


@dataclass
class _Tile:
    strip: _Strip
    bank: Value
    inputs: list[Pointer]
    sums: list[list[Pointer]]
    ahead: Variable | None  # the offset that is fetched next, in every bank
    pace: Value

    def _steps(self, begin: Value, offset: Value, count: int) -> Iterator[tuple[list[Pointer], list[Pointer]]]:
        """The inputs and the weights of each of `count` steps, from the one whose inputs are at `offset`."""
        strip, dot = self.strip, self.strip.dot
        rows, banks = [row + offset for row in self.inputs], dot.target.panel // BANK_COLUMNS
        columns = strip.vectors(self.bank, begin, dot.target.vectors)
        for step in range(count):
            self._fetch(range(step * banks, (step + 1) * banks))
            yield [row + 4 * dot.parts * step for row in rows], [column + _LINE * step for column in columns]

    def _fetch(self, turns: range) -> None:
        """From all the banks in turn, whichever this tile reads, so that their four streams keep flowing."""
        if self.ahead is not None:
            for turn in turns:
                (self.strip.line(turn % BANKS, 0) + self.ahead).prefetch(level=2)
                if turn % BANKS == BANKS - 1:
                    self.ahead += self.pace

    def add(self, first: Value, stop: Value) -> None:
        dot = self.strip.dot
        unroll = max(2, STRIP // dot.target.panel)  # enough for a turn of every bank
        for begin, end, totals in _segments(dot, first, stop, self.sums):
            for step in loop(begin, end, unroll):
                for rows, columns in self._steps(step, step * (4 * dot.parts), unroll):
                    dot.step(totals, rows, columns)

    def add_narrow(self, first: Value, stop: Value) -> None:
        """The 16-bit sums fill the registers, so each run adds them to the 32-bit ones in memory."""
        dot = self.strip.dot
        assert isinstance(dot, Int8)
        run = dot.RUN // dot.parts
        for begin in loop(first, stop, run):
            offset = begin // run * dot.RUN_BYTES
            starts = (self.strip.run_starts + (begin // run * BANKS + self.bank) * _LINE).view(I16)
            if self.ahead is not None:
                (starts.view(I8) + 2 * _STREAM_AHEAD).prefetch(level=2)
            totals = [[Variable((starts + 16 * vector).load(16)) for vector in range(2)] for _ in self.inputs]
            for rows, columns in self._steps(begin, offset, run):
                dot.narrow_step(totals, rows, columns)
            for row, narrow, wide in zip(self.inputs, totals, self.sums, strict=True):
                dot.end_run(narrow, row + offset, wide)
