"""BERT, and the encoders that differ from it in little but names: RoBERTa, XLM-RoBERTa, DistilBERT and MPNet."""

from fourfold.families.family import (
    Config,
    Family,
    Names,
    activation,
    encoder_heads,
    head_dim,
    require,
    under,
)
from fourfold.spec import (
    FULL,
    Activation,
    Attention,
    Dense,
    Embedding,
    FeedForward,
    Keys,
    Layer,
    ModelSpec,
    Norm,
    Norms,
    RelativeBias,
    Source,
    Stack,
)


def post_norm_layer(width: int, heads: int, inner: int, act: Activation, norm: Norm) -> Layer:
    dim, norms = head_dim(width, heads), Norms(total=norm)
    source = Source(Keys(heads, dim, dim), FULL)
    return Layer(
        Attention(heads, (source,), dim**-0.5, norms, input_bias=True, output_bias=True),
        FeedForward(inner, act, norms, bias=True),
    )


def _encoder(
    config: Config,
    segments: int,
    offset: int = 0,
    before_tokens: Activation = "gelu",
    relative_bias: RelativeBias | None = None,
) -> ModelSpec:
    require(config, is_decoder=False, add_cross_attention=False, position_embedding_type="absolute")
    width, positions = config.hidden_size, config.max_position_embeddings
    norm, act = Norm("layer", config.layer_norm_eps, bias=True), activation(config, "hidden_act")
    layer = post_norm_layer(width, config.num_attention_heads, config.intermediate_size, act, norm)
    embedding = Embedding(positions=positions, position_offset=offset, segments=segments, norm=norm)
    return ModelSpec(
        config.vocab_size,
        width,
        context=positions - offset,
        encoder=Stack(embedding, (layer,) * config.num_hidden_layers, relative_bias=relative_bias),
        heads=encoder_heads(config, Dense(width, True, before_tokens, norm), Dense(width, True, "tanh")),
    )


def bert(config: Config) -> ModelSpec:
    return _encoder(config, config.type_vocab_size, before_tokens=activation(config, "hidden_act"))


def roberta(config: Config) -> ModelSpec:
    return _encoder(config, config.type_vocab_size, offset=config.pad_token_id + 1)


def mpnet(config: Config) -> ModelSpec:
    # transformers fixes the padding id at 1 and the buckets at 32, whatever the config says.
    require(config, relative_attention_num_buckets=32)
    return _encoder(config, segments=0, offset=2, relative_bias=RelativeBias(32, 128, bidirectional=True))


def distilbert(config: Config) -> ModelSpec:
    width, positions = config.dim, config.max_position_embeddings
    norm, act = Norm("layer", 1e-12, bias=True), activation(config, "activation")
    layer = post_norm_layer(width, config.n_heads, config.hidden_dim, act, norm)
    return ModelSpec(
        config.vocab_size,
        width,
        context=positions,
        encoder=Stack(Embedding(positions=positions, norm=norm), (layer,) * config.n_layers),
        heads=encoder_heads(config, Dense(width, True, act, norm), Dense(width, True, "relu")),
    )


LAYER: Names = {
    "attention.input": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output": "attention.output.dense",
    "attention.total_norm": "attention.output.LayerNorm",
    "feed_forward.input": "intermediate.dense",
    "feed_forward.output": "output.dense",
    "feed_forward.total_norm": "output.LayerNorm",
}


def names(base: str, output: str, layer: Names = LAYER, layers: str = "encoder.layer") -> Names:
    """What all these families name alike. `output` is the masked-token head's last matrix."""
    return {
        "tokens": f"{base}.embeddings.word_embeddings.weight|{output}.weight",
        "encoder.embedding.positions": f"{base}.embeddings.position_embeddings.weight",
        "encoder.embedding.segments": f"{base}.embeddings.token_type_embeddings.weight",
        "encoder.embedding.norm": f"{base}.embeddings.LayerNorm",
        **under("encoder.layers.{i}", f"{base}.{layers}.{{i}}", layer),
        "heads.tokens.1": output,
        "heads.classes.1": "classifier",
        "heads.tags.0": "classifier",
        "heads.spans.0": "qa_outputs",
    }


_BERT_HEADS: Names = {
    "heads.classes.0": "bert.pooler.dense",
    "heads.tokens.0": "cls.predictions.transform.dense",
    "heads.tokens.0.norm": "cls.predictions.transform.LayerNorm",
    "heads.tokens.1.bias": "cls.predictions.decoder.bias|cls.predictions.bias",
}
_ROBERTA_HEADS: Names = {
    "heads.tokens.0": "lm_head.dense",
    "heads.tokens.0.norm": "lm_head.layer_norm",
    "heads.tokens.1.bias": "lm_head.decoder.bias|lm_head.bias",
    "heads.classes.0": "classifier.dense",
    "heads.classes.1": "classifier.out_proj",
}
_MPNET_LAYER: Names = {
    **LAYER,
    "attention.input": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    "attention.output": "attention.attn.o",
    "attention.total_norm": "attention.LayerNorm",
}
_DISTILBERT_LAYER: Names = {
    "attention.input": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.output": "attention.out_lin",
    "attention.total_norm": "sa_layer_norm",
    "feed_forward.input": "ffn.lin1",
    "feed_forward.output": "ffn.lin2",
    "feed_forward.total_norm": "output_layer_norm",
}
_POOLER = r"pooler\.dense\..*"  # saved with every base model, and read only by BERT's classifier

BERT = Family(
    bert,
    {**names("bert", "cls.predictions.decoder"), **_BERT_HEADS},
    prefix=r"bert\.",
    leftovers=_POOLER + r"|cls\.seq_relationship\..*",
)
ROBERTA = Family(roberta, {**names("roberta", "lm_head.decoder"), **_ROBERTA_HEADS}, r"roberta\.", _POOLER)
MPNET = Family(
    mpnet,
    {
        **names("mpnet", "lm_head.decoder", _MPNET_LAYER),
        **_ROBERTA_HEADS,
        "encoder.relative_bias": "mpnet.encoder.relative_attention_bias",
    },
    prefix=r"mpnet\.",
    leftovers=_POOLER,
)
DISTILBERT = Family(
    distilbert,
    {
        **names("distilbert", "vocab_projector", _DISTILBERT_LAYER, "transformer.layer"),
        "heads.tokens.0": "vocab_transform",
        "heads.tokens.0.norm": "vocab_layer_norm",
        "heads.classes.0": "pre_classifier",
    },
    prefix=r"distilbert\.",
)
