"""The mechanisms of DeepSeek-V4.1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NewType

from fourfold.spec.parts import Attention, Cache, Dense, Drafter, Entries, FeedForward, Layer, Memory, Norm, Stack
from fourfold.spec.stored import Part

Int64 = NewType("Int64", int)  # not a size, and so not bounded as sizes are
Rounding = Literal["q8", "q4kv", "q4idx"]
Scoring = Literal["sqrtsoftplus", "softmax", "sigmoid"]

_BLOCKS: dict[Rounding, tuple[int, int]] = {"q8": (32, 33), "q4kv": (16, 9), "q4idx": (32, 17)}  # values, and bytes


@dataclass(frozen=True)
class RoundedEntries(Entries):
    """Rows that are kept in a format of `model.formats`, unless the cache is float32. `rotary` turns their ends."""

    format: Rounding | None = None

    @classmethod
    def of(cls, width: int, format: Rounding | None, ratio: int = 1, **others: object) -> RoundedEntries:
        size = width // _BLOCKS[format][0] * _BLOCKS[format][1] if format else None
        return cls(1, width, 0, ratio=ratio, packed_bytes=size, format=format, **others)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Compressor(Memory):
    """Writes a global cache: for each group of `keys.ratio` tokens, one entry and the key that it is found by."""

    keys: RoundedEntries
    index_keys: RoundedEntries

    @property
    def group(self) -> RoundedEntries:
        """The values and gates of the last few tokens, which wait here until their group is whole."""
        return RoundedEntries.of(2 * self.keys.key_dim, None)

    def caches(self, name: str) -> dict[str, Cache]:
        waiting = {f"{name}.group": Cache(self.group, self.keys.ratio - 1)} if self.keys.ratio > 1 else {}
        return {name: Cache(self.keys), f"{name}.index": Cache(self.index_keys), **waiting}


@dataclass(frozen=True)
class Candidates(Part):
    """A token's pool: the block of its newest entry, and the best others, that later indexers choose within."""

    blocks: int
    size: int


@dataclass(frozen=True)
class Indexer(Part):
    """Scores the global entries, and selects those that this layer and the next few attend to."""

    heads: int
    keys: RoundedEntries
    count: int
    candidates: Candidates | None = None  # the first indexer that has them builds the pool, and the later ones use it


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    """One query reads the layer's window and, if there is a second source, the entries selected from it.

    A row is its own value, and serves every head. With no input norm, the input is the encoder's output.
    """

    query_rank: int
    output_groups: int
    output_rank: int  # of each group
    compressor: Compressor | None = None
    indexer: Indexer | None = None  # None: the selection is that of the nearest layer below that has one

    def caches(self, name: str) -> dict[str, Cache]:
        return super().caches(name) | (self.compressor.caches(f"{name}.compressor") if self.compressor else {})


@dataclass(frozen=True)
class Router(Part):
    experts: int
    active: int
    scoring: Scoring
    normalized: bool  # whether the chosen scores are made to sum to 1
    scale: float


@dataclass(frozen=True, kw_only=True)
class RoutedExperts(FeedForward):
    """A few of many gated feed-forwards for each token, and one that all tokens share."""

    router: Router
    limit: float | None  # of both inputs of the gate


@dataclass(frozen=True)
class Streams(Part):
    """Hyper-connections: the residual state is several vectors, which every sublayer mixes."""

    count: int
    iterations: int  # of Sinkhorn's normalisation
    guard: float  # keeps its divisions, and the weights, away from 0
    eps: float  # of the RMS


@dataclass(frozen=True)
class Hashes(Part):
    """How the last few tokens address a table: for each n-gram order from 2, a row for each of `heads` primes."""

    multipliers: tuple[Int64, ...]  # the newest token's first
    primes: tuple[Int64, ...]  # by order, then head. Each has that many rows of its own
    padding: int  # the token that stands before the text
    classes: int  # how many the tokens fall into

    @property
    def heads(self) -> int:
        return len(self.primes) // (len(self.multipliers) - 1)


@dataclass(frozen=True)
class Engram(Part):
    hashes: Hashes
    vocabulary: int
    row_width: int
    eps: float


@dataclass(frozen=True, kw_only=True)
class StreamLayer(Layer):
    attention: SparseAttention
    feed_forward: RoutedExperts
    streams: Streams
    engram: Engram | None = None
    tapped: bool = False  # whether the drafter reads its input

    @property
    def lookback(self) -> int:
        return len(self.engram.hashes.multipliers) - 1 if self.engram else 0


@dataclass(frozen=True)
class StreamStack(Stack):
    """Starts every stream as the token's embedding, and ends by reading them once more."""

    layers: tuple[StreamLayer, ...]
    # How the checkpoint stores its routed experts. If it is either, most other matrices are "fp8".
    expert_format: Literal["fp4", "fp8"] | None = None


@dataclass(frozen=True)
class StoredDense(Dense):
    """A bare matrix that is multiplied as the checkpoint stores it."""


@dataclass(frozen=True)
class DSpark(Drafter):
    layers: tuple[StreamLayer, ...]
    taps: tuple[str, ...]  # the layers whose inputs it reads
    vocabulary: int
    markov_rank: int
    norm: Norm

    def caches(self, name: str) -> dict[str, Cache]:
        """A block reads a whole window that ends just before it, which is one position more than a layer's own."""
        windows = (layer.attention.sources[0] for layer in self.layers)
        return {
            f"{name}.layers.{index}.attention": Cache(window.keys, (window.visibility.behind or 0) + 1)
            for index, window in enumerate(windows)
        }
