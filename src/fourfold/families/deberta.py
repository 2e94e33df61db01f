"""DeBERTa-v2 and v3: BERT with disentangled attention."""

from dataclasses import replace

from fourfold.families import bert
from fourfold.families.family import Config, Family, activation, encoder_heads, require, unsupported
from fourfold.spec import Dense, Embedding, ModelSpec, Norm, RelativePositions, Stack


def deberta(config: Config) -> ModelSpec:
    width, heads, context = config.hidden_size, config.num_attention_heads, config.max_position_embeddings
    require(config, conv_kernel_size=0, embedding_size=width, attention_head_size=width // heads)
    norm, act = Norm("layer", config.layer_norm_eps, bias=True), activation(config, "hidden_act")
    layer = bert.post_norm_layer(width, heads, config.intermediate_size, act, norm)
    terms = {"c2p", "p2c"} & set(config.pos_att_type or ())
    if config.relative_attention and len(terms) != 2:
        raise unsupported("pos_att_type", config.pos_att_type, "both c2p and p2c")
    layer = replace(layer, attention=replace(layer.attention, scale=(width // heads * (1 + len(terms))) ** -0.5))
    encoder = Stack(
        Embedding(positions=context * config.position_biased_input, segments=config.type_vocab_size, norm=norm),
        (layer,) * config.num_hidden_layers,
        relative_positions=_relative_positions(config, norm) if config.relative_attention else None,
    )
    pooler = Dense(width, True, activation(config, "pooler_hidden_act"))
    outputs = encoder_heads(config, Dense(width, True, act, norm), pooler)
    # The published checkpoints carry parts of a masked-token head whose decoding layers transformers does not have.
    if "DebertaV2ForMaskedLM" not in (config.architectures or ()):
        del outputs["tokens"]
    return ModelSpec(config.vocab_size, width, context, encoder=encoder, heads=outputs)


def _relative_positions(config: Config, norm: Norm) -> RelativePositions:
    distance = config.max_relative_positions if config.max_relative_positions > 0 else config.max_position_embeddings
    buckets = getattr(config, "position_buckets", -1)
    return RelativePositions(
        reach=buckets if buckets > 0 else distance,
        max_distance=distance if buckets > 0 else None,
        norm=norm if "layer_norm" in getattr(config, "norm_rel_ebd", "").lower() else None,
        shared=getattr(config, "share_att_key", False),
    )


_LAYER = {
    **bert.LAYER,
    "attention.input": ("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
    "attention.position_input": ("attention.self.pos_query_proj", "attention.self.pos_key_proj"),
}

DEBERTA = Family(
    deberta,
    {
        **bert.names("deberta", "cls.predictions.decoder", _LAYER),
        "encoder.relative_positions": "deberta.encoder.rel_embeddings",
        "encoder.relative_positions.norm": "deberta.encoder.LayerNorm",
        "heads.tokens.0": "cls.predictions.transform.dense|lm_predictions.lm_head.dense",
        "heads.tokens.0.norm": "cls.predictions.transform.LayerNorm|lm_predictions.lm_head.LayerNorm",
        "heads.tokens.1.bias": "cls.predictions.decoder.bias|cls.predictions.bias|lm_predictions.lm_head.bias",
        "heads.classes.0": "pooler.dense",
    },
    prefix=r"deberta\.",
    leftovers=r"(lm_predictions|mask_predictions|embeddings\.position_embeddings|encoder\.LayerNorm)\..*"
    r"|embeddings\.\w+\._weight",
)
