"""The GPU benchmark's models: real shapes with random weights, made on the device so that nothing is downloaded."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from fourfold import spec
from fourfold.api import Model
from fourfold.backends import Settings, open_backend
from fourfold.engine import Engine
from fourfold.engine.cache import Caching
from fourfold.families import Checkpoint, Pipeline, read_spec
from fourfold.tasks.adapters import Adapters

DEVICE, WINDOW = "cuda", 128

_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "eos_token_id": None,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "t5": {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "decoder_start_token_id": 0}
    | {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
    "bert": {"model_type": "bert", "architectures": ["BertModel"]},
}


def config(name: str) -> Any:
    return transformers.AutoConfig.for_model(**CONFIGS[name])


def model_spec(name: str) -> spec.ModelSpec:
    if name == "ced":
        return _as_causal_encoder_decoder(model_spec("1b"))
    with tempfile.TemporaryDirectory() as folder:
        config(name).save_pretrained(folder)
        return read_spec(folder)


def _as_causal_encoder_decoder(decoder: spec.ModelSpec) -> spec.ModelSpec:
    """The upper half of the layers read a window of their own keys, and one global cache from the lower half.

    Their feed-forward is narrowed by what the second query and output cost, so the two models are of one size.
    """
    stack = decoder.decoder
    assert stack is not None
    layer, half = stack.layers[0], len(stack.layers) // 2
    keys = layer.attention.sources[0].keys
    sources = spec.Source(keys, spec.Visibility(WINDOW - 1, 0)), spec.Source(keys, spec.CAUSAL, "memories.0")
    width = layer.feed_forward.width - round(2 * layer.attention.heads * keys.key_dim / 3 / 128) * 128
    upper = spec.Layer(replace(layer.attention, sources=sources), replace(layer.feed_forward, width=width))
    return replace(
        decoder,
        encoder=replace(stack, layers=stack.layers[:half]),
        decoder=spec.Stack(None, (upper,) * half, stack.norm),
        memories=(spec.Memory(keys),),
    )


@dataclass(frozen=True)
class RandomCheckpoint(Checkpoint):
    def weights(self, shapes: Any, join: Any = None) -> dict[str, torch.Tensor]:
        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, 0.02)

        # Quantising makes a copy of each, so until then tensors of one shape can be one tensor.
        shared = {shape: draw(shape) for shape in set(shapes.values())} if self.precision != "bfloat16" else {}
        tensors = {name: shared[shape] if shared else draw(shape) for name, shape in shapes.items()}
        return {name: tensor + 1 if name.endswith("norm.weight") else tensor for name, tensor in tensors.items()}


def ours(name: str, precision: Any = "bfloat16", kv: Any = "bfloat16", backend: str = "triton") -> Model:
    """What `fourfold.load` gives, less the files, and with no prefix cache: every run has the same prompts."""
    model = model_spec(name)
    generation = {"decoder_start_token_id": 0, "eos_token_id": 1} if name == "t5" else {}
    checkpoint = RandomCheckpoint(
        name, Path(), name, model, precision, name, None, model.context, generation, {}, (), None, None, Pipeline()
    )
    settings = Settings(precision, kv, DEVICE, 1)
    engine = Engine(checkpoint, open_backend(backend, checkpoint, settings), Caching(prefixes=False))
    return Model(engine, settings, Adapters(checkpoint, None))


def theirs(name: str) -> Any:
    with torch.device(DEVICE):
        return (
            getattr(transformers, CONFIGS[name]["architectures"][0])
            ._from_config(config(name), dtype=torch.bfloat16)
            .eval()
        )
