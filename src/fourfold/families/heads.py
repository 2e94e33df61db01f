"""Which of its family's stacks and heads a checkpoint really has, going by its architectures and its tensors."""

from dataclasses import replace

from fourfold.families.weights import Stored
from fourfold.spec import Head, HeadName, ModelSpec

_NAMED_BY: dict[HeadName, tuple[str, ...]] = {
    "classes": ("ForSequenceClassification",),
    "tags": ("ForTokenClassification",),
    "spans": ("ForQuestionAnswering",),
    "tokens": ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "ForMaskedLM"),
}


def narrow(spec: ModelSpec, architectures: list[str], stored: Stored | None, embeds: bool) -> ModelSpec:
    """`embeds` is for sentence-transformers' checkpoints, which often name a head that they have dropped."""
    named = {head for head, endings in _NAMED_BY.items() if any(name.endswith(endings) for name in architectures)}
    if spec.architecture == "encoder-decoder":
        spec = _stacks(spec, "tags" in named or any(a.endswith("EncoderModel") for a in architectures), named, stored)
    last = {name: _tensors(stored, name, len(head.layers) - 1) for name, head in spec.heads.items()}
    heads: dict[HeadName, Head] = {}
    for name, head in spec.heads.items():
        # Where two heads are stored under one name, only the architectures can tell them apart.
        evident = last[name] and not any(last[name] & last[other] for other in last if other != name)
        if name != "tokens" and (evident or (name in named and (last[name] or not embeds))):
            heads[name] = head
    if tokens := spec.heads.get("tokens"):
        *before, output = tokens.layers
        others = {tensor for name in heads for tensor in _tensors(stored, name, 0)}
        evident = (last["tokens"] | _tensors(stored, "tokens", 0)) - others
        promised = "tokens" in named and not embeds and not (before and stored)
        if evident or promised or (output.tied and not before and not heads):
            tied = output.tied and not (stored and stored.has_own(f"heads.tokens.{len(before)}.weight"))
            heads = {"tokens": replace(tokens, layers=(*before, replace(output, tied=tied))), **heads}
    return replace(spec, heads=heads)


def _tensors(stored: Stored | None, head: HeadName, layer: int) -> set[str]:
    leaves = ("weight", "bias", "norm.weight")
    return {name for leaf in leaves for name in stored.find(f"heads.{head}.{layer}.{leaf}")} if stored else set()


def _stacks(spec: ModelSpec, encoder_only: bool, named: set[HeadName], stored: Stored | None) -> ModelSpec:
    """Drop a decoder that was not saved, and give the encoder its own token table if one was."""
    if stored:
        has_decoder = any(name.startswith("decoder.") for name in stored.names)
        encoder_only = not has_decoder and (encoder_only or not named)
    if encoder_only:
        heads = {name: head for name, head in spec.heads.items() if head.stack == "encoder"}
        return replace(spec, decoder=None, memories=(), heads=heads)
    assert spec.encoder and spec.encoder.embedding
    if stored and not spec.encoder.embedding.vocabulary and stored.has_own("encoder.embedding.tokens"):
        embedding = replace(spec.encoder.embedding, vocabulary=spec.vocabulary)
        return replace(spec, encoder=replace(spec.encoder, embedding=embedding))
    return spec
