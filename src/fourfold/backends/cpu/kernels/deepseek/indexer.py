"""The indexer. Scores stream past a `Best`, so no token's scores are ever held, however long its context is.

A few tokens are split among the threads by ranges of entries. What is best overall is among the best of each range, and
scores are ordered totally, so the choice is the same.
"""

from typing import Any

from fourfold.backends.cpu.kernels.deepseek import panels
from fourfold.backends.cpu.kernels.deepseek.attention import count_below
from fourfold.backends.cpu.kernels.deepseek.entries import Entries
from fourfold.backends.cpu.kernels.deepseek.panels import GAP, HEADS, ROWS
from fourfold.backends.cpu.kernels.ranking import Best, rank
from fourfold.backends.cpu.kernels.step import Bytes, Float, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.kernels.stored.formats import BLOCK, doubled_e2m1, from_e8m0, nibbles
from fourfold.backends.cpu.kernels.stored.integers import OFFSET, STEPS, Nibbles
from fourfold.backends.cpu.kernels.tables import Record
from fourfold.backends.cpu.language.control import loop, when, while_
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I32,
    I64,
    Value,
    Variable,
    ceil_div,
    current,
    fma,
    maximum,
    minimum,
    select,
    value,
)

_TILE_KEYS = 4


def scratch_bytes(heads: int, dim: int, count: int, blocks: int) -> int:
    return 4 * (_Floats.words(heads, dim) + Best.words(count) + Best.words(blocks))


def piece_width(count: int, blocks: int) -> int:
    """What a range hands on: for entries and then for blocks, how many, their ranks and their numbers."""
    return 2 + 2 * (count + blocks)


class _Floats:
    """Products of a token's queries with a run of keys."""

    def __init__(self, memory: Pointer, cache: Entries) -> None:
        self.cache, self.dim = cache, cache.width
        self.keys, self.panels = memory, memory + ROWS * (self.dim + GAP)

    @staticmethod
    def words(heads: Any, dim: Any) -> Any:
        return ROWS * (dim + GAP) + ceil_div(heads, HEADS) * HEADS * (1 + dim)

    def weights(self, panel: Value) -> Pointer:
        return self.panels + panel * HEADS * (1 + self.dim)

    def set_query(self, panel: Value, lane: Value, query: Pointer) -> None:
        for channel in loop(self.dim):
            self.weights(panel)[(1 + channel) * HEADS + lane] = query[channel]

    def queries_set(self, panel: Value) -> None:
        pass

    def set_key(self, index: Value, number: Value) -> None:
        self.cache.decode(self.cache.row(number), self.keys + index * (self.dim + GAP))

    def multiply(self, panel: Value, count: Value, out: Pointer) -> None:
        panels.multiply(self.keys, count, self.dim + GAP, self.dim, 1, self.weights(panel) + HEADS, out)


class _Integers(_Floats):
    """The same where both are FP4, in bytes: three times as fast.

    A block of a key is its bytes, then its scale. That of a panel is a line for each step, its scales, and its starts.
    """

    _KEY_WORDS, _PANEL_LINES = STEPS + 1, STEPS + 2

    def __init__(self, memory: Pointer, cache: Entries) -> None:
        super().__init__(memory, cache)
        self.dot, self.blocks = Nibbles(current.target), self.dim // BLOCK

    def _key(self, index: Value, block: Value) -> Pointer:
        return self.keys + (block * ROWS + index) * self._KEY_WORDS

    def _line(self, panel: Value, block: Value, line: int) -> Pointer:
        return self.weights(panel) + (1 + block * self._PANEL_LINES + line) * HEADS

    def _unpack(self, row: Pointer, block: Value, offset: int, out: Pointer) -> None:
        for half, codes in enumerate(nibbles((row + block * (BLOCK // 2)).load(BLOCK // 2))):
            (out + half * (STEPS // 2)).store(doubled_e2m1(codes, offset))
        out[STEPS] = from_e8m0((row + self.dim // 2 + block).load(1)) * 0.5

    def set_query(self, panel: Value, lane: Value, query: Pointer) -> None:
        row, words = self.keys.view(I8), local(F32, self._KEY_WORDS)
        self.cache.encode(query, row)
        for block in loop(self.blocks):
            self._unpack(row, block, 0, words)
            for line in range(self._KEY_WORDS):
                self._line(panel, block, line).view(I32)[lane] = words.view(I32)[line]

    def queries_set(self, panel: Value) -> None:
        for block in loop(self.blocks):
            for column in range(0, HEADS, self.dot.lanes):
                steps = [(self._line(panel, block, step) + column).view(I8) for step in range(STEPS)]
                start = self.dot.start([step.load(4 * self.dot.lanes) for step in steps])
                (self._line(panel, block, STEPS + 1) + column).store(start)

    def set_key(self, index: Value, number: Value) -> None:
        row = self.cache.row(number)
        (row + 512).prefetch()
        for block in loop(self.blocks):
            self._unpack(row, block, OFFSET, self._key(index, block))

    def multiply(self, panel: Value, count: Value, out: Pointer) -> None:
        dot, columns = self.dot, range(0, HEADS, self.dot.lanes)
        panels.clear(out, ROWS)
        for block in loop(self.blocks):
            lines = [[self._line(panel, block, line) + at for at in columns] for line in range(self._PANEL_LINES)]
            for first in loop(0, count, _TILE_KEYS):
                keys = [self._key(first, block) + later * self._KEY_WORDS for later in range(_TILE_KEYS)]
                sums = [[Variable(at.view(I32).load(dot.lanes)) for at in lines[STEPS + 1]] for _ in keys]
                for step in range(STEPS):
                    dot.step(sums, [(key + step).view(I8) for key in keys], [at.view(I8) for at in lines[step]])
                for later, (key, totals) in enumerate(zip(keys, sums, strict=True)):
                    for column, scales, total in zip(columns, lines[STEPS], totals, strict=True):
                        place = out + (first + later) * HEADS + column
                        product = dot.finish(total).to(F32) * scales.load(dot.lanes)
                        place.store(fma(product, key[STEPS], place.load(dot.lanes)))


def _pieces(thread: Thread, rows: Table, room: Value) -> Value:
    return maximum(
        1, select(rows.count < 4 * thread.threads, minimum(thread.threads, room // maximum(rows.count, 1)), 1)
    )


def _lists(memory: Pointer, count: Value, blocks: Value) -> tuple[Best, Best]:
    return Best(memory, count), Best(memory + Best.words(count), blocks)


@kernel
def score(
    thread: Thread,
    positions: Table,
    records: Table,
    layout: Bytes,
    heads: Value,
    divisor: Float,
    q: Matrix,
    head_weights: Matrix,
    pool: Matrix,
    pool_blocks: Value,
    block_size: Value,
    count: Value,
    blocks: Value,  # to choose for a new pool, or 0
    room: Value,  # `out` has at least this many rows
    out: Matrix,
    *,
    packed: bool,
) -> None:
    memory, pieces, panel_count = thread.scratch.view(F32), _pieces(thread, positions, room), ceil_div(heads, HEADS)
    products, scores, numbers = local(F32, ROWS * HEADS), local(F32, ROWS * HEADS), local(I64, ROWS)
    for task in thread.share(positions.count * pieces):
        row = task // pieces
        cache = Entries(thread, layout, Record(thread, records[row]))
        scorer = (_Integers if packed else _Floats)(memory, cache)
        for panel in loop(panel_count):
            panels.clear(scorer.weights(panel), 1 + cache.width)
            for lane, head in panels.heads_of(panel, heads):
                scorer.weights(panel)[lane] = head_weights[row][head] / divisor
                scorer.set_query(panel, lane, q[row] + head * cache.width)
            scorer.queries_set(panel)

        seen = (positions[row] + 1) // cache.ratio
        eligible = Variable(ceil_div(seen, block_size))
        with when(given(pool)):
            eligible.set(count_below(pool[row], pool_blocks, eligible.get()))
        first, stop = (eligible * (task % pieces + end) // pieces for end in (0, 1))
        best_entries, best_blocks = _lists(memory + scorer.words(heads, cache.width), count, blocks)
        block, number, end = Variable(first), Variable(0), Variable(0)  # entries `number` to `end` come next
        rating = Variable(float("-inf"))
        for _ in while_(lambda: (block < stop) | (number < end)):  # noqa: B023
            run = Variable(0)
            for _ in while_(lambda: (run < ROWS) & ((block < stop) | (number < end))):  # noqa: B023
                with when(number >= end):
                    number.set(block * block_size)
                    with when(given(pool)):
                        number.set(pool[row][block].to(I64) * block_size)
                    end.set(minimum(number + block_size, seen))
                    block += 1
                numbers[run] = number
                scorer.set_key(run, number)
                number += 1
                run += 1
            panels.clear(scores, run)
            for panel in loop(panel_count):
                scorer.multiply(panel, run, products)
                for index in loop(run):
                    positive, total = maximum((products + index * HEADS).load(HEADS), 0.0), scores + index * HEADS
                    total.store(fma(positive, scorer.weights(panel).load(HEADS), total.load(HEADS)))
            for index in loop(run):
                entry, its_score = numbers[index], (scores + index * HEADS).load(HEADS).sum()
                best_entries.offer(rank(its_score), entry)
                with when(blocks > 0):
                    newest = entry.equals(seen - 1)  # its block is always taken
                    rating.set(select(newest, float("inf"), maximum(its_score, rating)))
                    with when(((entry + 1) % block_size).equals(0) | newest):
                        best_blocks.offer(rank(rating), entry // block_size)
                        rating.set(float("-inf"))
        for best, words in zip((best_entries, best_blocks), _handed_on(out[task], count), strict=True):
            best.trim()
            words[0] = best.count
            for index in loop(best.count):
                words[1 + 2 * index], words[2 + 2 * index] = best.ranks[index], best.ids[index]


def _handed_on(row: Pointer, count: Value) -> tuple[Pointer, Pointer]:
    return row.view(I32), row.view(I32) + 1 + 2 * count


@kernel
def choose(thread: Thread, rows: Table, count: Value, blocks: Value, room: Value, found: Matrix, out: Matrix) -> None:
    """The best of what each range of a token found."""
    pieces = _pieces(thread, rows, room)
    for row in thread.share_rows(rows.count, 8 * (count + blocks)):
        for kind, (best, start) in enumerate(
            zip(_lists(thread.scratch.view(I32), count, blocks), (value(0), count), strict=True)
        ):
            for piece in loop(row * pieces, (row + 1) * pieces):
                words = _handed_on(found[piece], count)[kind]
                for index in loop(words[0]):
                    best.offer(words[1 + 2 * index], words[2 + 2 * index])
            best.trim()
            for index in loop(best.wanted):
                out[row][start + index] = select(index < best.count, best.ids[index], -1)
