"""Where each KV cache lies in the pool of pages."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest

import numpy as np
from numpy.typing import NDArray

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.kernels.pages import SHELF
from fourfold.backends.cpu.language.values import round_up
from fourfold.backends.cpu.layout import slot_bytes
from fourfold.backends.cpu.memory import allocate
from fourfold.spec import Keys


class Pool:
    """A page has a slot for the keys, and one for the values, of each head of each cache.

    It serves one role at a time, a sequence's own tokens or its source's, so the two share slots that are alike.
    """

    def __init__(self, kv: KVFormat, *roles: Mapping[str, Keys], window: bool = False) -> None:
        self.kv, self.window = kv, window
        self.offsets: dict[str, int] = {}
        slots: list[int] = []
        for pair in zip_longest(*(caches.items() for caches in roles)):
            shapes: dict[tuple[int, ...], int] = {}
            for owner, keys in filter(None, pair):
                if (shape := slot_bytes(keys, kv, window)) not in shapes:
                    shapes[shape] = sum(slots)
                    slots += shape
                self.offsets[owner] = shapes[shape]
        self.page_bytes = sum(slots)
        self._runs = [(len(list(alike)), size) for size, alike in groupby(slots)]
        self._memory, self.pages = allocate(0), 0
        self._base = np.zeros(1, np.int64)
        self.address = self._base.ctypes.data  # of a word that says where the pages are, since they move as they grow
        self._slots: list[np.ndarray] = []

    def reserve(self, pages: int) -> None:
        if pages <= self.pages:
            return
        pages = round_up(pages, SHELF)
        memory = allocate(pages * self.page_bytes)
        memory[: len(self._memory)] = self._memory
        shelves, start, slots = memory.reshape(pages // SHELF, -1), 0, []
        for count, size in self._runs:
            slots.append(shelves[:, start : start + count * SHELF * size].reshape(len(shelves), count, SHELF, size))
            start += count * SHELF * size
        self._memory, self._slots, self.pages, self._base[0] = memory, slots, pages, memory.ctypes.data

    def copy(self, source: int, target: int) -> None:
        for slots in self._slots:
            for_target = slots[target // SHELF, :, target % SHELF]
            for_target[...] = slots[source // SHELF, :, source % SHELF]

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        contents = np.empty((len(pages), self.page_bytes), np.uint8)
        for slot, part in self._parts(pages, contents):
            part[...] = slot
        return contents

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        for slot, part in self._parts(pages, contents):
            slot[...] = part

    def _parts(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each run of like slots of each page, beside its place in `contents`."""
        for page, row in zip(pages, contents, strict=True):
            for slots in self._slots:
                slot = slots[page // SHELF, :, page % SHELF]
                yield slot, row[: slot.size].reshape(slot.shape)
                row = row[slot.size :]
