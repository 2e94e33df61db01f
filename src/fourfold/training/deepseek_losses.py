"""What a DeepSeek-V4.1 model has to learn besides the next token, whose loss reaches none of these.

- An indexer's scores only choose. They are trained toward the weights that attention gave the entries they chose.
- A router's bias only chooses too. It is lowered for the experts that get more than their share of the tokens.
- The drafter predicts the text a block ahead, and how often it is right.

Each reads the model's states detached, so none of them changes what the model itself learns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.batch import Batch, Rows, Span
from fourfold.model import KVCache, Transformer, ops
from fourfold.model.deepseek.attention import attended
from fourfold.model.deepseek.compressor import IndexKeys
from fourfold.model.deepseek.dspark import DSpark, corrected
from fourfold.model.deepseek.entries import read_entries, rounded
from fourfold.model.deepseek.indexer import Indexer, index_scores
from fourfold.model.parts import Context
from fourfold.spec import Source
from fourfold.spec.deepseek import Candidates, RoundedEntries, Router
from fourfold.training.kernels import Kernels

# Adam takes a step of one size from any gradient. These only keep the side losses from deciding when it is clipped.
_INDEX_WEIGHT, _BALANCE_WEIGHT, _DRAFT_WEIGHT = 0.05, 1e-3, 0.25
_DRAFTED_SHARE = 0.25  # the drafter's rows, for each token


class DeepSeekKernels(Kernels):
    """One pass of such a model. With gradients on, `side_loss` is then what those three add."""

    def __init__(self, dtype: torch.dtype, model: Transformer) -> None:
        super().__init__(dtype)
        self._model, self._losses, self.index_losses = model, list[Tensor](), list[Tensor]()
        self._chances: tuple[Tensor, Rows]  # the log of each selected entry's, by the latest indexer
        self._context: Context

    def cache(self) -> KVCache:
        """The model is served with its cache rounded, so it learns that way."""
        return KVCache(packs_entries=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        def detached(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(each.detach() if isinstance(each, Tensor) else each for each in inputs)

        def note(module: Any, inputs: tuple[Any, ...]) -> None:
            self._context = inputs[1]

        assert self._model.decoder
        with ExitStack() as stack, super().running():
            stack.enter_context(self._model.decoder.register_forward_pre_hook(note))
            for module in self._model.modules():
                if isinstance(module, Indexer | IndexKeys):
                    stack.enter_context(module.register_forward_pre_hook(detached))
            yield

    def side_loss(self) -> Tensor:
        if isinstance(drafter := self._model.drafter, DSpark):
            with super().running():
                self._draft(drafter, self._context)
        return torch.stack([*self._losses, *(_INDEX_WEIGHT * loss for loss in self.index_losses)]).sum()

    def project(self, x: Tensor, weight: Tensor, groups: int = 1) -> Tensor:
        return ops.OPS["project"](x, weight, groups) if groups > 1 else self.linear(x, weight, None).float()

    def route(self, logits: Tensor, bias: Tensor, router: Router) -> Tensor:
        routes = ops.OPS["route"](logits, bias.detach(), router)
        if torch.is_grad_enabled():
            load = torch.bincount(routes[:, : router.active].flatten().long(), minlength=router.experts).float()
            self._losses.append(_BALANCE_WEIGHT * bias @ (load - load.mean()))
        return routes

    def select_entries(
        self,
        q: Tensor,
        head_weights: Tensor,
        pool: Tensor | None,
        batch: Batch,
        cache: KVCache,
        rows: Rows,
        owner: str,
        entries: RoundedEntries,
        count: int,
        candidates: Candidates | None,
    ) -> Tensor:
        chosen = ops.OPS["select_entries"](q, head_weights, pool, batch, cache, rows, owner, entries, count, candidates)
        if torch.is_grad_enabled():
            selected = chosen[:, : min(count, max(span.stop for span in batch.spans))].long()
            parts = enumerate(zip(batch.spans, selected.split(batch.lengths(rows)), strict=True))
            keys = torch.cat([read_entries(cache, owner, entries, index, *part) for index, part in parts])
            scores = index_scores(rounded(q, cache, entries).unflatten(1, (-1, entries.key_dim)), head_weights, keys)
            self._chances = scores.masked_fill(selected < 0, -1e9).log_softmax(1), rows
        return chosen

    def attend_sparse(
        self,
        q: Tensor,
        sinks: Tensor,
        selected: Tensor | None,
        batch: Batch,
        cache: KVCache,
        rows: Rows,
        sources: tuple[Source, ...],
        scale: float,
    ) -> Tensor:
        runs = list(attended(q, sinks, selected, batch, cache, rows, sources, scale))
        if selected is not None and torch.is_grad_enabled():
            chances = self.select(self._chances[0], batch, rows, self._chances[1])
            for run in runs:
                given = run.weights.detach()[:, :, run.numbers[0].shape[1] :].sum(1)
                wanted = functional.normalize(given, p=1, dim=1)
                self.index_losses.append(
                    functional.kl_div(chances[run.queries, : wanted.shape[1]], wanted, reduction="sum")
                )
        return torch.cat([(run.weights @ run.values).flatten(1) for run in runs])

    def _draft(self, drafter: DSpark, context: Context) -> None:
        """Draft after some of the tokens, with each proposal following the true token before it."""
        block, cache = drafter.spec.block, self.cache()
        starts = list(_starts(context.batch.spans, block))
        if not starts:
            return
        noted = {name: (x.detach(), rows) for name, (x, rows) in context.noted.items()}
        drafter.remember(Context(context.batch, cache, noted=noted))
        cache.unpaged = {owner: [parts[index] for index, _ in starts] for owner, parts in cache.unpaged.items()}
        texts = [context.batch.spans[index].tokens[start : start + block + 1] for index, start in starts]
        fillers = [drafter.spec.filler] * (block - 1)
        spans = [Span([text[0], *fillers], range(block), start) for text, (_, start) in zip(texts, starts, strict=True)]
        table, head = self._model.tokens.detach(), self._model.get_submodule("heads.tokens.0").weight
        hidden = drafter.hidden(Context(Batch(spans), cache), table)
        logits = self.project(drafter.norm(hidden), table if head is None else head.detach())  # type: ignore[operator]
        ids = torch.tensor(texts, device=table.device)
        previous, wanted = ids[:, :-1].flatten(), ids[:, 1:].flatten()
        markov = drafter.markov_embedding, drafter.markov_head
        logits, confidence = corrected(logits, hidden, previous, *markov, drafter.confidence)
        right = (logits.argmax(1) == wanted).float()
        loss = functional.cross_entropy(logits, wanted, reduction="sum")
        loss += functional.binary_cross_entropy_with_logits(confidence, right, reduction="sum")
        self._losses.append(_DRAFT_WEIGHT * loss)


def _starts(spans: Sequence[Span], block: int) -> Iterator[tuple[int, int]]:
    """A span's number and a position in it, at random among those that are scored and have a block after them."""
    for index, span in enumerate(spans):
        positions = range(span.read.start + 1, min(span.read.stop + 1, len(span.tokens)) - block)
        chosen = torch.randperm(len(positions))[: math.ceil(len(positions) * _DRAFTED_SHARE / block)]
        yield from ((index, positions[place]) for place in chosen.tolist())
