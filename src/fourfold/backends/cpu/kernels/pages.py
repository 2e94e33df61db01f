"""The layout of cache pages, and the kernel that writes them.

Attention is two matrix products whose weights are the keys and the values, so a page keeps each head's keys as
[steps over channels, 16 tokens, 4 bytes], then its values as [steps over tokens, channels, 4 bytes].
"""

from dataclasses import dataclass

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.kernels.functions import bfloat16_bits
from fourfold.backends.cpu.kernels.step import Bytes, Job, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language import (
    I8,
    I32,
    Pointer,
    Value,
    ceil_div,
    local,
    loop,
    maximum,
    minimum,
    round_up,
    select,
    vectors,
)
from fourfold.batch import PAGE_TOKENS

CHANNELS = 16  # values are padded to a multiple of this
_LARGEST = 3e38


@dataclass(frozen=True)
class HeadLayout:
    kv: KVFormat
    key_dim: int
    value_dim: int

    @property
    def depth(self) -> int:
        """Numbers in four bytes."""
        return 1 if self.kv == "float32" else 2

    @property
    def key_steps(self) -> int:
        return ceil_div(self.key_dim, self.depth)

    @property
    def key_bytes(self) -> int:
        return self.key_steps * PAGE_TOKENS * 4

    @property
    def channels(self) -> int:
        return round_up(self.value_dim, CHANNELS)

    @property
    def bytes(self) -> int:
        return self.key_bytes + PAGE_TOKENS // self.depth * self.channels * 4


class Group:
    """Rows at consecutive positions that read the same keys: one entry of a table of groups."""

    WORDS = 5

    def __init__(self, table: Table, index: Value) -> None:
        self.row, self.rows, self.position, self.keys, self.pages = (table[index * 5 + word] for word in range(5))


class Head:
    """Where one head of one cache lies, for one group."""

    def __init__(self, thread: Thread, pool: Pointer, offset: Value, page_bytes: Value, pages: Pointer) -> None:
        self.base = Pointer(select(given(pool), pool.address, thread.job[Job.PAGES]) + offset, I8)
        self.page_bytes, self.pages = page_bytes, pages

    def page(self, index: Value) -> Pointer:
        return self.base + self.pages[index] * self.page_bytes


@kernel
def store(
    thread: Thread,
    groups: Table,  # split only at even positions, since two tokens share each word of bfloat16 values
    pages: Table,
    pool: Bytes,  # 0 for the pages that outlive the step
    offset: Value,
    page_bytes: Value,
    heads: Value,
    k: Matrix,
    v: Matrix,
    *,
    layout: HeadLayout,
) -> None:
    words = local(I32, round_up(layout.key_dim, CHANNELS))
    for task in thread.share(groups.count // Group.WORDS * heads):
        group, number = Group(groups, task // heads), task % heads
        head = Head(thread, pool, offset + number * layout.bytes, page_bytes, pages.items + group.pages)
        for index in loop(group.rows):
            row, position = group.row + index, group.position + index
            page, slot = head.page(position // PAGE_TOKENS), position % PAGE_TOKENS
            for channel, mask in vectors(layout.key_dim, CHANNELS):
                key = _finite(k[row] + number * layout.key_dim + channel, mask)
                if layout.depth == 2:
                    bits = bfloat16_bits(key)
                    key = bits.shuffle(range(0, CHANNELS, 2)) | bits.shuffle(range(1, CHANNELS, 2)) << 16
                (words + channel // layout.depth).store(key)
            for step in range(layout.key_steps):
                (page.view(I32) + step * PAGE_TOKENS + slot).store((words + step).load(1))
            values = (page + layout.key_bytes).view(I32) + slot // layout.depth * layout.channels
            for channel, mask in vectors(layout.value_dim, CHANNELS):
                new = _finite(v[row] + number * layout.value_dim + channel, mask)
                if layout.depth == 2:
                    bits = bfloat16_bits(new)
                    new = select((slot % 2).equals(0), bits, (values + channel).load(CHANNELS) & 0xFFFF | bits << 16)
                (values + channel).store(new)


def _finite(at: Pointer, mask: Value | None) -> Value:
    """Unseen slots are weighted by zero, so a NaN that one request left in a page would reach the next."""
    return minimum(maximum(at.load(CHANNELS, mask), -_LARGEST), _LARGEST)
