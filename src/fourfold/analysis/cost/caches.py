"""A model's caches one by one, and the pages that the engine holds for them. No layer stands for another."""

from __future__ import annotations

import math

from fourfold.analysis.cost.meter import token_bytes
from fourfold.analysis.cost.report import CacheTensor
from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.pool import Pool
from fourfold.batch import pages_for
from fourfold.engine.windows import WindowPool
from fourfold.spec import Entries, ModelSpec


def tensors(spec: ModelSpec, kv: KVFormat, context: int) -> tuple[CacheTensor, ...]:
    sources, windows, found = spec.caches("source"), spec.caches("window"), []
    sizes = token_bytes(spec, kv)
    for part, caches in spec.writers.items():
        for owner, cache in caches.items():
            keys, format, ratio = cache.keys, str(kv), 1
            kind, tokens = "source" if owner in sources else "global", context
            if owner in windows:
                kind = "drafter" if part == "drafter" else "window" if owner == f"{part}.attention" else "state"
                tokens = min(context, (cache.behind or 0) + 1)
            if isinstance(keys, Entries):
                packed = kv != "float32" and keys.packed_bytes is not None
                format, ratio = getattr(keys, "format", "packed") if packed else "float32", keys.ratio
            each, shape = sizes[owner], (keys.heads, keys.key_dim, keys.value_dim)
            found.append(CacheTensor(owner, kind, *shape, format, ratio, each, tokens, math.ceil(each * tokens)))
    return tuple(found)


class Pages:
    def __init__(self, spec: ModelSpec, kv: KVFormat) -> None:
        self._roles = 1 + bool(spec.caches("source"))
        self._page_bytes = Pool(kv, spec.caches("own"), spec.caches("source")).page_bytes
        self._windows = WindowPool(Pool(kv, spec.caches("window"), window=True), spec.reach.window)

    def bytes(self, tokens: int) -> int:
        """The most that one sequence holds while it decodes, with a source as long if it has one."""
        windows = self._windows.pages_to_decode(tokens) * self._windows.store.page_bytes
        return self._roles * pages_for(tokens) * self._page_bytes + windows
