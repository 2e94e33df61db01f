"""One tile of attention: up to six queries against one block of keys, merged into their softmax so far."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Literal

from fourfold.backends.cpu.kernels.dots import TILE_ROWS, Dot, Int16
from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.pages import CHANNELS, SHELF, Group, Head, HeadLayout
from fourfold.backends.cpu.kernels.step import Matrix
from fourfold.backends.cpu.language import (
    F32,
    I8,
    I32,
    Index,
    Pointer,
    Value,
    Variable,
    cases,
    ceil_div,
    constant,
    fma,
    local,
    loop,
    maximum,
    minimum,
    round_up,
    select,
    value,
    when,
    zeros,
)
from fourfold.batch import PAGE_TOKENS

KEY_BLOCK = 256
_STRIDE = KEY_BLOCK + 3 * PAGE_TOKENS  # of a row of scores. Tiles write up to four pages at once
_LINE = 4 * PAGE_TOKENS
_FEW_ROWS, _STREAMS = 4, 4  # a tile of few rows waits on memory, so it prefetches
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

    def factor(self, row: Value) -> Pointer:
        return (self.queries + row * query_bytes(self.layout)).view(F32)

    def query(self, row: Value) -> Pointer:
        return (self.factor(row) + CHANNELS).view(I8)


class Tile:
    def __init__(self, task: Task, row: Value, height: Value, block: Value) -> None:
        self.task, self.dot, self.layout, self.row, self.height = task, task.dot, task.layout, row, height
        self.first = maximum(task.first_key(row), block * KEY_BLOCK) // PAGE_TOKENS
        self.stop = ceil_div(minimum(task.stop_key(row + height - 1), (block + 1) * KEY_BLOCK), PAGE_TOKENS)
        self.scores, self.weights = (Matrix(local(F32, TILE_ROWS * _STRIDE).address, value(_STRIDE)) for _ in "ab")
        # For each row: the factors for its values so far and for this block's, and the unit of its integer weights.
        self.factors = Matrix(local(F32, 3 * TILE_ROWS).address, value(3))

    def attend(self) -> None:
        with when(self.first < self.stop):
            for rows in cases(self.height, range(1, TILE_ROWS + 1)):
                self._score(rows)
            self._softmax()
            for rows in cases(self.height, range(1, TILE_ROWS + 1)):
                self._weigh(rows)

    def _vectors(self, rows: int) -> int:
        """Fewer rows take more columns, so that there are sums enough to hide the instructions' latency."""
        target = self.dot.target
        if target.vectors > 2:
            return 8 if rows == 1 and target.lanes < PAGE_TOKENS else target.vectors
        return 8 if rows == 1 else 4 if rows <= (2 if self.dot.integer else 3) else 2

    def _score(self, rows: int) -> None:
        task, dot, layout = self.task, self.dot, self.layout
        columns = [divmod(index * dot.lanes, PAGE_TOKENS) for index in range(self._vectors(rows))]
        page_count, query = columns[-1][0] + 1, task.query(self.row)
        unroll = math.gcd(layout.key_steps, _STREAMS)
        for page in loop(self.first, self.stop, page_count):
            pages = [minimum(page + index, self.stop - 1) for index in range(page_count)]
            keys, totals = [task.head.keys(each) for each in pages], dot.sums(rows, len(columns))
            coming = []
            if rows <= _FEW_ROWS:
                for stream in range(_STREAMS):
                    wanted, share = _streamed(self.first, self.stop, stream, page - self.first, _STREAMS)
                    coming.append(task.head.values(wanted) + share * (layout.value_bytes // _STREAMS))
            for begin in loop(0, layout.key_steps, unroll):
                lines, inputs = [at + begin * _LINE for at in keys], query + begin * (4 * dot.parts)
                for step in range(unroll):
                    for values, later in product(coming[step::unroll], range(page_count)):
                        (values + begin * (page_count * _LINE // _STREAMS) + later * _LINE).prefetch()
                    queries = [inputs + (index * query_bytes(layout) + 4 * dot.parts * step) for index in range(rows)]
                    dot.step(totals, queries, [lines[later] + (_LINE * step + 4 * at) for later, at in columns])
            for index, sums in enumerate(totals):
                factor, scores = (
                    task.factor(self.row + index)[0],
                    self.scores[index] + (page - self.first) * PAGE_TOKENS,
                )
                for (later, at), total in zip(columns, sums, strict=True):
                    score = total.to(F32) * factor
                    if dot.integer:
                        score = score * ((keys[later] + layout.key_steps * _LINE).view(F32) + at).load(dot.lanes)
                    (scores + (later * PAGE_TOKENS + at)).store(score)

    def _softmax(self) -> None:
        """Each pass covers every row before the next begins, so that one row's reductions overlap another's."""
        task, dot, count = self.task, self.dot, (self.stop - self.first) * PAGE_TOKENS
        peaks = local(F32, TILE_ROWS)
        for index in loop(self.height):
            if task.by_distance:
                self._add_distance_terms(self.row + index, self.scores[index])
            self._mask(self.row + index, self.scores[index], count)
            so_far = Variable(constant(F32, [_NOTHING] * PAGE_TOKENS))
            for key in loop(0, count, PAGE_TOKENS):
                so_far.set(maximum((self.scores[index] + key).load(PAGE_TOKENS), so_far))
            peaks[index] = so_far.reduce(maximum)
        if dot.integer:
            value_units = local(F32, KEY_BLOCK)
            for page in loop(self.first, self.stop):
                # Slots that were never written may hold anything.
                units = minimum(maximum(task.head.value_units(page).load(PAGE_TOKENS), 0.0), 1e30)
                (value_units + (page - self.first) * PAGE_TOKENS).store(units)
        for index in loop(self.height):
            scores, factors, highest = self.scores[index], self.factors[index], peaks[index]
            total, scaled_total = (Variable(zeros(F32, PAGE_TOKENS)) for _ in "ab")
            for key in loop(0, count, PAGE_TOKENS):
                weight = exp2((scores + key).load(PAGE_TOKENS) - highest, rough=self.layout.kv != "float32")
                total += weight
                if dot.integer:
                    weight = weight * (value_units + key).load(PAGE_TOKENS)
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

    def _mask(self, row: Value, scores: Pointer, count: Value) -> None:
        low, high = (key - self.first * PAGE_TOKENS for key in (self.task.first_key(row), self.task.stop_key(row)))
        for start, stop in ((0, minimum(low, count)), (maximum(high, 0) & -PAGE_TOKENS, count)):
            for key in loop(start, stop, PAGE_TOKENS):
                keys = constant(I32, range(PAGE_TOKENS)) + key.to(I32)
                seen = (keys >= low.to(I32)) & (keys < high.to(I32))
                (scores + key).store(select(seen, (scores + key).load(PAGE_TOKENS), float("-inf")))

    def _add_distance_terms(self, row: Value, scores: Pointer) -> None:
        task, dim, width = self.task, self.layout.key_dim, self.task.table.stride
        head, shift = task.head.number * task.sharing + row % task.sharing, width // 2 - task.position(row)
        for page in loop(self.first, self.stop):
            column = minimum(maximum(page * PAGE_TOKENS + shift, 0), width - PAGE_TOKENS)
            at = scores + (page - self.first) * PAGE_TOKENS
            if task.by_distance == "bias":
                at.store(fma((task.table[head] + column).load(PAGE_TOKENS), LOG2_E, at.load(PAGE_TOKENS)))
                continue
            query, keys = task.query(row).view(F32), task.head.keys(page).view(F32)
            of_key, of_query = (Variable(zeros(F32, PAGE_TOKENS)) for _ in "ab")
            for channel in loop(dim):
                both = task.table[(head * dim + channel) * 2] + column
                of_key.set(fma((keys + channel * PAGE_TOKENS).load(PAGE_TOKENS), both.load(PAGE_TOKENS), of_key))
                of_query.set(fma(query[channel], (both + width).load(PAGE_TOKENS), of_query))
            at.store(fma(of_key + of_query, task.factor(row)[0], at.load(PAGE_TOKENS)))

    def _weigh(self, rows: int) -> None:
        task, dot, layout = self.task, self.dot, self.layout
        count = max(n for n in range(1, self._vectors(rows) + 1) if layout.channels % (n * dot.lanes) == 0)
        steps, line = PAGE_TOKENS // dot.depth, 4 * layout.channels
        passes, run = layout.channels // (count * dot.lanes), 4 * count * dot.lanes
        # The keys that come next are this head's next block, or else the next head's.
        pages, following = ceil_div(task.group.keys, PAGE_TOKENS), round_up(self.stop, KEY_BLOCK // PAGE_TOKENS)
        next_first, next_head = (
            select(following < pages, following, 0),
            select(following < pages, 0, layout.bytes * SHELF),
        )
        next_stop = minimum(next_first + KEY_BLOCK // PAGE_TOKENS, pages)
        for number in loop(passes):
            totals = dot.sums(rows, count)
            for page in loop(self.first, self.stop):
                values = task.head.values(page) + number * run
                weights = self.weights[0].view(I8) + (page - self.first) * (steps * 4 * dot.parts)
                turn = number * (self.stop - self.first) + page - self.first
                wanted, share = _streamed(next_first, next_stop, turn % _STREAMS, turn // _STREAMS, passes)
                coming = task.head.keys(wanted) + next_head + share * (layout.key_bytes // passes)
                for begin in loop(0, steps, 4):
                    for step in (begin + later for later in range(4)):
                        for ahead in range(0, run if rows <= _FEW_ROWS else 0, _LINE):
                            (coming + step * run + ahead).prefetch()
                        inputs = [weights + step * (4 * dot.parts) + 4 * _STRIDE * index for index in range(rows)]
                        dot.step(totals, inputs, [values + step * line + 4 * dot.lanes * n for n in range(count)])
            for index, sums in enumerate(totals):
                old, new = self.factors[index][0], self.factors[index][1]
                for vector, total in enumerate(sums):
                    block = total.to(F32) * self.factors[index][2] if dot.integer else total
                    task.state.add(self.row + index, (number * count + vector) * dot.lanes, block, old, new)


def _streamed(first: Value, stop: Value, stream: Index, turn: Value, shares: int) -> tuple[Value, Value]:
    """The page, and the share of it, to prefetch. Pages are dealt to several streams, which memory serves faster."""
    return minimum(first + ceil_div(stop - first, _STREAMS) * stream + turn // shares, stop - 1), turn % shares
