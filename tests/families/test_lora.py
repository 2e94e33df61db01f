"""LoRA adapters beside PEFT."""

import shutil

import pytest
import torch
from beside_transformers import compare, edit_json, edit_tensors
from peft import LoraConfig, get_peft_model
from tiny import auto_class

from fourfold.errors import CheckpointError
from fourfold.families import open_adapter, open_checkpoint


def adapted(base, family, folder, head="tokens", **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | settings)
    model = get_peft_model(auto_class(family, head).from_pretrained(base), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


PATTERNS = {"rank_pattern": {"up_proj": 5, r"layers\.1\.self_attn\.v_proj": 2}, "alpha_pattern": {"k_proj": 11}}


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("llama", "tokens", {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", "tokens", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        ("gpt2", "tokens", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
        ("bert", None, {"target_modules": ["key", "dense"]}),  # the unused pooler's too
        ("modernbert", "tokens", {"target_modules": ["Wqkv", "Wi"]}),
        ("deberta-v2", None, {"target_modules": ["dense"]}),
        ("mt5", "tokens", {"target_modules": ["q", "v", "o", "wi_1"]}),
        ("bart", "tokens", {"target_modules": ["k_proj", "out_proj", "fc1"]}),
    ],
)
def test_adapted_outputs_equal_peft(tiny, tmp_path, family, head, settings):
    base = tiny(family, head)
    model = adapted(base, family, tmp_path, head, **settings)
    compare(base, family, head, model=model, adapter=open_adapter(tmp_path, open_checkpoint(base)))


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    adapted(tiny("llama"), "llama", folder, target_modules=["q_proj"])
    return folder


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["score"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [5]),
        ("peft_type", "IA3"),
        ("lora_alpha", "much"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(tiny, plain, tmp_path, setting, value):
    folder = shutil.copytree(plain, tmp_path / "copy")
    edit_json(folder / "adapter_config.json", **{setting: value})
    with pytest.raises(CheckpointError, match=setting):
        open_adapter(folder, open_checkpoint(tiny("llama")))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "head", "module"),
    [
        ("llama", "tokens", "embed_tokens"),
        ("llama", "tokens", "lm_head"),
        ("bert", "classes", "pooler.dense"),
        ("deberta-v2", None, "query_proj"),
    ],
)
def test_modules_that_cannot_be_adapted_are_named(tiny, tmp_path, family, head, module):
    adapted(tiny(family, head), family, tmp_path, head, target_modules=[module, "q_proj", "query"])
    with pytest.raises(CheckpointError, match=module):
        open_adapter(tmp_path, open_checkpoint(tiny(family, head)))


def test_an_adapter_for_another_model(tiny, plain):
    with pytest.raises(CheckpointError, match=r"q_proj\.lora_B.*\[48, 3\].*\[80, 3\]"):
        open_adapter(plain, open_checkpoint(tiny("qwen3")))
    with pytest.raises(CheckpointError, match="q_proj"):
        open_adapter(plain, open_checkpoint(tiny("gpt2")))
    with pytest.raises(CheckpointError, match=r"no adapter_config\.json"):
        open_adapter(tiny("llama"), open_checkpoint(tiny("llama")))


def test_an_adapters_fingerprint_follows_its_content(tiny, plain, tmp_path):
    checkpoint, folder = open_checkpoint(tiny("llama")), shutil.copytree(plain, tmp_path / "copy")
    before = open_adapter(folder, checkpoint).fingerprint
    assert before == open_adapter(plain, checkpoint).fingerprint
    edit_tensors(folder / "adapter_model.safetensors", lambda tensors: {n: 2 * t for n, t in tensors.items()})
    assert open_adapter(folder, checkpoint).fingerprint != before
