"""A batch as one array of integers, so that a step costs one copy to the GPU and its kernels depend on sizes alone.

The array holds blocks of records, then the token ids, the segment ids and the page tables. A block has a record for
each span, and one more for the padding rows. There is a block for each kind of cache, and for each kind of rows.
"""

from array import array
from collections.abc import Iterable
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

import triton.language as tl

from fourfold.batch import PAGE_TOKENS, Batch, Rows

CacheKind = Literal["own", "source", "encoder windows", "decoder windows"]
CACHE_KINDS = get_args(CacheKind)

# Four, since Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
RECORD = tl.constexpr(4)
# Of rows: a span's FIRST, their COUNT, and the position that they START at.
FIRST, COUNT, START = (tl.constexpr(offset) for offset in range(3))
# Of a cache: where its table of PAGES lies in the array, its LENGTH, the FLOOR below which nothing may be read, and how
# much is KEPT, and so not written. A record of rows also serves for keys that lie in those rows and in no page.
PAGES, LENGTH, FLOOR, KEPT = (tl.constexpr(offset) for offset in range(4))

_SHALLOW = 128


class Extent(NamedTuple):
    kind: Rows
    rows: int
    single: bool  # no span has more than one


class Shape(NamedTuple):
    """All that a step's launches depend on. Sizes are rounded up, so that many batches share one CUDA graph."""

    sequences: int
    extents: tuple[Extent, ...]  # of the tokens, then of each kind of rows that leaves some of them out
    own_depth: int  # the most keys that a span has, to a power of four
    source_depth: int

    def place(self, rows: Rows) -> int:
        return next((index for index, extent in enumerate(self.extents) if extent.kind == rows), 0)

    def rows(self, rows: Rows) -> int:
        return self.sequences if rows == "sequences" else self.extents[self.place(rows)].rows

    def block_at(self, block: int) -> int:
        return block * (self.sequences + 1) * RECORD.value

    @property
    def tokens_at(self) -> int:
        return self.block_at(len(CACHE_KINDS) + len(self.extents))

    @property
    def segments_at(self) -> int:
        return self.tokens_at + max(RECORD.value, self.extents[0].rows)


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


def _runs(batch: Batch, levels: Iterable[int]) -> dict[Rows, list[range]]:
    """Each span's positions, for the tokens and for the kinds of rows that differ. While decoding, none does."""
    spans = batch.spans
    whole_from = max([span.needed - span.start for span in spans])
    floored = any(span.floors[1] > span.start for span in spans)
    kinds: list[Rows] = ["tokens", "read", *(level for level in levels if floored or level < whole_from)]
    runs = {kind: [span.positions(kind) for span in spans] for kind in kinds}
    return {kind: each for kind, each in runs.items() if kind == "tokens" or each != runs["tokens"]}


def tabulate(batch: Batch, levels: Iterable[int]) -> tuple[Shape, "array[int]"]:
    spans, runs = batch.spans, _runs(batch, levels)
    shape = Shape(
        _bucket(len(spans)),
        tuple(Extent(kind, _bucket(sum(map(len, each))), max(map(len, each)) <= 1) for kind, each in runs.items()),
        _depth(max([span.stop for span in spans])),
        _depth(max([span.source_length for span in spans])),
    )
    tokens_at, segments_at = shape.tokens_at, shape.segments_at
    tables = array("i", [0]) * (2 * segments_at - tokens_at)
    blocks: list[list[int]] = [[] for _ in CACHE_KINDS]
    own, source, encoder_windows, decoder_windows = blocks
    row = 0
    for span in spans:
        length, stop = len(span.tokens), span.stop
        tables[tokens_at + row : tokens_at + row + length] = array("i", span.tokens)
        if span.segments:
            tables[segments_at + row : segments_at + row + length] = array("i", span.segments)
        row += length
        own += len(tables), min(stop, PAGE_TOKENS * len(span.pages)), 0, span.kept
        tables.extend(span.pages)
        source += len(tables), span.source_length, 0, 0
        tables.extend(span.source_pages)
        if span.windows:
            encoder_windows += len(tables), stop, span.floors[0], 0
            decoder_windows += len(tables), stop, span.floors[1], 0
            tables.extend(span.windows)
        else:
            encoder_windows += 0, 0, 0, 0
            decoder_windows += 0, 0, 0, 0
    for each in runs.values():
        firsts = list(accumulate(map(len, each), initial=0))
        records = [field for first, run in zip(firsts, each, strict=False) for field in (first, len(run), run.start, 0)]
        blocks.append(records + [firsts[-1], 0, 0, 0] * (shape.sequences + 1 - len(spans)))
    for index, block in enumerate(blocks):
        at = shape.block_at(index)
        tables[at : at + len(block)] = array("i", block)
    return shape, tables
