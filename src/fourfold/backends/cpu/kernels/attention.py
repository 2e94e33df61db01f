"""Attention over cache pages, for every visibility.

Keys are taken in blocks aligned to absolute position. Each block gives a softmax of its own, and the blocks are
merged in order. So the result is the same whether a query comes alone or in a prompt, and whether one thread does
its blocks or several do. The query heads that share a KV head are rows of one tile, so each key is read once.
"""

import math

from fourfold.backends.cpu.kernels.blocks import BLOCK_PAGES, KEY_BLOCK, Block, Coming, Fetcher, expanded_bytes
from fourfold.backends.cpu.kernels.codes import Packed, cache_dot
from fourfold.backends.cpu.kernels.dots import TILE_ROWS, Int16
from fourfold.backends.cpu.kernels.functions import LOG2_E
from fourfold.backends.cpu.kernels.matmul import Tiles
from fourfold.backends.cpu.kernels.packed import rotated
from fourfold.backends.cpu.kernels.pages import SHELF, Group, Head
from fourfold.backends.cpu.kernels.softmax import ByDistance, State, Task, Tile, query_bytes
from fourfold.backends.cpu.kernels.step import Bytes, Float, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.language.control import either, loop, vectors, when
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import (
    I8,
    Value,
    ceil_div,
    current,
    intrinsic,
    maximum,
    minimum,
    select,
    value,
)
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.spec.packing import CHANNELS

UNLIMITED = 1 << 30  # a distance
SPLIT_CAPACITY = 2048  # blocks of keys, times their tokens, that may be shared out at once
_SPLIT_ROWS = 8  # the most tokens, for each thread, whose keys are shared out
_SPLIT_GROUPS = 4  # the most groups, for each thread: more keep all the threads busy as they are
_MANY_ROWS = 20  # from here on, a packed block is decoded once for all tiles, which have five or six rows


def scratch_bytes(layout: HeadLayout, rows: int) -> int:
    return expanded_bytes(layout) + rows * (State.row_bytes(layout) + query_bytes(layout))


def _piece_count(thread: Thread, groups: Table, most: Table, behind: Value) -> Value:
    """With few queries and many keys in sight, each block has a softmax of its own, and `join` merges them."""
    count, keys, rows = groups.count // Group.WORDS, most[0], most[1]
    blocks = minimum(ceil_div(keys, KEY_BLOCK), ceil_div(behind + rows - 1, KEY_BLOCK) + 1)
    few = (count <= _SPLIT_GROUPS * thread.threads) & (count * rows <= _SPLIT_ROWS * thread.threads)
    worthwhile = few & (thread.threads > 1) & (behind >= KEY_BLOCK)
    return select(worthwhile & (count * blocks * rows <= SPLIT_CAPACITY), maximum(blocks, 1), 1)


@kernel
def attend(
    thread: Thread,
    groups: Table,
    most: Table,
    passing_pages: Matrix,
    pool: Bytes,
    offset: Value,
    page_bytes: Value,
    heads: Value,
    sharing: Value,
    behind: Value,
    ahead: Value,
    scale: Float,
    table: Matrix,
    q: Matrix,
    pieces: Bytes,
    partial: Value,
    out: Matrix,
    *,
    layout: HeadLayout,
    by_distance: ByDistance,
) -> None:
    dot, piece_count = cache_dot(layout, current.target), _piece_count(thread, groups, most, behind)
    shares, is_split = minimum(piece_count, 2 * thread.threads), piece_count > 1  # of each group's and head's pieces
    for index in thread.share(groups.count // Group.WORDS * heads * shares):
        whole, share = index // shares, index % shares
        group, number = Group(groups, whole // heads), whole % heads
        rows, own = group.rows * sharing, thread.scratch + expanded_bytes(layout)
        head = Head(thread, layout, pool, offset, page_bytes, number, group, passing_pages)
        queries, state = own + rows * State.row_bytes(layout), State(own, layout)
        task = Task(dot, layout, group, head, sharing, (behind, ahead), by_distance, table, queries, state)
        for token in loop(group.rows):
            for member in loop(sharing):
                source = q[group.row + token] + (number * sharing + member) * layout.key_dim
                _prepare_query(task, token * sharing + member, source, scale)
        first, stop = task.first_key(value(0)) // KEY_BLOCK, ceil_div(task.stop_key(rows - 1), KEY_BLOCK)
        for piece in loop(piece_count * share // shares, piece_count * (share + 1) // shares):
            shared = pieces + (whole * piece_count + piece) * most[1] * sharing * State.row_bytes(layout)
            task.state = State(Pointer(select(is_split, shared.address, own.address), I8), layout)
            task.state.clear(rows)
            for block in loop(first + piece, select(is_split, minimum(first + piece + 1, stop), stop)):
                _attend_block(task, rows, block, select(block + 1 < stop, block + 1, first), thread.scratch)
        with when(piece_count.equals(1)):
            for token in loop(group.rows):
                for member in loop(sharing):
                    row, query_head = token * sharing + member, number * sharing + member
                    _finish(state, layout, row, query_head, heads * sharing, partial, out[group.row + token])


def _attend_block(task: Task, rows: Value, number: Value, following: Value, room: Pointer) -> None:
    """`following` is the block that comes next: this head's, or else the first of the next head."""
    dot, layout, head = task.dot, task.layout, task.head
    tiles, block = Tiles(rows), Block(head, number, *task.pages(number, value(0), rows))
    this = Coming(number * BLOCK_PAGES + block.first, maximum(block.stop - block.first, 0), value(0))
    first, stop = task.pages(following, value(0), rows)
    shift = select(following > number, 0, layout.bytes * SHELF)
    later = Coming(following * BLOCK_PAGES + first, maximum(stop - first, 0), shift)
    # One tile fetches its own values while it scores. Several have time to fetch a whole block ahead.
    soon, work = (
        Coming(*(select(tiles.count > 1, *pair) for pair in zip(later, this, strict=True))),
        this.pages * tiles.count,
    )
    coming = Fetcher(head.values, layout.value_bytes, soon, work), Fetcher(head.keys, layout.key_bytes, later, work)
    for many in either(rows >= _MANY_ROWS) if isinstance(dot, Packed) else [False]:
        reading, heights = dot, range(1, TILE_ROWS + 1)
        if many and isinstance(dot, Packed):
            block.expand(dot, room)
            reading, heights = dot.plain, heights[-2:]
        for row, height in tiles:
            Tile(task, reading, block, coming, row, height).attend(heights)


def _prepare_query(task: Task, row: Value, source: Pointer, scale: Value) -> None:
    dot, dim, unit = task.dot, task.layout.key_dim, value(1.0)
    if isinstance(dot, Packed):
        source, dim = rotated(source, dim), task.layout.key_channels
    if dot.integer:
        unit = Int16.unit(source, dim)
    if isinstance(dot, Packed) and dot.integer:  # a packed key may be longer than an int16, so the query is shorter
        longest = 2**31 / (dot.code.largest * dot.code.gain * math.sqrt(dim)) - math.sqrt(dim)
        unit = unit * max(1.0, Int16.LARGEST / longest)
    task.factor(row)[0], inverse = unit * scale * LOG2_E, 1.0 / unit
    for channel, mask in vectors(dim, CHANNELS):
        dot.write_inputs(task.query(row), channel, (source + channel).load(CHANNELS, mask) * inverse)


def _finish(
    state: State, layout: HeadLayout, row: Value, head: Value, heads: Value, partial: Value, out: Pointer
) -> None:
    """Write one query head's result. If it saw no key, that is zeros, and a share of nothing in a merged softmax."""
    lanes, (highest, total) = current.target.lanes, state.totals(row)
    denominator = maximum(1.0, total)  # the highest score's weight is 1
    inverse = 1.0 / denominator
    values = rotated(state.values(row), layout.channels) if layout.packing else state.values(row)
    for channel, mask in vectors(layout.value_dim, lanes):
        (out + head * layout.value_dim + channel).store((values + channel).load(lanes) * inverse, mask)
    with when(partial > 0):
        out[heads * layout.value_dim + head] = highest / LOG2_E + intrinsic("log", denominator)


@kernel
def join(
    thread: Thread,
    groups: Table,
    most: Table,
    heads: Value,
    sharing: Value,
    behind: Value,
    pieces: Bytes,
    partial: Value,
    out: Matrix,
    *,
    layout: HeadLayout,
) -> None:
    """Merge the blocks that `attend` shared out, exactly as it would have. Otherwise there is nothing to do."""
    piece_count, state = _piece_count(thread, groups, most, behind), State(thread.scratch, layout)
    wholes = groups.count // Group.WORDS * heads
    shares = minimum(ceil_div(thread.threads, maximum(wholes, 1)), most[1] * sharing)  # of each one's rows
    for task in thread.share(select(piece_count > 1, wholes * shares, 0)):
        whole, group = task // shares, Group(groups, task // shares // heads)
        first, stop = (group.rows * sharing * (task % shares + end) // shares for end in (0, 1))
        state.clear(stop - first)
        for index in loop(whole * piece_count, (whole + 1) * piece_count):
            piece = State(pieces + index * most[1] * sharing * State.row_bytes(layout), layout)
            for row in loop(first, stop):
                old, new = state.admit(row - first, *piece.totals(row))
                for channel in loop(0, layout.channels, CHANNELS):
                    state.add(row - first, channel, (piece.values(row) + channel).load(CHANNELS), old, new)
        for row in loop(first, stop):
            head = whole % heads * sharing + row % sharing
            _finish(state, layout, row - first, head, heads * sharing, partial, out[group.row + row // sharing])
