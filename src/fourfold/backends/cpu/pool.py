"""Where each KV cache lies in the pool of pages."""

from itertools import groupby, zip_longest

import numpy as np

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.kernels.pages import SHELF, HeadLayout
from fourfold.backends.cpu.language import round_up
from fourfold.backends.cpu.memory import allocate
from fourfold.spec import ModelSpec


class Pool:
    """A page has a slot for the keys, and one for the values, of each head of each cache.

    It serves one role at a time, a sequence's own tokens or its source's, so the two share slots that are alike.
    """

    def __init__(self, spec: ModelSpec, kv: KVFormat) -> None:
        self.kv = kv
        self.offsets: dict[str, int] = {}
        slots: list[int] = []
        for pair in zip_longest(spec.caches("own").items(), spec.caches("source").items()):
            shapes: dict[tuple[int, ...], int] = {}
            for owner, keys in filter(None, pair):
                head = HeadLayout(kv, keys.key_dim, keys.value_dim)
                shape = (head.key_bytes, head.value_bytes) * keys.heads
                if shape not in shapes:
                    shapes[shape] = sum(slots)
                    slots += shape
                self.offsets[owner] = shapes[shape]
        self.page_bytes = sum(slots)
        self._runs = [(len(list(alike)), size) for size, alike in groupby(slots)]
        self._memory, self.pages, self.address = allocate(0), 0, 0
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
        self._memory, self._slots, self.pages, self.address = memory, slots, pages, memory.ctypes.data

    def copy(self, source: int, target: int) -> None:
        for slots in self._slots:
            for_target = slots[target // SHELF, :, target % SHELF]
            for_target[...] = slots[source // SHELF, :, source % SHELF]
