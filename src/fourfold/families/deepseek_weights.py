"""Where DeepSeek-V4.1's checkpoints keep each of our parameters, and in what format."""

import re
from collections.abc import Mapping

from fourfold.families.mapped import Format
from fourfold.spec import ModelSpec
from fourfold.spec.deepseek import DSpark, RoutedExperts, StreamStack

# The vision model, and a drafter that the config has switched off.
LEFTOVERS = r"(vision|aligner|mtp)\..*|image_(start|end|newline)"

Table = Mapping[str, tuple[str, Format]]

_COMPRESSOR: Table = {
    "value.weight": ("attn.compressor.wkv.weight", "bfloat16"),
    "gate.weight": ("attn.compressor.wgate.weight", "bfloat16"),
    "norm.weight": ("attn.compressor.norm.weight", "bfloat16"),
    "index_keys.projection.weight": ("attn.indexer.wk.weight", "bfloat16"),
    "index_keys.norm.weight": ("attn.indexer.k_norm.weight", "bfloat16"),
}
_LAYER: Table = {
    "engram.table": ("engram.embed.weight", "fp8_rows"),
    "engram.projection.weight": ("engram.wkv.weight", "fp8"),
    "engram.query_weight": ("engram.q_weight", "bfloat16"),
    "engram.key_weight": ("engram.k_weight", "bfloat16"),
    "attention_norm.weight": ("attn_norm.weight", "bfloat16"),
    "attention.query_down.weight": ("attn.wq_a.weight", "fp8"),
    "attention.query_norm.weight": ("attn.q_norm.weight", "bfloat16"),
    "attention.query_up.weight": ("attn.wq_b.weight", "fp8"),
    "attention.window.weight": ("attn.wkv.weight", "fp8"),
    "attention.window_norm.weight": ("attn.kv_norm.weight", "bfloat16"),
    "attention.sinks": ("attn.attn_sink", "float32"),
    "attention.output_down.weight": ("attn.wo_a.weight", "fp8"),
    "attention.output_up.weight": ("attn.wo_b.weight", "fp8"),
    **{f"attention.compressor.{name}": entry for name, entry in _COMPRESSOR.items()},
    "attention.indexer.query.weight": ("attn.indexer.wq_b.weight", "fp8"),
    "attention.indexer.head_weights.weight": ("attn.indexer.weights_proj.weight", "bfloat16"),
    "attention_streams.weight": ("hc_attn_fn", "float32"),
    "attention_streams.base": ("hc_attn_base", "float32"),
    "attention_streams.scale": ("hc_attn_scale", "float32"),
    "feed_forward_norm.weight": ("ffn_norm.weight", "bfloat16"),
    "feed_forward.router.weight": ("ffn.gate.weight", "bfloat16"),
    "feed_forward.router.bias": ("ffn.gate.bias", "float32"),
    "feed_forward.router.image_bias": ("ffn.gate.bias_vl", "float32"),
    "feed_forward.gate": ("ffn.experts.{e}.w1.weight", "fp4"),
    "feed_forward.up": ("ffn.experts.{e}.w3.weight", "fp4"),
    "feed_forward.down": ("ffn.experts.{e}.w2.weight", "fp4"),
    "feed_forward.shared_gate.weight": ("ffn.shared_experts.w1.weight", "fp8"),
    "feed_forward.shared_up.weight": ("ffn.shared_experts.w3.weight", "fp8"),
    "feed_forward.shared_down.weight": ("ffn.shared_experts.w2.weight", "fp8"),
    "feed_forward_streams.weight": ("hc_ffn_fn", "float32"),
    "feed_forward_streams.base": ("hc_ffn_base", "float32"),
    "feed_forward_streams.scale": ("hc_ffn_scale", "float32"),
}
_OTHERS: Table = {
    "tokens": ("embed.weight", "bfloat16"),
    "encoder.norm.weight": ("layers.{boundary}.attn_norm.weight", "bfloat16"),
    **{f"memories.0.{name}": (f"layers.{{boundary}}.{stored}", kind) for name, (stored, kind) in _COMPRESSOR.items()},
    "decoder.norm.weight": ("norm.weight", "bfloat16"),
    "heads.tokens.0.weight": ("head.weight", "bfloat16"),
    "drafter.input.weight": ("mtp.0.main_proj.weight", "fp8"),
    "drafter.input_norm.weight": ("mtp.0.main_norm.weight", "bfloat16"),
    "drafter.norm.weight": ("mtp.{last}.norm.weight", "bfloat16"),
    "drafter.markov_embedding": ("mtp.{last}.markov_head.embed.weight", "bfloat16"),
    "drafter.markov_head": ("mtp.{last}.markov_head.head.weight", "bfloat16"),
    "drafter.confidence": ("mtp.{last}.confidence_head.proj.weight", "bfloat16"),
}
_IN_LAYER = re.compile(r"(encoder|decoder|drafter)\.layers\.(\d+)\.(.+)")


def layout(spec: ModelSpec, parameter: str) -> tuple[list[str], Format]:
    """A parameter's stored names, which are one for each expert or none if it is derived, and their format."""
    assert isinstance(spec.decoder, StreamStack)
    boundary, quantised = len(spec.encoder.layers) if spec.encoder else 0, spec.decoder.expert_format
    names: list[str] = []
    format: Format = "float32"
    if parameter in _OTHERS:
        stored, format = _OTHERS[parameter]
        last = len(spec.drafter.layers) - 1 if isinstance(spec.drafter, DSpark) else 0
        names = [stored.format(boundary=boundary, last=last)]
    elif (found := _IN_LAYER.fullmatch(parameter)) and found[3] in _LAYER:
        stack, index, (stored, format) = found[1], int(found[2]), _LAYER[found[3]]
        layer = f"mtp.{index}" if stack == "drafter" else f"layers.{index + boundary * (stack == 'decoder')}"
        feed_forward: RoutedExperts = getattr(spec, stack).layers[index].feed_forward
        count = feed_forward.router.experts if "{e}" in stored else 1
        names = [f"{layer}.{stored.format(e=expert)}" for expert in range(count)]
    return names, "float32" if not quantised else quantised if format == "fp4" else format
