"""Several callers on one engine, and what happens when one of them goes wrong."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toy import SEARCHES, generate, ids, interrupted, results, submit, toy_engine

from fourfold.engine import Input
from fourfold.errors import Error

LONG = {"min_tokens": 20, "max_tokens": 20}


@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
def test_threads_are_batched_together_and_get_their_own_answers(architecture):
    rng, engine = random.Random(0), toy_engine(architecture, page_limit=30)
    calls = [(ids(rng, 1, 40), rng.choice(SEARCHES) | LONG) for _ in range(24)]
    threads = set()
    engine.backend.before_step = lambda *_: (threads.add(threading.current_thread().name), time.sleep(2e-4))
    with ThreadPoolExecutor(6, "caller") as pool:
        answers = list(pool.map(lambda call: generate(engine, [call[0]], **call[1]), calls))
    assert answers == [generate(toy_engine(architecture), [prompt], **options) for prompt, options in calls]
    assert len(engine.backend.steps) < 24 * 20 / 2
    assert all(name.startswith("caller") for name in threads)
    assert engine.cache.pool.used == 0


def test_a_step_that_fails_fails_only_the_call_at_fault():
    engine = toy_engine()

    def fail_on_poison(program, batch, adapter):
        if any(list(span.tokens) == [9, 9, 9] for span in batch.spans):
            raise MemoryError("poison")

    engine.backend.before_step = fail_on_poison
    earlier = submit(engine, [[2, 3]], **LONG)
    engine.driver.step()
    poisoned = submit(engine, [[4], [9, 9, 9]], **LONG)
    assert generate(engine, [[5]], **LONG) == generate(toy_engine(), [[5]], **LONG)
    assert isinstance(poisoned.error, MemoryError)
    with pytest.raises(MemoryError, match="poison"):
        generate(engine, [[9, 9, 9]])
    while engine.driver.step():
        pass
    assert results(earlier) == generate(toy_engine(), [[2, 3]], **LONG)[0]
    assert engine.cache.pool.used == 0


def test_an_error_in_one_request_leaves_its_neighbours_running():
    engine = toy_engine()
    neighbour = submit(engine, [[2, 3]], min_tokens=40, max_tokens=40)
    with pytest.raises(Error, match="No token can come next"):
        generate(engine, [[4], [5]], no_repeat_ngram_size=1, min_tokens=30, max_tokens=30)
    with pytest.raises(ZeroDivisionError):
        engine.forward("tokens", [Input([2] * 100)], reduce=lambda *_: 1 / 0)
    while engine.driver.step():
        pass
    assert results(neighbour) == generate(toy_engine(), [[2, 3]], min_tokens=40, max_tokens=40)[0]
    assert engine.cache.pool.used == 0


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("broken", [np.nan, -np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_are_an_error_not_a_token(search, broken):
    engine = toy_engine()
    run = engine.backend.run
    engine.backend.run = lambda *step: np.full_like(run(*step), broken)
    with pytest.raises(Error, match="not finite"):
        generate(engine, [[2]], **search)


@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
def test_ctrl_c_at_any_point_leaves_the_others_answers_intact(architecture):
    searches = [search | {"min_tokens": 5, "max_tokens": 5} for search in (*SEARCHES, {"logprobs": 1})]
    prompt = [3] * 14
    expected = [generate(toy_engine(architecture), [prompt], **options)[0] for options in searches]

    def attempt(point):
        engine = toy_engine(architecture, step_tokens=20, page_limit=14)
        others = [submit(engine, [prompt], **options) for options in searches]
        reached = interrupted(point, lambda: generate(engine, [prompt], min_tokens=6, max_tokens=6))
        for job in others:
            engine.driver.wait(job.ended)
        assert not engine.driver.step() and engine.cache.pool.used == 0
        assert [results(job) for job in others] == expected
        return reached

    points = attempt(10**9)
    assert points > 1000
    for point in range(1, points, points // 150):
        assert attempt(point) == point


def test_a_waiting_thread_takes_over_from_one_that_is_interrupted():
    engine, main = toy_engine(), threading.current_thread()
    with ThreadPoolExecutor(1) as pool:
        futures = []

        def interrupt_once_both_are_running(program, batch, adapter):
            if threading.current_thread() is main:
                if not futures:
                    futures.append(pool.submit(generate, engine, [[5]], **LONG))
                    while len(engine.driver._waiters) < 2 and not futures[0].done():
                        time.sleep(1e-3)
                if len(batch.spans) == 2 and batch.spans[1].start == 5:
                    raise KeyboardInterrupt

        engine.backend.before_step = interrupt_once_both_are_running
        with pytest.raises(KeyboardInterrupt):
            generate(engine, [[2]], **LONG)
        assert futures[0].result(timeout=30) == generate(toy_engine(), [[5]], **LONG)
    assert engine.cache.pool.used == 0
