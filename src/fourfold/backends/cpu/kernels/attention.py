"""Attention over cache pages, for every visibility.

Keys are taken in blocks aligned to absolute position. Each block gives a softmax of its own, and the blocks are
merged in order. So the result is the same whether a query comes alone or in a prompt, and whether one thread does
its blocks or several do. The query heads that share a KV head are rows of one tile, so each key is read once.
"""

from fourfold.backends.cpu.kernels.dots import dot_for
from fourfold.backends.cpu.kernels.functions import LOG2_E
from fourfold.backends.cpu.kernels.matmul import Tiles
from fourfold.backends.cpu.kernels.pages import CHANNELS, Group, Head, HeadLayout, unit_by_length
from fourfold.backends.cpu.kernels.softmax import KEY_BLOCK, ByDistance, State, Task, Tile, query_bytes
from fourfold.backends.cpu.kernels.step import Bytes, Float, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.language import (
    I8,
    Pointer,
    Value,
    ceil_div,
    current,
    intrinsic,
    loop,
    select,
    value,
    vectors,
    when,
)

UNLIMITED = 1 << 30  # a distance


def scratch_bytes(layout: HeadLayout, rows: int) -> int:
    return rows * (State.row_bytes(layout) + query_bytes(layout))


@kernel
def attend(
    thread: Thread,
    groups: Table,
    split: Table,  # [pieces, rows]. With over one piece, each task does one block and `join` merges them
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
    dot, piece_count = dot_for(layout.kv, current.target), split[0]
    for index in thread.share(groups.count // Group.WORDS * heads * piece_count):
        whole, piece, is_split = index // piece_count, index % piece_count, piece_count > 1
        group, number = Group(groups, whole // heads), whole % heads
        rows = group.rows * sharing
        head = Head(thread, layout, pool, offset, page_bytes, number, group, passing_pages)
        own, shared = thread.scratch, pieces + index * split[1] * sharing * State.row_bytes(layout)
        state = State(Pointer(select(is_split, shared.address, own.address), I8), layout)
        queries = own + rows * State.row_bytes(layout)
        task = Task(dot, layout, group, head, sharing, (behind, ahead), by_distance, table, queries, state)
        state.clear(rows)
        for token in loop(group.rows):
            for member in loop(sharing):
                source = q[group.row + token] + (number * sharing + member) * layout.key_dim
                _prepare_query(task, token * sharing + member, source, scale)
        first, stop = task.first_key(value(0)) // KEY_BLOCK, ceil_div(task.stop_key(rows - 1), KEY_BLOCK)
        tiles = Tiles(rows)
        for block in loop(select(is_split, piece, first), select(is_split, piece + 1, stop)):
            for row, height in tiles:
                Tile(task, row, height, block).attend()
        with when(piece_count.equals(1)):
            _finish(state, layout, group, number, heads, sharing, partial, out)


def _prepare_query(task: Task, row: Value, source: Pointer, scale: Value) -> None:
    unit = unit_by_length(source, task.layout.key_dim) if task.dot.integer else value(1.0)
    task.factor(row)[0], inverse = unit * scale * LOG2_E, 1.0 / unit
    for channel, mask in vectors(task.layout.key_dim, CHANNELS):
        task.dot.write_inputs(task.query(row), channel, (source + channel).load(CHANNELS, mask) * inverse)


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
            row, head, results = token * sharing + member, number * sharing + member, out[group.row + token]
            highest, denominator = state.totals(row)
            inverse = 1.0 / denominator
            for channel, mask in vectors(layout.value_dim, lanes):
                mean = (state.values(row) + channel).load(lanes) * inverse
                (results + head * layout.value_dim + channel).store(mean, mask)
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
                old, new = state.admit(row, *piece.totals(row))
                for channel in loop(0, layout.channels, CHANNELS):
                    state.add(row, channel, (piece.values(row) + channel).load(CHANNELS), old, new)
        _finish(state, layout, group, whole % heads, heads, sharing, partial, out)
