"""Gemma 3n and Gemma 4 beside transformers. Where their upper layers share keys, they are causal encoder-decoders."""

import functools

import numpy as np
import peft
import pytest
import torch
import transformers
from beside_transformers import BACKENDS, TOKENS, assert_close, compare, copied, without
from tiny import TEXT
from tiny_gemma import publish_gemma3n, save

import fourfold
from fourfold.analysis import check as checking
from fourfold.backends.capture import capture
from fourfold.backends.cpu.lowering.core import LOWERERS, register_mechanisms
from fourfold.errors import CheckpointError
from fourfold.families import open_adapter, open_checkpoint, read_spec
from fourfold.model import Transformer
from fourfold.training import losses

EXPERTS = {"enable_moe_block": True, "num_experts": 11, "top_k_experts": 3, "moe_intermediate_size": 20}
ALONE = {"num_kv_shared_layers": 0, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "3n": ("gemma3n_text", {}),
    "4": ("gemma4", {}),
    "4 unified": ("gemma4_unified_text", {"attention_bias": True, "tie_word_embeddings": False}),
    "4 with experts": (
        "gemma4_text",
        ALONE | EXPERTS | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "final_logit_softcapping": None},
    ),
    "3n with other streams": (
        "gemma3n_text",
        ALONE
        | {"intermediate_size": 76, "activation_sparsity_pattern": [0.95, 0.0], "vocab_size_per_layer_input": 200}
        | {"altup_num_inputs": 3, "altup_active_idx": 1, "altup_correct_scale": False},
    ),
}
SHARING = ["3n", "4"]
load = functools.partial(fourfold.load, device="cpu", threads=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: save(tmp_path_factory.mktemp("gemma"), MODELS[name][0], **MODELS[name][1]))


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(input_ids=torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers(folder, name):
    if "vocab_size_per_layer_input" in MODELS[name][1] and transformers.__version__.startswith("5.17."):
        pytest.skip("transformers 5.17 fails on a token past the per-layer table")
    expected = logits_of(theirs(folder(name)))
    for backend in BACKENDS:
        model = load(folder(name), backend=backend)
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4, rtol=0)
    assert model.architecture == ("decoder" if "num_kv_shared_layers" in MODELS[name][1] else "causal-encoder-decoder")
    assert read_spec(folder(name)) == model.checkpoint.spec


@pytest.mark.parametrize("name", MODELS)
def test_every_op_has_a_kernel(folder, name):
    plan, _ = capture(Transformer.pretrained(open_checkpoint(folder(name))), "tokens")
    register_mechanisms()
    assert {step.op for step in plan} <= set(LOWERERS)


@pytest.mark.parametrize("name", SHARING)
def test_upper_layers_keep_nothing_and_replay_one_token(folder, name):
    spec = open_checkpoint(folder(name)).spec
    owners = [layer.attention.sources[0].owner for layer in spec.decoder.layers]
    assert owners == ["encoder.layers.3.attention", "encoder.layers.2.attention"]
    assert list(spec.caches("own")) == ["encoder.layers.2.attention"]
    assert list(spec.caches("window")) == [f"encoder.layers.{index}.attention" for index in (0, 1, 3)]
    assert spec.reach.levels == (0, 0)


def test_the_published_layout_of_gemma3n(folder, tmp_path):
    published = publish_gemma3n(copied(folder("3n"), tmp_path))
    compare(published, "gemma3n_text", "tokens", ["reference"], model=theirs(folder("3n")))


def test_the_published_spelling_of_global_heads(folder, tmp_path):
    settings = {"per_layer_config": ..., "global_head_dim": 20, "num_global_key_value_heads": 1}
    assert read_spec(copied(folder("4 unified"), tmp_path, **settings)) == read_spec(folder("4 unified"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SHARING)
def test_greedy_tokens_cold_and_after_a_prefix(folder, name, backend):
    """The second prompt continues the first, and the third leaves it where no window was saved."""
    oracle, model = theirs(folder(name)), load(folder(name), backend=backend)
    long = TOKENS + TOKENS[::-1] + TOKENS[::2]
    for prompt, warm in ((long[:90], False), (long, True), (long[:70] + TOKENS[:3], True)):
        ours = model.generate(prompt, max_tokens=9, temperature=0, logprobs=0)
        tokens = list(ours.token_ids)
        rows = torch.from_numpy(logits_of(oracle, prompt + tokens[:-1])[len(prompt) - 1 :]).log_softmax(1)
        assert tokens == rows.argmax(1).tolist()
        assert [each.logprob for each in ours.logprobs] == pytest.approx(rows.amax(1).tolist(), abs=1e-4)
        assert (ours.cached_tokens > 0) == warm


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.03), ("int8", 0.1), ("int4", 0.6)])
@pytest.mark.parametrize("name", SHARING)
def test_lower_precisions_are_close(folder, name, precision, tolerance):
    expected, ours = logits_of(theirs(folder(name))), load(folder(name), precision=precision).logits(TOKENS)
    assert np.linalg.norm(ours - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", SHARING)
def test_check_agrees_on_multimodal_checkpoints(folder, name, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "_TIMED_SECONDS", 1e-9)
    source = publish_gemma3n(copied(folder(name), tmp_path)) if name == "3n" else folder(name)
    report = checking.check(load(source), TEXT[:1])
    assert report.agrees and report.greedy.same_tokens == report.greedy.tokens > 0


@pytest.mark.parametrize("name", ["3n", "4", "4 with experts"])
def test_an_adapter_on_every_projection_equals_peft(folder, name, tmp_path):
    base = theirs(folder(name))
    linears = [path for path, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [path for path in linears if not any(word in path for word in ("lm_head", "vision", "audio"))]
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, target_modules=targets)
    )
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    adapter = open_adapter(tmp_path, open_checkpoint(folder(name)))
    compare(folder(name), MODELS[name][0], "tokens", model=adapted, adapter=adapter)


def train(source, out, **options):
    options |= {"device": "cpu", "threads": 1, "precision": "float32", "steps": 2, "learning_rate": 0.01}
    return fourfold.train(out, source=source, objective="next-token", data=[{"text": text} for text in TEXT], **options)


@pytest.mark.parametrize("name", ["3n", "4", "4 unified", "4 with experts"])
def test_transformers_loads_a_fine_tuned_model(folder, name, tmp_path):
    trained = train(folder(name), tmp_path / "out").folder
    model, report = transformers.AutoModelForCausalLM.from_pretrained(trained, output_loading_info=True)
    assert not any(report.values()) and model.config.architectures == [type(model).__name__]
    expected = logits_of(model)
    assert_close(load(trained, backend="reference").logits(TOKENS), expected)
    assert np.abs(expected - logits_of(theirs(folder(name)))).max() > 0.1


def test_the_loss_of_capped_logits_and_its_gradients():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 5, generator=generator, requires_grad=True) for rows in (4, 9))
    targets, projection = torch.tensor([0, 8, 3, 3]), losses.Projection(x, weight, None, cap=2.0)
    logits = 2 * torch.tanh(x @ weight.T / 2)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    ours = losses.total_loss(projection, losses.cross_entropy(targets))
    torch.testing.assert_close((ours, projection.logits()), (expected, logits))
    torch.testing.assert_close(*(torch.autograd.grad(loss, (x, weight)) for loss in (ours, expected)))


@pytest.mark.parametrize("name", SHARING)
def test_peft_loads_a_trained_adapter(folder, name, tmp_path):
    trained = train(folder(name), tmp_path / "out", lora=2).folder
    expected = logits_of(peft.PeftModel.from_pretrained(theirs(folder(name)), trained, torch_device="cpu").eval())
    assert_close(load(folder(name), adapter=trained, backend="reference").logits(TOKENS), expected)
    assert np.abs(expected - logits_of(theirs(folder(name)))).max() > 0.1


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("3n", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("3n", {"altup_active_idx": 4}, "stream 4 of 4"),
        ("3n", {"activation_sparsity_pattern": [1.0] * 6}, "sparsity"),
        ("3n", {"intermediate_size": [76] * 5 + [2**40]}, "intermediate_size"),
        ("3n", {"final_logit_softcapping": 0.0}, "soft cap"),
        ("4 unified", {"num_kv_shared_layers": 6}, "num_kv_shared_layers"),
        ("4 unified", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("4 unified", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("4 with experts", {"top_k_experts": 12}, "12 of 11 experts"),
    ],
)
def test_settings_that_cannot_be_followed_are_named(folder, tmp_path, name, settings, named):
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(copied(folder(name), tmp_path, **settings))


def test_a_missing_weight_has_its_stored_number(folder, tmp_path):
    checkpoint = open_checkpoint(copied(folder("3n"), tmp_path, without("model.layers.5.laurel.linear_left")))
    with pytest.raises(CheckpointError, match=r"model\.layers\.5\.laurel\.linear_left\.weight"):
        Transformer.pretrained(checkpoint)
