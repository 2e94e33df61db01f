"""What Gemma 3n and Gemma 4 have in common. Their upper layers read the keys and values of lower ones.

Such a model is a causal encoder-decoder with no memories: its encoder is the layers that own keys and values.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fourfold.families import gemma3, llama
from fourfold.families.family import Config, Family, Names, activation, require, under, unsupported
from fourfold.families.rotary import rotary
from fourfold.spec import Dense, Head, HeadName, Keys, Layer, ModelSpec, Norm, Norms, Source, Stack
from fourfold.spec.gemma import CappedDense, NormedAttention, PerLayerGate, PerLayerTable, WideEmbedding

TOWERS = r"(vision_tower|audio_tower|vision_embedder|embed_vision|embed_audio)\..*"


def require_uniform(config: Config, but: Collection[str] = ()) -> None:
    varied = {*(config.per_layer_attributes or ())} - {*but}
    varied |= {"skip" for layer in config.per_layer_config if getattr(layer, "skip", None)}
    if varied:
        raise unsupported("per_layer_config", sorted(varied), "those settings the same in every layer")


def rms(config: Config) -> Norm:
    return Norm("rms", config.rms_norm_eps)


def sandwich(config: Config) -> Norms:
    return Norms(input=rms(config), output=rms(config))


def owning_layers(config: Config) -> int:
    count, shared = config.num_hidden_layers, config.num_kv_shared_layers
    if not 0 <= shared < count or {*config.layer_types[: count - shared]} != {*config.layer_types}:
        raise unsupported("num_kv_shared_layers", shared, "a layer of every type left below them to own the keys")
    return count - shared


def attention(config: Config, index: int, values_from_keys: bool = False) -> NormedAttention:
    """A layer that shares reads the last layer of its own type that does not."""
    kind, own, bias = config.layer_types[index], config.per_layer_config[index], config.attention_bias
    keys = Keys(own.num_key_value_heads, own.head_dim, own.head_dim, rotary(own, own.head_dim, kind), rms(config))
    owner = max(lower for lower in range(owning_layers(config)) if config.layer_types[lower] == kind)
    source = Source(
        keys, llama.visibility(config, kind), f"encoder.layers.{owner}.attention" if index > owner else None
    )
    heads, norms = config.num_attention_heads, sandwich(config)
    return NormedAttention(heads, (source,), 1.0, norms, bias, bias, values_from_keys=values_from_keys)


def per_layer_gate(config: Config, index: int) -> PerLayerGate:
    return PerLayerGate(index, config.hidden_size_per_layer_input, activation(config, "hidden_activation"), rms(config))


def model(config: Config, layers: Sequence[Layer], norm: Norm, streams: int = 1) -> ModelSpec:
    require(config, is_causal=True)
    width, vocabulary, tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
    table = None
    if inputs := getattr(config, "hidden_size_per_layer_input", 0):
        table = PerLayerTable(config.vocab_size_per_layer_input, len(layers), inputs, rms(config))
    embedding, boundary = WideEmbedding(scale=width**0.5, per_layer=table, streams=streams), owning_layers(config)
    encoder, decoder = None, Stack(embedding, tuple(layers), norm)
    if boundary < len(layers):
        encoder, decoder = Stack(embedding, tuple(layers[:boundary])), Stack(None, tuple(layers[boundary:]), norm)
    cap = config.final_logit_softcapping
    logits = Dense(vocabulary, tied=tied) if cap is None else CappedDense(vocabulary, tied=tied, cap=cap)
    heads: dict[HeadName, Head] = {"tokens": Head("decoder", (logits,))}
    return ModelSpec(vocabulary, width, config.max_position_embeddings, encoder, decoder, heads=heads)


_LAYER = {
    "per_layer.input": "per_layer_input_gate",
    "per_layer.output": "per_layer_projection",
    "per_layer.norm": "post_per_layer_input_norm",
}
NAMES: Names = {
    **gemma3.NAMES,
    **under("decoder.layers.{i}", "model.layers.{i}", _LAYER),
    "decoder.embedding.per_layer.table": "model.embed_tokens_per_layer.weight",
    "decoder.embedding.per_layer.input": "model.per_layer_model_projection",
    "decoder.embedding.per_layer.norm": "model.per_layer_projection_norm",
}


@dataclass(frozen=True)
class OneStackFamily(Family):
    """Its table is that of a plain decoder, as it is stored: the layers' numbers run on from the encoder's."""

    layers: tuple[Layer, ...] = ()
    boundary: int = 0

    def fitted(self, spec: ModelSpec) -> Family:
        layers = tuple(layer for stack in spec.stacks.values() for layer in stack.layers)
        # The published checkpoints keep projections of keys and values in the layers that never run them.
        sharing = "|".join(str(index) for index, layer in enumerate(layers) if not layer.attention.own)
        leftovers = rf"{self.leftovers}|layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*"
        return replace(
            self, leftovers=leftovers, layers=layers, boundary=len(spec.encoder.layers) if spec.encoder else 0
        )

    def stored(self, name: str) -> list[list[str]]:
        if not (match := re.fullmatch(r"(encoder|decoder)\.layers\.(\d+)\.(.+)", name)):
            return super().stored(re.sub(r"^encoder\.", "decoder.", name))
        stack, number, rest = match.groups()
        index = int(number) + self.boundary * (stack == "decoder")
        parts = super().stored(f"decoder.layers.{index}.{rest}")
        if not rest.startswith("attention.input."):
            return parts
        own = self.layers[index].attention
        assert isinstance(own, NormedAttention)
        return parts[: len(own.widths)]
