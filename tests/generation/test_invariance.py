"""On the native backend a token's result never depends on how it was scheduled: bit for bit, at every precision."""

import random
from dataclasses import replace

import numpy as np
import pytest
from engines import engine_of
from tiny import WINDOW

from fourfold.engine import Input
from fourfold.engine.reductions import log_sum_exp
from fourfold.tasks.generate import generate

PRECISIONS = ["float32", "bfloat16", "int8"]
GENERATORS = ["llama", "t5", "ced"]


def ids(count, seed=0):
    return random.Random(seed).choices(range(5, 300), k=count)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["bert", *GENERATORS])
def test_chunked_equals_whole_and_batched_equals_alone(tiny, family, precision):
    inputs = [Input(ids(count, count), source=ids(90 - count) if family == "t5" else None) for count in (70, 1, 17, 33)]
    engine = engine_of(tiny(family), precision=precision)
    alone = [engine.forward("tokens", [item])[0] for item in inputs]
    for step_tokens in (512, 19, 1):
        engine = engine_of(tiny(family), precision=precision, limits={"step_tokens": step_tokens})
        assert all(map(np.array_equal, engine.forward("tokens", inputs), alone))
    (part,) = engine.forward("tokens", [replace(inputs[0], read=range(20, 23))])
    assert np.array_equal(part, alone[0][20:23])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", GENERATORS)
def test_cached_equals_uncached(tiny, family, precision):
    engine, prompt = engine_of(tiny(family), precision=precision), ids(21)
    for search in ({}, {"beams": 3}):
        (result,) = generate(engine, [prompt], max_tokens=30, min_tokens=30, logprobs=0, **search)
        fed = result.token_ids[:-1]
        item = Input([0, *fed], source=prompt) if family == "t5" else Input(prompt + fed, range(20, 50))
        (rows,) = engine.forward("tokens", [item])
        uncached = rows[range(30), result.token_ids] - log_sum_exp(rows)
        assert [entry.logprob for entry in result.logprobs] == uncached.tolist()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", GENERATORS)
def test_preempted_equals_alone(tiny, family, precision):
    prompts = [ids(count, count) for count in (5, 30, 16, 1, 12)]
    for search in ({}, {"beams": 2, "n": 2}, {"temperature": 1, "top_p": 0.9, "seed": 3, "n": 2}):
        options = search | {"max_tokens": 36, "min_tokens": 36, "logprobs": 1}
        engine = engine_of(tiny(family), precision=precision)
        alone = [generate(engine, [prompt], **options)[0] for prompt in prompts]
        engine = engine_of(tiny(family), precision=precision, limits={"step_tokens": 24, "page_limit": 10})
        assert generate(engine, prompts, **options) == alone
        assert engine.scheduler.preemptions > 0 and engine.cache.pool.used == 0


def moved(engine, item, field, position):
    """The positions whose output changes when one token does."""
    tokens = list(getattr(item, field))
    tokens[position] += 1
    before, after = engine.forward("tokens", [item, replace(item, **{field: tokens})])
    return np.flatnonzero((before != after).any(1)).tolist()


@pytest.mark.parametrize("backend", ["native", "reference"])
class TestNeighbourhoods:
    """A token changes the positions that can see it, and no others."""

    def test_an_encoder_sees_every_token(self, tiny, backend):
        assert moved(engine_of(tiny("bert"), backend), Input(ids(40)), "tokens", 20) == list(range(40))

    def test_a_decoder_sees_earlier_tokens(self, tiny, backend):
        assert moved(engine_of(tiny("llama"), backend), Input(ids(40)), "tokens", 20) == list(range(20, 40))

    def test_windows_reach_one_window_further_with_each_layer(self, tiny, backend):
        reach = 2 * (WINDOW - 1)
        assert moved(engine_of(tiny("mistral"), backend), Input(ids(40)), "tokens", 9) == list(range(9, 10 + reach))

    def test_an_encoder_decoder_sees_earlier_targets_and_the_whole_source(self, tiny, backend):
        engine, item = engine_of(tiny("t5"), backend), Input(ids(30), source=ids(25, 1))
        assert moved(engine, item, "tokens", 20) == list(range(20, 30))
        assert moved(engine, item, "source", 24) == list(range(30))

    def test_a_causal_encoder_decoder_sees_earlier_tokens_far_past_its_window(self, tiny, backend):
        assert moved(engine_of(tiny("ced"), backend), Input(ids(60)), "tokens", 9) == list(range(9, 60))
