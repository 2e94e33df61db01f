"""The attention of a decoder that was converted to read one global cache."""

from dataclasses import dataclass

from fourfold.spec.parts import Attention, Cache, Keys, Memory


@dataclass(frozen=True)
class LatentAttention(Attention):
    """One softmax over the layer's own window, the global cache beyond it, and a sink that is learned weights.

    `sources` are the window, then the global cache. Both are read with the layer's one query: each head has a small
    map from that to the cache's keys, and another from the cache's values to its own. The sink stands for the first
    token, and is seen whenever the second source sees position 0.
    """

    readers: tuple[int, ...] = ()  # the heads that read the global cache; the others have the window and the sink

    def projections(self, width: int) -> dict[str, tuple[int, list[int]]]:
        keys = self.sources[0].keys
        widths = [heads * keys.key_dim for heads in (self.heads, keys.heads, keys.heads)]
        return {"input": (width, widths), "output": (widths[0], [width])}


@dataclass(frozen=True)
class PairedMemory(Memory):
    """Each entry is projected from the encoder's output for a token and for the one before.

    That gives the decoder what its previous-token heads used to write into the keys of the layers above them.
    """

    @property
    def handed_on(self) -> Keys:
        """A token's share of the next entry waits in a window cache, as a value whose key does not matter."""
        return Keys(1, 2, self.keys.heads * (self.keys.key_dim + self.keys.value_dim))

    def projections(self, width: int) -> dict[str, tuple[int, list[int]]]:
        return {"previous": (width, [self.keys.heads * dim for dim in (self.keys.key_dim, self.keys.value_dim)])}

    def caches(self, name: str) -> dict[str, Cache]:
        return super().caches(name) | {f"{name}.previous": Cache(self.handed_on, behind=1)}
