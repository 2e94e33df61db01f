"""A batch as one array of integers, so that a step costs one copy to the GPU and its kernels depend on sizes alone.

The array holds a record for each span, then the token ids, the segment ids and the page tables.
"""

from array import array
from typing import NamedTuple

import triton.language as tl

from fourfold.batch import Batch, Rows

# A span's record has a (FIRST row, COUNT of rows, position of the first) for its TOKENS and for those READ, then a
# (LENGTH, where the page table starts in the array) for its OWN keys and for its SOURCE's.
TOKENS, READ, OWN, SOURCE, RECORD = (tl.constexpr(offset) for offset in (0, 3, 6, 8, 10))
FIRST, COUNT, START = (tl.constexpr(offset) for offset in range(3))
LENGTH, PAGES = (tl.constexpr(offset) for offset in range(2))
NO_PAGES = tl.constexpr(-1)

_SHALLOW = 128


class Shape(NamedTuple):
    """All that a step's launches depend on. Sizes are rounded up, so that many batches share one CUDA graph."""

    tokens: int
    read: int
    sequences: int
    one_token: bool  # no span has more than one
    one_read: bool
    own_depth: int  # the most keys that a span has, to a power of four
    source_depth: int

    def rows(self, rows: Rows) -> int:
        return getattr(self, rows)

    @property
    def tokens_at(self) -> int:
        """The records end with one more than there are sequences, which tells where the padding starts."""
        return _aligned((self.sequences + 1) * RECORD.value)

    @property
    def segments_at(self) -> int:
        return self.tokens_at + _aligned(self.tokens)


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return count + 3 & -4


def _bucket(count: int) -> int:
    """Powers of two up to 64, where a step's time hardly depends on its rows, then steps of an eighth or less."""
    if count <= 64:
        return 1 << max(0, count - 1).bit_length()
    step = max(32, 1 << (count - 1).bit_length() - 4)
    return count + step - 1 & -step


def _depth(keys: int) -> int:
    depth = _SHALLOW
    while depth < keys:
        depth *= 4
    return depth


def tabulate(batch: Batch) -> tuple[Shape, "array[int]", int]:
    """The batch's shape, its tables, and how many of its tokens are read."""
    spans = batch.spans
    lengths, reads = batch.lengths("tokens"), batch.lengths("read")
    total, read = sum(lengths), sum(reads)
    shape = Shape(
        _bucket(total),
        _bucket(read),
        _bucket(len(spans)),
        total == len(spans),
        max(reads) <= 1,
        _depth(max([span.stop for span in spans])),
        _depth(max([span.source_length for span in spans])),
    )
    tokens_at, segments_at = shape.tokens_at, shape.segments_at
    tables = array("i", [0]) * (2 * segments_at - tokens_at)
    records: list[int] = []
    row = read_row = 0
    for span, length, count in zip(spans, lengths, reads, strict=True):
        tables[tokens_at + row : tokens_at + row + length] = array("i", span.tokens)
        if span.segments:
            tables[segments_at + row : segments_at + row + length] = array("i", span.segments)
        start, pages_at = span.start, len(tables)
        records += (row, length, start, read_row, count, start + span.read.start)
        records += (start + length, pages_at if span.pages else NO_PAGES.value)
        records += (span.source_length, pages_at + len(span.pages))
        tables.extend(span.pages)
        tables.extend(span.source_pages)
        row, read_row = row + length, read_row + count
    records += (row, 0, 0, read_row, 0, 0, 0, NO_PAGES.value, 0, 0) * (shape.sequences + 1 - len(spans))
    tables[: len(records)] = array("i", records)
    return shape, tables, read
