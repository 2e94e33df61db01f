"""Caches of plain rows: window rows, global entries, index keys and open groups. A packed row is codes, then scales."""

from collections.abc import Iterator
from typing import NamedTuple

from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.pages import SHELF
from fourfold.backends.cpu.kernels.step import Bytes, Float, Floats, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.kernels.stored.floats import read_row
from fourfold.backends.cpu.kernels.stored.formats import ROUNDINGS, Rounding
from fourfold.backends.cpu.kernels.tables import Record, Role
from fourfold.backends.cpu.language.control import cases, loop, vectors, when
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I64,
    Value,
    Variable,
    ceil_div,
    current,
    fma,
    intrinsic,
    maximum,
    select,
    value,
    zeros,
)
from fourfold.batch import PAGE_TOKENS

FORMATS = (None, *ROUNDINGS)


class Layout(NamedTuple):
    """The words that tell a kernel where a cache lies, and what its rows are."""

    pool: int  # the address of the word that says where the pages are
    offset: int
    page_bytes: int
    role: int
    ratio: int
    width: int
    row_bytes: int
    format: int  # among FORMATS


class Entries:
    """One span's rows of one cache."""

    def __init__(self, thread: Thread, layout: Pointer, span: Record) -> None:
        words = [layout.view(I64)[index] for index in range(len(Layout._fields))]
        pool, offset, page_bytes, role, self.ratio, self.width, self.row_bytes, self.format = words
        self._first, self._shelf_bytes = Pointer(Pointer(pool, I64)[0], I8) + offset * SHELF, page_bytes * SHELF
        self._slot_bytes, lasting = ceil_div(PAGE_TOKENS, self.ratio) * self.row_bytes, role.equals(Role.OWN)
        self._pages = thread.records + select(lasting, span.pages, span.windows)
        self.floor = select(lasting, 0, select(role.equals(Role.ENCODER_WINDOW), *span.floors))
        self.kept = select(lasting, span.kept, 0)

    def row(self, number: Value) -> Pointer:
        last = (number + 1) * self.ratio - 1
        page, slot = self._pages[last // PAGE_TOKENS], last % PAGE_TOKENS // self.ratio
        return self._first + page // SHELF * self._shelf_bytes + page % SHELF * self._slot_bytes + slot * self.row_bytes

    def _roundings(self) -> Iterator[Rounding | None]:
        return (ROUNDINGS.get(FORMATS[index] or "") for index in cases(self.format, range(len(FORMATS))))

    def encode(self, x: Pointer, row: Pointer) -> None:
        for rounding in self._roundings():
            if rounding:
                rounding.write(x, self.width, row, row + self.width * rounding.element.bits // 8)
            else:
                read_row("float32", x, value(0), self.width, row.view(F32))

    def decode(self, row: Pointer, out: Pointer) -> None:
        for rounding in self._roundings():
            if rounding:
                rounding.read(row, row + self.width * rounding.element.bits // 8, self.width, out)
            else:
                read_row("float32", row, value(0), self.width, out)


@kernel
def store_entries(thread: Thread, positions: Table, records: Table, layout: Bytes, width: Value, x: Matrix) -> None:
    for row in thread.share_rows(positions.count, 2 * width):
        position, cache = positions[row], Entries(thread, layout, Record(thread, records[row]))
        with when(((position + 1) % cache.ratio).equals(0) & (position >= cache.kept)):
            cache.encode(x[row], cache.row(position // cache.ratio))


@kernel
def pool_group(
    thread: Thread, positions: Table, records: Table, layout: Bytes, ratio: Value, width: Value, out: Matrix
) -> None:
    """The cache holds each token's values, then its gates, in float32."""
    lanes = current.target.lanes
    for row in thread.share_rows(positions.count, 8 * ratio * width):
        cache, stop = Entries(thread, layout, Record(thread, records[row])), positions[row] + 1
        first = maximum(stop - ratio, cache.floor)
        for column in loop(0, width, lanes):
            highest = Variable(zeros(F32, lanes) + float("-inf"))
            total, weights = (Variable(zeros(F32, lanes)) for _ in range(2))
            for position in loop(first, stop):
                highest.set(maximum((cache.row(position).view(F32) + width + column).load(lanes), highest))
            for position in loop(first, stop):
                values = cache.row(position).view(F32) + column
                weight = exp2(((values + width).load(lanes) - highest) * LOG2_E)
                total.set(fma(weight, values.load(lanes), total))
                weights += weight
            (out[row] + column).store(total / weights)


@kernel
def rotate_pairs(
    thread: Thread,
    positions: Table,
    width: Value,
    head_dim: Value,
    frequencies: Floats,
    pairs: Value,
    lag: Value,
    direction: Float,
    x: Matrix,
    out: Matrix,
) -> None:
    lanes, rest = current.target.lanes, head_dim - 2 * pairs
    cosines, sines = thread.scratch.view(F32), thread.scratch.view(F32) + 2 * pairs
    for row in thread.share_rows(positions.count, width + 64 * pairs):
        for pair in loop(pairs):
            angle = (positions[row] - lag).to(F32) * frequencies[pair]
            cosines[2 * pair] = cosines[2 * pair + 1] = intrinsic("cos", angle)
            sines[2 * pair + 1] = sine = intrinsic("sin", angle) * direction
            sines[2 * pair] = -sine
        for head in loop(0, width, head_dim):
            read_row("float32", x[row] + head, value(0), rest, out[row] + head)
            for channel, mask in vectors(2 * pairs, lanes):
                own, cos, sin = ((at + channel).load(lanes) for at in (x[row] + head + rest, cosines, sines))
                turned = own * cos + own.shuffle(lane ^ 1 for lane in range(lanes)) * sin
                (out[row] + head + rest + channel).store(turned, mask)
