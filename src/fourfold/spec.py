"""What a model is: frozen data, from which the modules, the cache layout and the kernels' plans all follow.

Every layer takes a weighted sum over a neighbourhood and feeds it forward. The four architectures differ only in
what a layer may see (`Visibility`) and in whose keys and values it reads (`Source.owner`).
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

Architecture = Literal["encoder", "decoder", "encoder-decoder", "causal-encoder-decoder"]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
Pooling = Literal["first", "last", "mean", "max", "mean_sqrt", "weighted_mean"]
HeadName = Literal["tokens", "embedding", "classes", "tags", "spans"]
Precision = Literal["float32", "bfloat16", "int8", "int4"]


@dataclass(frozen=True)
class Visibility:
    """The keys a query may read, as distances from its own position. None is no limit."""

    behind: int | None = None
    ahead: int | None = None

    def keys(self, query: int, length: int) -> range:
        start = 0 if self.behind is None else max(0, query - self.behind)
        stop = length if self.ahead is None else min(length, query + self.ahead + 1)
        return range(start, stop)


FULL, CAUSAL = Visibility(), Visibility(ahead=0)


@dataclass(frozen=True)
class Norm:
    kind: Literal["layer", "rms"]
    eps: float
    bias: bool = False
    offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True)
class Norms:
    """Where a sublayer f is normalised: `total(x + output(f(input(x))))`."""

    input: Norm | None = None
    output: Norm | None = None
    total: Norm | None = None


@dataclass(frozen=True)
class Rotary:
    """Channels i and i + len(frequencies) of each head turn by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class RelativeBias:
    """A learned score for each head and bucket of distance, shared by a stack's self-attention."""

    buckets: int
    max_distance: int
    bidirectional: bool


@dataclass(frozen=True)
class RelativePositions:
    """A learned vector for each distance, which every layer of an encoder projects to a query and a key of its own."""

    reach: int  # the table has this many rows for each direction
    max_distance: int | None = None  # the last row's distance, if the far half of the rows are on a log scale
    norm: Norm | None = None
    shared: bool = True  # projected by the weights that project the tokens


@dataclass(frozen=True)
class Keys:
    """The shape of one KV cache. The queries that read it are normalised and rotated as its keys are."""

    heads: int
    key_dim: int
    value_dim: int
    rotary: Rotary | None = None
    norm: Norm | None = None  # over each head, before the rotation


@dataclass(frozen=True)
class Source:
    """One set of keys in a layer's softmax. Each source has its own query."""

    keys: Keys
    visibility: Visibility
    owner: str | None = None  # None: this layer projects them. Else "memories.0", or "decoder.layers.7.attention"


@dataclass(frozen=True)
class Attention:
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


@dataclass(frozen=True)
class FeedForward:
    width: int
    activation: Activation
    norms: Norms
    gated: bool = False  # activation(gate) * up, projected together with the gate first
    bias: bool = False


@dataclass(frozen=True)
class Layer:
    attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None


@dataclass(frozen=True)
class Embedding:
    """How a stack turns token ids into its first hidden state."""

    scale: float = 1.0  # of the token's row alone
    positions: int = 0  # rows of the position table
    position_offset: int = 0  # the row that position 0 reads
    segments: int = 0  # rows of the segment table
    norm: Norm | None = None
    vocabulary: int | None = None  # rows of the stack's own token table; None: it reads the model's


@dataclass(frozen=True)
class Stack:
    embedding: Embedding | None  # None: it continues the encoder's hidden state
    layers: tuple[Layer, ...]
    norm: Norm | None = None
    relative_bias: RelativeBias | None = None
    relative_positions: RelativePositions | None = None


@dataclass(frozen=True)
class Memory:
    """Keys and values projected from the encoder's output, for decoder layers to read."""

    keys: Keys
    bias: bool = False


@dataclass(frozen=True)
class Dense:
    """One step of a head: `norm(activation(scale * (weight @ x) + bias))`."""

    width: int
    bias: bool = False
    activation: Activation | None = None
    norm: Norm | None = None
    tied: bool = False  # the weight is the stack's token table
    scale: float = 1.0


@dataclass(frozen=True)
class Head:
    """Turns a stack's output into a result: a row per sequence if it pools, else a row per token."""

    stack: Literal["encoder", "decoder"]
    layers: tuple[Dense, ...] = ()
    pooling: tuple[Pooling, ...] = ()  # several are concatenated


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    width: int
    context: int  # the most tokens that one sequence may hold
    encoder: Stack | None = None
    decoder: Stack | None = None
    memories: tuple[Memory, ...] = ()
    heads: dict[HeadName, Head] = field(default_factory=dict)

    @property
    def architecture(self) -> Architecture:
        if self.decoder is None:
            return "encoder"
        if self.encoder is None:
            return "decoder"
        return "encoder-decoder" if self.decoder.embedding else "causal-encoder-decoder"

    @property
    def stacks(self) -> dict[str, Stack]:
        return {name: stack for name, stack in (("encoder", self.encoder), ("decoder", self.decoder)) if stack}

    @property
    def programs(self) -> list[str]:
        """The kinds of step: one for each head, and "source", which encodes a source into the decoder's memories."""
        return [*(["source"] if self.architecture == "encoder-decoder" else []), *self.heads]

    def caches(self, role: Literal["own", "source"]) -> dict[str, Keys]:
        """The keys and values kept between steps, by owner: for a sequence's own tokens, or for its source's."""
        memories = {f"memories.{index}": memory.keys for index, memory in enumerate(self.memories)}
        has_source = self.architecture == "encoder-decoder"
        if role == "source":
            return memories if has_source else {}
        layers = {
            f"{name}.layers.{index}.attention": layer.attention.own.keys
            for name, stack in self.stacks.items()
            for index, layer in enumerate(stack.layers)
            if layer.attention.own and layer.attention.own.visibility.ahead == 0
        }
        return layers if has_source else layers | memories


_TYPES = {name: value for name, value in globals().items() if isinstance(value, type) and is_dataclass(value)}


def to_json(value: Any) -> Any:
    """A spec, or any part of one, as plain JSON data."""
    if is_dataclass(value):
        return {"type": type(value).__name__} | {f.name: to_json(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    return value


def from_json(data: Any) -> Any:
    """The inverse of `to_json`. A field that the data lacks takes its default."""
    if isinstance(data, dict):
        items = {key: from_json(item) for key, item in data.items() if key != "type"}
        return _TYPES[data["type"]](**items) if "type" in data else items
    if isinstance(data, list):
        return tuple(from_json(item) for item in data)
    return data
