"""The engine's caching and speculation over the GPU backend: they change no token."""

import numpy as np
import pytest

import fourfold

pytestmark = pytest.mark.usefixtures("triton_runs")

TOKENS = np.random.default_rng(0).integers(5, 300, 40).tolist()


@pytest.fixture
def folder(tiny):
    return tiny("ced", window=4, encoder_layers=1, decoder_layers=2)


def on_gpu(folder, **options):
    return fourfold.load(folder, device="cuda", backend="triton", **options)


def plainly(folder, prompt, **options):
    model = fourfold.load(folder, device="cpu", backend="reference", threads=1, prefix_cache=False, replay="full")
    return model.generate(prompt, temperature=0, **options).token_ids


def test_prefixes_are_found_in_memory_and_on_disk(folder, tmp_path):
    first, prompts = on_gpu(folder, prefix_cache=tmp_path), [TOKENS[:35], TOKENS[:20] + TOKENS[:3], TOKENS[:34]]
    results = [first.generate(prompt, max_tokens=2, temperature=0) for prompt in prompts[:2]]
    results.append(on_gpu(folder, prefix_cache=tmp_path).generate(prompts[2], max_tokens=2, temperature=0))
    assert [each.cached_tokens for each in results] == [0, 16, 32]
    assert [each.token_ids for each in results] == [plainly(folder, prompt, max_tokens=2) for prompt in prompts]


def test_a_draft_model_guesses(folder):
    model = on_gpu(folder, speculate=folder)
    assert model.generate(TOKENS[:5], max_tokens=7, temperature=0).token_ids == plainly(
        folder, TOKENS[:5], max_tokens=7
    )
    assert model.engine.usage().accepted_tokens > 0


def test_beams_copy_pages_of_both_pools(folder):
    options = {"max_tokens": 4, "beams": 2}
    assert on_gpu(folder).generate(TOKENS[:3], temperature=0, **options).token_ids == plainly(
        folder, TOKENS[:3], **options
    )
