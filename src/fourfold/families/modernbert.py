"""ModernBERT: a pre-norm encoder with rotary positions, whose layers are mostly local."""

from fourfold.families.family import Config, Family, activation, head_dim, under
from fourfold.families.rotary import rotary
from fourfold.spec import (
    FULL,
    Attention,
    Dense,
    Embedding,
    FeedForward,
    Head,
    Keys,
    Layer,
    ModelSpec,
    Norm,
    Norms,
    Source,
    Stack,
    Visibility,
)


def modernbert(config: Config) -> ModelSpec:
    width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    dim, norm = head_dim(width, heads), Norm("layer", config.norm_eps, config.norm_bias)
    act, reach = activation(config, "hidden_activation"), config.local_attention // 2
    visibility = {"full_attention": FULL, "sliding_attention": Visibility(reach, reach)}

    def layer(index: int, kind: str) -> Layer:
        source = Source(Keys(heads, dim, dim, rotary(config, dim, kind)), visibility[kind])
        return Layer(
            # The first layer's input has just been through the embedding's norm.
            Attention(heads, (source,), dim**-0.5, Norms(input=norm if index else None), bias, bias),
            FeedForward(config.intermediate_size, act, Norms(input=norm), gated=True, bias=config.mlp_bias),
        )

    transform = Dense(width, config.classifier_bias, activation(config, "classifier_activation"), norm)
    tokens = Dense(config.vocab_size, config.decoder_bias, tied=config.tie_word_embeddings)
    labels = Dense(config.num_labels, bias=True)
    return ModelSpec(
        config.vocab_size,
        width,
        config.max_position_embeddings,
        encoder=Stack(Embedding(norm=norm), tuple(layer(*each) for each in enumerate(config.layer_types)), norm),
        heads={
            "tokens": Head("encoder", (transform, tokens)),
            "classes": Head(
                "encoder", (transform, labels), ("first" if config.classifier_pooling == "cls" else "mean",)
            ),
            "tags": Head("encoder", (transform, labels)),
            "spans": Head("encoder", (transform, Dense(2, bias=True))),
        },
    )


_LAYER = {
    "attention.input_norm": "attn_norm",
    "attention.input": "attn.Wqkv",
    "attention.output": "attn.Wo",
    "feed_forward.input_norm": "mlp_norm",
    "feed_forward.input": "mlp.Wi",
    "feed_forward.output": "mlp.Wo",
}
_OUTPUTS = {"tokens": "decoder", "classes": "classifier", "tags": "classifier", "spans": "classifier"}

MODERNBERT = Family(
    modernbert,
    {
        "tokens": "model.embeddings.tok_embeddings.weight|decoder.weight",
        "encoder.embedding.norm": "model.embeddings.norm",
        **under("encoder.layers.{i}", "model.layers.{i}", _LAYER),
        "encoder.norm": "model.final_norm",
        **{f"heads.{head}.0": "head.dense" for head in _OUTPUTS},
        **{f"heads.{head}.0.norm": "head.norm" for head in _OUTPUTS},
        **{f"heads.{head}.1": output for head, output in _OUTPUTS.items()},
    },
    prefix=r"model\.",
)
