# mypy: allow-untyped-defs
"""What the kernels of one step share."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.launch import await_inputs, launch
from fourfold.backends.cuda.tables import (
    CACHE_KINDS,
    COUNT,
    FIRST,
    KEPT,
    LENGTH,
    PAGES,
    RECORD,
    START,
    CacheKind,
    Shape,
)
from fourfold.batch import PAGE_TOKENS, Rows, in_encoder
from fourfold.model import KVCache
from fourfold.model.cache import Pages

PAGE = tl.constexpr(PAGE_TOKENS)


class Places(NamedTuple):
    """Each row's span and position."""

    spans: Tensor
    positions: Tensor


class Paging(NamedTuple):
    """Where each span's pages of one cache are."""

    tables: Tensor | None  # None: the keys lie in rows
    records: Tensor


class Pass:
    """Padding rows are at position 0 of a span that has no keys. They may hold anything: no other row reads them."""

    def __init__(self, shape: Shape, tables: Tensor, cache: KVCache, dtype: torch.dtype) -> None:
        self.shape, self.tables, self.cache = shape, tables, cache
        self.dtype = dtype  # of the operands of matrix products
        self.tokens, self.segments = tables[shape.tokens_at :], tables[shape.segments_at :]
        self._places: dict[int, Places] = {}

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self.tables.new_empty((rows, width), dtype=dtype)

    def records(self, rows: Rows) -> Tensor:
        return self.tables[self.shape.block_at(len(CACHE_KINDS) + self.shape.place(rows)) :]

    def places(self, rows: Rows) -> Places:
        if (key := self.shape.place(rows)) not in self._places:
            count = self.shape.rows(rows)
            self._places[key] = Places(self.tables.new_empty(count), self.tables.new_empty(count))
            launch(_locate, (self.shape.sequences + 1,), self.records(rows), self._places[key], count, 512)
        return self._places[key]

    def store(self, owner: str) -> Pages:
        return self.cache.windows if owner in self.cache.windows.tensors else self.cache.pages

    def paging(self, owner: str, cross: bool = False) -> Paging:
        kind: CacheKind = "source" if cross else "own"
        if self.store(owner) is self.cache.windows:
            kind = "encoder windows" if in_encoder(owner) else "decoder windows"
        return Paging(self.tables, self.tables[self.shape.block_at(CACHE_KINDS.index(kind)) :])


@triton.jit(do_not_specialize=["rows"])
def _locate(records, places, rows, BLOCK: tl.constexpr):
    await_inputs()
    span = tl.program_id(0)
    record, real = records + span * RECORD, span < tl.num_programs(0) - 1
    first, start = tl.load(record + FIRST), tl.load(record + START)
    count = tl.where(real, tl.load(record + COUNT), rows - first)
    for block in range(0, count, BLOCK):
        index = block + tl.arange(0, BLOCK)
        tl.store(places.spans + first + index, span, index < count)
        tl.store(places.positions + first + index, tl.where(real, start + index, 0), index < count)


@triton.jit
def destination(places, paging, row, inside):
    """Some rows' positions and pages, and whether each is to be written."""
    position = tl.load(places.positions + row, inside, 0)
    record = paging.records + tl.load(places.spans + row, inside, 0) * RECORD
    fresh = inside & (position >= tl.load(record + KEPT)) & (position < tl.load(record + LENGTH))
    page = tl.load(paging.tables + tl.load(record + PAGES) + position // PAGE, fresh, 0)
    return position, page.to(tl.int64), fresh
