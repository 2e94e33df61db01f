"""T5, Flan-T5 and mT5: encoder-decoders with a learned bias by distance in place of positions."""

from dataclasses import replace

from fourfold.families.family import Config, Family, Names, activation, under
from fourfold.spec import (
    CAUSAL,
    FULL,
    Attention,
    Dense,
    Embedding,
    FeedForward,
    Head,
    Keys,
    Layer,
    Memory,
    ModelSpec,
    Norm,
    Norms,
    RelativeBias,
    Source,
    Stack,
)

# No table limits the length. The length that the model was trained on is the checkpoint's `input_limit`.
_CONTEXT = 4096


def t5(config: Config) -> ModelSpec:
    width, heads, norm = config.d_model, config.num_heads, Norm("rms", config.layer_norm_epsilon)
    keys, norms = Keys(heads, config.d_kv, config.d_kv), Norms(input=norm)
    feed_forward = FeedForward(config.d_ff, activation(config, "dense_act_fn"), norms, gated=config.is_gated_act)
    bias = RelativeBias(config.relative_attention_num_buckets, config.relative_attention_max_distance, True)

    def attention(source: Source) -> Attention:
        return Attention(heads, (source,), 1.0, norms)

    encoder = (Layer(attention(Source(keys, FULL)), feed_forward),) * config.num_layers
    decoder = tuple(
        Layer(attention(Source(keys, CAUSAL)), feed_forward, attention(Source(keys, FULL, f"memories.{index}")))
        for index in range(config.num_decoder_layers)
    )
    scale = width**-0.5 if config.model_type == "t5" and config.scale_decoder_outputs else 1.0
    labels = Dense(config.num_labels, bias=True)
    return ModelSpec(
        config.vocab_size,
        width,
        max(_CONTEXT, getattr(config, "n_positions", None) or 0),
        encoder=Stack(Embedding(), encoder, norm, bias),
        decoder=Stack(Embedding(), decoder, norm, replace(bias, bidirectional=False)),
        memories=(Memory(keys),) * len(decoder),
        heads={
            "tokens": Head("decoder", (Dense(config.vocab_size, tied=config.tie_word_embeddings, scale=scale),)),
            "classes": Head("decoder", (Dense(width, True, "tanh"), labels), ("last",)),
            "tags": Head("encoder", (labels,)),
        },
    )


def _stack(name: str, feed_forward: str) -> Names:
    return {
        f"{name}.relative_bias": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.norm": f"{name}.final_layer_norm",
        **under(f"{name}.layers.{{i}}.attention", f"{name}.block.{{i}}.layer.0", _ATTENTION),
        **under(f"{name}.layers.{{i}}.feed_forward", f"{name}.block.{{i}}.{feed_forward}", _FEED_FORWARD),
    }


_ATTENTION: Names = {
    "input_norm": "layer_norm",
    "input": ("SelfAttention.q", "SelfAttention.k", "SelfAttention.v"),
    "output": "SelfAttention.o",
}
_CROSS_ATTENTION = {"input_norm": "layer_norm", "input": "EncDecAttention.q", "output": "EncDecAttention.o"}
_FEED_FORWARD: Names = {
    "input_norm": "layer_norm",
    "input": "DenseReluDense.wi",
    "input:gated": ("DenseReluDense.wi_0", "DenseReluDense.wi_1"),
    "output": "DenseReluDense.wo",
}

T5 = Family(
    t5,
    {
        "tokens": "decoder.embed_tokens.weight|shared.weight|encoder.embed_tokens.weight|lm_head.weight",
        "encoder.embedding.tokens": "encoder.embed_tokens.weight|shared.weight",
        **_stack("encoder", "layer.1"),
        **_stack("decoder", "layer.2"),
        **under("decoder.layers.{i}.cross_attention", "decoder.block.{i}.layer.1", _CROSS_ATTENTION),
        **under("memories.{i}", "decoder.block.{i}.layer.1.EncDecAttention", {"input": ("k", "v")}),
        "heads.tokens.0": "lm_head",
        "heads.classes.0": "classification_head.dense",
        "heads.classes.1": "classification_head.out_proj",
        "heads.tags.0": "classifier",
    },
    prefix=r"transformer\.",
    leftovers=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
)
