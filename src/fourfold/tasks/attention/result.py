"""A model's attention weights on one text.

At 2,000 tokens a small model has a billion of them. So a layer keeps its queries and keys, and works out the weights
that are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fourfold.errors import InputError, shown
from fourfold.pages.saving import Page
from fourfold.pages.shell import framed
from fourfold.spec import FULL, Architecture, Visibility

Weights = NDArray[np.float32]
Kind = Literal["bidirectional", "causal", "window", "global", "cross", "sink"]
# Some queries' weights [heads, queries, n], and which n they are among all the sources' columns laid end to end.
Block = tuple[Weights, NDArray[np.int64]]

_WEIGHTS_AT_ONCE = 2**21
_NOTEBOOK_WEIGHTS = 2**21  # a notebook stores its outputs


@dataclass(frozen=True, eq=False)
class Source:
    """One set of keys in a layer's softmax. A sink is a score with no token behind it."""

    kind: Kind
    columns: int
    visibility: Visibility = FULL
    origin: str | None = None  # whose keys they are, in words, if not the layer's own
    ratio: int = 1  # the tokens that one column stands for
    selected: NDArray[np.int32] | None = None  # [queries, count]: the only columns that each reads, padded with -1
    heads: tuple[int, ...] | None = None  # the only ones that read it

    def mask(self, queries: int) -> NDArray[np.bool_]:
        """[queries, columns]: what each may read."""
        mask = np.zeros((queries, self.columns + 1), bool)  # the padding marks the spare last column
        for query, row in enumerate(mask):
            keys = self.visibility.keys(query, self.columns * self.ratio)
            visible = slice(keys.start, max(0, keys.stop) // self.ratio)
            row[visible if self.selected is None else self.selected[query]] = True
        return mask[:, :-1]


@dataclass(frozen=True, eq=False)
class Layer:
    """One softmax: a layer's self-attention, or its cross-attention."""

    group: Literal["encoder", "decoder", "cross"]
    number: int  # from 0. A causal encoder-decoder's decoder counts on from its encoder
    heads: int
    queries: int
    keys: int  # the tokens that are read
    sources: tuple[Source, ...]
    compute: Callable[[range], Block] = field(repr=False)
    replayed: range | None = None  # in a causal encoder-decoder's decoder, the prompt's tokens that prefill runs it on

    @property
    def names(self) -> list[str]:
        """Of the sources: each one's kind, numbered if an earlier one has it too."""
        kinds = [source.kind for source in self.sources]
        return [f"{kind} {index}" if kind in kinds[:index] else kind for index, kind in enumerate(kinds)]

    @property
    def weights(self) -> Weights:
        """[heads, queries, keys], by token. A row sums to 1, less any sink's share."""
        return self.by_token(self.parts())

    @property
    def mask(self) -> NDArray[np.bool_]:
        """[queries, keys]: the tokens that each may read."""
        masks = {name: source.mask(self.queries) for name, source in zip(self.names, self.sources, strict=True)}
        return self.by_token(masks) > 0

    def parts(self, queries: range | None = None) -> dict[str, Weights]:
        """Each source's share of the softmax, [heads, queries, columns], for all the queries or some."""
        queries = range(self.queries) if queries is None else queries
        if type(queries) is not range or queries.step != 1 or not 0 <= queries.start < queries.stop <= self.queries:
            raise InputError(
                f"queries must be a range of consecutive positions below {self.queries}, not {shown(queries)}."
            )
        ends = np.cumsum([source.columns for source in self.sources])
        whole = np.zeros((self.heads, len(queries), ends[-1]), np.float32)
        for run, (weights, columns) in self.blocks(queries):
            whole[:, run.start - queries.start : run.stop - queries.start, columns] = weights
        return dict(zip(self.names, np.split(whole, ends[:-1], 2), strict=True))

    def by_token(self, parts: dict[str, NDArray[Any]]) -> Weights:
        """The parts added up. A column that stands for several tokens is shared evenly among them."""
        total = np.zeros((*parts[self.names[0]].shape[:-1], self.keys), np.float32)
        for name, source in zip(self.names, self.sources, strict=True):
            for offset in range(source.ratio if source.kind != "sink" else 0):
                total[..., offset : source.columns * source.ratio : source.ratio] += parts[name] / source.ratio
        return total

    def blocks(self, queries: range) -> Iterator[tuple[range, Block]]:
        return ((run, self.compute(run)) for run in runs(queries, self.heads * self.keys))


def runs(queries: range, weights_each: int) -> Iterator[range]:
    """A few queries at a time, so that their weights take little memory."""
    step = max(16, _WEIGHTS_AT_ONCE // weights_each)
    return (queries[first : first + step] for first in range(0, len(queries), step))


class LayerWeights(Sequence[Weights]):
    """For each layer, [heads, queries, keys]. Each is worked out when it is taken."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        return LayerWeights(self._layers[index]) if isinstance(index, slice) else self._layers[index].weights

    def __repr__(self) -> str:
        return f"<weights of {len(self)} layers, each [heads, queries, keys]>"


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    names: list[str]  # as the vocabulary spells them
    texts: list[str]  # as they read


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Page):
    """From `Model.attention`. In a notebook it shows as an interactive page."""

    model: str
    architecture: Architecture
    layers: tuple[Layer, ...]  # in the order that they run
    sequence: Tokens  # the text, with any continuation. An encoder-decoder's source
    target: Tokens | None  # what an encoder-decoder's decoder reads: the start token, and all but the last written
    written: Tokens  # the continuation or the target, whether given or generated
    replay: str  # the model's mode, which decides each layer's `replayed`
    threads: int

    @property
    def tokens(self) -> list[str]:
        return self.sequence.names

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.ids

    @property
    def target_tokens(self) -> list[str] | None:
        return self.target.names if self.target else None

    @property
    def prompt_tokens(self) -> int:
        return len(self.sequence.ids) - (0 if self.target else len(self.written.ids))

    @property
    def weights(self) -> LayerWeights:
        """Of all the `layers`."""
        return LayerWeights(self.layers)

    @property
    def encoder(self) -> LayerWeights:
        return LayerWeights([layer for layer in self.layers if layer.group == "encoder"])

    @property
    def decoder(self) -> LayerWeights:
        return LayerWeights([layer for layer in self.layers if layer.group == "decoder"])

    @property
    def cross(self) -> LayerWeights:
        return LayerWeights([layer for layer in self.layers if layer.group == "cross"])

    def sides(self, layer: Layer) -> tuple[Tokens, Tokens]:
        """The tokens of a layer's queries, and of its keys."""
        queries = self.sequence if layer.group == "encoder" else self.target or self.sequence
        return queries, self.sequence if layer.group == "cross" else queries

    def html(self) -> str:
        from fourfold.tasks.attention.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from fourfold.tasks.attention.page import page

        return framed(page(self, _NOTEBOOK_WEIGHTS))

    def __repr__(self) -> str:
        return f"<Attention of {self.model}: {len(self.layers)} softmaxes over {len(self.tokens):,} tokens>"
