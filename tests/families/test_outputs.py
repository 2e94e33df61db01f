"""Every family, head and setting beside transformers, in float32, on both backends."""

import pytest
import torch
import transformers
from beside_transformers import BACKENDS, TOKENS, compare, copied
from tiny import ENCODER_DECODERS, ENCODERS, FAMILIES, auto_class

import fourfold
from fourfold.families import open_checkpoint, read_spec

HEADS = [(family, head) for family in FAMILIES for head in ("tokens", None)]
HEADS += [(family, head) for family in (*ENCODERS, "gpt2", "llama") for head in ("classes", "tags", "spans")]
HEADS += [(family, "classes") for family in ("mistral", "qwen2", "qwen3", "gemma3_text", "gemma3", "t5", "mt5", "bart")]
HEADS += [(family, head) for family in ("mistral", "qwen2", "qwen3") for head in ("tags", "spans")]
HEADS += [("t5", "tags"), ("mt5", "tags"), ("t5", "encoder"), ("mt5", "encoder")]


@pytest.mark.parametrize(("family", "head"), HEADS)
def test_outputs_equal_transformers(tiny, family, head):
    checkpoint = compare(tiny(family, head), family, head)
    if head not in (None, "encoder"):
        assert set(checkpoint.spec.heads) == {head, "embedding"}
    assert read_spec(checkpoint.folder) == checkpoint.spec


YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 50}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = [
    ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "head_dim": 22, "tie_word_embeddings": True}),
    ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "num_key_value_heads": 1}),
    ("qwen2", {"rope_scaling": YARN, "use_sliding_window": False}),
    ("qwen3", {"rope_scaling": YARN | {"beta_fast": 4.0, "attention_factor": 1.3}, "attention_bias": True}),
    ("mistral", {"sliding_window": None, "head_dim": 6}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 52, "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    ("bert", {"tie_word_embeddings": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("roberta", {"pad_token_id": 0, "hidden_act": "relu"}),
    ("modernbert", {"norm_bias": True, "mlp_bias": True, "attention_bias": True, "classifier_bias": True}),
    ("deberta-v2", {"share_att_key": False, "position_buckets": -1, "norm_rel_ebd": "none", "type_vocab_size": 2}),
    ("deberta-v2", {"relative_attention": False, "position_biased_input": True, "pos_att_type": None, "legacy": False}),
    ("t5", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 3, "tie_word_embeddings": False}),
    ("bart", {"tie_word_embeddings": False, "scale_embedding": True}),
    ("marian", {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 347}),
]


@pytest.mark.parametrize(("family", "settings"), SETTINGS)
def test_settings_are_followed(tiny, family, settings):
    if "legacy" in settings and transformers.__version__.startswith("5.17."):
        pytest.skip("transformers 5.17 fails to load its own DeBERTa with legacy=False")
    compare(tiny(family, **settings), family, "tokens")


def test_modernbert_classifies_from_the_mean(tiny):
    compare(tiny("modernbert", "classes", classifier_pooling="mean"), "modernbert", "classes")


def test_yarn_extends_the_context(tiny, tmp_path):
    folder = copied(tiny("qwen2"), tmp_path, rope_scaling=YARN, max_position_embeddings=50)
    assert open_checkpoint(folder).spec.context == 150


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ENCODERS])
def test_greedy_tokens_equal_transformers(tiny, family):
    prompt, model = TOKENS[:13], auto_class(family).from_pretrained(tiny(family))
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=12, min_new_tokens=11, do_sample=False)[0].tolist()
    expected = tokens[1 if family in ENCODER_DECODERS else len(prompt) :]
    for backend in BACKENDS:
        ours = fourfold.load(tiny(family), backend=backend, device="cpu", threads=1)
        assert list(ours.generate(prompt, max_tokens=12, min_tokens=11, temperature=0).token_ids[:11]) == expected[:11]
