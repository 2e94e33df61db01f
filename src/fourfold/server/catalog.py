"""The models and adapters that are served, under the only names that a request can use."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fourfold.api import Folder, Model, load
from fourfold.backends.machine import cache_bytes
from fourfold.engine import Input
from fourfold.engine.options import Options
from fourfold.engine.text import Speller
from fourfold.errors import InputError
from fourfold.families import Adapter, Checkpoint
from fourfold.server.refusals import Refusal
from fourfold.server.runner import Seat
from fourfold.server.settings import Settings
from fourfold.tasks import arguments
from fourfold.tasks.abilities import obstacle
from fourfold.tasks.classify import scores_relevance
from fourfold.tasks.loading import open_adapted

TASKS = ("chat", "generate", "translate", "summarize", "answer", "rerank", "classify", "tag", "fill", "embed", "score")

Adapters = Mapping[str, tuple[str, Folder]]  # by name: the name of the model that it adapts, and its folder


def load_models(sources: Iterable[str] | Mapping[str, str], **options: Any) -> dict[str, Model]:
    """Load each SOURCE or NAME=SOURCE, with the options of `fourfold.load`.

    `cache_memory` and `prefix_memory` are for all together: the models that have a decoder get equal shares.
    """
    named = sources if isinstance(sources, Mapping) else by_name(sources)
    checkpoints = {name: open_adapted("A model's source", source)[0] for name, source in named.items()}
    if (sharing := sum(each.spec.decoder is not None for each in checkpoints.values())) > 1:
        options["cache_memory"] = options.get("cache_memory") or cache_bytes()
        for size in ("cache_memory", "prefix_memory"):
            if options.get(size) is not None:
                options[size] = max(1, arguments.size(size, options[size]) // sharing)
    writers = [name for name, checkpoint in checkpoints.items() if can(checkpoint, "generate")] or named
    plain = options | {"speculate": False}
    return {name: load(source, **(options if name in writers else plain)) for name, source in named.items()}


def by_name(sources: Iterable[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for text in sources:
        name, source = split_name(text)
        if name in named:
            raise InputError(f"Two models are called {name}. Give each a name of its own, as NAME=SOURCE.")
        named[name] = source
    return named


def split_name(text: str) -> tuple[str, str]:
    """A folder's own name may hold an equals sign, as runs/rate=0.1 does."""
    name, equals, source = text.partition("=")
    return (name, source) if equals and name and not os.path.exists(os.path.expanduser(text)) else (text, text)


class Desk:
    """What one model's requests share, whichever adapters they name."""

    def __init__(self, name: str, model: Model, settings: Settings) -> None:
        self.name, self.engine, self.seat = name, model.engine, Seat.of(model.engine)
        self.seat.scheduler.prompt_tokens = settings.prompt_chunk
        self.speller = model.checkpoint.tokenizer and Speller(model.checkpoint.tokenizer)
        self.requests = 0
        # A library call holds its thread while it waits for steps. Threads are started only as they are needed.
        self.threads = ThreadPoolExecutor(settings.max_requests, "fourfold-request")


@dataclass(frozen=True)
class Served:
    name: str
    model: Model
    desk: Desk
    folder: Folder | None = None  # its adapter's

    @property
    def adapter(self) -> Adapter | None:
        return self.model.adapters.choose(self.folder)

    def warm_up(self) -> None:
        """Compile its kernels now, and not while every model's requests wait."""
        engine, adapter = self.model.engine, self.adapter
        if can(engine.checkpoint, "generate"):
            start = 0 if engine.spec.architecture == "encoder-decoder" else None
            engine.generate([[0]], Options(max_tokens=1, start=start), adapter)
        for name in () if engine.spec.decoder else engine.spec.heads:
            engine.forward(name, [Input([0])], adapter)


def can(checkpoint: Checkpoint, task: str) -> bool:
    if task == "chat" and checkpoint.spec.architecture == "encoder-decoder":
        return can(checkpoint, "generate")
    return obstacle(checkpoint, task) is None and (task != "rerank" or scores_relevance(checkpoint))


class Catalog:
    def __init__(self, models: Mapping[str, Model], adapters: Adapters, settings: Settings) -> None:
        if not models:
            raise InputError("There is nothing to serve. Give at least one model.")
        self._created = int(time.time())
        self.models = {name: Served(name, model, Desk(name, model, settings)) for name, model in models.items()}
        self.names = dict(self.models)
        for name, (base, folder) in adapters.items():
            if name in self.names:
                raise InputError(f"An adapter and a model are both called {name}. Rename one of them.")
            if base not in self.models:
                raise InputError(f"The adapter {name} is for {base}, but the models are {', '.join(self.models)}.")
            self.names[name] = Served(name, models[base], self.models[base].desk, folder)
        for served in self.names.values():
            served.warm_up()

    def find(self, name: str | None) -> Served:
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        choices = f"This server has {', '.join(self.names)}."
        if name is None:
            raise Refusal(f"model is required. {choices}", "model", code="missing_required_parameter")
        if name not in self.names:
            raise Refusal(f"There is no model {name!r:.200}. {choices}", "model", status=404, code="model_not_found")
        return self.names[name]

    def describe(self, served: Served) -> dict[str, Any]:
        checkpoint = served.model.checkpoint
        return {
            "id": served.name,
            "object": "model",
            "created": self._created,
            "owned_by": "fourfold",
            "parent": None if served.folder is None else served.desk.name,
            "architecture": served.model.architecture,
            "precision": served.model.precision,
            "max_model_len": checkpoint.spec.context if checkpoint.spec.decoder else checkpoint.input_limit,
            "tasks": [task for task in TASKS if can(checkpoint, task)],
            "labels": checkpoint.labels,
            "mask_token": checkpoint.tokenizer and checkpoint.tokenizer.special_tokens.get("mask_token"),
        }
