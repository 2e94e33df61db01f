"""A whole model, and what follows from it: its architecture, its caches, and how far back they reach."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Literal

from fourfold.spec.parts import Architecture, Cache, Drafter, Head, HeadName, Keys, Memory, Stack
from fourfold.spec.stored import Part

CacheRole = Literal["own", "window", "source"]


@dataclass(frozen=True)
class Reach:
    """How many positions back a token's result depends on window caches, which is what a replay has to rebuild."""

    window: int  # through any one of them
    lower: int  # through all the layers that run on every token
    # For each layer of a causal encoder-decoder's decoder, through it and those above. Empty if it can skip no token.
    levels: tuple[int, ...]
    drafter: int

    @property
    def upper(self) -> int:
        return self.levels[0] if self.levels else 0


@dataclass(frozen=True)
class ModelSpec(Part):
    vocabulary: int
    width: int
    context: int  # the most tokens that one sequence may hold
    encoder: Stack | None = None
    decoder: Stack | None = None
    memories: tuple[Memory, ...] = ()
    heads: dict[HeadName, Head] = field(default_factory=dict)
    drafter: Drafter | None = None

    @property
    def architecture(self) -> Architecture:
        if self.decoder is None:
            return "encoder"
        if self.encoder is None:
            return "decoder"
        return "encoder-decoder" if self.decoder.embedding else "causal-encoder-decoder"

    @property
    def generates(self) -> bool:
        return self.decoder is not None and "tokens" in self.heads

    @property
    def stacks(self) -> dict[str, Stack]:
        return {name: stack for name, stack in (("encoder", self.encoder), ("decoder", self.decoder)) if stack}

    @property
    def programs(self) -> list[str]:
        """The kinds of step: one for each head, and those that some models add.

        "source" encodes a source into the decoder's memories. "verify" is "tokens", and writes the drafter's caches
        too. "draft" runs the drafter on a block, and gives a proposal and the logit of its confidence for each token.
        """
        source = ["source"] if self.architecture == "encoder-decoder" else []
        return [*source, *self.heads, *(["verify", "draft"] if self.drafter else [])]

    @cached_property
    def lookback(self) -> int:
        """How many earlier token ids a step needs."""
        return max((layer.lookback for stack in self.stacks.values() for layer in stack.layers), default=0)

    def caches(self, role: CacheRole) -> dict[str, Keys]:
        """What is kept between steps, by owner: for all a sequence's tokens, its last few, or its source's."""
        return {
            owner: cache.keys
            for writer in self.writers.values()
            for owner, cache in writer.items()
            if self._role(owner, cache) == role
        }

    @cached_property
    def reach(self) -> Reach:
        def behind(writer: dict[str, Cache]) -> int:
            windows = (cache for owner, cache in writer.items() if self._role(owner, cache) == "window")
            return max((cache.behind or 0 for cache in windows), default=0)

        reaches = {name: behind(writer) for name, writer in self.writers.items()}
        skips = self.architecture == "causal-encoder-decoder"
        skips &= not any(owner.startswith("decoder.") for owner in self.caches("own"))
        upper = [reach for name, reach in reaches.items() if skips and name.startswith("decoder.")]
        levels, drafter = tuple(accumulate(reversed(upper)))[::-1], reaches.get("drafter", 0)
        return Reach(max(reaches.values(), default=0), sum(reaches.values()) - sum(upper) - drafter, levels, drafter)

    @cached_property
    def writers(self) -> dict[str, dict[str, Cache]]:
        """The caches of each layer, memory and drafter."""
        parts = [
            *(
                (f"{name}.layers.{i}", layer)
                for name, stack in self.stacks.items()
                for i, layer in enumerate(stack.layers)
            ),
            *((f"memories.{index}", memory) for index, memory in enumerate(self.memories)),
            *([("drafter", self.drafter)] if self.drafter else []),
        ]
        return {name: part.caches(name) for name, part in parts}  # type: ignore[attr-defined]

    def _role(self, owner: str, cache: Cache) -> CacheRole:
        if self.architecture == "encoder-decoder" and owner.startswith("memories."):
            return "source"
        return "window" if cache.behind is not None and cache.behind < self.context - 1 else "own"
