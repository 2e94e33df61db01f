"""A DeepSeek-V4.1 model as training makes and saves it: the published config and tensor names, but in float32."""

import math
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers
import torch
from torch import Tensor

from fourfold.families.deepseek import deepseek_v41
from fourfold.families.deepseek_engram import token_classes
from fourfold.families.description import blaming
from fourfold.families.validation import validate
from fourfold.spec import ModelSpec
from fourfold.spec.deepseek import StreamLayer

FIXED = (".router.image_bias", ".engram.classes")  # parameters that no text can teach


def unquantised(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if name not in ("quantization_config", "vision_config")}
    return kept | {"architectures": ["DeepseekV41ForCausalLM"], "dtype": "float32"}


def spec_of(config: dict[str, Any]) -> ModelSpec:
    with blaming(Path("the option `config`")):
        validate(spec := deepseek_v41(SimpleNamespace(**config)))
    return spec


def fitted(
    config: Mapping[str, Any], tokenizer: tokenizers.Tokenizer | None = None, token_ids: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The config, with the settings that follow from a tokenizer worked out, so that its author need not."""
    config, padding = unquantised(config), token_ids.get("pad_token_id", 0)
    config.pop("image_token_id", None)
    if not isinstance(text := config.get("text_config"), dict):
        return config  # which its translation refuses
    text = {name: value for name, value in text.items() if name != "engram_num_embeddings"}
    text |= {"engram_pad_token_id": padding, "dspark_noise_token_id": padding, "engram_compressed_vocab_size": 1}
    config |= {**token_ids, "text_config": text}
    if tokenizer:
        text["vocab_size"] = max(tokenizer.get_vocab().values()) + 1
        text["engram_compressed_vocab_size"] = max(token_classes(tokenizer)) + 1
        layers = [layer for stack in spec_of(config).stacks.values() for layer in stack.layers]
        engrams = {n: layer.engram for n, layer in enumerate(layers) if isinstance(layer, StreamLayer) and layer.engram}
        text["engram_num_embeddings"] = [sum(engrams[n].hashes.primes) for n in text.get("engram_layer_ids") or ()]
    return config


def initial(name: str, shape: tuple[int, ...]) -> Tensor | None:
    """Where a parameter of a new model does not start as an ordinary one would."""
    if name.endswith("_streams.base"):  # streams begin by keeping to themselves, and by being read and written unalike
        count = math.isqrt(shape[0] + 1) - 1
        return torch.cat([torch.randn(2 * count), 4 * torch.eye(count).flatten()])
    if name.endswith("_streams.scale"):
        return torch.full(shape, 0.1)
    if name.endswith((".engram.query_weight", ".engram.key_weight")):
        return torch.ones(shape)
    return torch.zeros(shape) if name.endswith(".sinks") else None
