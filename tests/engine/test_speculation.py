import random
from array import array
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from layered import LAYOUTS, assert_idle, draft_model, greedy, layered_engine, layered_spec, sequential
from toy import VOCABULARY, ToyBackend, generate, ids, results, submit, toy_engine, toy_spec

from fourfold.engine import Engine
from fourfold.engine.cache import Caching
from fourfold.engine.draft_model import DraftModel
from fourfold.engine.speculation import Guesser, Lookup


class Sometimes(Guesser):
    """Knows the greedy answer, and spoils it at a random place."""

    def __init__(self, spec, rng):
        super().__init__()
        self.spec, self.rng = spec, rng

    def _propose(self, most):
        guesses = {request: greedy(self.spec, request.histories[0].tokens, n) for request, n in most.items()}
        for guess in guesses.values():
            guess[self.rng.randrange(len(guess))] = self.rng.randrange(VOCABULARY)
        return {request: array("i", guess) for request, guess in guesses.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["sometimes", "same model", "other model"])
def test_rejected_guesses_leave_nothing_behind(layout, kind):
    rng = random.Random(layout)
    guesser = draft_model(layout if kind == "same model" else "wide", layout)
    engine = layered_engine(layout, 40, Sometimes(layered_spec(layout), rng) if kind == "sometimes" else guesser)
    engine.cache.pool.limit, said = 12, [ids(rng, 20, 20)]
    for _ in range(3):
        work = []
        for search in ({}, {"temperature": 0.3, "seed": 1, "logprobs": 1}, {"beams": 2}, {"repetition_penalty": 1.2}):
            prompt, options = rng.choice(said)[:45] + ids(rng, 0, 9), search | {"max_tokens": rng.randint(1, 40)}
            work.append((submit(engine, [prompt], **options), prompt, options))
        while engine.driver.step():
            pass
        for job, prompt, options in work:
            ((alone,),) = generate(layered_engine(layout, prefixes=False), [prompt], **options)
            assert replace(results(job)[0], cached_tokens=0) == alone
            said.append(prompt + alone.token_ids)
    usage = engine.usage()
    assert usage.drafted_tokens > usage.accepted_tokens > (20 if kind != "other model" else -1)
    assert_idle(engine)
    assert not guesser._followers


@pytest.mark.parametrize("layout", ["plain", "deepseek"])
def test_a_draft_model_that_is_always_right_saves_most_steps(layout):
    engine, prompt = layered_engine(layout, 64, draft_model(layout, layout, 64)), ids(random.Random(0), 90, 90)
    ((result,),) = generate(engine, [prompt], max_tokens=100)
    assert sequential(engine.spec, prompt + result.token_ids)[89:-1].argmax(1).tolist() == result.token_ids
    assert engine.backend.steps < 16 and engine.usage().drafted_tokens == engine.usage().accepted_tokens


def test_a_draft_model_reads_long_prompts_a_chunk_at_each_step():
    guesser = draft_model("plain", "plain", step_tokens=64)
    engine, prompts = layered_engine("plain", 512, guesser), [ids(random.Random(seed), 200, 200) for seed in (0, 1)]
    job, work, chunks = submit(engine, prompts, max_tokens=30), guesser._backend.work, []
    while engine.driver.step():
        chunks.append(work["decoder"])  # its first layer runs every token, and its last only those that are read
        work["decoder"] = 0
    assert sum(chunks) > 400 and max(chunks) <= 64 + 2 * 2 * 12
    assert engine.usage().accepted_tokens == engine.usage().drafted_tokens > 30
    assert results(job) == [each for (each,) in generate(layered_engine("plain"), prompts, max_tokens=30)]


def test_a_useless_draft_model_is_soon_asked_rarely():
    engine = layered_engine("plain", guesser=draft_model("wide", "plain"))
    generate(engine, [[2, 3]], max_tokens=400)
    assert 0 < engine.usage().drafted_tokens < 100


def test_an_encoder_decoder_takes_a_draft_model():
    plain, spec = toy_engine("encoder-decoder", eos_token_id=None), toy_spec("encoder-decoder", 200)
    guesser = DraftModel(spec, ToyBackend(spec, 64, 100), Caching(), spec)
    engine = Engine(plain.checkpoint, ToyBackend(spec, 64, 100), guesser=guesser)
    assert generate(engine, [[3] * 20, [4]], max_tokens=50) == generate(plain, [[3] * 20, [4]], max_tokens=50)
    assert engine.usage().accepted_tokens > 70


@pytest.mark.parametrize(
    ("source", "tokens", "guess"),
    [
        (None, [1, 2, 3, 4, 5, 6, 9, 1, 2, 3], [4, 5]),
        (None, [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 3, 4, 5, 0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10]),
        (None, [7, 8] * 4, [7, 8, 7, 8, 7]),
        (None, [1, 2, 3, 4, 2, 3], None),
        (None, [256, 256, 256, 0, 9, 1, 1, 1], None),  # the same bytes, out of step
        ([5, 1, 2, 3, 4, 6], [0, 1, 2, 3], [4, 6]),
    ],
)
def test_lookup_follows_the_longest_match(source, tokens, guess):
    from fourfold.engine.requests import History, Request

    request = Request(History(array("i", tokens), array("i")), source and array("i", source))
    request.max_length = 100
    found = Lookup().guess([request], 20).get(request)
    assert (found and found.tolist()) == guess


def test_sampling_with_guesses_keeps_the_models_distribution():
    """Pearson's test of the second and third tokens, which are the guessed ones, against the chain rule."""
    spec, samples, prompt = layered_spec("converted"), 3000, [2, 3, 4]
    engine = layered_engine("converted", guesser=draft_model("converted", "converted"))

    def chances(tokens):
        logits = sequential(spec, tokens)[-1]
        best = np.argsort(-logits)[:3]
        return zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)

    expected = {(): 1.0}
    for _ in range(3):
        expected = {(*way, token): p * q for way, p in expected.items() for token, q in chances(prompt + list(way))}
    options = {"temperature": 1, "top_k": 3, "max_tokens": 4}
    seen = Counter(tuple(generate(engine, [prompt], seed=n, **options)[0][0].token_ids[:3]) for n in range(samples))
    assert seen.keys() <= expected.keys()
    assert sum((seen[way] - samples * p) ** 2 / (samples * p) for way, p in expected.items()) < 54.05  # 0.1% of 26
    assert samples / 4 < engine.usage().accepted_tokens < engine.usage().drafted_tokens
