"""The scores of each attention op, found by running the op itself on a few of its queries."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fourfold.batch import Batch
from fourfold.model import KVCache
from fourfold.model.deepseek.attention import attended
from fourfold.spec import FULL, Visibility
from fourfold.tasks.attention.result import Kind, Source, runs


class Call(NamedTuple):
    """An op with its arguments, for one whole sequence."""

    op: Callable[..., Tensor]
    given: dict[str, Any]

    def narrowed(self, queries: range) -> Call:
        """For just these queries, with the sequence cut after the last key that they see."""
        (span,), visibility = self.given["batch"].spans, self.given.get("visibility", FULL)
        stop = max(queries.stop, visibility.keys(queries[-1], len(span.tokens)).stop)
        batch = Batch([replace(span, tokens=span.tokens[:stop], read=queries)])
        by_query = (name for name in ("q", "selected") if self.given.get(name) is not None)
        cut = {name: self.given[name][queries.start : queries.stop] for name in by_query}
        return Call(self.op, self.given | cut | {"batch": batch, "rows": "read"})

    def output(self, weights_each: int) -> Tensor:
        calls = map(self.narrowed, runs(range(len(self.given["q"])), weights_each))
        return torch.cat([call.op(**call.given) for call in calls])

    def scores(self) -> Tensor:
        """What the op takes its softmax of."""
        try:
            with _UntilSoftmax():
                self.op(**self.given)
        except _Scored as scored:
            return scored.args[0]
        raise AssertionError(f"{self.op.__name__} takes no softmax.")

    def detached(self, *owners: str) -> Call:
        """Holding no caches but these, and no wider tensor that its queries are part of."""
        cache = KVCache()
        cache.unpaged = {owner: self.given["cache"].unpaged[owner] for owner in owners}
        return Call(self.op, self.given | {"q": self.given["q"].contiguous(), "cache": cache})


class _Scored(Exception):
    """Ends an op early."""


class _UntilSoftmax(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.softmax:
            raise _Scored(args[0])
        return function(*args, **(kwargs or {}))


class Reading(NamedTuple):
    """Part of a layer's softmax."""

    heads: int
    sources: tuple[Source, ...]
    scores: Callable[[range], tuple[Tensor, range]]  # some queries' [heads, queries, n], and which n columns those are


# An owner of keys in words, or None if it is the layer that reads them.
Origin = Callable[[str], str | None]


def _kind(visibility: Visibility, borrowed: bool) -> Kind:
    if visibility.behind is not None:
        return "window"
    return "global" if borrowed else "causal" if visibility.ahead == 0 else "bidirectional"


def _attend(call: Call, earlier: list[Reading], origin: Origin) -> list[Reading]:
    owner, visibility, cross = (call.given[name] for name in ("owner", "visibility", "cross"))
    (span,), kept = call.given["batch"].spans, call.detached(owner)

    def scores(queries: range) -> tuple[Tensor, range]:
        found = (narrowed := kept.narrowed(queries)).scores()
        stop = span.source_length if cross else narrowed.given["batch"].spans[0].stop
        return found, range(stop - found.shape[2], stop)

    kind = "cross" if cross else _kind(visibility, origin(owner) is not None)
    source = Source(kind, span.source_length if cross else span.stop, visibility, origin(owner))
    return [*earlier, Reading(call.given["q"].shape[1] // call.given["keys"].key_dim, (source,), scores)]


def _disentangled(call: Call, earlier: list[Reading], origin: Origin) -> list[Reading]:
    keys = range(len(call.given["k"]))
    source = Source("bidirectional", len(keys))
    return [Reading(call.given["heads"], (source,), lambda queries: (call.narrowed(queries).scores(), keys))]


def _blend(call: Call, earlier: list[Reading], origin: Origin) -> list[Reading]:
    """A converted layer adds a term to its global scores, which only some heads have, and a sink."""
    (near, far), readers, (_, sink, totals) = earlier, call.given["readers"], call.scores().mT
    added = (totals[list(readers)] - call.given["far_totals"].T)[..., None]

    def far_scores(queries: range) -> tuple[Tensor, range]:
        found, columns = far.scores(queries)
        every = found.new_full((near.heads, *found.shape[1:]), -math.inf)
        every[list(readers)] = found + added[:, queries.start : queries.stop]
        return every, columns

    return [
        near,
        Reading(near.heads, (replace(far.sources[0], heads=readers),), far_scores),
        Reading(near.heads, (Source("sink", 1),), lambda run: (sink[:, run.start : run.stop, None], range(1))),
    ]


def _sparse(call: Call, earlier: list[Reading], origin: Origin) -> list[Reading]:
    """Each query has keys of its own, so its weights are spread over all the columns, and stand as their logarithms."""
    (span,), selected, (window, *others) = call.given["batch"].spans, call.given["selected"], call.given["sources"]
    sources = [Source("window", span.stop, window.visibility)]
    for each in others:
        shape = span.stop // each.keys.ratio, each.visibility, origin(each.owner), each.keys.ratio
        sources.append(Source("global", *shape, selected=selected.int().numpy()))
    kept, heads = call.detached(*(each.owner for each in (window, *others))), len(call.given["sinks"])
    *firsts, sink = accumulate((source.columns for source in sources), initial=0)

    def scores(queries: range) -> tuple[Tensor, range]:
        weights = torch.zeros(len(queries), heads, sink + 1)
        for run in attended(**kept.narrowed(queries).given):
            places = (each.where(each >= 0, 0) + first for each, first in zip(run.numbers, firsts, strict=True))
            weights[run.queries].scatter_add_(2, torch.cat([*places], 1)[:, None].expand(-1, heads, -1), run.weights)
        weights[:, :, sink] = (1 - weights.sum(2)).clamp(min=0)
        return weights.log().transpose(0, 1), range(sink + 1)

    return [Reading(heads, (*sources, Source("sink", 1)), scores)]


# By op: a layer's readings once it has made that call.
READERS: dict[str, Callable[[Call, list[Reading], Origin], list[Reading]]] = {
    "attend": _attend,
    "attend_disentangled": _disentangled,
    "attend_sparse": _sparse,
    "blend": _blend,
}
