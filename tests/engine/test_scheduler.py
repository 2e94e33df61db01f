import random

import numpy as np
import pytest
from toy import ARCHITECTURES, END, SEARCHES, VOCABULARY, generate, ids, results, row, submit, toy_engine

from fourfold.engine import Input
from fourfold.errors import InputError, TaskError


@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_answers_survive_any_step_size_page_limit_and_company(architecture):
    preemptions = 0
    for seed in range(20):
        rng = random.Random(seed)
        engine = toy_engine(architecture, step_tokens=rng.choice([1, 5, 16, 64]), page_limit=rng.randint(14, 22))
        work = []
        for _ in range(4):
            options = rng.choice(SEARCHES) | {"max_tokens": 36, "min_tokens": rng.choice([0, 30])}
            prompts, adapter = [ids(rng, 1, 40) for _ in range(rng.randint(1, 3))], rng.choice([None, None, "A"])
            work.append((submit(engine, prompts, adapter, **options), prompts, adapter, options))
            for _ in range(rng.randrange(10)):
                engine.driver.step()
        while engine.driver.step():
            pass
        for job, prompts, adapter, options in work:
            alone = [generate(toy_engine(architecture), [prompt], adapter, **options)[0] for prompt in prompts]
            assert job.error is None
            assert results(job) == [result for each in alone for result in each]
        assert engine.cache.pool.used == 0
        preemptions += engine.scheduler.preemptions
    assert preemptions > 10


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("seed", range(5))
def test_forward_gives_the_rows_asked_for_in_input_order(architecture, seed):
    rng = random.Random(seed)
    engine = toy_engine(architecture, step_tokens=rng.choice([3, 16, 64]), page_limit=12)
    engine.scheduler.token_rows = rng.choice([2, 50])
    inputs = []
    for _ in range(12):
        tokens = ids(rng, 1, 70)
        first = rng.randrange(len(tokens))
        source = ids(rng, 1, 70) if architecture == "encoder-decoder" else None
        inputs.append(Input(tokens, range(first, rng.randint(first + 1, len(tokens))), source=source))
    for item, rows in zip(inputs, engine.forward("tokens", iter(inputs)), strict=True):
        assert np.array_equal(rows, [row(None, item.source or [], item.tokens[: index + 1]) for index in item.read])
    for item, rows in zip(inputs, engine.forward("embedding", inputs), strict=True):
        assert np.array_equal(rows, [row(None, item.source or [], item.tokens, item.read)])
    assert engine.cache.pool.used == 0
    assert all(
        len(spans) == 1 or sum(n for _, n in spans) <= engine.backend.step_tokens for *_, spans in engine.backend.steps
    )


def test_greedy_generation_is_the_uncached_argmax():
    tokens = [5, 6, 7]
    ((result,),) = generate(toy_engine(), [tokens], max_tokens=40)
    while len(tokens) < 43 and tokens[-1] != END:
        tokens.append(int(row(None, [], tokens).argmax()))
    assert result.token_ids == tokens[3:]


def test_decoding_is_served_in_every_step_of_a_long_prefill():
    engine = toy_engine(step_tokens=16)
    submit(engine, [[2, 3]], min_tokens=50, max_tokens=50)
    engine.driver.step()
    generate(engine, [[4] * 150], max_tokens=1)
    steps = [spans for *_, spans in engine.backend.steps[1:]]
    assert steps == [[(2 + index, 1), (15 * index, 15)] for index in range(10)]


def test_kinds_of_work_take_turns():
    engine = toy_engine(step_tokens=16)
    submit(engine, [[2, 3]], "A", min_tokens=50, max_tokens=50)
    engine.forward("embedding", [Input([4] * 16)] * 5)
    assert [step[:2] for step in engine.backend.steps] == [("tokens", "A"), ("embedding", None)] * 5


@pytest.mark.parametrize("adapter", [None, "A"])
@pytest.mark.parametrize("limits", [{"step_tokens": 8}, {"page_limit": 8}])
def test_a_long_queue_does_not_hold_up_a_later_caller(adapter, limits):
    engine = toy_engine(**limits)
    bulk = submit(engine, [[2, 3]] * 500, min_tokens=4, max_tokens=4)
    engine.driver.step()
    generate(engine, [[4] * 90], adapter, max_tokens=4)
    assert bulk.unfinished > 450


def test_beams_share_one_source_and_their_prompt():
    engine = toy_engine("encoder-decoder")
    seen = []
    engine.backend.before_step = lambda _, batch, __: seen.append({id(span.source_pages) for span in batch.spans})
    generate(engine, [[3] * 40], beams=4, min_tokens=10, max_tokens=10)
    assert [program for program, *_ in engine.backend.steps] == ["source"] + ["tokens"] * 10
    assert len(set.union(*seen[1:])) == 1
    assert engine.backend.pages.copies <= 3 * 9  # one child in each step inherits its parent's page


def test_samples_share_the_prompts_pages():
    engine = toy_engine(page_limit=10 + 8, step_tokens=200)
    (samples,) = generate(engine, [[3] * 165], temperature=1, n=8, min_tokens=8, max_tokens=8)
    assert len({tuple(sample.token_ids) for sample in samples}) == 8
    assert sum(count for *_, spans in engine.backend.steps for _, count in spans) == 165 + 8 * 7
    assert (engine.backend.pages.copies, engine.scheduler.preemptions) == (7, 0)


def test_a_request_that_can_never_fit_is_refused_and_a_default_limit_gives_way():
    engine = toy_engine(page_limit=3, eos_token_id=None)
    with pytest.raises(InputError, match="4 pages of KV cache, but memory holds 3"):
        generate(engine, [[2] * 10], max_tokens=40)
    with pytest.raises(InputError, match="4 pages"):
        engine.forward("tokens", [Input([2] * 49)])
    ((result,),) = generate(engine, [[2] * 10])
    assert (len(result.token_ids), result.finish_reason) == (39, "length")
    assert len(generate(engine, [[2] * 48], max_tokens=1, n=2)[0]) == 2  # it fills the cache exactly


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (Input([]), "no tokens"),
        (Input([1, VOCABULARY]), "id 23 at position 1 is out of range"),
        (Input([-1]), "out of range"),
        (Input([2**70]), "out of range"),
        (Input([1, True]), "position 1 holds True"),
        (Input([1.0]), "whole number"),
        (Input(np.array([1.5])), "whole number"),
        (Input(np.ones((2, 2), int)), "list of token ids"),
        (Input([[1]]), "whole number"),
        (Input("12"), "list of token ids"),
        (Input(b"\x01"), "list of token ids"),
        (Input(None), "list of token ids"),
        (Input([1] * 201), "201 tokens, but this model's context is 200"),
        (Input([1, 2], range(3)), "`read`"),
        (Input([1, 2], range(-1, 1)), "`read`"),
        (Input([1, 2], range(0)), "`read`"),
        (Input([1, 2, 3], range(0, 3, 2)), "`read`"),
        (Input([1, 2], segments=[0]), "1 segment ids for 2 tokens"),
        (Input([1, 2], segments=[0, 2]), "segment id 2"),
        (Input([1], source=[1]), "Only an encoder-decoder"),
    ],
)
def test_nothing_unchecked_reaches_the_backend(item, message):
    engine = toy_engine("encoder")
    with pytest.raises(InputError, match=message):
        engine.forward("tokens", [Input([1]), item])
    assert not engine.backend.steps


def test_sources_and_programs_are_checked_and_numpy_ids_are_taken():
    engine = toy_engine("encoder-decoder")
    for source in (None, [], [99], [1] * 201):
        with pytest.raises(InputError):
            engine.forward("tokens", [Input([1], source=source)])
    with pytest.raises(TaskError, match="no 'source' head"):
        engine.forward("source", [Input([1])])
    assert engine.forward("tokens", []) == [] and not engine.backend.steps
    (rows,) = engine.forward("tokens", [Input(np.array([4], np.uint8), source=(np.int64(5),))])
    assert np.array_equal(rows[0], row(None, [5], [4]))
