"""One tile of attention: up to six queries against one block of keys, merged into their softmax so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from fourfold.backends.cpu.kernels.blocks import BLOCK_PAGES, KEY_BLOCK, LINE, Block, Fetcher
from fourfold.backends.cpu.kernels.dots import TILE_ROWS, Dot, Int16
from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.pages import Group, Head
from fourfold.backends.cpu.kernels.step import Matrix
from fourfold.backends.cpu.language.control import cases, loop, when
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I32,
    Value,
    Variable,
    ceil_div,
    constant,
    fma,
    maximum,
    minimum,
    pinned,
    round_up,
    select,
    value,
    zeros,
)
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.batch import PAGE_TOKENS
from fourfold.spec.packing import CHANNELS, GAINS

_STRIDE = KEY_BLOCK + 5 * PAGE_TOKENS  # of a row of scores. Tiles write up to four pages at once, and the bases
_NOTHING = -1e30  # the highest score of no keys: finite, so that differences of it are defined

# What a table adds to scores. Its last axis is key - query position, with PAGE_TOKENS more copies of each end.
# "bias" is [heads, width]. "disentangled" is [heads, channels, 2, width]: a query for the key, a key for the query.
ByDistance = Literal["bias", "disentangled", None]


class State:
    """A softmax so far, for some rows. Each has its weighted values, its highest score and its denominator."""

    def __init__(self, at: Pointer, layout: HeadLayout) -> None:
        self.at, self.channels = at.view(F32), layout.channels

    @staticmethod
    def row_bytes(layout: HeadLayout) -> int:
        return 4 * (layout.channels + CHANNELS)

    def values(self, row: Value) -> Pointer:
        return self.at + row * (self.channels + CHANNELS)

    def totals(self, row: Value) -> tuple[Value, Value]:
        return self.values(row)[self.channels], self.values(row)[self.channels + 1]

    def clear(self, rows: Value) -> None:
        for row in loop(rows):
            self.values(row).store(zeros(F32, self.channels + CHANNELS))
            self.values(row)[self.channels] = _NOTHING

    def admit(self, row: Value, highest: Value, denominator: Value) -> tuple[Value, Value]:
        """Count in one more block. Returns the factors for the values so far and for the block's."""
        before, total = self.totals(row)
        decay, rises = exp2(-abs(highest - before)), highest > before
        old, new = select(rises, decay, 1.0), select(rises, 1.0, decay)
        self.values(row)[self.channels] = maximum(before, highest)
        self.values(row)[self.channels + 1] = fma(denominator, new, total * old)
        return old, new

    def add(self, row: Value, channel: Value, block: Value, old: Value, new: Value) -> None:
        so_far = self.values(row) + channel
        so_far.store(fma(block, new, so_far.load(block.lanes) * old))


def query_bytes(layout: HeadLayout) -> int:
    """A prepared query: what its products are multiplied by to give base-2 scores, then its channels."""
    return 4 * (CHANNELS + round_up(layout.key_dim, CHANNELS))


@dataclass
class Task:
    """One KV head, and the rows of a group that read it: row = token * sharing + query head."""

    dot: Dot
    layout: HeadLayout
    group: Group
    head: Head
    sharing: Value
    reach: tuple[Value, Value]  # behind, ahead
    by_distance: ByDistance
    table: Matrix
    queries: Pointer
    state: State

    def position(self, row: Value) -> Value:
        return self.group.position + row // self.sharing

    def first_key(self, row: Value) -> Value:
        return maximum(self.position(row) - self.reach[0], self.group.floor)

    def stop_key(self, row: Value) -> Value:
        return maximum(minimum(self.position(row) + self.reach[1] + 1, self.group.keys), 0)

    def pages(self, block: Value, row: Value, rows: Value) -> tuple[Value, Value]:
        """The start and stop of those that some rows see in a block, counted from its first."""
        first, stop = (key - block * KEY_BLOCK for key in (self.first_key(row), self.stop_key(row + rows - 1)))
        return maximum(first, 0) // PAGE_TOKENS, ceil_div(minimum(maximum(stop, 0), KEY_BLOCK), PAGE_TOKENS)

    def factor(self, row: Value) -> Pointer:
        return (self.queries + row * query_bytes(self.layout)).view(F32)

    def query(self, row: Value) -> Pointer:
        return (self.factor(row) + CHANNELS).view(I8)


class Tile:
    def __init__(
        self, task: Task, dot: Dot, block: Block, fetchers: tuple[Fetcher, Fetcher], row: Value, height: Value
    ) -> None:
        self.task, self.dot, self.layout, self.block, self.row, self.height = task, dot, task.layout, block, row, height
        (self.first, self.stop), (self.coming_values, self.coming_keys) = (
            task.pages(block.number, row, height),
            fetchers,
        )
        self.origin = block.number * KEY_BLOCK + self.first * PAGE_TOKENS  # the key that the first score is for
        self.scores, self.weights = (Matrix(local(F32, TILE_ROWS * _STRIDE).address, value(_STRIDE)) for _ in "ab")
        # For each row: the factors for its values so far and for this block's, and the unit of its integer weights.
        self.factors = Matrix(local(F32, 3 * TILE_ROWS).address, value(3))

    def attend(self, heights: Iterable[int]) -> None:
        with when(self.first < self.stop):
            for rows in cases(self.height, heights):
                self._score(rows)
                if self.task.by_distance == "disentangled":
                    self._add_disentangled(rows)
            self._softmax()
            for rows in cases(self.height, heights):
                self._weigh(rows)

    def _vectors(self, rows: int) -> int:
        """Fewer rows take more columns, so that there are sums enough to hide the instructions' latency."""
        target = self.dot.target
        if self.layout.packing:  # decoding hides it
            return target.vectors
        if target.vectors > 2:
            return 8 if rows == 1 and target.lanes < PAGE_TOKENS else target.vectors
        return 8 if rows == 1 else 4 if rows <= (2 if self.dot.integer else 3) else 2

    def _unroll(self, rows: int, steps: int) -> int:
        return math.gcd(steps, min(4, (16 if rows <= 3 else 8) // self.dot.depth))

    def _score(self, rows: int) -> None:
        task, dot, layout, block = self.task, self.dot, self.layout, self.block
        columns = [divmod(index * dot.lanes, PAGE_TOKENS) for index in range(self._vectors(rows))]
        page_count, query, steps = columns[-1][0] + 1, task.query(self.row), layout.key_channels // dot.depth
        unroll, past_the_end = self._unroll(rows, steps), BLOCK_PAGES if layout.predicted else self.first
        for page in loop(self.first, self.stop + int(layout.predicted), page_count):
            pages = [select(page + index < self.stop, page + index, past_the_end) for index in range(page_count)]
            keys, totals = [block.keys(each) for each in pages], dot.sums(rows, len(columns))
            for begin in loop(0, steps, unroll):
                self.coming_values.after(page_count * unroll / steps)
                lines, inputs = [at + begin * LINE for at in keys], query + begin * (4 * dot.parts)
                for step in range(unroll):
                    queries = [inputs + (index * query_bytes(layout) + 4 * dot.parts * step) for index in range(rows)]
                    dot.step(totals, queries, [lines[later] + (LINE * step + 4 * at) for later, at in columns])
            for index, sums in enumerate(totals):
                factor = task.factor(self.row + index)[0]
                scores = self.scores[index] + (page - self.first) * PAGE_TOKENS
                for (later, at), total in zip(columns, sums, strict=True):
                    score = total.to(F32) * factor
                    if layout.unit_bytes:
                        score = score * (block.key_units(pages[later]) + at).load(dot.lanes)
                    (scores + (later * PAGE_TOKENS + at)).store(score)

    def _softmax(self) -> None:
        """Each pass covers every row before the next begins, so that one row's reductions overlap another's."""
        task, dot, count = self.task, self.dot, (self.stop - self.first) * PAGE_TOKENS
        peaks = local(F32, TILE_ROWS)
        self.block.read_value_units()
        for index in loop(self.height):
            if self.layout.predicted:
                self._add_predictions(self.scores[index], count)
            if task.by_distance == "bias":
                self._add_bias(self.row + index, self.scores[index])
            self._mask(self.row + index, self.scores[index], count)
            so_far = Variable(constant(F32, [_NOTHING] * PAGE_TOKENS))
            for key in loop(0, count, PAGE_TOKENS):
                so_far.set(maximum((self.scores[index] + key).load(PAGE_TOKENS), so_far))
            peaks[index] = so_far.reduce(maximum)
        for index in loop(self.height):
            scores, factors, highest = self.scores[index], self.factors[index], peaks[index]
            total, scaled_total = (Variable(zeros(F32, PAGE_TOKENS)) for _ in "ab")
            for key in loop(0, count, PAGE_TOKENS):
                weight = exp2((scores + key).load(PAGE_TOKENS) - highest, rough=self.layout.kv != "float32")
                total += weight
                if self.layout.unit_bytes:
                    weight = weight * (self.block.value_units(self.first) + key).load(PAGE_TOKENS)
                if dot.integer:
                    scaled_total += weight
                    (scores + key).store(weight)
                else:
                    dot.write_inputs(self.weights[index], key, weight)
            factors[0], factors[1] = task.state.admit(self.row + index, highest, total.sum())
            if dot.integer:  # the weights add up to one int16, so their products with values fit an int32
                factors[2] = maximum(scaled_total.sum() * (1 / Int16.LARGEST), 1e-30)
        if dot.integer:
            for index in loop(self.height):
                inverse = 1.0 / self.factors[index][2]
                for key in loop(0, count, PAGE_TOKENS):
                    dot.write_inputs(self.weights[index], key, (self.scores[index] + key).load(PAGE_TOKENS) * inverse)

    def _add_predictions(self, scores: Pointer, count: Value) -> None:
        """A prediction is a sum of stored keys, so its score is that sum of theirs. Nothing flows to an earlier key."""
        lanes, nothing = range(PAGE_TOKENS), zeros(F32, PAGE_TOKENS)
        for page in loop(self.first, self.stop):
            at = scores + (page - self.first) * PAGE_TOKENS
            own = at.load(PAGE_TOKENS)
            sums = own * constant(F32, GAINS)
            for span in (1, 2):
                sums += sums.shuffle((n - span if n % 4 >= span else PAGE_TOKENS for n in lanes), nothing)
            for span in (4, 8):
                sums += sums.shuffle((n - n % span - 1 if n & span else PAGE_TOKENS for n in lanes), nothing)
            at.store(fma(own, constant(F32, [1 - gain for gain in GAINS]), sums) + scores[count + page])

    def _mask(self, row: Value, scores: Pointer, count: Value) -> None:
        low, high = (key - self.origin for key in (self.task.first_key(row), self.task.stop_key(row)))
        for start, stop in ((0, minimum(low, count)), (maximum(high, 0) & -PAGE_TOKENS, count)):
            for key in loop(start, stop, PAGE_TOKENS):
                keys = constant(I32, range(PAGE_TOKENS)) + key.to(I32)
                seen = (keys >= low.to(I32)) & (keys < high.to(I32))
                (scores + key).store(select(seen, (scores + key).load(PAGE_TOKENS), float("-inf")))

    def _by_distance(self, row: Value, page: Value, table_rows: int) -> Pointer:
        """Where a page's keys are for one query, in the first of the `table_rows` that its head has."""
        task, width = self.task, self.task.table.stride
        distance = self.block.number * KEY_BLOCK + page * PAGE_TOKENS - task.position(row)
        head = task.head.number * task.sharing + row % task.sharing
        return task.table[head * table_rows] + minimum(maximum(width // 2 + distance, 0), width - PAGE_TOKENS)

    def _add_bias(self, row: Value, scores: Pointer) -> None:
        for page in loop(self.first, self.stop):
            at = scores + (page - self.first) * PAGE_TOKENS
            at.store(fma(self._by_distance(row, page, 1).load(PAGE_TOKENS), LOG2_E, at.load(PAGE_TOKENS)))

    def _add_disentangled(self, rows: int) -> None:
        """The rows go through the table together, since neighbours read nearly the same lines of it."""
        task, dim, width, lanes = self.task, self.layout.key_dim, self.task.table.stride, self.dot.lanes
        columns = range(0, PAGE_TOKENS, lanes)
        for page in loop(self.first, self.stop):
            tables = [self._by_distance(self.row + index, page, 2 * dim).held() for index in range(rows)]
            keys, totals = self.block.keys(page).view(F32), self.dot.sums(rows, len(columns))
            for channel in loop(dim):
                for n in (0, 1):  # the next page's: the table's rows are too many for the processor to follow
                    (tables[0] + (2 * channel + n) * width + 2 * PAGE_TOKENS).prefetch()
                page_keys = [(keys + channel * PAGE_TOKENS + column).load(lanes) for column in columns]
                for index, (table, sums) in enumerate(zip(tables, totals, strict=True)):
                    query = task.query(self.row + index).view(F32)[channel]
                    for column, key, total in zip(columns, page_keys, sums, strict=True):
                        for_key, for_query = ((table + (2 * channel + n) * width + column).load(lanes) for n in (0, 1))
                        total.set(pinned(fma(query, for_query, fma(key, for_key, total))))
            for index, sums in enumerate(totals):
                for column, total in zip(columns, sums, strict=True):
                    at = self.scores[index] + (page - self.first) * PAGE_TOKENS + column
                    at.store(fma(total, task.factor(self.row + index)[0], at.load(lanes)))

    def _weigh(self, rows: int) -> None:
        task, dot, layout = self.task, self.dot, self.layout
        widths = range(CHANNELS, self._vectors(rows) * dot.lanes + 1, CHANNELS)
        count = max(width for width in widths if layout.channels % width == 0) // dot.lanes
        steps = PAGE_TOKENS // dot.depth
        columns = [divmod(index * dot.lanes, CHANNELS) for index in range(count)]
        passes, run, unroll = (
            layout.channels // (count * dot.lanes),
            4 * count * dot.lanes * steps,
            self._unroll(rows, steps),
        )
        for number in loop(passes):
            totals = dot.sums(rows, count)
            for page in loop(self.first, self.stop):
                values = self.block.values(page) + number * run
                weights = self.weights[0].view(I8) + (page - self.first) * (steps * 4 * dot.parts)
                for begin in loop(0, steps, unroll):
                    self.coming_keys.after(unroll / steps / passes)
                    for step in (begin + later for later in range(unroll)):
                        inputs = [weights + step * (4 * dot.parts) + 4 * _STRIDE * index for index in range(rows)]
                        dot.step(
                            totals, inputs, [values + (step + later * steps) * LINE + 4 * at for later, at in columns]
                        )
            for index, sums in enumerate(totals):
                old, new = self.factors[index][0], self.factors[index][1]
                for vector, total in enumerate(sums):
                    block = total.to(F32) * self.factors[index][2] if dot.integer else total
                    task.state.add(self.row + index, (number * count + vector) * dot.lanes, block, old, new)
