# mypy: allow-untyped-defs
"""What the kernels of one step share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.launch import await_inputs, launch
from fourfold.backends.cuda.tables import COUNT, FIRST, NO_PAGES, OWN, PAGES, READ, RECORD, START, TOKENS, Shape
from fourfold.batch import PAGE_TOKENS
from fourfold.model import KVCache

PAGE = tl.constexpr(PAGE_TOKENS)
NO_SLOT = tl.constexpr(-1)


class Pass:
    """Padding rows hold token 0 at position 0. They write no keys, and no other row reads them."""

    def __init__(self, shape: Shape, tables: Tensor, cache: KVCache, dtype: torch.dtype) -> None:
        self.shape, self.tables, self.cache = shape, tables, cache
        self.dtype = dtype  # of the operands of matrix products
        self.tokens, self.segments = tables[shape.tokens_at :], tables[shape.segments_at :]
        self.positions, self.slots, self.read = (tables.new_empty(n) for n in (shape.tokens, shape.tokens, shape.read))
        launch(_spread, (shape.sequences + 1,), tables, self.positions, self.slots, self.read, *shape[:2], BLOCK=512)

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self.tables.new_empty((rows, width), dtype=dtype)


@triton.jit(do_not_specialize=["token_rows", "read_rows"])
def _spread(tables, positions, slots, read, token_rows, read_rows, BLOCK: tl.constexpr):
    """From a span's record, each of its tokens' position and cache slot, and the rows that are read."""
    await_inputs()
    record = tables + tl.program_id(0) * RECORD
    real = tl.program_id(0) < tl.num_programs(0) - 1
    first, start = tl.load(record + TOKENS + FIRST), tl.load(record + TOKENS + START)
    pages = tl.load(record + OWN + PAGES)
    count = tl.where(real, tl.load(record + TOKENS + COUNT), token_rows - first)
    for block in range(0, count, BLOCK):
        index = block + tl.arange(0, BLOCK)
        position = tl.where(real, start + index, 0)
        page = tl.load(tables + pages + position // PAGE, (index < count) & (pages != NO_PAGES))
        slot = tl.where(pages == NO_PAGES, NO_SLOT, page * PAGE + position % PAGE)
        tl.store(positions + first + index, position, index < count)
        tl.store(slots + first + index, slot, index < count)
    first_read, row = tl.load(record + READ + FIRST), first + tl.load(record + READ + START) - start
    count = tl.where(real, tl.load(record + READ + COUNT), read_rows - first_read)
    for block in range(0, count, BLOCK):
        index = block + tl.arange(0, BLOCK)
        tl.store(read + first_read + index, tl.where(real, row + index, 0), index < count)
