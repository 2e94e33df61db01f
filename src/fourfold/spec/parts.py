"""The parts that a model is described by. A new mechanism subclasses the part that it stands in for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fourfold.spec.stored import Part

Architecture = Literal["encoder", "decoder", "encoder-decoder", "causal-encoder-decoder"]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
Pooling = Literal["first", "last", "mean", "max", "mean_sqrt", "weighted_mean"]
HeadName = Literal["tokens", "embedding", "classes", "tags", "spans"]
Precision = Literal["float32", "bfloat16", "int8", "int4"]


@dataclass(frozen=True)
class Visibility(Part):
    """The keys a query may read, as distances from its own position. None is no limit."""

    behind: int | None = None
    ahead: int | None = None

    def keys(self, query: int, length: int) -> range:
        start = 0 if self.behind is None else max(0, query - self.behind)
        stop = length if self.ahead is None else min(length, query + self.ahead + 1)
        return range(start, stop)


FULL, CAUSAL = Visibility(), Visibility(ahead=0)


@dataclass(frozen=True)
class Norm(Part):
    kind: Literal["layer", "rms"]
    eps: float
    bias: bool = False
    offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True)
class Norms(Part):
    """Where a sublayer f is normalised: `total(x + output(f(input(x))))`."""

    input: Norm | None = None
    output: Norm | None = None
    total: Norm | None = None


@dataclass(frozen=True)
class Rotary(Part):
    """Channels i and i + len(frequencies) of each head turn by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class RelativeBias(Part):
    """A learned score for each head and bucket of distance, shared by a stack's self-attention."""

    buckets: int
    max_distance: int
    bidirectional: bool


@dataclass(frozen=True)
class RelativePositions(Part):
    """A learned vector for each distance, which every layer of an encoder projects to a query and a key of its own."""

    reach: int  # the table has this many rows for each direction
    max_distance: int | None = None  # the last row's distance, if the far half of the rows are on a log scale
    norm: Norm | None = None
    shared: bool = True  # projected by the weights that project the tokens


@dataclass(frozen=True)
class Keys(Part):
    """The shape of one KV cache. The queries that read it are normalised and rotated as its keys are."""

    heads: int
    key_dim: int
    value_dim: int
    rotary: Rotary | None = None
    norm: Norm | None = None  # over each head, before the rotation


@dataclass(frozen=True)
class Entries(Keys):
    """A cache of plain rows of `key_dim` values, which a mechanism's own ops write and read.

    A row stands for `ratio` tokens, and lies in the page of the last, at `position % PAGE_TOKENS // ratio`.
    """

    ratio: int = 1
    packed_bytes: int | None = None  # of a row, unless the cache format is float32. None: always float32


@dataclass(frozen=True)
class Cache:
    """Keys and values that are kept between steps."""

    keys: Keys
    behind: int | None = None  # no token reads a position further back than this


@dataclass(frozen=True)
class Source(Part):
    """One set of keys in a layer's softmax. Each source has its own query."""

    keys: Keys
    visibility: Visibility
    owner: str | None = None  # None: this layer projects them. Else "memories.0", or "decoder.layers.7.attention"


@dataclass(frozen=True)
class Attention(Part):
    """One softmax over all the sources. At most one of them is the layer's own."""

    heads: int
    sources: tuple[Source, ...]
    scale: float
    norms: Norms
    input_bias: bool = False
    output_bias: bool = False

    @property
    def own(self) -> Source | None:
        return next((source for source in self.sources if source.owner is None), None)

    def caches(self, name: str) -> dict[str, Cache]:
        """Those that it writes, by owner. Keys that look ahead serve one step alone, and are not among them."""
        own = self.own
        causal = own and own.visibility.ahead is not None and own.visibility.ahead <= 0
        return {name: Cache(own.keys, own.visibility.behind)} if own and causal else {}


@dataclass(frozen=True)
class FeedForward(Part):
    width: int
    activation: Activation
    norms: Norms
    gated: bool = False  # activation(gate) * up, projected together with the gate first
    bias: bool = False


@dataclass(frozen=True)
class Layer(Part):
    attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None

    @property
    def lookback(self) -> int:
        """How many earlier token ids it reads besides each token's own."""
        return 0

    def caches(self, name: str) -> dict[str, Cache]:
        return self.attention.caches(f"{name}.attention")


@dataclass(frozen=True)
class Embedding(Part):
    """How a stack turns token ids into its first hidden state."""

    scale: float = 1.0  # of the token's row alone
    positions: int = 0  # rows of the position table
    position_offset: int = 0  # the row that position 0 reads
    segments: int = 0  # rows of the segment table
    norm: Norm | None = None
    vocabulary: int | None = None  # rows of the stack's own token table; None: it reads the model's


@dataclass(frozen=True)
class Stack(Part):
    embedding: Embedding | None  # None: it continues the encoder's hidden state
    layers: tuple[Layer, ...]
    norm: Norm | None = None
    relative_bias: RelativeBias | None = None
    relative_positions: RelativePositions | None = None


@dataclass(frozen=True)
class Memory(Part):
    """Keys and values projected from the encoder's output, for decoder layers to read."""

    keys: Keys
    bias: bool = False

    def caches(self, name: str) -> dict[str, Cache]:
        return {name: Cache(self.keys)}


@dataclass(frozen=True)
class Drafter(Part):
    """Layers of the model's own that propose the next `block` tokens at once, for it to verify."""

    block: int
    filler: int  # the token that stands in for those not yet known

    def caches(self, name: str) -> dict[str, Cache]:
        return {}


@dataclass(frozen=True)
class Dense(Part):
    """One step of a head: `norm(activation(scale * (weight @ x) + bias))`."""

    width: int
    bias: bool = False
    activation: Activation | None = None
    norm: Norm | None = None
    tied: bool = False  # the weight is the stack's token table
    scale: float = 1.0


@dataclass(frozen=True)
class Head(Part):
    """Turns a stack's output into a result: a row per sequence if it pools, else a row per token."""

    stack: Literal["encoder", "decoder"]
    layers: tuple[Dense, ...] = ()
    pooling: tuple[Pooling, ...] = ()  # several are concatenated
