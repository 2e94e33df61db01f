"""Where a head lies in the cache's pages, and the kernel that writes those of 32 or 16 bits.

A head's part of a page lies beside the same part of the next page, for a shelf of pages. A prompt's pages are
consecutive, so its keys are read in long runs, which the processor prefetches.
"""

from fourfold.backends.cpu.kernels.dots import Int16
from fourfold.backends.cpu.kernels.functions import ROUNDER, bfloat16_bits
from fourfold.backends.cpu.kernels.step import LIGHT_VALUES, Bytes, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language.control import loop, vectors
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I32,
    I64,
    Value,
    fma,
    maximum,
    minimum,
    round_up,
    select,
    value,
)
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.batch import PAGE_TOKENS
from fourfold.spec.packing import CHANNELS

SHELF = 16
_LARGEST = 3e38


class Group:
    """Rows at consecutive positions that read the same keys: one entry of a table of groups."""

    WORDS = 6

    def __init__(self, table: Table, index: Value) -> None:
        words = (table[index * self.WORDS + word] for word in range(self.WORDS))
        self.row, self.rows, self.position, self.floor, self.keys, self.pages = words  # keys from floor on exist


class Head:
    """Where one head of one cache lies, for one group."""

    def __init__(
        self,
        thread: Thread,
        layout: HeadLayout,
        pool: Pointer,  # the word that says where its pages are
        offset: Value,
        page_bytes: Value,
        number: Value,
        group: Group,
        passing_pages: Matrix,  # for keys that do not outlive the step, the table of their pages
    ) -> None:
        table = select(given(passing_pages), (passing_pages.first + 1).address, thread.records.address)
        start, pages = pool.view(I64)[0], Pointer(table, I32) + group.pages
        self.first = Pointer(start + (offset + number * layout.bytes) * SHELF, I8)
        self.layout, self.shelf_bytes, self.number, self.pages = layout, page_bytes * SHELF, number, pages

    def keys(self, index: Value) -> Pointer:
        return self._part(index, 0, self.layout.key_bytes)

    def values(self, index: Value) -> Pointer:
        return self._part(index, SHELF * self.layout.key_bytes, self.layout.value_bytes)

    def key_units(self, index: Value) -> Pointer:
        return (self.keys(index) + (self.layout.key_bytes - 4 * PAGE_TOKENS)).view(F32)

    def value_units(self, index: Value) -> Pointer:
        return (self.values(index) + (self.layout.value_bytes - 4 * PAGE_TOKENS)).view(F32)

    def _part(self, index: Value, start: int, size: int) -> Pointer:
        page = self.pages[index]
        return self.first + page // SHELF * self.shelf_bytes + (page % SHELF * size + start)


@kernel
def store(
    thread: Thread,
    groups: Table,  # split only at even positions, since two tokens share each word of 16-bit values
    tokens: Table,
    passing_pages: Matrix,
    pool: Bytes,
    offset: Value,
    page_bytes: Value,
    heads: Value,
    k: Matrix,
    v: Matrix,
    *,
    layout: HeadLayout,
) -> None:
    words = local(I32, round_up(layout.key_dim, CHANNELS))
    for task in thread.share(groups.count // Group.WORDS * heads, tokens.count * heads * layout.key_dim < LIGHT_VALUES):
        group, number = Group(groups, task // heads), task % heads
        head = Head(thread, layout, pool, offset, page_bytes, number, group, passing_pages)
        for index in loop(group.rows):
            row, position = group.row + index, group.position + index
            page, slot = position // PAGE_TOKENS, position % PAGE_TOKENS
            key, val = k[row] + number * layout.key_dim, v[row] + number * layout.value_dim
            key_unit = value_unit = value(1.0)
            if layout.kv == "int16":
                head.key_units(page)[slot] = key_unit = Int16.unit(key, layout.key_dim)
                head.value_units(page)[slot] = value_unit = Int16.unit(val, layout.value_dim)
            for channel, mask in vectors(layout.key_dim, CHANNELS):
                bits = _encode(layout, (key + channel).load(CHANNELS, mask), key_unit)
                if layout.depth == 2:
                    bits = bits.shuffle(range(0, CHANNELS, 2)) | bits.shuffle(range(1, CHANNELS, 2)) << 16
                (words + channel // layout.depth).store(bits)
            keys = head.keys(page).view(I32) + slot
            for step in range(layout.key_steps):
                (keys + step * PAGE_TOKENS).store((words + step).load(1))
            values = head.values(page).view(I32) + slot // layout.depth * CHANNELS
            for channel, mask in vectors(layout.value_dim, CHANNELS):
                bits = _encode(layout, (val + channel).load(CHANNELS, mask), value_unit)
                run = values + channel * (PAGE_TOKENS // layout.depth)
                if layout.depth == 2:
                    bits = select((slot % 2).equals(0), bits, run.load(CHANNELS) & 0xFFFF | bits << 16)
                run.store(bits)


def _encode(layout: HeadLayout, x: Value, unit: Value) -> Value:
    """The stored bits of each number, at the low end of 32."""
    if layout.kv == "int16":
        return fma(x, 1.0 / unit, ROUNDER).view(I32) & 0xFFFF
    # Unseen slots are weighted by zero, so a NaN that one request left in a page would reach the next.
    x = minimum(maximum(x, -_LARGEST), _LARGEST)
    return bfloat16_bits(x) if layout.kv == "bfloat16" else x.view(I32)
