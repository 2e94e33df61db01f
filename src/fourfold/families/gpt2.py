"""GPT-2: a pre-norm decoder with learned positions."""

from fourfold.families.family import Config, Family, activation, decoder_heads, head_dim, require, under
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
)


def gpt2(config: Config) -> ModelSpec:
    require(config, add_cross_attention=False)
    width, heads, norm = config.n_embd, config.n_head, Norm("layer", config.layer_norm_epsilon, bias=True)
    dim, norms = head_dim(width, heads), Norms(input=norm)
    source = Source(Keys(heads, dim, dim), CAUSAL)
    feed_forward = FeedForward(config.n_inner or 4 * width, activation(config, "activation_function"), norms, bias=True)

    def layer(index: int) -> Layer:
        scale = dim**-0.5 if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return Layer(Attention(heads, (source,), scale, norms, input_bias=True, output_bias=True), feed_forward)

    stack = Stack(Embedding(positions=config.n_positions), tuple(map(layer, range(config.n_layer))), norm)
    return ModelSpec(config.vocab_size, width, config.n_positions, decoder=stack, heads=decoder_heads(config))


_LAYER = {
    "attention.input_norm": "ln_1",
    "attention.input": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "feed_forward.input_norm": "ln_2",
    "feed_forward.input": "mlp.c_fc",
    "feed_forward.output": "mlp.c_proj",
}

GPT2 = Family(
    gpt2,
    {
        "tokens": "transformer.wte.weight|lm_head.weight",
        "decoder.embedding.positions": "transformer.wpe.weight",
        **under("decoder.layers.{i}", "transformer.h.{i}", _LAYER),
        "decoder.norm": "transformer.ln_f",
        "heads.tokens.0": "lm_head",
        "heads.classes.0": "score",
        "heads.tags.0": "classifier",
        "heads.spans.0": "qa_outputs",
    },
    prefix=r"transformer\.",
    leftovers=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask
    transposed=True,
)
