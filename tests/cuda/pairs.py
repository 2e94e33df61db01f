"""The GPU backend and the reference one, taken through the same steps."""

import random
from dataclasses import replace

import numpy as np
from odd_models import SPECS, RandomCheckpoint

from fourfold.backends import Settings, open_backend
from fourfold.batch import PAGE_TOKENS, Batch, Span, pages_for

PAGES = 256
# The error's norm as a share of the result's.
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.03, "int8": 0.05, "int4": 0.5}


class Pair:
    def __init__(self, model, precision="float32", kv=None, tolerance=None, backend="triton"):
        """`model` is a checkpoint, or names one of SPECS. The reference rounds only where the format is defined."""
        checkpoint = RandomCheckpoint(SPECS[model]) if isinstance(model, str) else model
        self.spec, self.random = checkpoint.spec, random.Random(0)
        self.tolerance = tolerance or TOLERANCES["bfloat16" if kv == "bfloat16" else precision]
        kv = kv or ("float32" if precision == "float32" else "bfloat16")
        exact = precision if checkpoint.in_place else "float32", "float32" if kv == "bfloat16" else kv
        self.gpu = open_backend(backend, checkpoint, Settings(precision, kv, "cuda", 1))
        self.reference = open_backend("reference", checkpoint, Settings(*exact, "cpu", 1))
        # So that no sequence's pages are in order, or the same in both pools.
        self.free, self.free_windows = (self.random.sample(range(PAGES), PAGES) for _ in range(2))
        for each in (self.gpu, self.reference):
            each.pages.reserve(PAGES)
            each.windows.reserve(PAGES)

    def tokens(self, count):
        return [self.random.randrange(5, self.spec.vocabulary) for _ in range(count)]

    def pages(self, tokens):
        return [self.free.pop() for _ in range(pages_for(tokens))]

    def check(self, program, spans, adapter=None):
        got, expected = (backend.run(program, Batch(spans), adapter) for backend in (self.gpu, self.reference))
        assert got.shape == expected.shape and got.dtype == np.float32
        assert np.linalg.norm(got - expected) <= self.tolerance * np.linalg.norm(expected)
        return got.copy()

    def begin(self, lengths, source_length=19, adapter=None):
        """Empty sequences with room for that many tokens, and with their sources encoded."""
        spans = [Span([], range(0), 0, self.pages(length)) for length in lengths]
        for span in spans:
            span.windows = [self.free_windows.pop() for _ in span.pages]
        if "source" in self.spec.programs:
            for index, span in enumerate(spans):
                span.source_length = source_length + 7 * index
                span.source_pages = self.pages(span.source_length)
            sources = [Span(self.tokens(span.source_length), range(0), 0, span.source_pages) for span in spans]
            self.check("source", sources, adapter)
        return spans

    def extend(self, spans, counts, reads=None, adapter=None, program="tokens"):
        for index, (span, count) in enumerate(zip(spans, counts, strict=True)):
            span.before = [*span.before, *span.tokens][-self.spec.lookback :]
            span.start, span.tokens = span.stop, self.tokens(count)
            span.read = reads[index] if reads else range(count - 1, count)
            for page in range((span.start - self.spec.reach.window) // PAGE_TOKENS):
                span.windows[page] = 2**30  # given back, so nothing may look there
        return self.check(program, spans, adapter)

    def converse(self, adapter=None):
        """Chunked prefill, a mixed step, and decoding: many rows, a few and one. A shape's third use is a replay."""
        spans = self.begin([120, 60, 30], adapter=adapter)
        self.extend(spans[:1], [21], [range(0)], adapter)
        self.extend(spans, [50, 18, 1], [range(2, 49), range(17, 18), range(1)], adapter)
        self.extend(spans, [1, 4, 3], adapter=adapter)
        for _ in range(3):
            self.extend(spans, [1, 1, 1], adapter=adapter)
        for span in spans:
            self.extend([span], [1], adapter=adapter)

    def replay(self, program="tokens"):
        """A prompt that a decoder skips most of, a hit that rebuilds its windows from floors, and decoding."""
        first, second = self.begin([48, 48])
        first.needed = 21 + self.spec.reach.upper % 2
        self.extend([first], [5], [range(0)], program=program)
        self.extend([first], [first.needed - 4], program=program)
        second = replace(second, start=11, kept=16, needed=18, floors=(11, 14), before=self.tokens(3))
        second.pages[0] = first.pages[0]
        self.extend([first, second], [1, 9], [range(1), range(7, 9)], program=program)
        self.extend([first, second], [1, 1], program=program)
        return first, second

    def encode(self, program, adapter=None):
        for lengths in ([1], [5, 1, 9], [4, 8, 2], [7, 3, 6], [70, 3, 17]):
            segments = [[self.random.randrange(2) for _ in range(length)] for length in lengths]
            spans = [Span(self.tokens(len(s)), range(len(s) // 8, len(s)), segments=s) for s in segments]
            self.check(program, spans, adapter)

    def exercise(self, adapter=None):
        self.encode("tokens", adapter) if self.spec.decoder is None else self.converse(adapter)
