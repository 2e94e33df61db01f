"""Small random checkpoints of Gemma 3n and Gemma 4, saved by transformers, in which every mechanism shows."""

import copy
import json

import torch
import transformers
from beside_transformers import edit_tensors
from tiny import CONTEXT, VOCABULARY, WINDOW, _save_tokenizer, randomise

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 44,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "intermediate_size": 76,
    "max_position_embeddings": CONTEXT,
    "sliding_window": WINDOW,
    "num_hidden_layers": 6,
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL, _LOCAL, _LOCAL, _GLOBAL],
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 3.0,
    **{"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2},
}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 10}
_GEMMA4 = {"global_head_dim": 20, "use_double_wide_mlp": True}
CONFIGS = {
    "gemma3n_text": _COMMON
    | _PER_LAYER
    | {"intermediate_size": [76, 52, 76, 68, 36, 76], "activation_sparsity_pattern": [0.8, 0.3, 0.0, 0.0, 0.7, 0.0]}
    | {"laurel_rank": 6},
    "gemma4_text": _COMMON | _PER_LAYER | _GEMMA4,
    "gemma4_unified_text": _COMMON | _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
_TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_MARKS = {"image_token_id": 3, "video_token_id": 3, "audio_token_id": 4}


def save(folder, family, **overrides):
    """A text model, or for "gemma4", the same with vision and audio towers."""
    if family == "gemma4":
        vision = _TOWER | {
            "intermediate_size": 8,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "position_embedding_size": 4,
        }
        audio = _TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8}
        settings = {"text_config": CONFIGS["gemma4_text"] | overrides, "vision_config": vision, "audio_config": audio}
        settings |= _MARKS
    else:
        settings = CONFIGS[family] | overrides
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    _randomise(model.model.language_model if family == "gemma4" else model)
    model.save_pretrained(folder)
    _save_tokenizer(folder, "chat")
    return folder


@torch.no_grad()
def _randomise(model):
    randomise(model)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.2, generator=generator)
        elif name.endswith("q_norm.weight"):  # the scores have no scale of their own
            tensor *= len(tensor) ** -0.5
        elif name.endswith("modality_router.weight"):  # its input is divided by the width
            tensor *= tensor.shape[1]
        elif name.endswith("_coefs.weight"):
            tensor *= 0.4
        elif name.endswith("router.proj.weight") or tensor.ndim == 3:
            tensor *= tensor.shape[1] ** 0.5


def publish_gemma3n(folder):
    """Turn a text model into the published layout. transformers needs timm to build its vision tower."""
    text = json.loads((folder / "config.json").read_text())
    text = {name: value for name, value in text.items() if name not in ("rope_parameters", "architectures")}
    text |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None}
    config = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"], "text_config": text}
    config |= {"vision_config": {"model_type": "gemma3n_vision"}, "audio_config": {"model_type": "gemma3n_audio"}}
    (folder / "config.json").write_text(json.dumps(config))
    unused = [f"{tower}.weight" for tower in ("vision_tower", "audio_tower", "embed_vision", "embed_audio")]
    unused += [f"language_model.layers.5.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: (
            {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
            | {f"model.{name}": torch.ones(3) for name in unused}
        ),
    )
    return folder
