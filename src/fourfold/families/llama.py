"""Llama, and the decoders that add a bias, a norm or a window to it: Mistral, Qwen2 and Qwen3."""

from fourfold.families.family import Config, Family, Names, activation, decoder_heads, head_dim, under
from fourfold.families.rotary import context, rotary
from fourfold.spec import (
    CAUSAL,
    Attention,
    Embedding,
    FeedForward,
    Keys,
    Layer,
    ModelSpec,
    Norm,
    Norms,
    Source,
    Stack,
    Visibility,
)


def visibility(config: Config, layer_type: str) -> Visibility:
    """`sliding_window` counts the query's own token."""
    if layer_type == "full_attention":
        return CAUSAL
    if layer_type != "sliding_attention":
        raise ValueError(f"layer_types holds {layer_type!r}, which is not supported")
    return Visibility(config.sliding_window - 1, 0)


def _decoder(
    config: Config,
    layer_types: list[str],
    input_bias: bool = False,
    output_bias: bool = False,
    feed_forward_bias: bool = False,
    key_norm: bool = False,
) -> ModelSpec:
    width, heads, norm = config.hidden_size, config.num_attention_heads, Norm("rms", config.rms_norm_eps)
    dim, norms = getattr(config, "head_dim", None) or head_dim(width, heads), Norms(input=norm)
    keys = Keys(config.num_key_value_heads, dim, dim, rotary(config, dim), norm if key_norm else None)
    act = activation(config, "hidden_act")
    layers = tuple(
        Layer(
            Attention(heads, (Source(keys, visibility(config, kind)),), dim**-0.5, norms, input_bias, output_bias),
            FeedForward(config.intermediate_size, act, norms, gated=True, bias=feed_forward_bias),
        )
        for kind in layer_types
    )
    stack = Stack(Embedding(), layers, norm)
    return ModelSpec(config.vocab_size, width, context(config), decoder=stack, heads=decoder_heads(config))


def llama(config: Config) -> ModelSpec:
    bias = config.attention_bias
    return _decoder(config, ["full_attention"] * config.num_hidden_layers, bias, bias, config.mlp_bias)


def mistral(config: Config) -> ModelSpec:
    every = "sliding_attention" if config.sliding_window else "full_attention"
    return _decoder(config, getattr(config, "layer_types", None) or [every] * config.num_hidden_layers)


def qwen2(config: Config) -> ModelSpec:
    return _decoder(config, config.layer_types, input_bias=True)


def qwen3(config: Config) -> ModelSpec:
    return _decoder(config, config.layer_types, config.attention_bias, config.attention_bias, key_norm=True)


_LAYER: Names = {
    "attention.input_norm": "input_layernorm",
    "attention.input": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.query_norms.0": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.output": "self_attn.o_proj",
    "feed_forward.input_norm": "post_attention_layernorm",
    "feed_forward.input": ("mlp.gate_proj", "mlp.up_proj"),
    "feed_forward.output": "mlp.down_proj",
}
NAMES: Names = {
    "tokens": "model.embed_tokens.weight|lm_head.weight",
    **under("decoder.layers.{i}", "model.layers.{i}", _LAYER),
    "decoder.norm": "model.norm",
    "heads.tokens.0": "lm_head",
    "heads.classes.0": "score",
    "heads.tags.0": "score",
    "heads.spans.0": "qa_outputs",
}
_PREFIX = r"model\.|transformer\."

LLAMA = Family(llama, NAMES, _PREFIX)
MISTRAL = Family(mistral, NAMES, _PREFIX)
QWEN2 = Family(qwen2, NAMES, _PREFIX)
QWEN3 = Family(qwen3, NAMES, _PREFIX)
