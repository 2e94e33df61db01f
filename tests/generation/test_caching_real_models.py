"""Replay, prefixes and speculation on real arithmetic, beside every layer run on every token."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tiny import VOCABULARY

import fourfold
from fourfold.engine import Input

WINDOWED = ["ced", "gemma3_text", "mistral"]


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(5, VOCABULARY, length).tolist()


def load(folder, **settings):
    return fourfold.load(folder, **{"precision": "float32", "threads": 1, "device": "cpu"} | settings)


def logprobs(model, prompt, **options):
    """The ten likeliest of each of three tokens, and how much of the prompt was cached."""
    result = model.generate(prompt, **{"max_tokens": 3, "min_tokens": 3, "temperature": 0, "logprobs": 10} | options)
    return np.array([[each.logprob for each in token.top] for token in result.logprobs]), result.cached_tokens


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("family", WINDOWED)
def test_exact_replay_and_warm_prefixes_give_the_logits_of_a_full_run(tiny, family, backend, tmp_path):
    rng, full = random.Random(0), load(tiny(family), backend=backend, replay="full", prefix_cache=False)
    longest, hits = min(120, full.checkpoint.spec.context), 0
    for step_tokens in (7, 16, 200):
        model = load(tiny(family), backend=backend, prefix_cache=tmp_path if step_tokens < 100 else True)
        model.engine.scheduler.step_tokens = step_tokens
        for _ in range(6):
            length = rng.randint(1, longest)
            prompt = (ids(rng.randint(0, length)) + ids(length, seed=rng.randrange(99)))[:length]
            expected = full.logits(prompt)[-2:]
            (found,) = model.engine.forward("tokens", [Input(prompt, range(max(0, length - 2), length))])
            assert np.array_equal(found, expected) if backend == "native" else np.abs(found - expected).max() < 1e-4
        hits += model.engine.usage().cached_tokens
    assert hits


@pytest.mark.parametrize("family", WINDOWED)
def test_window_replay_is_the_same_on_both_backends(tiny, family):
    native, plain = (load(tiny(family), backend=backend, replay="window") for backend in ("native", "reference"))
    for prompt in (ids(60), ids(33) + ids(9, seed=1), [*ids(60), 7]):
        (found, cached), (expected, _) = logprobs(native, prompt), logprobs(plain, prompt)
        assert np.abs(found - expected).max() < 1e-4
    assert cached == 48


@pytest.mark.parametrize("family", ["llama", *WINDOWED])
def test_windows_are_never_left_from_another_request(tiny, family):
    warm, cold = load(tiny(family), precision="int8"), load(tiny(family), precision="int8", prefix_cache=False)
    for prompt, cached in ((ids(40), 0), (ids(40, seed=1), 0), (ids(40) + ids(5, seed=2), 32)):
        found, expected = logprobs(warm, prompt), logprobs(cold, prompt)
        assert np.array_equal(found[0], expected[0]) and (found[1], expected[1]) == (cached, 0)


def test_each_adapter_matches_its_own_cold_run_even_when_retrained_in_place(tiny, tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    def train(name, seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("llama")), config).save_pretrained(
            tmp_path / name
        )
        return tmp_path / name

    warm, cold = load(tiny("llama"), prefix_cache=tmp_path / "cache"), load(tiny("llama"), prefix_cache=False)
    first, second = train("a", 0), train("b", 1)
    for adapter, cached in ((first, 0), (second, 0), (False, 0), (first, 48), (None, 0)):
        adapter = train("a", 2) if adapter is None else adapter
        found, expected = (logprobs(model, ids(60), adapter=adapter) for model in (warm, cold))
        assert np.array_equal(found[0], expected[0]) and found[1] == cached


def test_the_disk_serves_another_process_and_nothing_that_differs(tiny, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder, cache = shutil.copytree(tiny("gemma3_text"), tmp_path / "model"), tmp_path / "cache"
    expected, _ = logprobs(load(folder, prefix_cache=False), ids(60))
    script = f"import fourfold; fourfold.load({str(folder)!r}, precision='float32', threads=1, device='cpu', "
    script += f"prefix_cache={str(cache)!r}).generate({ids(60)}, max_tokens=1)"
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    found, cached = logprobs(load(folder, prefix_cache=cache), ids(60))
    assert np.array_equal(found, expected) and cached == 48

    for other in ({"precision": "bfloat16"}, {"kv": "bfloat16"}, {"replay": "window"}, {"backend": "reference"}):
        assert logprobs(load(folder, prefix_cache=cache, **other), ids(60))[1] == 0
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    assert logprobs(load(folder, prefix_cache=cache), ids(60))[1] == 0
    weights = load_file(folder / "model.safetensors")
    save_file({name: weight * 1.01 for name, weight in weights.items()}, folder / "model.safetensors")
    assert logprobs(load(folder, prefix_cache=cache), ids(60))[1] == 0


@pytest.mark.parametrize(
    ("family", "draft"), [("llama", "gemma3_text"), ("ced", "ced"), ("gemma3_text", "gemma3_text"), ("t5", "t5")]
)
def test_speculation_changes_no_token_and_no_logprob(tiny, family, draft):
    prompts, plain = [ids(5) * 4, ids(9)], load(tiny(family), prefix_cache=False)
    for speculate in ("lookup", tiny(draft)):
        model = load(tiny(family), speculate=speculate, prefix_cache=False)
        for search in ({"temperature": 0}, {"temperature": 0.2, "seed": 1}):
            options = search | {"max_tokens": 40, "min_tokens": 40, "logprobs": 2}
            expected = plain.generate(prompts, **options)
            assert model.generate(prompts, **options) == expected
            assert "".join(model.stream(prompts[0], **options)) == expected[0].text
    usage = model.engine.usage()
    assert usage.drafted_tokens > 0 and (draft != family or usage.accepted_tokens > 40) and usage.pages == 0


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"speculate": "self"}, "no draft layers"),
        ("llama", {"speculate": True}, "speculate must be"),
        ("bert", {"speculate": "lookup"}, "does not generate"),
        ("llama", {"replay": "some"}, "replay"),
        ("llama", {"prefix_cache": 3}, "True, False or a folder"),
        ("llama", {"prefix_cache": __file__}, "cannot use"),
        ("llama", {"prefix_disk": "1GB"}, "there is none"),
        ("llama", {"prefix_cache": False, "prefix_memory": 10**6}, "which is off"),
        ("llama", {"cache_memory": "lots"}, "must be a size"),
        ("llama", {"cache_memory": 0}, "must be a size"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tiny, family, settings, message):
    with pytest.raises(fourfold.InputError, match=message):
        load(tiny(family), **settings)


def test_a_draft_model_must_be_of_the_same_kind(tiny):
    with pytest.raises(fourfold.InputError, match="cannot draft"):
        load(tiny("llama"), speculate=tiny("t5"))


def test_cache_memory_bounds_the_pages(tiny):
    model = load(tiny("llama"), cache_memory="40 KiB")
    assert model.engine.usage().page_limit == 40 * 1024 // model.engine.backend.pages.page_bytes
