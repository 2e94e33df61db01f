"""All the heads of a token read the same rows. So heads lie across a vector, and a row's numbers are spread over it."""

from collections.abc import Iterator

from fourfold.backends.cpu.kernels.dots import TILE_ROWS, Dot
from fourfold.backends.cpu.language.control import loop
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import F32, I8, Index, Value, Variable, current, minimum, zeros

HEADS = 16  # in a panel, which is [channels, HEADS]
ROWS = 8 * TILE_ROWS  # of a cache, decoded at a time
GAP = 16  # after each decoded row, so that rows do not fall on the same cache sets


def heads_of(panel: Value, heads: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over a panel's heads: each one's lane and number."""
    for lane in loop(minimum(HEADS, heads - panel * HEADS)):
        yield lane, panel * HEADS + lane


def clear(panel: Pointer, channels: Index) -> None:
    for channel in loop(channels):
        (panel + channel * HEADS).store(zeros(F32, HEADS))


def multiply(
    x: Pointer,
    rows: Value,
    row_stride: Index,
    steps: Value,
    stride: Index,
    panel: Pointer,
    out: Pointer,
    add: bool = False,
) -> None:
    """[rows, steps] by a panel of [steps, HEADS]. Whole tiles are read and written, so both need room past `rows`."""
    dot = Dot(current.target)
    columns = range(0, HEADS, dot.lanes)
    for first in loop(0, rows, TILE_ROWS):
        places = [[out + (first + row) * HEADS + column for column in columns] for row in range(TILE_ROWS)]
        sums = [[Variable(at.load(dot.lanes) if add else zeros(F32, dot.lanes)) for at in row] for row in places]
        for step in loop(steps):
            numbers = [(x + first * row_stride + step * stride + row * row_stride).view(I8) for row in range(TILE_ROWS)]
            dot.step(sums, numbers, [panel + step * HEADS + column for column in columns])
        for row_places, row_sums in zip(places, sums, strict=True):
            for place, total in zip(row_places, row_sums, strict=True):
                place.store(total)
