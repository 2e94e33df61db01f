"""The tokens of one model step, packed end to end with no padding, and where their cache pages lie.

Prefill and decode are the same thing here: these new tokens, after those cached ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

PAGE_TOKENS = 16

# What the rows of a tensor stand for: every token, the tokens whose output is read, or whole sequences.
Rows = Literal["tokens", "read", "sequences"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True)
class Span:
    """One sequence's share of a step."""

    tokens: Sequence[int]
    read: range  # which of `tokens` the head is run on; the last layer skips the others
    start: int = 0  # the position of tokens[0]: that many are cached already
    pages: Sequence[int] = ()  # the cache page of each PAGE_TOKENS positions, these new ones included
    segments: Sequence[int] | None = None  # None: all 0
    source_length: int = 0  # in an encoder-decoder's decoder, the source that cross-attention reads
    source_pages: Sequence[int] = ()

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans

    @cached_property
    def tokens(self) -> list[int]:
        return [token for span in self.spans for token in span.tokens]

    @cached_property
    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.stop)]

    @cached_property
    def segments(self) -> list[int]:
        return [segment for span in self.spans for segment in span.segments or [0] * len(span.tokens)]

    @cached_property
    def read(self) -> list[int]:
        """The rows of the tokens that are read."""
        firsts = accumulate((len(span.tokens) for span in self.spans), initial=0)
        return [first + index for span, first in zip(self.spans, firsts, strict=False) for index in span.read]

    def lengths(self, rows: Rows) -> list[int]:
        """How many of a tensor's rows belong to each span."""
        if rows == "sequences":
            return [1] * len(self.spans)
        return [len(span.tokens if rows == "tokens" else span.read) for span in self.spans]

    def starts(self, rows: Rows) -> list[int]:
        """The position of each span's first row."""
        return [span.start + (span.read.start if rows == "read" else 0) for span in self.spans]
