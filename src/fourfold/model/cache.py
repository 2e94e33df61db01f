"""Where the plain PyTorch ops keep keys and values."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fourfold.batch import PAGE_TOKENS, Batch, pages_for
from fourfold.spec import Keys


class KVCache:
    """Keys and values by owner.

    An owner named in `paged` writes to pages, which outlive the step. Any other keeps just the tensors it was last
    given, with their gradients: that serves encoders, and a whole model when it is trained.
    """

    def __init__(
        self,
        paged: Mapping[str, Keys] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        def empty(heads: int, dim: int) -> Tensor:
            return torch.zeros(0, PAGE_TOKENS, heads, dim, dtype=dtype, device=device)

        self.pages = {
            owner: (empty(keys.heads, keys.key_dim), empty(keys.heads, keys.value_dim))
            for owner, keys in (paged or {}).items()
        }
        self.unpaged: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def reserve(self, pages: int) -> None:
        def grown(pool: Tensor) -> Tensor:
            return torch.cat([pool, pool.new_zeros(max(0, pages - len(pool)), *pool.shape[1:])])

        for owner, (k, v) in self.pages.items():
            self.pages[owner] = grown(k), grown(v)

    def copy_page(self, source: int, target: int) -> None:
        for pools in self.pages.values():
            for pool in pools:
                pool[target] = pool[source]

    def write(
        self,
        owner: str,
        k: Tensor,  # [tokens, kv_heads, key_dim]
        v: Tensor,  # [tokens, kv_heads, value_dim]
        batch: Batch,
    ) -> None:
        if owner not in self.pages:
            lengths = batch.lengths("tokens")
            self.unpaged[owner] = list(zip(k.split(lengths), v.split(lengths), strict=True))
            return
        slots = [
            span.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for span in batch.spans
            for position in range(span.start, span.stop)
        ]
        for pool, new in zip(self.pages[owner], (k, v), strict=True):
            pool.flatten(0, 1)[slots] = new.to(pool.dtype)

    def read(self, owner: str, span: int, pages: Sequence[int], length: int) -> tuple[Tensor, Tensor]:
        """Keys and values at a span's first `length` positions, each [length, kv_heads, dim]."""
        if owner not in self.pages:
            return self.unpaged[owner][span]
        used = list(pages[: pages_for(length)])
        k, v = self.pages[owner]
        return k[used].flatten(0, 1)[:length], v[used].flatten(0, 1)[:length]
