"""A backend with no model. It keeps token ids where keys and values would go, and its output is a hash of what it reads
back, so any page that is stale, shared by mistake or missing changes an answer. It also checks each step's contract."""

import sys
import zlib
from types import SimpleNamespace

import numpy as np

from fourfold.batch import PAGE_TOKENS, pages_for
from fourfold.engine import Engine
from fourfold.engine.options import resolve
from fourfold.engine.requests import Job
from fourfold.spec import Dense, Embedding, Head, ModelSpec, Stack

VOCABULARY = 23
END = 1
ARCHITECTURES = ("encoder", "decoder", "encoder-decoder", "causal-encoder-decoder")
SEARCHES = [{}, {"temperature": 1.0, "seed": 5, "n": 3, "logprobs": 2}, {"beams": 3, "n": 2}]
_ROWS = np.random.default_rng(0).standard_normal((20011, VOCABULARY), np.float32) * 2


def toy_spec(architecture, context):
    stack = Stack(Embedding(segments=2), ())
    encoder = None if architecture == "decoder" else stack
    decoder = {"encoder": None, "causal-encoder-decoder": Stack(None, ())}.get(architecture, stack)
    top = "decoder" if decoder else "encoder"
    heads = {"tokens": Head(top, (Dense(VOCABULARY),)), "embedding": Head(top, pooling=("mean",))}
    return ModelSpec(VOCABULARY, VOCABULARY, context, encoder, decoder, heads=heads)


def row(*seen):
    return _ROWS[zlib.crc32(repr(seen).encode()) % len(_ROWS)]


class ToyPages(list):
    def __init__(self, limit, page_bytes=1):
        self.limit, self.page_bytes, self.copies = limit, page_bytes, 0

    def reserve(self, pages):
        assert pages <= self.limit
        self += [[None] * PAGE_TOKENS for _ in range(pages - len(self))]

    def copy(self, source, target):
        self.copies += 1
        self[target] = list(self[source])

    def tokens(self, pages, length):
        return [token for page in pages for token in self[page]][:length]


class ToyBackend:
    def __init__(self, spec, step_tokens, page_limit):
        self.spec, self.step_tokens, self.cache_bytes = spec, step_tokens, page_limit
        self.pages, self.windows, self.steps = ToyPages(page_limit), ToyPages(0, page_bytes=0), []
        self.before_step = lambda program, batch, adapter: None

    def run(self, program, batch, adapter=None):
        self.before_step(program, batch, adapter)
        self.steps.append((program, adapter, [(span.start, len(span.tokens)) for span in batch.spans]))
        head = self.spec.heads.get(program)
        paged = head is None or head.stack == "decoder"
        written = set()
        for span in batch.spans:
            assert len(span.tokens) > 0 and set(span.read) <= set(range(len(span.tokens)))
            assert span.start == 0 or (head and paged and not head.pooling), "this kind of step cannot be chunked"
            assert len(span.pages) >= pages_for(span.stop) if paged else not span.pages
            for position, token in enumerate(span.tokens if paged else (), span.start):
                page, slot = span.pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                assert (page, slot) not in written
                written.add((page, slot))
                self.pages[page][slot] = token
        rows = []
        for span in batch.spans if head else ():
            tokens = self.pages.tokens(span.pages, span.stop) if paged else list(span.tokens)
            source = self.pages.tokens(span.source_pages, span.source_length)
            if head.pooling:
                rows.append(row(adapter, source, tokens, span.read))
            else:
                rows += [row(adapter, source, tokens[: span.start + index + 1]) for index in span.read]
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)


def toy_engine(architecture="decoder", step_tokens=64, page_limit=1000, context=200, **generation):
    spec = toy_spec(architecture, context)
    generation = {"eos_token_id": END, "decoder_start_token_id": 0} | generation
    checkpoint = SimpleNamespace(
        source="toy", image_token=None, spec=spec, tokenizer=None, generation=generation, input_limit=context
    )
    return Engine(checkpoint, ToyBackend(spec, step_tokens, page_limit))


def generate(engine, prompts, adapter=None, **options):
    return engine.generate(prompts, resolve(engine.checkpoint, options), adapter)


def submit(engine, prompts, adapter=None, **options):
    """Queue a job without waiting for it, as a server would."""
    prepared = engine.prepare(prompts, resolve(engine.checkpoint, options))
    job = Job(engine.program, adapter, [search for searches in prepared for search in searches])
    engine.scheduler.submit(job)
    return job


def results(job):
    return [result for search in job.requests for result in search.results()]


def interrupted(point, call):
    """Press Ctrl-C at one of the points where Python delivers a signal, and say how many the call got through."""
    reached = 0

    def interrupt(frame, event, argument):
        nonlocal reached
        code = frame.f_code
        # An exception raised in a generator as it is being collected would be swallowed.
        if event in ("call", "c_return") and "fourfold" in code.co_filename and not code.co_flags & 0x20:
            reached += 1
            if reached == point:
                raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return reached


def ids(random, low, high):
    return [random.randrange(2, VOCABULARY) for _ in range(random.randint(low, high))]
