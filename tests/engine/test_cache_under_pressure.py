"""Windows, prefixes and guesses together, when memory is short and callers leave."""

import random
from dataclasses import replace

import pytest
from layered import LAYOUTS, assert_idle, draft_model, greedy, layered_engine
from toy import SEARCHES, generate, ids, interrupted, results, submit

from fourfold.engine import Input
from fourfold.engine.prefix_folder import PrefixFolder
from fourfold.engine.speculation import Lookup
from fourfold.errors import InputError

SEEDS = 4


def text(length, seed=0):
    return ids(random.Random(seed), length, length)


def drain(engine):
    while engine.driver.step():
        pass


def answers(found):
    return [replace(each, cached_tokens=0) for each in found]


def alone(layout, prompt, replay="exact", **options):
    return generate(layered_engine(layout, 200, replay=replay, prefixes=False), [prompt], **options)[0]


def memory_for(layout, window_pages):
    backend = layered_engine(layout).backend
    return window_pages * backend.windows.page_bytes * (3 if backend.pages.page_bytes else 1) or None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_order_of_events_gives_each_caller_its_own_answer(layout, tmp_path):
    for seed in range(SEEDS):
        rng = random.Random(f"{layout} {seed}")
        guesser = [None, "self", draft_model(layout, layout), Lookup()][seed % 4]
        caching = {
            "replay": rng.choice(["exact", "full"]),
            "prefix_bytes": rng.choice([None, 3000, 10**6]),
            "memory_bytes": memory_for(layout, rng.choice([40, 1000])),
            "folder": rng.choice([None, PrefixFolder(tmp_path / str(seed))]),
        }
        engine, work, said = layered_engine(layout, rng.choice([7, 16, 64]), guesser, **caching), [], [text(70)]
        if engine.backend.pages.page_bytes:
            engine.cache.pool.limit = 16
        for _ in range(10):
            prompt = rng.choice(said)[: rng.choice([rng.randint(1, 90), 90])] + ids(rng, 0, 20)
            options = rng.choice([{}, {}, *SEARCHES]) | {"max_tokens": rng.randint(1, 30)}
            expected = alone(layout, prompt, **options)
            work.append((submit(engine, [prompt], **options), expected))
            said.append(prompt + expected[0].token_ids)
            for _ in range(rng.randrange(15)):
                engine.driver.step()
                assert engine.cache.windows.used <= engine.cache.windows.limit
            if rng.random() < 0.25:
                engine.driver.cancel(work.pop(rng.randrange(len(work)))[0])
        drain(engine)
        for job, expected in work:
            assert answers(results(job)) == expected
        assert_idle(engine)


@pytest.mark.parametrize(("layout", "kind"), [("deepseek", "self"), ("sliding", "model")])
def test_ctrl_c_anywhere_spoils_no_window_prefix_or_file(layout, kind, tmp_path):
    prompt, searches = text(37), [search | {"max_tokens": 4} for search in SEARCHES]
    expected = [alone(layout, prompt, **options) for options in searches]

    def attempt(point):
        guesser = draft_model(layout, layout) if kind == "model" else kind
        engine = layered_engine(layout, 24, guesser, folder=PrefixFolder(tmp_path / str(point)))
        others = [submit(engine, [prompt], **options) for options in searches]
        reached = interrupted(point, lambda: generate(engine, [prompt[:35]], max_tokens=6))
        drain(engine)
        assert [answers(results(job)) for job in others] == expected
        assert answers(generate(engine, [prompt], **searches[0])[0]) == expected[0]
        assert_idle(engine)
        return reached

    points = attempt(10**9)
    for point in range(1, points, points // (10 * SEEDS)):
        assert attempt(point) == point


def test_ctrl_c_at_every_point_of_adding_and_evicting_prefixes_leaves_them_whole():
    known, other = text(33), text(33, seed=1)
    expected = alone("plain", known, max_tokens=1)

    def attempt(point):
        engine = layered_engine("plain")
        engine.cache.pool.limit = 5
        generate(engine, [other, known], max_tokens=1)
        reached = interrupted(point, lambda: generate(engine, [known + other], max_tokens=1))
        assert generate(engine, [known], max_tokens=1)[0] == expected
        assert_idle(engine)
        return reached

    for point in range(1, attempt(10**9)):
        attempt(point)


@pytest.mark.parametrize("layout", ["sliding", "deepseek", "wide"])
@pytest.mark.parametrize("search", SEARCHES)
def test_preemption_changes_no_answer_of_window_replay(layout, search):
    """Its pages are found again but its windows are not, and rebuilding those from one window would be approximate."""
    engine, prompt = layered_engine(layout, replay="window"), text(150)
    job = submit(engine, [prompt], max_tokens=30, **search)
    for _ in range(10):
        engine.driver.step()
    engine.scheduler._preempt(job.requests[0])
    engine.cache.reuse.memory.free_windows(0)
    drain(engine)
    assert results(job) == alone(layout, prompt, "window", max_tokens=30, **search)


@pytest.mark.parametrize("layout", ["sliding", "all sliding", "deepseek", "wide"])
@pytest.mark.parametrize("search", SEARCHES)
def test_preemption_repeats_an_approximate_hit(layout, search):
    def after_a_hit(steps):
        engine = layered_engine(layout, replay="window")
        generate(engine, [text(200)], max_tokens=1)
        job = submit(engine, [text(144) + [1] * 2], max_tokens=20, **search)
        for _ in range(steps):
            engine.driver.step()
        if steps:
            engine.scheduler._preempt(job.requests[0])
            engine.cache.reuse.memory.free_windows(0)
        drain(engine)
        return results(job)

    undisturbed = after_a_hit(0)
    assert after_a_hit(1) == after_a_hit(4) == undisturbed
    assert undisturbed != alone(layout, text(144) + [1] * 2, "window", max_tokens=20, **search)


@pytest.mark.parametrize("layout", ["sliding", "deepseek"])
def test_an_approximate_hit_that_was_evicted_goes_on_as_a_cold_run(layout):
    engine, prompt = layered_engine(layout, replay="window"), text(144) + [1] * 2
    generate(engine, [text(200)], max_tokens=1)
    job = submit(engine, [prompt], max_tokens=9)
    engine.driver.step()
    engine.scheduler._preempt(job.requests[0])
    engine.cache.reuse.memory.free_pages(engine.cache.pool.limit)
    drain(engine)
    first, *rest = results(job)[0].token_ids
    floors = (0, len(prompt) - 8 if layout == "deepseek" else 0)
    assert rest == greedy(engine.spec, [*prompt, first], 8, floors=floors)


@pytest.mark.parametrize("layout", ["plain", "deepseek"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_ctrl_c_or_a_failed_step_loses_no_prefix(layout, fault):
    engine = layered_engine(layout)
    generate(engine, [text(100)], max_tokens=1)
    run = engine.backend.run

    def fail_on_the_second_chunk(program, batch, adapter):
        rows = run(program, batch, adapter)
        if batch.spans[0].start:
            raise fault
        return rows

    engine.backend.run = fail_on_the_second_chunk
    with pytest.raises(fault):
        generate(engine, [text(150, seed=1)], max_tokens=1)
    engine.backend.run = run
    for prompt, cached in ((text(100), 96), (text(150, seed=1), 64)):
        (found,) = generate(engine, [prompt], max_tokens=3)
        assert found[0].cached_tokens == cached and found == alone(layout, prompt, max_tokens=3)
    assert_idle(engine)


@pytest.mark.parametrize("layout", ["plain", "deepseek"])
def test_a_request_that_waits_for_pages_does_not_empty_the_prefix_cache(layout):
    engine = layered_engine(layout, step_tokens=200)
    engine.cache.pool.limit = 12
    submit(engine, [text(130)], max_tokens=10)
    engine.driver.step()
    kept = engine.usage()
    submit(engine, [text(130, seed=1)], max_tokens=1)
    engine.driver.step()
    usage = engine.usage()
    assert usage.waiting == 1
    assert (usage.prefix_pages, usage.prefix_bytes) == (8, kept.prefix_bytes)
    drain(engine)
    assert_idle(engine)


@pytest.mark.parametrize("layout", ["plain", "deepseek", "all sliding"])
def test_an_answer_that_was_abandoned_can_be_continued_by_another_process(layout, tmp_path):
    engine = layered_engine(layout, folder=PrefixFolder(tmp_path))
    job = submit(engine, [text(40)], max_tokens=100)
    for _ in range(30):
        engine.driver.step()
    engine.driver.cancel(job)
    prompt = job.requests[0].outputs[0].tokens.tolist()
    (found,) = generate(layered_engine(layout, folder=PrefixFolder(tmp_path)), [prompt], max_tokens=3)
    assert found[0].cached_tokens == 64 and answers(found) == alone(layout, prompt, max_tokens=3)
    assert_idle(engine)


@pytest.mark.parametrize("layout", ["all sliding", "converted"])
def test_little_memory_bounds_the_windows_and_still_batches_and_caches(layout):
    engine = layered_engine(layout, step_tokens=512, memory_bytes=memory_for(layout, 20), prefix_bytes=10**6)
    options = {"n": 9, "temperature": 1, "seed": 3, "max_tokens": 40}
    assert answers(generate(engine, [text(100)], **options)[0]) == alone(layout, text(100), **options)
    before = engine.backend.steps
    generate(engine, [text(20, seed) for seed in range(3)], max_tokens=40)
    assert engine.backend.steps - before < 2 * 40
    for expected in (0, 288):
        assert generate(engine, [text(300, seed=7)], max_tokens=1)[0][0].cached_tokens == expected
    assert len(engine.backend.windows.rows) <= 20
    assert_idle(engine)


def test_windows_that_cannot_fit_are_refused_and_a_default_length_gives_way():
    engine = layered_engine("all sliding", memory_bytes=memory_for("all sliding", 3))
    assert len(generate(engine, [text(10)])[0][0].token_ids) == 22
    for call in (
        lambda: generate(engine, [text(10)], max_tokens=23),
        lambda: generate(engine, [text(10)], max_tokens=9, beams=2),
        lambda: engine.forward("tokens", [Input(text(33))]),
    ):
        with pytest.raises(InputError, match="more cache_memory"):
            call()
