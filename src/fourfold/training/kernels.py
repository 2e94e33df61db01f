"""The model's ops as training runs them. Like a backend's kernels, these answer to the definitions in `model.ops`.

An op with no method here runs in its plain form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fourfold.batch import Batch, Rows
from fourfold.model import KVCache, ops
from fourfold.model.disentangled import table_rows
from fourfold.spec import FULL, Activation, Keys, Norm, RelativePositions, Visibility
from fourfold.training import gradients
from fourfold.training.attention import Bias, Bucket, Layout, needs_scores

# cuDNN's attention is left out because it compiles again for every new shape.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Kernels:
    """One pass over some examples. Matrices multiply in `dtype`; the residual stream and the norms stay float32."""

    def __init__(self, dtype: torch.dtype, attention_dropout: float = 0.0, padding: int | None = None) -> None:
        self._dtype, self._dropout, self._padding = dtype, attention_dropout, padding
        self._stored: dict[str, tuple[Tensor, Tensor]] = {}
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self._uncut: tuple[Tensor, int, Tensor] | None = None

    def cache(self) -> KVCache:
        return KVCache()

    @contextmanager
    def running(self) -> Iterator[None]:
        with ops.intercepted(self._run), sdpa_kernel(_ATTENTION_KERNELS):
            yield

    def _run(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return getattr(self, op.__name__, op)(*args, **kwargs)

    def lookup(
        self,
        table: Tensor,
        batch: Batch,
        by: Literal["tokens", "positions", "segments"],
        scale: float = 1.0,
        offset: int = 0,
    ) -> Tensor:
        rows = torch.tensor(getattr(batch, by), device=table.device) + offset
        padding = self._padding if by == "tokens" else None  # as in transformers, that row learns nothing here
        look_up = gradients.Lookup.apply if gradients.accumulates(table) else functional.embedding
        x = look_up(rows, table, padding).float()
        return x if scale == 1 else x * scale

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        """Slices that are taken in order come from splits, whose gradients are joined rather than padded and summed."""
        whole, done, rest = self._uncut if start and self._uncut else (x, 0, x)
        if whole is not x or done != start:
            return x[:, start : start + width]
        if rest.shape[1] == width:
            return rest
        part, rest = rest.split([width, rest.shape[1] - width], dim=1)
        self._uncut = x, start + width, rest
        return part

    def select(self, x: Tensor, batch: Batch, rows: Rows, among: Rows) -> Tensor:
        if sum(batch.lengths(rows)) == len(x):
            return x
        return x.index_select(0, torch.tensor(batch.places(rows, among), device=x.device))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float = 1.0) -> Tensor:
        x = (x if scale == 1 else x * scale).to(self._dtype)
        multiply = gradients.Linear.apply if gradients.accumulates(weight, x.dtype) else functional.linear
        return multiply(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    def normalize(self, x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        if norm.kind == "rms" and not x.is_cuda:
            groups = x.float().unflatten(1, (-1, len(weight)))
            return gradients.RmsNorm.apply(groups, weight.float() + norm.offset, norm.eps).flatten(1)
        return ops.OPS["normalize"](x, weight, bias, norm)

    def activate(self, x: Tensor, activation: Activation, gated: bool = False) -> Tensor:
        if gated and activation in gradients.DERIVATIVES:
            return gradients.Gate.apply(x, activation)
        return ops.OPS["activate"](x, activation, gated)

    def rotate(self, x: Tensor, rotation: Tensor, head_dim: int) -> Tensor:
        return gradients.Rotate.apply(x.unflatten(1, (-1, head_dim)), rotation).flatten(1)

    def store(self, k: Tensor, v: Tensor, batch: Batch, cache: KVCache, owner: str, keys: Keys, rows: Rows) -> None:
        self._stored[owner] = self._by_head(k, keys.key_dim), self._by_head(v, keys.value_dim)

    def attend(
        self,
        q: Tensor,
        batch: Batch,
        cache: KVCache,
        owner: str,
        keys: Keys,
        visibility: Visibility,
        scale: float,
        rows: Rows,
        cross: bool = False,
        distance_bias: Tensor | None = None,
        partial: bool = False,
    ) -> Tensor:
        def bias(bucket: Bucket, q: Tensor, k: Tensor) -> Tensor:
            assert distance_bias is not None
            reach = distance_bias.shape[1] // 2
            return functional.embedding(bucket.distances.clamp(-reach, reach) + reach, distance_bias.T).movedim(3, 1)

        inputs = self._by_head(q, keys.key_dim), *self._stored[owner]
        chosen = None if distance_bias is None else bias
        return self._attend(inputs, batch, rows, cross, visibility, scale, chosen, partial)

    def attend_disentangled(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        by_distance: Tensor,
        batch: Batch,
        positions: RelativePositions,
        heads: int,
        scale: float,
        rows: Rows,
    ) -> Tensor:
        dim, longest = q.shape[1] // heads, max(batch.lengths("tokens"))
        first, last = table_rows(torch.tensor([1 - longest, longest - 1]), positions).tolist()
        reached = self._by_head(by_distance[first : last + 1] * scale, dim)
        position_queries, position_keys = reached.transpose(0, 1).chunk(2)

        def bias(bucket: Bucket, q: Tensor, k: Tensor) -> Tensor:
            row = table_rows(-bucket.distances, positions).clamp(first, last) - first  # padding may lie further off
            row = row[:, None].expand(len(q), heads, -1, -1)
            return (q @ position_keys.mT).gather(3, row) + (position_queries @ k.mT).gather(2, row)

        inputs = self._by_head(q, dim), self._by_head(k, dim), self._by_head(v, dim)
        return self._attend(inputs, batch, rows, False, FULL, scale, bias, False)

    def _by_head(self, x: Tensor, dim: int) -> Tensor:
        return x.to(self._dtype).unflatten(1, (-1, dim))

    def _attend(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        batch: Batch,
        rows: Rows,
        cross: bool,
        visibility: Visibility,
        scale: float,
        bias: Bias | None,
        partial: bool,
    ) -> Tensor:
        device = inputs[0].device
        # Tiles of queries skip the keys that none of them sees, which a fused kernel does only for a causal mask.
        masked = visibility != FULL and needs_scores(device, self._dropout, bias, partial)
        rows = "tokens" if isinstance(rows, int) else rows  # training replays nothing, so each level has them all
        kind = batch, rows, cross, visibility, masked or visibility.behind is not None
        if kind not in self._layouts:
            self._layouts[kind] = Layout(*kind, device)
        return self._layouts[kind].attend(*inputs, scale, self._dropout, bias, partial)
