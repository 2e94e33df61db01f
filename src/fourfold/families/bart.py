"""BART and Marian: the original post-norm encoder-decoder, with learned or with sinusoidal positions."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from fourfold.families.bert import post_norm_layer
from fourfold.families.family import Config, Family, Names, activation, require, under
from fourfold.spec import CAUSAL, Dense, Embedding, Head, Layer, Memory, ModelSpec, Norm, Stack

if TYPE_CHECKING:
    from torch import Tensor

_NORM = Norm("layer", 1e-5, bias=True)


def _encoder_decoder(config: Config, embedding: Embedding, vocabulary: int) -> ModelSpec:
    require(config, is_encoder_decoder=True)
    width, act = config.d_model, activation(config, "activation_function")
    embedding = replace(embedding, scale=width**0.5 if config.scale_embedding else 1.0)
    encoder = post_norm_layer(width, config.encoder_attention_heads, config.encoder_ffn_dim, act, _NORM)
    layer = post_norm_layer(width, config.decoder_attention_heads, config.decoder_ffn_dim, act, _NORM)
    (source,) = layer.attention.sources
    decoder = tuple(
        Layer(
            replace(layer.attention, sources=(replace(source, visibility=CAUSAL),)),
            layer.feed_forward,
            replace(layer.attention, sources=(replace(source, owner=f"memories.{index}"),)),
        )
        for index in range(config.decoder_layers)
    )
    shared = getattr(config, "share_encoder_decoder_embeddings", True)
    return ModelSpec(
        vocabulary,
        width,
        config.max_position_embeddings,
        encoder=Stack(
            replace(embedding, vocabulary=None if shared else config.vocab_size), (encoder,) * config.encoder_layers
        ),
        decoder=Stack(embedding, decoder),
        memories=(Memory(source.keys, bias=True),) * len(decoder),
        heads={
            "tokens": Head("decoder", (Dense(vocabulary, bias=True, tied=config.tie_word_embeddings),)),
            "classes": Head("decoder", (Dense(width, True, "tanh"), Dense(config.num_labels, True)), ("last",)),
        },
    )


def bart(config: Config) -> ModelSpec:
    embedding = Embedding(positions=config.max_position_embeddings + 2, position_offset=2, norm=_NORM)
    return _encoder_decoder(config, embedding, config.vocab_size)


def marian(config: Config) -> ModelSpec:
    vocabulary = config.vocab_size if config.share_encoder_decoder_embeddings else config.decoder_vocab_size
    return _encoder_decoder(config, Embedding(positions=config.max_position_embeddings), vocabulary)


def _sinusoids(positions: int, width: int) -> Tensor:
    """All the sines, then all the cosines."""
    import torch

    angles = torch.arange(positions)[:, None] / 10000 ** (torch.arange(0, width, 2).double() / width)
    return torch.cat([angles.sin(), angles.cos()[:, : width // 2]], dim=1).float()


def _zeros(width: int) -> Tensor:
    import torch

    return torch.zeros(width)


_STACK: Names = {"embedding.positions": "embed_positions.weight", "embedding.norm": "layernorm_embedding"}
_LAYER: Names = {
    "attention.input": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.output": "self_attn.out_proj",
    "attention.total_norm": "self_attn_layer_norm",
    "cross_attention.input": "encoder_attn.q_proj",
    "cross_attention.output": "encoder_attn.out_proj",
    "cross_attention.total_norm": "encoder_attn_layer_norm",
    "feed_forward.input": "fc1",
    "feed_forward.output": "fc2",
    "feed_forward.total_norm": "final_layer_norm",
}

BART = Family(
    bart,
    {
        "tokens": "model.decoder.embed_tokens.weight|model.shared.weight|model.encoder.embed_tokens.weight"
        "|lm_head.weight",
        "encoder.embedding.tokens": "model.encoder.embed_tokens.weight|model.shared.weight",
        **under("encoder", "model.encoder", {**_STACK, **under("layers.{i}", "layers.{i}", _LAYER)}),
        **under("decoder", "model.decoder", {**_STACK, **under("layers.{i}", "layers.{i}", _LAYER)}),
        **under("memories.{i}", "model.decoder.layers.{i}.encoder_attn", {"input": ("k_proj", "v_proj")}),
        "heads.tokens.0": "lm_head",
        "heads.tokens.0.bias": "final_logits_bias",
        "heads.classes.0": "classification_head.dense",
        "heads.classes.1": "classification_head.out_proj",
    },
    prefix=r"model\.",
    leftovers=r"(en|de)coder\.version",
    computed={"heads.tokens.0.bias": _zeros},
)
MARIAN = replace(
    BART,
    translate=marian,
    computed={**BART.computed, "encoder.embedding.positions": _sinusoids, "decoder.embedding.positions": _sinusoids},
)
