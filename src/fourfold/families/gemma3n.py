"""Gemma 3n: several residual streams, a low-rank path beside attention, and sparse gates in the first layers."""

from dataclasses import replace

from fourfold.families import kv_sharing
from fourfold.families.family import Config, Names, activation, under
from fourfold.families.gemma3 import PREFIX, text_config
from fourfold.families.gemma_validation import MOST_STREAMS
from fourfold.families.kv_sharing import TOWERS, OneStackFamily, rms
from fourfold.spec import FeedForward, ModelSpec
from fourfold.spec.gemma import AltUpLayer, MergingNorm, SparseFeedForward


def gemma3n_text(config: Config) -> ModelSpec:
    kv_sharing.require_uniform(config)
    streams, act, norms = config.altup_num_inputs, activation(config, "hidden_activation"), kv_sharing.sandwich(config)

    def layer(index: int) -> AltUpLayer:
        inner, sparsity = config.intermediate_size[index], config.activation_sparsity_pattern[index]
        return AltUpLayer(
            kv_sharing.attention(config, index),
            SparseFeedForward(inner, act, norms, gated=True, sparsity=sparsity)
            if sparsity > 0
            else FeedForward(inner, act, norms, gated=True),
            per_layer=kv_sharing.per_layer_gate(config, index),
            streams=streams,
            active=config.altup_active_idx,
            scaled=config.altup_correct_scale,
            rank=config.laurel_rank,
            norm=rms(config),
        )

    layers = [layer(index) for index in range(config.num_hidden_layers)]
    return kv_sharing.model(config, layers, MergingNorm("rms", config.rms_norm_eps, streams=streams), streams)


def gemma3n(config: Config) -> ModelSpec:
    return gemma3n_text(text_config(config))


_LAYER = {
    "router_norm": "altup.router_norm",
    "router": "altup.modality_router",
    "prediction": "altup.prediction_coefs",
    "correction": "altup.correction_coefs",
    "output_scale": "altup.correct_output_scale",
    "laurel.input": "laurel.linear_left",
    "laurel.output": "laurel.linear_right",
    "laurel.norm": "laurel.post_laurel_norm",
}
NAMES: Names = {
    **kv_sharing.NAMES,
    **under("decoder.layers.{i}", "model.layers.{i}", _LAYER),
    **{f"decoder.embedding.streams.{n}": f"model.altup_projections.{n}" for n in range(MOST_STREAMS)},
    **{f"decoder.norm.streams.{n}": f"model.altup_unembed_projections.{n}" for n in range(MOST_STREAMS)},
}

# The scale is stored even where `altup_correct_scale` is off.
GEMMA3N_TEXT = OneStackFamily(gemma3n_text, NAMES, PREFIX, leftovers=rf"{TOWERS}|.*\.altup\.correct_output_scale")
GEMMA3N = replace(GEMMA3N_TEXT, translate=gemma3n)
