"""Where the plain PyTorch ops keep keys and values."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourfold.batch import PAGE_TOKENS, Batch, Rows, Span, pages_for
from fourfold.model import packed
from fourfold.spec import Entries, Keys, ModelSpec
from fourfold.spec.packing import PACKINGS


class Pages:
    """One pool: for each owner, its keys and its values, each [pages, slots, heads, dim or bytes]."""

    def __init__(
        self,
        caches: Mapping[str, Keys],
        dtype: torch.dtype,
        device: torch.device | str,
        packs: bool,
        kv: str,
        window: bool,
    ) -> None:
        def empty(owner: str, dim: int, predicted: bool = False) -> Tensor:
            keys, slots = caches[owner], -(-PAGE_TOKENS // self.ratios[owner])
            kind = torch.float32 if isinstance(keys, Entries) else dtype
            if packs and dim and isinstance(keys, Entries) and keys.packed_bytes:
                dim, kind = keys.packed_bytes, torch.uint8
            if owner in self.packed:
                slots, dim, kind = slots + predicted, PACKINGS[kv].vector_bytes(dim), torch.uint8
            return torch.zeros(0, slots, keys.heads, dim, dtype=kind, device=device)

        self.packed = {
            owner: keys for owner, keys in caches.items() if kv in PACKINGS and not isinstance(keys, Entries)
        }
        self.ratios = {owner: keys.ratio if isinstance(keys, Entries) else 1 for owner, keys in caches.items()}
        self.tensors = {
            owner: (empty(owner, keys.key_dim, not window), empty(owner, keys.value_dim))
            for owner, keys in caches.items()
        }
        self._sizes = [pool.shape[1:].numel() * pool.itemsize for pool in self._pools()]
        self.page_bytes = sum(self._sizes)

    def reserve(self, pages: int) -> None:
        """One tensor at a time, since growing needs room for the old one too."""

        def grown(pool: Tensor) -> Tensor:
            if pages <= len(pool):
                return pool
            larger = pool.new_zeros(pages, *pool.shape[1:])
            larger[: len(pool)] = pool
            return larger

        tensors = self.tensors
        for owner in tensors:
            tensors[owner] = grown(tensors[owner][0]), tensors[owner][1]
            tensors[owner] = tensors[owner][0], grown(tensors[owner][1])

    def copy(self, source: int, target: int) -> None:
        for pool in self._pools():
            pool[target] = pool[source]

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        parts = [pool[list(pages)].flatten(1).view(torch.uint8).cpu() for pool in self._pools()]
        return torch.cat([torch.empty(len(pages), 0, dtype=torch.uint8), *parts], dim=1).numpy()

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        for pool, part in zip(self._pools(), np.split(contents, np.cumsum(self._sizes), axis=1), strict=False):
            pool[list(pages)] = torch.tensor(part).view(pool.dtype).view(-1, *pool.shape[1:]).to(pool.device)

    def slots(self, owner: str, table: Sequence[int], positions: range) -> tuple[list[int], list[int]]:
        """The page and the slot of each position that ends a group of the owner's `ratio`."""
        ratio = self.ratios[owner]
        ends = positions[(-1 - positions.start) % ratio :: ratio]
        return [table[end // PAGE_TOKENS] for end in ends], [end % PAGE_TOKENS // ratio for end in ends]

    def _pools(self) -> list[Tensor]:
        return [pool for pair in self.tensors.values() for pool in pair if pool.shape[-1]]


class KVCache:
    """Keys and values by owner.

    Given a model, its caches are written to pages, which outlive the step. Any other owner keeps just the tensors it
    was last given, with their gradients: that serves encoders, and a whole model when it is trained.
    """

    def __init__(
        self,
        model: ModelSpec | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        packs_entries: bool = False,  # whether `Entries` are rounded. Their pages then hold bytes, which their ops make
        kv: str = "",  # if it names a packed format, that takes the place of `dtype`
    ) -> None:
        self.packs_entries, self.kv = packs_entries, kv
        lasting = model.caches("own") | model.caches("source") if model else {}
        self.pages = Pages(lasting, dtype, device, packs_entries, kv, window=False)
        self.windows = Pages(model.caches("window") if model else {}, dtype, device, packs_entries, kv, window=True)
        self.unpaged: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def write(
        self,
        owner: str,
        k: Tensor,  # [rows, kv_heads, key_dim]
        v: Tensor,  # [rows, kv_heads, value_dim]
        batch: Batch,
        rows: Rows,
    ) -> None:
        """Of `Entries` with a ratio, pages take only the rows that end a group."""
        lengths, store = batch.lengths(rows), self._store(owner)
        parts = list(zip(k.split(lengths), v.split(lengths), strict=True))
        if store is None:
            self.unpaged[owner] = parts
            return
        for span, pair in zip(batch.spans, parts, strict=True):
            positions = span.positions(rows)
            fresh = range(max(positions.start, span.kept if store is self.pages else 0), positions.stop)
            table, ratio = span.pages if store is self.pages else span.windows, store.ratios[owner]
            slots = store.slots(owner, table, fresh)
            first = fresh.start - positions.start + (-1 - fresh.start) % ratio
            for pool, new in zip(store.tensors[owner], pair, strict=True):
                if owner not in store.packed:
                    pool[slots] = new[first::ratio].to(pool.dtype)
                elif fresh:
                    pages = pool[numbers := _holding(table, fresh)]
                    packed.write(pages, fresh.start % PAGE_TOKENS, new[first:], self.kv)
                    pool[numbers] = pages

    def floor(self, owner: str, span: Span) -> int:
        """The first position that may be read."""
        return span.floor(owner) if owner in self.windows.tensors else 0

    def read(self, owner: str, index: int, span: Span, positions: range, cross: bool = False) -> tuple[Tensor, Tensor]:
        """The keys and values of the batch's span `index`, each [positions, kv_heads, dim]."""
        store = self._store(owner)
        if store is None:
            k, v = self.unpaged[owner][index]
            return k[positions.start : positions.stop], v[positions.start : positions.stop]
        table = span.windows if store is self.windows else span.source_pages if cross else span.pages
        k, v = store.tensors[owner]
        if keys := store.packed.get(owner):
            numbers, place = _holding(table, positions), (positions.start % PAGE_TOKENS, len(positions))
            return packed.read(k[numbers], *place, keys.key_dim, self.kv), packed.read(
                v[numbers], *place, keys.value_dim, self.kv
            )
        slots = store.slots(owner, table, positions)
        return k[slots], v[slots]

    def take(self, owner: str, index: int, span: Span, positions: Tensor) -> Tensor:
        """The rows of `Entries` at any positions that end a group, [positions, dim]."""
        store = self._store(owner)
        if store is None:
            return self.unpaged[owner][index][0].squeeze(1).index_select(0, positions)
        table = positions.new_tensor(np.asarray(span.windows if store is self.windows else span.pages))
        slots = positions % PAGE_TOKENS // store.ratios[owner]
        return store.tensors[owner][0][table[positions // PAGE_TOKENS], slots, 0]

    def is_paged(self, owner: str) -> bool:
        return self._store(owner) is not None

    def _store(self, owner: str) -> Pages | None:
        return next((store for store in (self.pages, self.windows) if owner in store.tensors), None)


def _holding(table: Sequence[int], positions: range) -> list[int]:
    return list(table[positions.start // PAGE_TOKENS : pages_for(positions.stop)])
