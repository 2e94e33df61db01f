"""Gemma 3: Llama with a norm on both sides of every sublayer. Of a multimodal checkpoint, the text model loads."""

from dataclasses import replace

from fourfold.families import llama
from fourfold.families.family import Config, Family, activation, decoder_heads, require, under
from fourfold.families.rotary import rotary
from fourfold.spec import Attention, Embedding, FeedForward, Keys, Layer, ModelSpec, Norm, Norms, Source, Stack


def gemma3_text(config: Config) -> ModelSpec:
    require(config, attn_logit_softcapping=None, final_logit_softcapping=None, use_bidirectional_attention=False)
    width, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
    norm = Norm("rms", config.rms_norm_eps, offset=1.0)
    norms = Norms(input=norm, output=norm)

    def layer(kind: str) -> Layer:
        keys = Keys(config.num_key_value_heads, dim, dim, rotary(config, dim, kind), norm)
        sources = (Source(keys, llama.visibility(config, kind)),)
        return Layer(
            Attention(config.num_attention_heads, sources, config.query_pre_attn_scalar**-0.5, norms, bias, bias),
            FeedForward(config.intermediate_size, activation(config, "hidden_activation"), norms, gated=True),
        )

    stack = Stack(Embedding(scale=width**0.5), tuple(map(layer, config.layer_types)), norm)
    context = config.max_position_embeddings
    return ModelSpec(config.vocab_size, width, context, decoder=stack, heads=decoder_heads(config))


def text_config(config: Config) -> Config:
    """Of a multimodal model, whose own config describes the heads."""
    text = config.text_config
    text.num_labels, text.tie_word_embeddings = config.num_labels, config.tie_word_embeddings
    return text


def gemma3(config: Config) -> ModelSpec:
    return gemma3_text(text_config(config))


_NORMS = {
    "attention.output_norm": "post_attention_layernorm",
    "feed_forward.input_norm": "pre_feedforward_layernorm",
    "feed_forward.output_norm": "post_feedforward_layernorm",
}
NAMES = {**llama.NAMES, **under("decoder.layers.{i}", "model.layers.{i}", _NORMS)}
PREFIX = r"(model\.|language_model\.)+"

GEMMA3_TEXT = Family(gemma3_text, NAMES, PREFIX)
GEMMA3 = replace(GEMMA3_TEXT, translate=gemma3, leftovers=r"(vision_tower|multi_modal_projector)\..*")
