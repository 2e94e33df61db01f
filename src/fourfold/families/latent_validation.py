"""What a converted decoder's kernels take for granted."""

from collections.abc import Iterator

from fourfold.spec import ModelSpec
from fourfold.spec.latent import LatentAttention, PairedMemory


def conditions(spec: ModelSpec) -> Iterator[tuple[object, str]]:
    """Each thing that must hold, with the problem if it does not."""
    is_causal = spec.architecture == "causal-encoder-decoder"
    for index, memory in enumerate(spec.memories):
        yield is_causal or not isinstance(memory, PairedMemory), f"memories.{index} needs a causal encoder"
    for name, stack in spec.stacks.items():
        for index, layer in enumerate(stack.layers):
            where, attention = f"{name}.layers.{index}.attention", layer.attention
            yield not isinstance(layer.cross_attention, LatentAttention), f"{where} is followed by a latent one"
            if not isinstance(attention, LatentAttention):
                yield all((each.visibility.ahead or 0) >= 0 for each in attention.sources), f"{where} must see itself"
                continue
            yield len(attention.sources) == 2 and is_causal, f"{where} must read a window and a global cache"
            (near, far), readers = attention.sources, attention.readers
            window = -(far.visibility.ahead or 0)
            follows = (near.visibility.behind, near.visibility.ahead) == (window - 1, 0)
            yield not near.owner and far.owner and follows, f"{where} must read the global cache beyond its window"
            yield near.keys.key_dim == near.keys.value_dim, f"{where} has keys and values of different widths"
            yield far.keys.heads == 1 and not far.keys.norm, f"{where} must read a cache of one head, with no norm"
            known = readers and sorted(set(readers)) == list(readers) and readers[-1] < attention.heads
            yield known, f"the readers of {where} must be some of its heads, in order"
