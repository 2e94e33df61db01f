"""The original model, run over whole documents with a record of what its upper layers do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.backends.machine import memory
from fourfold.batch import Batch, Span
from fourfold.conversion.documents import Document
from fourfold.errors import CheckpointError
from fourfold.families import Checkpoint
from fourfold.model import Transformer, ops
from fourfold.spec import Rotary
from fourfold.training.kernels import Kernels

_ROWS = 512  # through a feed-forward at once, which keeps its inner values in the processor's cache
_QUERIES = 64  # whose attention weights are spelt out at once


def turns(rotary: Rotary, positions: int) -> Tensor:
    """What `ops.rotate` takes, for each of the first positions."""
    return ops.rotation(torch.empty(0), Batch([Span([0] * positions, range(0))]), rotary, "tokens")


class Frozen(Kernels):
    """Training's ops in float32, for a model whose matrices learn nothing and may be stored in 16 bits."""

    def __init__(self) -> None:
        super().__init__(torch.float32)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float = 1.0) -> Tensor:
        return _Widened.apply(x if scale == 1 else x * scale, weight, bias)


class _Widened(torch.autograd.Function):
    """Widens the matrix in each pass, where autograd would keep every layer's widened one between the two."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return functional.linear(x, weight.float(), None if bias is None else bias.float())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.weight.float(), None, None


class Habits:
    """How one layer's heads attend beyond the window, summed over documents. The first token is left out."""

    def __init__(self, heads: int, dim: int, longest: int) -> None:
        self.by_distance = torch.zeros(heads, longest)
        self.queries = torch.zeros(heads, dim, dim)  # their second moment, each weighted by its attention out there
        self.copying, self.copies = torch.zeros(heads), 0  # attention to the token that a repeat goes on with


@dataclass
class Recording:
    """One document. Layers are numbered as in the original."""

    document: Document
    states: dict[int, Tensor] = field(default_factory=dict)  # entering each layer that may be the boundary
    keys: dict[int, Tensor] = field(default_factory=dict)  # [tokens, kv_heads * dim], not rotated
    values: dict[int, Tensor] = field(default_factory=dict)
    received: dict[int, Tensor] = field(default_factory=dict)  # [tokens, heads]: attention from beyond the window
    sizes: dict[int, float] = field(default_factory=dict)  # the usual squared length of each layer's output
    final: Tensor = field(init=False)  # what the head reads

    def __len__(self) -> int:
        return len(self.document.tokens)

    @property
    def bytes(self) -> int:
        tables = self.states, self.keys, self.values, self.received
        return self.final.nbytes + sum(tensor.nbytes for table in tables for tensor in table.values())


class Teacher:
    def __init__(self, checkpoint: Checkpoint, window: int, longest: int) -> None:
        self.source, self.spec, self.window, self.longest = checkpoint.source, checkpoint.spec, window, longest
        model: Any = Transformer.pretrained(checkpoint)
        # A large model stays as it is stored, and each matrix is widened when it is used.
        small = 4 * sum(weight.numel() for weight in model.parameters()) < memory() // 8
        self.model = model.float() if small else model
        self.layers: list[Any] = list(self.model.decoder.layers)
        head = self.model.heads["tokens"][0]
        self.table = (self.model.tokens if head.weight is None else head.weight).float()
        attention = self.layers[0].attention.spec
        self.heads, self.scale, self.keys = attention.heads, attention.scale, attention.own.keys
        self.dim, self.rotary = self.keys.key_dim, self.keys.rotary
        self.turns = turns(self.rotary, longest)
        self.habits: dict[int, Habits] = {}

    def behind(self, index: int) -> int | None:
        return self.layers[index].attention.spec.own.visibility.behind

    def outreaches_window(self, index: int) -> bool:
        """Whether the layer sees further than the window. If not, it is left as it is."""
        return (behind := self.behind(index)) is None or behind >= self.window

    def project(self, index: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's queries, keys and values, before rotation."""
        attention = self.layers[index].attention
        q, k, v = attention.input(attention.input_norm(x)).split(attention.widths, dim=1)
        return attention.query_norms[0](q), attention.key_norm(k), v

    def finish(self, index: int, x: Tensor, mixed: Tensor) -> Tensor:
        """The rest of a layer, from its heads' outputs."""
        layer = self.layers[index]
        x = x + layer.attention.output(mixed)
        return layer.feed_forward(x) if len(x) <= _ROWS else torch.cat([layer.feed_forward(p) for p in x.split(_ROWS)])

    @torch.no_grad()
    def record(self, document: Document, boundaries: range, study: bool) -> Recording:
        """`study` adds to the habits of the layers from the first boundary up, which takes a little longer."""
        recording, rotation = Recording(document), self.turns[: len(document.tokens)]
        x = self.model.tokens[torch.tensor(document.tokens)].float()
        with Frozen().running():
            for index in range(len(self.layers)):
                plain_q, plain_k, v = self.project(index, x)
                if index in boundaries:
                    recording.states[index] = x
                if index >= boundaries.start:
                    recording.keys[index], recording.values[index] = plain_k.bfloat16(), v.bfloat16()
                q, k = (self.by_head(ops.rotate(each, rotation, self.dim)) for each in (plain_q, plain_k))
                if study and index >= boundaries.start:
                    mixed = self._study(index, recording, self.by_head(plain_q), q, k, self.by_head(v))
                else:
                    mixed = self._attend(index, q, k, self.by_head(v))
                x = self.finish(index, x, mixed.transpose(0, 1).flatten(1))
                squares = x.square().sum(1)
                recording.sizes[index] = squares.median().item()
                if not squares.isfinite().all() or not recording.sizes[index]:
                    raise CheckpointError(
                        f"Layer {index} of {self.source} gives only zeros, or numbers that are not finite. Check its "
                        "weights, or download it again."
                    )
            recording.final = self.model.decoder.norm(x)
        return recording

    def by_head(self, x: Tensor) -> Tensor:
        """[heads, tokens, dim]"""
        return x.unflatten(1, (-1, self.dim)).transpose(0, 1).contiguous()

    def _attend(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        behind = self.behind(index)
        if behind is not None and behind < q.shape[1]:
            return torch.cat([mixed for _, _, mixed in self._spelt_out(index, q, k, v)], dim=1)
        return functional.scaled_dot_product_attention(
            q[None], k[None], v[None], is_causal=True, scale=self.scale, enable_gqa=True
        )[0]

    def _spelt_out(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Runs of queries: the first one's position, their weights [heads, queries, keys] and their outputs."""
        behind, later = self.behind(index), torch.full((_QUERIES, _QUERIES), -math.inf).triu(1)
        for start in range(0, q.shape[1], _QUERIES):
            queries = q[:, start : start + _QUERIES] * self.scale
            count, stop = queries.shape[1], start + queries.shape[1]
            scores = (queries.view(len(k), -1, self.dim) @ k[:, :stop].mT).view(self.heads, count, stop)
            scores[:, :, start:] += later[:count, :count]
            if behind is not None and behind < stop:
                scores.masked_fill_(ops.distances(start, count, stop, q.device) < -behind, -math.inf)
            weights = scores.softmax(2)
            yield start, weights, (weights.view(len(k), -1, stop) @ v[:, :stop]).view(self.heads, count, -1)

    def _study(self, index: int, recording: Recording, plain_q: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if index not in self.habits:
            self.habits[index] = Habits(self.heads, self.dim, self.longest)
        habits, outputs, copied = self.habits[index], [], torch.tensor(recording.document.copied)
        received, given = torch.zeros(2, *q.shape[:2])
        for start, weights, mixed in self._spelt_out(index, q, k, v):
            outputs.append(mixed)
            _, count, stop = weights.shape
            if (reached := stop - self.window) <= 1:
                continue
            weights[:, :, 0] = 0
            edge = max(0, start - self.window)
            weights[:, :, edge:] *= ops.distances(start - edge, count, stop - edge, q.device) <= -self.window
            received[:, :reached] += weights[:, :, :reached].sum(1)
            given[:, start:stop] = weights[:, :, :reached].sum(2)
            # With each row moved one place on from the last, a column is one distance.
            diagonals = weights.as_strided((self.heads, count, start + 1), (count * stop, stop + 1, 1))
            habits.by_distance[:, : start + 1] += diagonals.sum(1).flip(1)
            repeats = copied[start:stop].nonzero()[:, 0]
            habits.copying += weights[:, repeats, copied[start + repeats]].sum(1)
            habits.copies += len(repeats)
        habits.queries += (plain_q * given[:, :, None]).mT @ plain_q
        recording.received[index] = received.T
        return torch.cat(outputs, dim=1)
