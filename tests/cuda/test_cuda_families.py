"""Checkpoints of every family on the GPU, through `fourfold.load`, beside transformers and the reference backend."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tiny import ENCODER_DECODERS, FAMILIES, VOCABULARY, auto_class

import fourfold

TOKENS = np.random.default_rng(0).integers(5, VOCABULARY, 83).tolist()
PROMPTS = [TOKENS[:31], TOKENS[40:45], TOKENS[10:]]
# Heads and widths of real models, which take the vectorised paths that odd sizes cannot.
WIDE = {
    "llama": {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "head_dim": 128},
    "gemma3_text": {"hidden_size": 640, "intermediate_size": 2048, "head_dim": 256, "num_key_value_heads": 1},
    "bert": {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
    "deberta-v2": {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6},
    "t5": {"d_model": 512, "d_kv": 64, "d_ff": 2048, "num_heads": 8},
}

pytestmark = pytest.mark.usefixtures("gpu")


def assert_close(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


@torch.no_grad()
def assert_same_logits(model, oracle, family, tolerance=1e-4, lengths=(83, 20), **options):
    for length in lengths:
        ids = {"input_ids": TOKENS[:length]}
        if family in ENCODER_DECODERS:
            ids["decoder_input_ids"] = TOKENS[-length:]
        expected = oracle.eval()(**{name: torch.tensor([row]) for name, row in ids.items()}).logits[0].numpy()
        assert_close(model.logits(*ids.values(), **options), expected, tolerance)


@pytest.mark.parametrize(("backend", "kind"), [("native", "ReferenceBackend"), ("triton", "CudaBackend")])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_those_of_transformers(tiny, family, backend, kind):
    model = fourfold.load(tiny(family), device="cuda", backend=backend)
    assert type(model.engine.backend).__name__ == kind
    assert_same_logits(model, auto_class(family).from_pretrained(tiny(family)), family)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03), ("int8", 0.05)])
@pytest.mark.parametrize("family", WIDE)
def test_real_widths(tiny, family, precision, tolerance):
    folder = tiny(family, **WIDE[family])
    model = fourfold.load(folder, device="cuda", backend="triton", precision=precision)
    assert_same_logits(model, auto_class(family).from_pretrained(folder), family, tolerance, (83, 40, 9, 1))


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text", "t5", "bart"])
def test_tokens_equal_those_of_transformers(tiny, family, beams):
    model, oracle = (
        fourfold.load(tiny(family), device="cuda", backend="triton"),
        auto_class(family).from_pretrained(tiny(family)),
    )
    together = model.generate(PROMPTS, max_tokens=24, min_tokens=24, beams=beams, temperature=0)
    for prompt, ours in zip(PROMPTS, together, strict=True):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": 24, "min_new_tokens": 24, "num_beams": beams, "do_sample": False}
        theirs = oracle.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, -24:].tolist()
        alone = model.generate(prompt, max_tokens=24, min_tokens=24, beams=beams, temperature=0)
        assert list(ours.token_ids)[:23] == list(alone.token_ids)[:23] == theirs[:23]  # the last may be a forced end


def test_a_causal_encoder_decoder_equals_the_reference(tiny):
    ours = fourfold.load(tiny("ced"), device="cuda", backend="triton")
    reference = fourfold.load(tiny("ced"), device="cpu", backend="reference")
    assert_close(ours.logits(TOKENS), reference.logits(TOKENS))
    for beams in (1, 3):
        got, expected = (model.generate(PROMPTS, max_tokens=24, beams=beams) for model in (ours, reference))
        assert [each.token_ids for each in got] == [each.token_ids for each in expected]


@pytest.mark.parametrize("family", ["llama", "deberta-v2", "t5"])
def test_adapters_equal_peft(tiny, tmp_path, family):
    from peft import LoraConfig, get_peft_model

    targets = {"llama": "all-linear", "deberta-v2": ["dense"], "t5": ["q", "v", "wi"]}[family]
    torch.manual_seed(0)
    config = LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, target_modules=targets)
    oracle = get_peft_model(auto_class(family).from_pretrained(tiny(family)), config)
    oracle.save_pretrained(tmp_path, save_embedding_layers=False)
    model = fourfold.load(tiny(family), device="cuda", backend="triton")
    assert_same_logits(model, oracle, family, adapter=tmp_path)
    with oracle.disable_adapter():
        assert_same_logits(model, oracle, family)


def test_threads_share_two_models(tiny):
    """Each records its graphs while the other runs, and whichever thread is first takes a step for the rest."""
    reference = fourfold.load(tiny("llama"), device="cpu", backend="reference")
    models = [fourfold.load(tiny("llama"), device="cuda", backend="triton") for _ in range(2)]
    prompts = [TOKENS[start : 3 * start + 4] for start in range(24)]

    def continued(model, prompt):
        return model.generate(prompt, max_tokens=12).token_ids

    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(continued, models * 12, prompts))
    assert got == [continued(reference, prompt) for prompt in prompts]
