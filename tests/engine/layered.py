"""A backend with the real structure of layers, windows and replay, and integers in place of arithmetic.

A token's state is a hash of its state one layer down and of every cache row that the layer reads. So a row that is
stale, missing, or rebuilt from too little changes the answer, and `sequential` says what the answer should be.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
from toy import _ROWS, VOCABULARY

from fourfold import spec as s
from fourfold.batch import PAGE_TOKENS
from fourfold.engine import Engine
from fourfold.engine.cache import Caching
from fourfold.engine.draft_model import DraftModel
from fourfold.engine.speculation import OwnDrafter
from fourfold.spec.parts import Cache

KEYS = s.Keys(1, 1, 1)
LAYOUTS = {  # the lower and the upper layers' windows, as positions behind. None is every token
    "plain": ([None, None], None),
    "sliding": ([7, None, 20], None),
    "all sliding": ([7, 7], None),
    "converted": ([None], [7, 7, 7]),
    "deepseek": ([7, 7], [7, 7]),
    "wide": ([40], [17, 33]),
    "gemma": ([7, None], [0, 0]),  # upper layers that own nothing
}
DRAFTER_BEHIND = 7


@dataclass(frozen=True)
class ToyDrafter(s.Drafter):
    def caches(self, name):
        return {name: Cache(KEYS, DRAFTER_BEHIND)}


@dataclass(frozen=True)
class Adapter:
    fingerprint: str


def layered_spec(layout, context=600):
    def layer(behind, *others):
        own = [] if behind == 0 else [s.Source(KEYS, s.Visibility(behind, 0))]
        return s.Layer(s.Attention(1, (*own, *others), 1.0, s.Norms()), s.FeedForward(1, "relu", s.Norms()))

    lower, upper = LAYOUTS[layout]
    bottom = s.Stack(s.Embedding(), tuple(map(layer, lower)))
    heads = {"tokens": s.Head("decoder", (s.Dense(VOCABULARY),))}
    if upper is None:
        return s.ModelSpec(VOCABULARY, 1, context, decoder=bottom, heads=heads)
    shared, memories = [s.Source(KEYS, s.CAUSAL, "memories.0")], (s.Memory(KEYS),)
    if layout == "gemma":
        owners = [f"encoder.layers.{index}.attention" for index in range(len(lower))]
        shared, memories = [s.Source(KEYS, s.Visibility(n, 0), o) for n, o in zip(lower, owners, strict=True)], ()
    top = s.Stack(None, tuple(layer(behind, *shared) for behind in upper))
    return s.ModelSpec(VOCABULARY, 1, context, bottom, top, memories, heads)


def sequential(spec, tokens, adapter=None, floors=(0, 0)):
    """Each position's logits, from every layer run on every token, or with the decoder begun at its floor."""
    salt = (int(adapter.fingerprint),) if adapter else ()
    states, caches = [hash((token, *salt)) for token in tokens], {}
    for name, stack in spec.stacks.items():
        for index, layer in enumerate(stack.layers):
            own, floor = f"{name}.layers.{index}.attention", floors[name == "decoder"]
            caches[own] = states

            def seen(source, at, own=own, floor=floor):
                keys = source.visibility.keys(at, len(tokens))
                return caches[source.owner or own][max(keys.start, 0 if source.owner else floor) : keys.stop]

            sources = layer.attention.sources
            states = [hash((x, *(row for each in sources for row in seen(each, at)))) for at, x in enumerate(states)]
        caches.setdefault("memories.0", states)
    return _ROWS[np.array(states) % len(_ROWS)]


class Store:
    def __init__(self, owners):
        self.owners = {owner: index for index, owner in enumerate(owners)}
        self.page_bytes = 8 * PAGE_TOKENS * len(self.owners)
        self.rows = np.zeros((0, len(self.owners), PAGE_TOKENS), np.int64)

    def reserve(self, pages):
        self.rows = np.concatenate([self.rows, np.full((max(0, pages - len(self.rows)), *self.rows.shape[1:]), -7)])

    def copy(self, source, target):
        self.rows[target] = self.rows[source]

    def read(self, pages):
        return self.rows[list(pages)].reshape(len(pages), -1).view(np.uint8)

    def write(self, pages, contents):
        self.rows[list(pages)] = contents.view(np.int64).reshape(len(pages), *self.rows.shape[1:])


class LayeredBackend:
    cache_bytes = 10**8

    def __init__(self, spec, step_tokens):
        self.spec, self.step_tokens = spec, step_tokens
        self.pages, self.windows = Store(spec.caches("own")), Store(spec.caches("window"))
        self.work = {"encoder": 0, "decoder": 0}  # tokens times layers
        self.steps = 0

    def run(self, program, batch, adapter=None):
        if program == "draft":
            return np.array([row for span in batch.spans for row in self._draft(span)], np.float32)
        self.steps += 1
        states = [x for span in batch.spans for x in self._run(span, adapter, program == "verify")]
        return _ROWS[np.array(states, np.int64) % len(_ROWS)]

    def _draft(self, span):
        """The drafter's rows say which position they are for, so one that was never written shows."""
        reached = range(max(span.floors[1], span.start - DRAFTER_BEHIND), span.start)
        table, owner = span.windows, self.windows.owners["drafter"]
        rows = [self.windows.rows[table[at // PAGE_TOKENS], owner, at % PAGE_TOKENS] for at in reached]
        assert [row // VOCABULARY for row in rows] == list(reached)
        return [((sum(rows) + index) % VOCABULARY, 1.0) for index in range(len(span.tokens))]

    def _run(self, span, adapter, verify):
        spec, salt = self.spec, (int(adapter.fingerprint),) if adapter else ()
        states = {at: hash((token, *salt)) for at, token in enumerate(span.tokens, span.start)}
        for name, stack in spec.stacks.items():
            kinds = list(spec.reach.levels) if not stack.embedding else ["tokens"] * len(stack.layers)
            kinds.append("read" if name == "decoder" else "tokens")
            for index, layer in enumerate(stack.layers):
                own, sources = f"{name}.layers.{index}.attention", layer.attention.sources
                if layer.attention.own:
                    self._write(own, span, {at: states[at] for at in span.positions(kinds[index])})
                self.work[name] += len(span.positions(kinds[index + 1]))
                states = {
                    at: hash((states[at], *(x for each in sources for x in self._read(each, own, span, at))))
                    for at in span.positions(kinds[index + 1])
                }
            if name == "encoder" and spec.memories:
                self._write("memories.0", span, states)
        if verify:
            tapped = span.positions(kinds[-2])
            self._write("drafter", span, {at: at * VOCABULARY + span.tokens[at - span.start] for at in tapped})
        return states.values()

    def _write(self, owner, span, states):
        lasting = owner in self.pages.owners
        store, table = (self.pages, span.pages) if lasting else (self.windows, span.windows)
        for at, x in states.items():
            if not lasting or at >= span.kept:
                store.rows[table[at // PAGE_TOKENS], store.owners[owner], at % PAGE_TOKENS] = x

    def _read(self, source, own, span, at):
        owner, keys = source.owner or own, source.visibility.keys(at, span.stop)
        lasting = owner in self.pages.owners
        store, table = (self.pages, span.pages) if lasting else (self.windows, span.windows)
        first = keys.start if lasting else max(keys.start, span.floor(owner))
        rows = store.rows[list(table[first // PAGE_TOKENS : at // PAGE_TOKENS + 1]), store.owners[owner]].ravel()
        return rows[first % PAGE_TOKENS :][: at + 1 - first].tolist()


def layered_engine(layout, step_tokens=64, guesser=None, **caching):
    spec = replace(layered_spec(layout), drafter=ToyDrafter(4, 0) if guesser == "self" else None)
    backend = LayeredBackend(spec, step_tokens)
    guesser = OwnDrafter(backend, spec.drafter) if spec.drafter else guesser
    checkpoint = SimpleNamespace(
        source="toy", image_token=None, spec=spec, tokenizer=None, generation={}, input_limit=spec.context
    )
    return Engine(checkpoint, backend, Caching(**{"prefixes": True} | caching), guesser)


def draft_model(layout, served, step_tokens=16):
    spec = layered_spec(layout)
    return DraftModel(spec, LayeredBackend(spec, step_tokens), Caching(prefixes=True), layered_spec(served))


def greedy(spec, prompt, count, adapter=None, floors=(0, 0)):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(sequential(spec, tokens, adapter, floors)[-1].argmax()))
    return tokens[len(prompt) :]


def assert_idle(engine):
    """Every page is free, or is the prefix cache's and free once that is emptied."""
    usage = engine.usage()
    assert (usage.running, usage.waiting) == (0, 0)
    assert (usage.pages, usage.window_pages) == (usage.prefix_pages, usage.prefix_window_pages)
    while engine.cache.reuse and engine.cache.reuse.memory.evict():
        pass
    usage = engine.usage()
    assert (usage.pages, usage.window_pages, usage.prefix_bytes) == (0, 0, 0)
