"""Families with no small published checkpoint: random weights at a published model's widths, with few layers."""

from pathlib import Path

from benchmarks.wide.jobs import MINILM, SMOLLM, T5

_DECODER = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_DEBERTA = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "position_buckets": 256}
_DEBERTA |= {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
_SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 4}
_SHARING |= {"vocab_size_per_layer_input": 49152, "hidden_size_per_layer_input": 128}
_MARIAN = {"d_model": 512, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1, "forced_eos_token_id": 1}
for _side in ("encoder", "decoder"):
    _MARIAN |= {f"{_side}_layers": 6, f"{_side}_attention_heads": 8, f"{_side}_ffn_dim": 2048}

# The class, the checkpoint that lends its tokenizer, and the config.
FAMILIES = {
    "deberta-v2": ("AutoModel", MINILM, _DEBERTA | {"share_att_key": True, "norm_rel_ebd": "layer_norm"}),  # v3-small
    "qwen2": ("AutoModelForCausalLM", SMOLLM, dict(zip(_DECODER, (896, 4864, 14, 2, 64), strict=True))),  # 0.5B
    "qwen3": ("AutoModelForCausalLM", SMOLLM, dict(zip(_DECODER, (1024, 3072, 16, 8, 128), strict=True))),  # 0.6B
    "gemma3_text": (  # 270M
        "AutoModelForCausalLM",
        SMOLLM,
        dict(zip(_DECODER, (640, 2048, 4, 1, 256), strict=True)) | {"sliding_window": 512},
    ),
    "gemma4_text": (  # a causal encoder-decoder, at half of E2B's width
        "AutoModelForCausalLM",
        SMOLLM,
        dict(zip(_DECODER, (768, 3072, 4, 1, 256), strict=True)) | _SHARING,
    ),
    "marian": ("AutoModelForSeq2SeqLM", T5, _MARIAN | {"activation_function": "swish"}),  # opus-mt
}
LAYERS = 6


def source_of(model: str, work: Path) -> str:
    if model not in FAMILIES:
        return model
    folder = work / model
    if not (folder / "model.safetensors").exists():
        import transformers

        auto, lender, settings = FAMILIES[model]
        tokenizer = transformers.AutoTokenizer.from_pretrained(lender)
        config = transformers.AutoConfig.for_model(
            model, vocab_size=len(tokenizer), num_hidden_layers=LAYERS, **settings
        )
        transformers.set_seed(0)
        tokenizer.save_pretrained(folder)
        getattr(transformers, auto).from_config(config).save_pretrained(folder)
    return str(folder)
