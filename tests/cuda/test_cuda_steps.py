"""The GPU backend beside the reference one, on the same steps."""

import random

import numpy as np
import pytest
import torch
from odd_models import SPECS, VOCABULARY, RandomAdapter, RandomCheckpoint

from fourfold import Error
from fourfold.backends import Settings, open_backend
from fourfold.batch import Batch, Span, pages_for

pytestmark = pytest.mark.usefixtures("triton_runs")

PAGES = 256
GENERATING = [name for name, spec in SPECS.items() if spec.decoder]
# The error's norm as a share of the result's.
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.03, "int8": 0.05, "int4": 0.5}


class Pair:
    def __init__(self, architecture, precision="float32", kv=None):
        self.spec, self.random = SPECS[architecture], random.Random(0)
        self.tolerance = TOLERANCES[precision if kv in (None, "float32") else kv]
        checkpoint = RandomCheckpoint(self.spec)
        kv = kv or ("float32" if precision == "float32" else "bfloat16")
        self.gpu = open_backend("triton", checkpoint, Settings(precision, kv, "cuda", 1))
        self.reference = open_backend("reference", checkpoint, Settings("float32", "float32", "cpu", 1))
        self.free = self.random.sample(range(PAGES), PAGES)  # so that no sequence's pages are in order
        for backend in (self.gpu, self.reference):
            backend.reserve(PAGES)

    def tokens(self, count):
        return [self.random.randrange(VOCABULARY) for _ in range(count)]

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
        if "source" in self.spec.programs:
            for index, span in enumerate(spans):
                span.source_length = source_length + 7 * index
                span.source_pages = self.pages(span.source_length)
            sources = [Span(self.tokens(span.source_length), range(0), 0, span.source_pages) for span in spans]
            self.check("source", sources, adapter)
        return spans

    def extend(self, spans, counts, reads=None, adapter=None):
        for index, (span, count) in enumerate(zip(spans, counts, strict=True)):
            span.start, span.tokens = span.stop, self.tokens(count)
            span.read = reads[index] if reads else range(count - 1, count)
        return self.check("tokens", spans, adapter)

    def converse(self, adapter=None):
        """Chunked prefill, a mixed step, and decoding: many rows, a few and one. A shape's third use is a replay."""
        spans = self.begin([120, 60, 30], adapter=adapter)
        self.extend(spans[:1], [21], [range(0)], adapter)
        self.extend(spans, [70, 33, 1], [range(2, 69), range(32, 33), range(1)], adapter)
        self.extend(spans, [1, 9, 3], adapter=adapter)
        for _ in range(3):
            self.extend(spans, [1, 1, 1], adapter=adapter)
        for span in spans:
            self.extend([span], [1], adapter=adapter)

    def encode(self, program, adapter=None):
        for lengths in ([1], [5, 1, 9], [4, 8, 2], [7, 3, 6], [70, 3, 37]):
            segments = [[self.random.randrange(2) for _ in range(length)] for length in lengths]
            spans = [Span(self.tokens(len(s)), range(len(s) // 8, len(s)), segments=s) for s in segments]
            self.check(program, spans, adapter)

    def exercise(self, adapter=None):
        self.encode("tokens", adapter) if self.spec.decoder is None else self.converse(adapter)


@pytest.mark.parametrize("architecture", SPECS)
def test_float32_matches_the_reference(architecture):
    Pair(architecture).exercise()


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("architecture", SPECS)
def test_reduced_precision_is_near_float32(gpu, architecture, precision):
    Pair(architecture, precision).exercise()


@pytest.mark.parametrize(("precision", "kv"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_the_cache_has_a_format_of_its_own(gpu, precision, kv):
    Pair("decoder", precision, kv).exercise()


@pytest.mark.parametrize("head", ["embedding", "classes", "tags", "spans"])
def test_every_encoder_head(head):
    Pair("encoder").encode(head)


def test_a_decoder_pools():
    pair = Pair("decoder")
    pair.check("embedding", [Span(pair.tokens(n), range(n), 0, pair.pages(n)) for n in (5, 18, 1)])


@pytest.mark.parametrize("architecture", GENERATING)
def test_long_contexts_split_their_keys(architecture):
    pair = Pair(architecture)
    spans = pair.begin([530, 20], source_length=140)
    pair.extend(spans, [508, 2])
    pair.extend(spans, [3, 2], [range(3), range(2)])
    for _ in range(4):  # past 512 keys, where the number of splits changes
        pair.extend(spans, [1, 1])


@pytest.mark.parametrize("architecture", ["encoder", *GENERATING])
def test_adapters_take_turns(architecture):
    pair = Pair(architecture)
    for adapter in (RandomAdapter("1", pair.spec), RandomAdapter("2", pair.spec), None):
        pair.exercise(adapter)


def test_pages_survive_growth_and_are_copied():
    pair = Pair("causal-encoder-decoder")
    [first] = pair.begin([32])
    for count in (18, 1, 1, 1):
        pair.extend([first], [count])
    size = len(next(iter(pair.gpu.cache.pages.values()))[0])
    pair.gpu.reserve(size + 1)
    second = Span(first.tokens, first.read, first.start, [first.pages[0], *pair.pages(1)])
    for backend in (pair.gpu, pair.reference):
        backend.copy_page(first.pages[1], second.pages[1])
    for span in (first, second, first, second):
        pair.extend([span], [1])


@pytest.mark.parametrize("op", ["pool", "select", "rotation", "rotate", "attend_disentangled"])
def test_an_op_with_no_kernel_runs_in_pytorch(op, monkeypatch):
    from fourfold.backends.cuda.kernels import KERNELS

    monkeypatch.delitem(KERNELS, op)
    Pair("disentangled" if "disentangled" in op else "encoder").encode("embedding")


def test_float32_stays_exact_when_the_program_allows_tf32(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    Pair("encoder").encode("tokens")


def test_repeated_shapes_are_replayed(gpu, monkeypatch):
    pair = Pair("decoder")
    spans = pair.begin([40])
    for count in (9, 1, 1):
        pair.extend(spans, [count])
    monkeypatch.setattr("fourfold.backends.cuda.program.Program.launch", None)
    for _ in range(20):
        pair.extend(spans, [1])


@pytest.fixture
def cap_memory(gpu):
    def cap(spare_bytes):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + spare_bytes) / torch.cuda.mem_get_info()[1]
        )

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory_is_an_error_that_loses_nothing(cap_memory):
    pair = Pair("decoder")
    spans = pair.begin([40])
    for count in (9, 1, 1, 1):
        pair.extend(spans, [count])
    cap_memory(2**24)
    with pytest.raises(Error, match=r"too little memory for \d+ tokens of KV cache"):
        pair.gpu.reserve(10**6)
    pages = pair.pages(2000)
    with pytest.raises(Error, match="too little memory for this step"):
        pair.gpu.run("tokens", Batch([Span(pair.tokens(2000), range(2000), 0, pages)] * 400))
    for _ in range(3):
        pair.extend(spans, [1])


def test_a_model_that_does_not_fit_is_an_error(cap_memory):
    from dataclasses import replace

    checkpoint = RandomCheckpoint(replace(SPECS["decoder"], vocabulary=2**20))
    cap_memory(2**24)
    with pytest.raises(Error, match=r"too little memory for a random model in float32.*int8"):
        open_backend("triton", checkpoint, Settings("float32", "float32", "cuda", 1))


def test_the_page_limit_follows_free_memory(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (2**30, 2**36))
    backend = Pair("decoder").gpu
    backend.reserve(backend.page_limit)
    assert 2**29 < sum(pool.nbytes for pools in backend.cache.pages.values() for pool in pools) < 2**30
