"""How the parts in `spec/gemma.py` must fit together, which their kernels take on trust."""

from collections.abc import Iterator

from fourfold.spec import Attention, FeedForward, ModelSpec, gemma

MOST_STREAMS = 16


def conditions(spec: ModelSpec) -> Iterator[tuple[object, str]]:
    """Each is what must hold, and the problem if it does not."""
    streams, table = 1, None
    for name, stack in spec.stacks.items():
        if stack.embedding:
            wide = stack.embedding if isinstance(stack.embedding, gemma.WideEmbedding) else gemma.WideEmbedding()
            streams, table = wide.streams, wide.per_layer
        yield streams <= MOST_STREAMS, f"it has {streams} streams, and the most is {MOST_STREAMS}"
        merged = stack.norm.streams if isinstance(stack.norm, gemma.MergingNorm) else 1
        read = stack.norm or spec.memories or any(head.stack == name for head in spec.heads.values())
        yield merged == streams or not read, f"the {name} has {streams} streams, and its norm merges {merged}"
        for index, layer in enumerate(stack.layers):
            where = f"{name}.layers.{index}"
            own, active = (layer.streams, layer.active) if isinstance(layer, gemma.AltUpLayer) else (1, 0)
            yield active < own == streams, f"{where} runs on stream {active} of {own}, and there are {streams}"
            if gate := getattr(layer, "per_layer", None):
                yield (
                    table and gate.index < table.layers and gate.width == table.width,
                    f"{where} has no input of its own",
                )
            yield from _attention(layer.attention, where)
            yield from _feed_forward(layer.feed_forward, where)
    for dense in (dense for head in spec.heads.values() for dense in head.layers):
        if isinstance(dense, gemma.CappedDense):
            yield dense.cap > 0, "the soft cap of its logits is 0"
            yield (
                not (dense.bias or dense.activation or dense.norm),
                "a head with a soft cap must be a plain projection",
            )


def _attention(attention: Attention, where: str) -> Iterator[tuple[object, str]]:
    if isinstance(attention, gemma.NormedAttention) and attention.own:
        keys = attention.own.keys
        yield keys.norm and keys.key_dim == keys.value_dim, f"{where} cannot normalise its values as it does its keys"


def _feed_forward(feed_forward: FeedForward, where: str) -> Iterator[tuple[object, str]]:
    if isinstance(feed_forward, gemma.SparseFeedForward):
        yield feed_forward.gated, f"{where} has no gate to make sparse"
        yield 0 < feed_forward.sparsity < 1, f"{where} has an activation sparsity of {feed_forward.sparsity}"
    if isinstance(feed_forward, gemma.FeedForwardWithExperts):
        yield feed_forward.norms.input, f"{where} has no norm for its router"
        chosen, experts = feed_forward.chosen, feed_forward.experts
        yield chosen <= experts, f"{where} chooses {chosen} of {experts} experts"
