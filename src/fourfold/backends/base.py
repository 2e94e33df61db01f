"""What the engine asks of a backend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fourfold.batch import Batch
from fourfold.families import Adapter
from fourfold.spec import Precision

Logits = NDArray[np.float32]  # [rows, vocabulary], or one row
# int16, scaled by token and head, is the x86 kernels' alone. Any but float32 packs `Entries` in their own formats.
KVFormat = Literal["float32", "bfloat16", "int16", "int8", "fp8", "fp4"]


@dataclass(frozen=True)
class Settings:
    precision: Precision
    kv: KVFormat
    device: str
    threads: int
    shard: bool = False  # whether other processes hold shares of the weights


class Reductions(Protocol):
    """A backend may offer these as `reductions`, to stand in for the functions in `engine/reductions.py`."""

    def log_sum_exp(self, rows: Logits) -> Iterable[float]: ...

    def weights(self, row: Logits, temperature: float) -> Logits: ...

    def top(self, rows: Logits, count: int, offsets: Sequence[float]) -> tuple[list[float], list[int]]: ...


class PageStore(Protocol):
    """The contents of pages, which are numbered from 0 and handed out by the engine.

    A page holds PAGE_TOKENS positions of every cache of one role (`ModelSpec.caches`).
    """

    page_bytes: int

    def reserve(self, pages: int) -> None:
        """Make pages 0 to `pages` - 1 usable, keeping what they hold."""

    def copy(self, source: int, target: int) -> None: ...

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        """A copy of their bytes, [pages, page_bytes], which only `write` can interpret."""

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None: ...


class Backend(Protocol):
    """Runs one model's steps, for one caller at a time."""

    step_tokens: int  # how many tokens make an efficient step. One sequence that cannot be split may exceed it
    cache_bytes: int  # the memory that pages may take

    @property
    def pages(self) -> PageStore:
        """Their role is "own" among the `pages` of a decoding step, and "source" when that program wrote them."""

    @property
    def windows(self) -> PageStore: ...

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> NDArray[np.float32]:
        """The head's output, [read tokens or sequences, width]; empty for "source". Lent until the next call."""
