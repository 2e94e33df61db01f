"""Sparse attention. A token's rows are decoded a few at a time, and each such run is merged into the softmax so far.

Runs are counted from the token's own first row, and heads never meet, so the result does not depend on the tasks.
"""

from typing import Any

from fourfold.backends.cpu.kernels.deepseek import panels
from fourfold.backends.cpu.kernels.deepseek.entries import Entries
from fourfold.backends.cpu.kernels.deepseek.panels import GAP, HEADS, ROWS
from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.step import Bytes, Float, Floats, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.kernels.tables import Record
from fourfold.backends.cpu.language.control import either, loop, when
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I64,
    Value,
    Variable,
    ceil_div,
    fma,
    maximum,
    minimum,
    select,
    zeros,
)

_AHEAD = 4  # selected entries lie anywhere, so each is fetched this many before its turn


def scratch_bytes(heads: int, dim: int) -> int:
    return 4 * ((ROWS + 1) * (dim + GAP) + ceil_div(heads, HEADS) * _Softmax.words(dim))


def count_below(numbers: Pointer, length: Value, limit: Value) -> Value:
    """Of rising numbers that are padded with -1."""
    count = Variable(0)
    for index in loop(length):
        count += ((numbers[index] >= 0.0) & (numbers[index] < limit.to(F32))).to(I64, signed=False)
    return count.get()


class _Softmax:
    """A panel of heads, part of the way through their rows."""

    def __init__(self, memory: Pointer, panel: Value, dim: Value) -> None:
        self.panel, self.dim, self.highest = panel, dim, memory + panel * self.words(dim)
        self.total, self.queries = self.highest + HEADS, self.highest + 2 * HEADS
        self.values = self.queries + dim * HEADS

    @staticmethod
    def words(dim: Any) -> Any:
        return HEADS * (2 + 2 * dim + GAP)

    def start(self, q: Pointer, sinks: Pointer, heads: Value) -> None:
        """The sink is the first score, and has no value."""
        panels.clear(self.highest, self.words(self.dim) // HEADS)
        self.total.store(zeros(F32, HEADS) + 1.0)
        for lane, head in panels.heads_of(self.panel, heads):
            self.highest[lane] = sinks[head]
            for channel in loop(self.dim):
                self.queries[channel * HEADS + lane] = q[head * self.dim + channel]

    def add(self, rows: Pointer, count: Value, scale: Value) -> None:
        scores, stride = local(F32, ROWS * HEADS), self.dim + GAP
        panels.multiply(rows, count, stride, self.dim, 1, self.queries, scores)
        highest = Variable(before := self.highest.load(HEADS))
        for row in loop(count):
            (scores + row * HEADS).store(score := (scores + row * HEADS).load(HEADS) * scale)
            highest.set(maximum(score, highest))
        total, decay = Variable(zeros(F32, HEADS)), exp2((before - highest) * LOG2_E)
        for row in loop(count):
            (scores + row * HEADS).store(weight := exp2(((scores + row * HEADS).load(HEADS) - highest) * LOG2_E))
            total += weight
        self.highest.store(highest)
        self.total.store(fma(self.total.load(HEADS), decay, total))
        for channel in loop(self.dim):
            (self.values + channel * HEADS).store((self.values + channel * HEADS).load(HEADS) * decay)
        panels.multiply(rows, self.dim, 1, count, stride, scores, self.values, add=True)

    def finish(self, out: Pointer, heads: Value) -> None:
        for channel in loop(self.dim):
            (self.values + channel * HEADS).store((self.values + channel * HEADS).load(HEADS) / self.total.load(HEADS))
        for lane, head in panels.heads_of(self.panel, heads):
            for channel in loop(self.dim):
                out[head * self.dim + channel] = self.values[channel * HEADS + lane]


@kernel
def attend(
    thread: Thread,
    positions: Table,
    records: Table,
    window_layout: Bytes,
    behind: Value,
    global_layout: Bytes,
    selected: Matrix,
    most_selected: Value,
    block: Matrix,  # if given, every token reads the window before its span, and then its span's rows of this
    heads: Value,
    dim: Value,
    scale: Float,
    sinks: Floats,
    q: Matrix,
    out: Matrix,
) -> None:
    decoded, stride, panel_count = thread.scratch.view(F32), dim + GAP, ceil_div(heads, HEADS)
    spare, memory = (decoded + ROWS * stride).view(I8), decoded + (ROWS + 1) * stride
    pieces = select(positions.count < 4 * thread.threads, minimum(thread.threads, panel_count), 1)
    for task in thread.share(positions.count * pieces):
        row, own_panels = task // pieces, [panel_count * (task % pieces + end) // pieces for end in (0, 1)]
        span = Record(thread, records[row])
        window, entries = (Entries(thread, layout, span) for layout in (window_layout, global_layout))
        stop = select(given(block), span.start, positions[row] + 1)
        first, others = minimum(stop, maximum(stop - 1 - behind, window.floor)), Variable(0)
        with when(given(selected)):
            others.set(count_below(selected[row], most_selected, stop // entries.ratio))
        count = stop - first + select(given(block), span.count, others)
        for panel in loop(*own_panels):
            _Softmax(memory, panel, dim).start(q[row], sinks, heads)
        for start in loop(0, count, ROWS):
            run = minimum(ROWS, count - start)
            for index in loop(run):
                target, other = decoded + index * stride, start + index - (stop - first)
                with when(other < 0):
                    window.decode(window.row(first + start + index), target)
                with when(other >= 0):
                    for drafting in either(given(block)):
                        if drafting:
                            window.encode(block[row - (positions[row] - span.start) + other], spare)
                            window.decode(spare, target)
                        else:
                            _fetch(entries, selected[row][minimum(other + _AHEAD, others - 1)].to(I64))
                            entries.decode(entries.row(selected[row][other].to(I64)), target)
            for panel in loop(*own_panels):
                _Softmax(memory, panel, dim).add(decoded, run, scale)
        for panel in loop(*own_panels):
            _Softmax(memory, panel, dim).finish(out[row], heads)


def _fetch(entries: Entries, number: Value) -> None:
    row = entries.row(number)
    for offset in loop(0, entries.row_bytes + 63, 64):
        (row + offset).prefetch(level=2)
