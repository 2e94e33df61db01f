"""The converted model's spec and files."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fourfold.conversion.options import Shape
from fourfold.conversion.student import Design, Weights
from fourfold.families import Checkpoint
from fourfold.families.files import weight_files
from fourfold.families.own import config_for
from fourfold.model import Transformer
from fourfold.spec import Layer, ModelSpec, Source, Stack, Visibility
from fourfold.spec.latent import LatentAttention, PairedMemory
from fourfold.tasks.abilities import tokenizer_of
from fourfold.training.disk import FAST_TOKENIZER, Files, as_json

_SETTINGS_BYTES = 2**20  # more than the config, the report and the lists of tensors take


def converted_spec(original: ModelSpec, design: Design, window: int) -> ModelSpec:
    stack = original.decoder
    assert stack

    def converted(index: int, layer: Layer) -> Layer:
        if index not in design.readers:
            return layer
        (own,) = layer.attention.sources
        near = replace(own, visibility=Visibility(window - 1, 0))
        far = Source(design.keys, Visibility(own.visibility.behind, -window), "memories.0")
        fields: dict[str, Any] = vars(layer.attention) | {"sources": (near, far)}
        return replace(layer, attention=LatentAttention(**fields, readers=design.readers[index]))

    layers = tuple(converted(index, layer) for index, layer in enumerate(stack.layers))
    return replace(
        original,
        encoder=Stack(stack.embedding, layers[: design.boundary], layers[design.boundary].attention.norms.input),
        decoder=Stack(None, layers[design.boundary :], stack.norm),
        memories=(PairedMemory(design.keys, bias=True),),
        heads={"tokens": original.heads["tokens"]},
    )


def most_bytes(original: Checkpoint, shape: Shape) -> int:
    """Of the result's files. It counts maps for every head of every layer, since the fit has yet to choose some."""
    assert original.spec.decoder
    attentions = [layer.attention for layer in original.spec.decoder.layers]
    channels = 2 * original.spec.width + sum(each.heads * each.sources[0].keys.key_dim for each in attentions)
    copied = sum(path.stat().st_size for path in weight_files(original.folder))
    tokenizer = sum(map(len, _tokenizer_files(original).values()))
    return copied + 4 * channels * (shape.key_dim + shape.value_dim) + tokenizer + _SETTINGS_BYTES


def files(original: Checkpoint, design: Design, window: int, new: Weights) -> Files:
    """The weights come last: a folder that has them is whole. The original's are copied exactly as they are stored."""
    boundary, weights = design.boundary, {}

    def layer(index: str) -> str:
        return f"encoder.layers.{index}" if int(index) < boundary else f"decoder.layers.{int(index) - boundary}"

    for name, weight in original.weights(Transformer.unallocated(original.spec).shapes()).items():
        if name.startswith("decoder.layers."):
            index, _, rest = name.removeprefix("decoder.layers.").partition(".")
            weights[f"{layer(index)}.{rest}"] = weight
        elif not name.startswith("heads.") or name.startswith("heads.tokens."):
            weights[name] = weight
    weights["encoder.norm.weight"] = weights["decoder.layers.0.attention.input_norm.weight"].clone()
    weights["memories.0.input.weight"], weights["memories.0.previous.weight"] = new["memory"].chunk(2, dim=1)
    weights["memories.0.input.bias"] = new["memory_bias"]
    for name, weight in new.items():
        index, dot, rest = name.partition(".")
        if dot:  # the maps are read for every token, so they are no wider than the model's other matrices
            narrow = rest.endswith("_map") and original.precision == "bfloat16"
            weights[f"{layer(index)}.attention.{rest}"] = weight.bfloat16() if narrow else weight
    config = config_for(converted_spec(original.spec, design, window)) | {"dtype": original.precision}
    return _tokenizer_files(original) | {
        "generation_config.json": as_json(original.generation),
        "config.json": as_json(config),
        "model.safetensors": {name: weight.contiguous() for name, weight in weights.items()},
    }


def _tokenizer_files(original: Checkpoint) -> Files:
    """The tokenizer as it runs. Its own files would not do: transformers reads them by the model's type."""
    tokenizer = tokenizer_of(original)
    settings = {
        **FAST_TOKENIZER,
        "clean_up_tokenization_spaces": tokenizer.cleans_spaces,
        "split_special_tokens": tokenizer.backend.encode_special_tokens,
        **({"model_max_length": tokenizer.max_length} if tokenizer.max_length else {}),
        **tokenizer.special_tokens,
    }
    found: Files = {"tokenizer.json": tokenizer.backend.to_str().encode(), "tokenizer_config.json": as_json(settings)}
    return found | ({"chat_template.jinja": tokenizer.chat_template.encode()} if tokenizer.chat_template else {})
