"""Gemma 4: wider heads in the global layers, a stored scale on each layer, and in one model, experts."""

from dataclasses import replace
from typing import Any

from fourfold.families import kv_sharing
from fourfold.families.family import Config, Names, activation, under, unsupported
from fourfold.families.gemma3 import PREFIX, text_config
from fourfold.families.kv_sharing import TOWERS, OneStackFamily
from fourfold.spec import FeedForward, ModelSpec
from fourfold.spec.gemma import FeedForwardWithExperts, ScaledLayer


def _experts(config: Config) -> dict[str, Any]:
    return {"experts": config.num_experts, "chosen": config.top_k_experts, "expert_width": config.moe_intermediate_size}


def gemma4_text(config: Config) -> ModelSpec:
    kv_sharing.require_uniform(config, but=("head_dim", "num_key_value_heads"))
    if config.use_bidirectional_attention == "all":  # "vision" leaves text causal
        raise unsupported("use_bidirectional_attention", "all", "causal attention")
    act, norms, boundary = (
        activation(config, "hidden_activation"),
        kv_sharing.sandwich(config),
        kv_sharing.owning_layers(config),
    )
    has_inputs = getattr(config, "hidden_size_per_layer_input", 0)

    def layer(index: int, kind: str) -> ScaledLayer:
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp and index >= boundary else 1)
        return ScaledLayer(
            kv_sharing.attention(config, index, config.attention_k_eq_v and kind == "full_attention"),
            FeedForwardWithExperts(inner, act, norms, gated=True, **_experts(config))
            if getattr(config, "enable_moe_block", False)
            else FeedForward(inner, act, norms, gated=True),
            per_layer=kv_sharing.per_layer_gate(config, index) if has_inputs else None,
        )

    return kv_sharing.model(config, [layer(*each) for each in enumerate(config.layer_types)], kv_sharing.rms(config))


def gemma4(config: Config) -> ModelSpec:
    return gemma4_text(text_config(config))


_LAYER = {
    "scale": "layer_scalar",
    "feed_forward.shared_norm": "post_feedforward_layernorm_1",
    "feed_forward.router.norm.weight": "router.scale",
    "feed_forward.router.output": "router.proj",
    "feed_forward.router.scales": "router.per_expert_scale",
    "feed_forward.experts.input_norm": "pre_feedforward_layernorm_2",
    "feed_forward.experts.input": "experts.gate_up_proj",
    "feed_forward.experts.output": "experts.down_proj",
    "feed_forward.experts.output_norm": "post_feedforward_layernorm_2",
}
NAMES: Names = {**kv_sharing.NAMES, **under("decoder.layers.{i}", "model.layers.{i}", _LAYER)}

GEMMA4_TEXT = OneStackFamily(gemma4_text, NAMES, PREFIX, leftovers=TOWERS)
GEMMA4 = replace(GEMMA4_TEXT, translate=gemma4)
