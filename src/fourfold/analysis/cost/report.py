"""What `inspect` finds. `--json` prints these fields."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from fourfold.pages.saving import Page
from fourfold.spec import Architecture


@dataclass(frozen=True)
class Parameters:
    backbone: int
    engram: int  # tables that layers look rows up in: Engram's, or Gemma's embeddings for each layer
    engram_projections: int
    drafter: int
    total: int  # the sum of those four
    active_prefill: int  # used for a token of a long prompt. Rows that are looked up are not counted
    active_decode: int  # used for a new token; 0 in a model that writes none


@dataclass(frozen=True)
class Flops:
    """For each token, at the report's context."""

    prefill: float  # the mean over the prompt
    decode: float
    prefill_attention: float  # the parts of those two that are products by keys and values
    decode_attention: float


@dataclass(frozen=True)
class CacheTensor:
    owner: str
    kind: str  # "global", "source", "window", "state" or "drafter"
    heads: int
    key_dim: int
    value_dim: int
    format: str
    tokens_per_row: int
    bytes_per_token: float  # with scales and padding
    tokens: int  # of one sequence, at the report's context
    bytes: int


@dataclass(frozen=True)
class Cache:
    global_bytes_per_token: float  # of the caches that grow with a sequence
    source_bytes_per_token: float  # of those that hold an encoder-decoder's source
    window_bytes: int  # of the layers' windows, for one sequence
    total_bytes: int  # of the whole pages that the engine holds for the batch
    tensors: tuple[CacheTensor, ...]


@dataclass(frozen=True)
class Part:
    """A layer, or something beside the layers."""

    name: str
    role: str
    reads: tuple[str, ...]  # the caches of other parts that it attends to
    parameters: int
    active_prefill: int
    active_decode: int
    prefill_flops: float
    decode_flops: float
    cache_bytes_per_token: float  # of its caches that grow
    cache_bytes: int  # of all its caches, for one sequence


@dataclass(frozen=True)
class Memory:
    weight_bytes: int
    needed_bytes: int  # for the weights and the batch's cache
    available_bytes: int
    fits: bool
    largest_batch: int | None  # that fits at this context. None: the model keeps no cache
    longest_context: int  # that fits at this batch, up to the model's own limit


@dataclass(frozen=True)
class Point:
    """The costs at another context."""

    context: int
    cache_bytes: int
    prefill_flops: float
    decode_flops: float


@dataclass(frozen=True)
class Inspection(Page):
    model: str
    family: str
    architecture: Architecture
    precision: str
    kv: str
    replay: str
    context: int
    max_context: int
    batch: int
    parameters: Parameters
    flops: Flops
    cache: Cache
    memory: Memory
    layers: tuple[Part, ...]
    other_parts: tuple[Part, ...]
    by_context: tuple[Point, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        from fourfold.analysis.cost.views import text

        return text([self])

    def html(self) -> str:
        from fourfold.analysis.cost.views import page

        return page([self])
