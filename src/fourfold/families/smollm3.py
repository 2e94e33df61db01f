"""SmolLM3: Llama, with no rotary positions in every few layers."""

from dataclasses import replace

from fourfold.families import llama
from fourfold.families.family import Config, Family
from fourfold.spec import Layer, ModelSpec, Source


def smollm3(config: Config) -> ModelSpec:
    def changed(layer: Layer, kind: str, rotates: int) -> Layer:
        keys = layer.attention.sources[0].keys
        source = Source(keys if rotates else replace(keys, rotary=None), llama.visibility(config, kind))
        return replace(layer, attention=replace(layer.attention, sources=(source,)))

    spec = llama.llama(config)
    assert spec.decoder
    layers = map(changed, spec.decoder.layers, config.layer_types, config.no_rope_layers)
    return replace(spec, decoder=replace(spec.decoder, layers=tuple(layers)))


SMOLLM3 = Family(smollm3, llama.NAMES, prefix=r"model\.|transformer\.")
