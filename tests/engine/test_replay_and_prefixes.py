import os
import random
from dataclasses import replace

import numpy as np
import pytest
from layered import LAYOUTS, Adapter, assert_idle, greedy, layered_engine, sequential
from toy import SEARCHES, generate, ids, results, submit

from fourfold.engine import Input
from fourfold.engine.prefix_folder import PrefixFolder

CEDS = [name for name, (_, upper) in LAYOUTS.items() if upper]


def continued(engine, prompt, count=2, adapter=None, **options):
    return generate(engine, [prompt], adapter, max_tokens=count, **options)[0][0]


def text(length, seed=0):
    return ids(random.Random(seed), length, length)


@pytest.mark.parametrize("mode", ["exact", "full"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_chunks_and_hits_give_the_answer_of_a_sequential_run(layout, mode, tmp_path):
    hits = 0
    for seed in range(4):
        rng = random.Random(seed)
        caching = {"prefix_bytes": rng.choice([None, 4000]), "folder": PrefixFolder(tmp_path) if seed % 2 else None}
        engine, said = layered_engine(layout, rng.choice([5, 16, 37, 200]), replay=mode, **caching), [text(150)]
        for _ in range(8):
            earlier = rng.choice(said)
            prompt = earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])] + ids(rng, 0, 40)
            if rng.random() < 0.25:
                read = range(rng.randrange(len(prompt)), len(prompt))
                (rows,) = engine.forward("tokens", [Input(prompt, read)])
                assert np.array_equal(rows, sequential(engine.spec, prompt)[read.start :])
                continue
            result = continued(engine, prompt, rng.choice([1, 3, 20]))
            said.append(prompt + result.token_ids)
            assert sequential(engine.spec, said[-1])[len(prompt) - 1 : -1].argmax(1).tolist() == result.token_ids
            hits += result.cached_tokens > 0
        assert_idle(engine)
    assert hits >= 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_company_preemption_and_eviction_change_no_answer(layout):
    preemptions = 0
    for seed in range(5):
        rng = random.Random(seed)
        mode = "window" if layout in ("converted", "gemma") and seed == 0 else "exact"
        engine = layered_engine(layout, rng.choice([5, 16, 64]), replay=mode, prefixes=mode == "exact")
        engine.cache.pool.limit, work = 17, []
        for _ in range(4):
            options = rng.choice(SEARCHES) | {"max_tokens": 36}
            prompts = [text(rng.randint(0, 50)) + ids(rng, 1, 20) for _ in range(2)]
            work.append((submit(engine, prompts, **options), prompts, options))
            for _ in range(rng.randrange(10)):
                engine.driver.step()
        while engine.driver.step():
            pass
        for job, prompts, options in work:
            alone = generate(layered_engine(layout, 200, replay=mode, prefixes=False), prompts, **options)
            assert [replace(each, cached_tokens=0) for each in results(job)] == [x for each in alone for x in each]
        preemptions += engine.usage().preemptions
        assert_idle(engine)
    assert preemptions


@pytest.mark.parametrize("layout", CEDS)
def test_the_decoders_work_and_the_windows_held_do_not_grow_with_the_prompt(layout):
    seen = set()
    for length in (200, 520):
        engine = layered_engine(layout, step_tokens=16, prefixes=False)
        continued(engine, text(length), 1)
        seen.add((engine.backend.work["decoder"], len(engine.backend.windows.rows)))
    upper = LAYOUTS[layout][1]
    assert seen == {(sum(1 + sum(upper[index + 1 :]) for index in range(len(upper))), 16)}


@pytest.mark.parametrize("layout", ["converted", "deepseek"])
@pytest.mark.parametrize("length", [1, 7, 8, 9, 45, 100])
def test_window_replay_begins_the_decoder_one_window_before_the_end(layout, length):
    engine, prompt = layered_engine(layout, step_tokens=6, replay="window"), text(length)
    assert continued(engine, prompt, 12).token_ids == greedy(engine.spec, prompt, 12, floors=(0, max(0, length - 8)))
    # Scores need every position, and are never served from approximate entries.
    (rows,) = engine.forward("tokens", [Input(prompt, range(length - 1, length))])
    assert np.array_equal(rows, sequential(engine.spec, prompt)[-1:])


@pytest.mark.parametrize("mode", ["exact", "window"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("hit", [7, 8, 9, 15, 16, 17, 31, 32, 33, 100])
def test_replay_after_a_hit_reads_only_what_exists(layout, hit, mode):
    """Whatever the pages held before, the answer is the same."""
    answers = set()
    for stale in (1, 2):
        engine, prompt = layered_engine(layout, replay=mode), text(hit) + [1] * 3
        continued(engine, text(130))
        free = engine.cache.windows._free
        engine.backend.windows.rows[free] = stale
        result = continued(engine, prompt)
        answers.add(tuple(result.token_ids))
        assert result.cached_tokens == hit // 16 * 16 or layout == "all sliding"
    assert len(answers) == 1
    assert mode == "window" or answers == {tuple(greedy(engine.spec, prompt, 2))}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_that_continues_a_prompt_an_answer_or_a_known_branch_replays_nothing(layout):
    engine, prompt = layered_engine(layout), text(200)
    answer = continued(engine, prompt, 40).token_ids
    continued(engine, text(100) + [1] * 5)  # leaves it at 96 tokens, where no windows were saved
    continued(engine, text(50, seed=1))
    for later, cached in ((prompt + [1] * 5, 192), (prompt + answer + [1], 224), (text(100) + [0] * 5, 96)):
        before = sum(engine.backend.work.values())
        result = continued(engine, later, 1)
        assert (result.token_ids, result.cached_tokens) == (greedy(engine.spec, later, 1), cached)
        layers = sum(len(stack.layers) for stack in engine.spec.stacks.values())
        assert sum(engine.backend.work.values()) - before <= layers * (len(later) - cached)


def test_adapters_salts_and_modes_share_nothing(tmp_path):
    prompt, folder = text(200), PrefixFolder(tmp_path)
    engine = layered_engine("converted", folder=folder)
    for expected in (0, 192):
        for adapter in (Adapter("1"), Adapter("2"), None):
            result = continued(engine, prompt, 2, adapter)
            assert (result.token_ids, result.cached_tokens) == (greedy(engine.spec, prompt, 2, adapter), expected)
        for salt in ("", "a", "None"):
            assert continued(engine, prompt, cache_salt=salt).cached_tokens == expected
        for other in ({"replay": "window"}, {"replay": "full"}, {"identity": "other weights"}):
            assert continued(layered_engine("converted", folder=folder, **other), prompt).cached_tokens == expected


def test_memory_keeps_to_its_limit_and_forgets_the_least_recently_used_first():
    engine = layered_engine("plain", prefix_bytes=10 * (256 + 256))
    for seed in (0, 1, 0, 2):
        continued(engine, text(65, seed), 1)
        assert engine.usage().pages <= 10
    assert [continued(engine, text(65, seed), 1).cached_tokens for seed in (2, 0, 1)] == [64, 64, 32]


@pytest.mark.parametrize("layout", ["plain", "deepseek", "all sliding"])
@pytest.mark.parametrize("damage", ["none", "flip", "cut", "empty", "swap", "gone"])
def test_a_new_process_resumes_from_the_disk_and_a_damaged_entry_is_a_miss(layout, damage, tmp_path):
    prompt = text(100)
    continued(layered_engine(layout, folder=PrefixFolder(tmp_path)), prompt, 1)
    files = sorted(tmp_path.iterdir())
    assert all(file.stat().st_mode & 0o077 == 0 for file in files)
    for file in files:
        good, other = file.read_bytes(), next(each for each in files if each != file).read_bytes()
        changed = {"flip": good[:-1] + bytes([good[-1] ^ 1]), "cut": good[:-9], "empty": b"", "swap": other}
        file.unlink() if damage == "gone" else file.write_bytes(changed.get(damage, good))
        engine = layered_engine(layout, folder=PrefixFolder(tmp_path))
        result = continued(engine, prompt, 1)
        assert result.token_ids == greedy(engine.spec, prompt, 1)
        if damage == "none":
            assert result.cached_tokens == 96 and sum(engine.backend.work.values()) <= 4 * 4
        assert file.read_bytes() == good or file.suffix == ".windows"
        assert_idle(engine)


def test_the_folder_keeps_to_its_limit_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes.page").write_text("mine")
    (abandoned := tmp_path / f"{'0' * 32}.partial").write_text("half")
    os.utime(abandoned, (1, 1))
    for seed in range(6):
        continued(layered_engine("plain", folder=PrefixFolder(tmp_path, 16 * 4096)), text(81, seed), 1)
        assert len(list(tmp_path.iterdir())) <= 16 + 1
    assert (tmp_path / "notes.page").read_text() == "mine" and not abandoned.exists()
    again = [layered_engine("plain", folder=PrefixFolder(tmp_path)) for _ in "ab"]
    assert [continued(engine, text(81, seed)).cached_tokens for engine, seed in zip(again, (5, 0), strict=True)] == [
        80,
        0,
    ]


def test_a_folder_that_cannot_be_written_costs_one_warning_and_no_answer(tmp_path, caplog):
    engine = layered_engine("deepseek", folder=PrefixFolder(tmp_path / "cache"))
    (tmp_path / "cache").rmdir()
    (tmp_path / "cache").write_text("now a file")
    for expected in (0, 48):
        result = continued(engine, text(50))
        assert (result.token_ids, result.cached_tokens) == (greedy(engine.spec, text(50), 2), expected)
    assert caplog.text.count("Cannot write prefixes") == 1


def test_windows_wait_for_room_and_a_cancelled_request_gives_them_back():
    engine = layered_engine("wide", step_tokens=16, memory_bytes=3 * 20 * 3 * 128, prefixes=False)
    jobs = [submit(engine, [text(60, seed)], max_tokens=50) for seed in range(6)]
    for _ in range(40):
        engine.driver.step()
        assert engine.usage().window_pages <= 20
    assert engine.usage().waiting and engine.usage().running > 1
    engine.driver.cancel(jobs.pop(0))
    while engine.driver.step():
        pass
    assert all(len(results(job)[0].token_ids) == 50 for job in jobs)
    assert_idle(engine)
