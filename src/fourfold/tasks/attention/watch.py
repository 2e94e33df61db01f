"""Runs the model as it is written, and keeps what its attention ops are given."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fourfold import spec
from fourfold.backends.threads import torch_threads
from fourfold.batch import Batch, Span
from fourfold.errors import TaskError
from fourfold.families import Adapter, Checkpoint
from fourfold.families.packed import Packed
from fourfold.model import KVCache, Transformer, ops
from fourfold.model.transformer import Head
from fourfold.tasks.attention.readings import READERS, Call, Reading
from fourfold.tasks.attention.result import Block, Layer

_STATE: spec.HeadName = "embedding"  # given no layers here, since no logits are wanted
_SQUARE = ("attend", "attend_disentangled")  # the ops that would hold all of a layer's scores at once


def watched(
    checkpoint: Checkpoint,
    span: Span,
    decoded: list[int] | None,
    numbers: frozenset[int],
    adapter: Adapter | None,
    threads: int,
) -> list[Layer]:
    """Every layer runs on every token. `decoded` is an encoder-decoder's target, and `span` is then its source."""
    model, cache, watcher = Transformer.pretrained(checkpoint), KVCache(), _Watcher(checkpoint.spec)
    model.adapt(adapter.updates() if adapter else {})
    for weight in model.parameters():
        if isinstance(weight, Packed):
            weight.rounds_inputs = False
    bare = spec.Head("decoder" if model.decoder else "encoder")
    model.spec, model.heads[_STATE] = replace(model.spec, heads={_STATE: bare}), Head(bare, model.spec.width)
    chosen = [place for place, number in watcher.numbers.items() if number in numbers]
    for stack, index in chosen:
        layer = getattr(model, stack).layers[index]
        layer.register_forward_pre_hook(partial(watcher.enter, (stack, index)))
        layer.register_forward_hook(partial(watcher.enter, None))
    last = Span(decoded, range(len(decoded)), source_length=len(span.tokens)) if decoded else span
    with torch.no_grad(), torch_threads(threads), ops.intercepted(watcher.run):
        if decoded:
            model("source", Batch([span]), cache)
        model(_STATE, Batch([last]), cache)
    if not all((stack, watcher.numbers[stack, index]) in watcher.readings for stack, index in chosen):
        raise TaskError(f"{checkpoint.source} has a kind of attention that cannot be shown. Please report it.")

    layers = []
    for (group, number), readings in watcher.readings.items():
        queries = len(span.tokens if group == "encoder" else last.tokens)
        keys = len(span.tokens) if group == "cross" else queries
        sources = tuple(source for reading in readings for source in reading.sources)
        layers.append(
            Layer(group, number, readings[0].heads, queries, keys, sources, partial(_softmax, readings, threads))
        )
    return layers


class _Watcher:
    def __init__(self, model: spec.ModelSpec) -> None:
        places = [(name, index) for name, stack in model.stacks.items() for index in range(len(stack.layers))]
        apart = model.architecture == "encoder-decoder"
        self.numbers = {place: place[1] if apart else number for number, place in enumerate(places)}
        self.readings: dict[tuple[Any, int], list[Reading]] = {}
        self._heads = max(layer.attention.heads for stack in model.stacks.values() for layer in stack.layers)
        self._place: tuple[str, int] | None = None  # of the layer that is running, if it was asked for

    def enter(self, place: tuple[str, int] | None, *_: object) -> None:
        self._place = place

    def run(self, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if op.__name__ not in READERS:
            return op(*args, **kwargs)
        bound = inspect.signature(op).bind(*args, **kwargs)
        bound.apply_defaults()
        call = Call(op, bound.arguments)
        if self._place:
            key = "cross" if call.given.get("cross") else self._place[0], self.numbers[self._place]
            self.readings[key] = READERS[op.__name__](call, self.readings.get(key, []), self._origin)
        (span,) = call.given["batch"].spans
        if op.__name__ in _SQUARE:
            return call.output(self._heads * max(span.stop, span.source_length))
        return op(*args, **kwargs)

    def _origin(self, owner: str) -> str | None:
        if not (found := re.match(r"(\w+)\.layers\.(\d+)", owner)):
            return "the encoder's output"
        place = found[1], int(found[2])
        return None if place == self._place else f"layer {self.numbers[place]}"


def _softmax(readings: Sequence[Reading], threads: int, queries: range) -> Block:
    """One softmax over all of a layer's sources, which is what `ops.merge` makes of their partial ones."""
    scores, columns, first = [], [], 0
    with torch.no_grad(), torch_threads(threads):
        for reading in readings:
            found, places = reading.scores(queries)
            scores.append(found)
            columns.append(torch.arange(first + places.start, first + places.stop))
            first += sum(source.columns for source in reading.sources)
        joined = torch.cat(scores, 2) if len(scores) > 1 else scores[0]
        return joined.softmax(2).numpy(), torch.cat(columns).numpy()
