"""Attention over cache pages, for every visibility.

Keys are taken in blocks aligned to absolute position. Each block gives a softmax of its own, and the blocks are
merged in order. So the result is the same whether a query comes alone or in a prompt, and whether one thread does
its blocks or several do. The query heads that share a KV head are rows of one tile, so each key is read once.
"""

from dataclasses import dataclass
from typing import Literal

from fourfold.backends.cpu.kernels.dots import TILE_ROWS, Dot, dot_for
from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.matmul import Tiles
from fourfold.backends.cpu.kernels.pages import CHANNELS, Group, Head, HeadLayout
from fourfold.backends.cpu.kernels.step import Bytes, Float, Floats, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.language import (
    F32,
    I8,
    I32,
    Pointer,
    Value,
    Variable,
    cases,
    ceil_div,
    constant,
    current,
    fma,
    intrinsic,
    local,
    loop,
    maximum,
    minimum,
    round_up,
    select,
    value,
    vectors,
    when,
    zeros,
)
from fourfold.batch import PAGE_TOKENS

KEY_BLOCK = 256
_STRIDE = KEY_BLOCK + 7 * PAGE_TOKENS  # of a row of scores. Tiles write whole groups of pages, so it has room to spare
UNLIMITED = 1 << 30  # a distance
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

    def clear(self, rows: Value) -> None:
        for row in loop(rows):
            self.values(row).store(zeros(F32, self.channels + CHANNELS))
            self.values(row)[self.channels] = _NOTHING

    def admit(self, row: Value, highest: Value, denominator: Value) -> tuple[Value, Value]:
        """Count in one more block. Returns the factors for the values so far and for the block's."""
        totals = self.values(row) + self.channels
        before = totals[0]
        both = maximum(before, highest)
        factors = exp2(before.spread(2).shuffle((0, 2), highest.spread(2)) - both)
        old, new = factors.reduce(lambda first, _: first), factors.reduce(lambda _, second: second)
        totals[0], totals[1] = both, fma(denominator, new, totals[1] * old)
        return old, new


def scratch_bytes(layout: HeadLayout, rows: int) -> int:
    return rows * (State.row_bytes(layout) + 4 * round_up(layout.key_dim, CHANNELS))


@dataclass
class _Task:
    """One KV head, and the rows of a group that read it: row = token * sharing + query head."""

    dot: Dot
    layout: HeadLayout
    group: Group
    head: Head
    number: Value
    sharing: Value
    behind: Value
    ahead: Value
    scale: Value
    by_distance: ByDistance
    table: Pointer
    table_width: Value
    queries: Pointer
    state: State

    def position(self, row: Value) -> Value:
        return self.group.position + row // self.sharing

    def first_key(self, row: Value) -> Value:
        return maximum(self.position(row) - self.behind, 0)

    def stop_key(self, row: Value) -> Value:
        return minimum(self.position(row) + self.ahead + 1, self.group.keys)

    def query(self, row: Value) -> Pointer:
        return self.queries + row * (4 * round_up(self.layout.key_dim, CHANNELS))


@kernel
def attend(
    thread: Thread,
    groups: Table,
    pages: Table,
    split: Table,  # [pieces, rows]. With over one piece, each task does one block and `join` merges them
    pool: Bytes,
    offset: Value,
    page_bytes: Value,
    heads: Value,
    sharing: Value,
    behind: Value,
    ahead: Value,
    scale: Float,
    table: Floats,
    table_width: Value,
    q: Matrix,
    pieces: Bytes,
    partial: Value,
    out: Matrix,
    *,
    layout: HeadLayout,
    by_distance: ByDistance,
) -> None:
    dot, piece_count = dot_for(layout.kv, current.target), split[0]
    for index in thread.share(groups.count // Group.WORDS * heads * piece_count):
        whole, piece, is_split = index // piece_count, index % piece_count, piece_count > 1
        group, number = Group(groups, whole // heads), whole % heads
        rows = group.rows * sharing
        head = Head(thread, pool, offset + number * layout.bytes, page_bytes, pages.items + group.pages)
        own, shared = thread.scratch, pieces + index * split[1] * sharing * State.row_bytes(layout)
        state = State(Pointer(select(is_split, shared.address, own.address), I8), layout)
        queries = own + rows * State.row_bytes(layout)
        task = _Task(
            dot,
            layout,
            group,
            head,
            number,
            sharing,
            behind,
            ahead,
            scale,
            by_distance,
            table,
            table_width,
            queries,
            state,
        )
        state.clear(rows)
        for token in loop(group.rows):
            for member in loop(sharing):
                source = q[group.row + token] + (number * sharing + member) * layout.key_dim
                for channel, mask in vectors(layout.key_dim, dot.lanes):
                    dot.write_inputs(
                        task.query(token * sharing + member), channel, (source + channel).load(dot.lanes, mask)
                    )
        first, stop = task.first_key(value(0)) // KEY_BLOCK, ceil_div(task.stop_key(rows - 1), KEY_BLOCK)
        for block in loop(select(is_split, piece, first), select(is_split, piece + 1, stop)):
            for row, height in Tiles(rows):
                _attend_tile(task, row, height, block * KEY_BLOCK)
        with when(piece_count.equals(1)):
            _finish(state, layout, group, number, heads, sharing, partial, out)


def _attend_tile(task: _Task, row: Value, height: Value, block: Value) -> None:
    first = maximum(task.first_key(row), block) // PAGE_TOKENS
    stop = ceil_div(minimum(task.stop_key(row + height - 1), block + KEY_BLOCK), PAGE_TOKENS)
    scores, weights = (Matrix(local(F32, TILE_ROWS * _STRIDE).address, value(_STRIDE)) for _ in range(2))
    factors = local(F32, 2 * TILE_ROWS)
    with when(first < stop):
        for rows in cases(height, range(1, TILE_ROWS + 1)):
            _score(task, row, rows, first, stop, scores)
        for index in loop(height):
            highest, total = _softmax(task, row + index, first, stop, scores[index], weights[index])
            factors[2 * index], factors[2 * index + 1] = task.state.admit(row + index, highest, total)
        for rows in cases(height, range(1, TILE_ROWS + 1)):
            _weigh(task, row, rows, first, stop, weights, factors)


def _tile_vectors(dot: Dot, rows: int) -> int:
    """Fewer rows take more columns, so that there are sums enough to hide the instructions' latency."""
    most = TILE_ROWS * dot.target.vectors // rows
    return max(dot.target.vectors, 4 if most >= 4 else 2) if rows > 1 else 8 if dot.lanes < 16 else 4


def _score(task: _Task, row: Value, rows: int, first: Value, stop: Value, scores: Matrix) -> None:
    dot, layout = task.dot, task.layout
    per_page = PAGE_TOKENS // dot.lanes
    page_count = _tile_vectors(dot, rows) // per_page
    for page in loop(first, stop, page_count):
        keys = [task.head.page(minimum(page + index, stop - 1)) for index in range(page_count)]
        totals = dot.sums(rows, page_count * per_page)
        for step in loop(layout.key_steps):
            lines = [key + step * (4 * PAGE_TOKENS) for key in keys]
            for line in lines:  # the values, which are read next
                (line + layout.key_bytes).prefetch(level=2)
            queries = [
                task.query(row) + index * 4 * round_up(layout.key_dim, CHANNELS) + step * (4 * dot.parts)
                for index in range(rows)
            ]
            dot.step(totals, queries, [line + 4 * dot.lanes * vector for line in lines for vector in range(per_page)])
        for index, sums in enumerate(totals):
            for vector, total in enumerate(sums):
                (scores[index] + (page - first) * PAGE_TOKENS + vector * dot.lanes).store(total * (task.scale * LOG2_E))


def _softmax(
    task: _Task, row: Value, first: Value, stop: Value, scores: Pointer, weights: Pointer
) -> tuple[Value, Value]:
    """Turn one row's scores, which are base-2 logarithms, into weights. Returns the highest, and the weights' sum."""
    origin, count = first * PAGE_TOKENS, (stop - first) * PAGE_TOKENS
    if task.by_distance:
        _add_distance_terms(task, row, first, stop, scores)
    low, high = task.first_key(row) - origin, task.stop_key(row) - origin
    for edge in (loop(0, minimum(low, count), PAGE_TOKENS), loop(maximum(high, 0) & -PAGE_TOKENS, count, PAGE_TOKENS)):
        for key in edge:
            keys = constant(I32, range(PAGE_TOKENS)) + key.to(I32)
            seen = (keys >= low.to(I32)) & (keys < high.to(I32))
            (scores + key).store(select(seen, (scores + key).load(PAGE_TOKENS), float("-inf")))
    peaks = Variable(constant(F32, [_NOTHING] * PAGE_TOKENS))
    for key in loop(0, count, PAGE_TOKENS):
        peaks.set(maximum((scores + key).load(PAGE_TOKENS), peaks))
    highest, total = peaks.reduce(maximum), Variable(zeros(F32, PAGE_TOKENS))
    for key in loop(0, count, PAGE_TOKENS):
        weight = exp2((scores + key).load(PAGE_TOKENS) - highest)
        total += weight
        task.dot.write_inputs(weights, key, weight)
    return highest, total.sum()


def _add_distance_terms(task: _Task, row: Value, first: Value, stop: Value, scores: Pointer) -> None:
    head, width, dim = task.number * task.sharing + row % task.sharing, task.table_width, task.layout.key_dim
    for page in loop(first, stop):
        column = minimum(maximum(page * PAGE_TOKENS - task.position(row) + width // 2, 0), width - PAGE_TOKENS)
        if task.by_distance == "bias":
            term = (task.table + head * width + column).load(PAGE_TOKENS)
        else:
            query, keys = task.query(row).view(F32), task.head.page(page).view(F32)
            of_key, of_query = (Variable(zeros(F32, PAGE_TOKENS)) for _ in range(2))
            for channel in loop(dim):
                both = task.table + (head * dim + channel) * 2 * width + column
                of_key.set(fma((keys + channel * PAGE_TOKENS).load(PAGE_TOKENS), both.load(PAGE_TOKENS), of_key))
                of_query.set(fma(query[channel], (both + width).load(PAGE_TOKENS), of_query))
            term = (of_key + of_query) * task.scale
        at = scores + (page - first) * PAGE_TOKENS
        at.store(fma(term, LOG2_E, at.load(PAGE_TOKENS)))


def _weigh(task: _Task, row: Value, rows: int, first: Value, stop: Value, weights: Matrix, factors: Pointer) -> None:
    dot, layout = task.dot, task.layout
    count = _tile_vectors(dot, rows)
    while layout.channels % (count * dot.lanes):
        count -= 1
    steps, line = PAGE_TOKENS // dot.depth, 4 * layout.channels
    last = (task.group.keys - 1) // PAGE_TOKENS
    for channel in loop(0, layout.channels, count * dot.lanes):
        totals = dot.sums(rows, count)
        for page in loop(first, stop):
            values = task.head.page(page) + layout.key_bytes + 4 * channel
            coming = task.head.page(minimum(page + KEY_BLOCK // PAGE_TOKENS, last)) + 4 * channel
            for step in loop(steps):
                for ahead in range(0, 4 * count * dot.lanes, 64):  # the next block's keys
                    (coming + step * line + ahead).prefetch(level=2)
                at = ((page - first) * steps + step) * (4 * dot.parts)
                columns = [values + step * line + 4 * dot.lanes * vector for vector in range(count)]
                dot.step(totals, [weights[index].view(I8) + at for index in range(rows)], columns)
        for index, sums in enumerate(totals):
            for vector, total in enumerate(sums):
                so_far = task.state.values(row + index) + channel + vector * dot.lanes
                so_far.store(fma(total, factors[2 * index + 1], so_far.load(dot.lanes) * factors[2 * index]))


def _finish(
    state: State,
    layout: HeadLayout,
    group: Group,
    number: Value,
    heads: Value,
    sharing: Value,
    partial: Value,
    out: Matrix,
) -> None:
    lanes = current.target.lanes
    for token in loop(group.rows):
        for member in loop(sharing):
            values, head, results = (
                state.values(token * sharing + member),
                number * sharing + member,
                out[group.row + token],
            )
            highest, denominator = values[layout.channels], values[layout.channels + 1]
            inverse = 1.0 / denominator
            for channel, mask in vectors(layout.value_dim, lanes):
                (results + head * layout.value_dim + channel).store((values + channel).load(lanes) * inverse, mask)
            with when(partial > 0):
                results[heads * sharing * layout.value_dim + head] = highest / LOG2_E + intrinsic("log", denominator)


@kernel
def join(
    thread: Thread,
    groups: Table,
    split: Table,
    heads: Value,
    sharing: Value,
    pieces: Bytes,
    partial: Value,
    out: Matrix,
    *,
    layout: HeadLayout,
) -> None:
    """Merge the blocks that `attend` shared out, exactly as it would have. Otherwise there is nothing to do."""
    piece_count, state = split[0], State(thread.scratch, layout)
    for whole in thread.share(select(piece_count > 1, groups.count // Group.WORDS * heads, 0)):
        group = Group(groups, whole // heads)
        state.clear(group.rows * sharing)
        for index in loop(whole * piece_count, (whole + 1) * piece_count):
            piece = State(pieces + index * split[1] * sharing * State.row_bytes(layout), layout)
            for row in loop(group.rows * sharing):
                values, so_far = piece.values(row), state.values(row)
                old, new = state.admit(row, values[layout.channels], values[layout.channels + 1])
                for channel in loop(0, layout.channels, CHANNELS):
                    merged = fma((values + channel).load(CHANNELS), new, (so_far + channel).load(CHANNELS) * old)
                    (so_far + channel).store(merged)
        _finish(state, layout, group, whole % heads, heads, sharing, partial, out)
