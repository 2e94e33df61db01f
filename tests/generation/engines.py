"""Engines and transformers' models for the tests, each loaded once."""

from dataclasses import replace
from functools import cache

from fourfold.backends import Settings, open_backend
from fourfold.engine import Engine
from fourfold.families import open_checkpoint


@cache
def _opened(source, backend, precision):
    checkpoint = open_checkpoint(source)
    settings = Settings(precision, "float32" if precision == "float32" else "bfloat16", "cpu", 1)
    return checkpoint, open_backend(backend, checkpoint, settings)


class _Limited:
    def __init__(self, backend, limits):
        self.run, self.pages, self.windows = backend.run, backend.pages, backend.windows
        self.step_tokens = limits.get("step_tokens", backend.step_tokens)
        self.cache_bytes = backend.cache_bytes


def engine_of(source, backend="native", precision="float32", limits=None, generation=None, **changes):
    """A fresh engine. Those of one source share a backend's pages, so use them one after the other."""
    checkpoint, opened = _opened(source, backend, precision)
    checkpoint = replace(checkpoint, generation=checkpoint.generation | (generation or {}), **changes)
    engine = Engine(checkpoint, _Limited(opened, limits or {}))
    engine.cache.pool.limit = (limits or {}).get("page_limit", engine.cache.pool.limit)
    return engine


@cache
def theirs(source, family):
    from tiny import auto_class

    return auto_class(family).from_pretrained(source).eval()


def script(engine, tokens):
    """Make a decoder write these tokens, over and over, whatever its prompt. The model is not run."""
    import numpy as np

    def run(program, batch, adapter=None):
        rows = np.zeros((len(batch.read), engine.spec.vocabulary), np.float32)
        for row, span in zip(rows, batch.spans, strict=False):
            if span.start == 0:
                run.first = span.stop
            row[tokens[(span.stop - run.first) % len(tokens)]] = 30
        return rows

    engine.backend.run = run
    return engine


def watch(engine):
    """A list that gains the tokens of each span that the backend is given, with its program."""
    seen, run = [], engine.backend.run

    def watched(program, batch, adapter=None):
        seen.extend((program, list(span.tokens)) for span in batch.spans)
        return run(program, batch, adapter)

    engine.backend.run = watched
    return seen
