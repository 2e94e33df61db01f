"""The tokens of one model step, packed end to end with no padding, and where their cache pages lie.

Prefill and decode are the same thing here: these new tokens, after those cached ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

PAGE_TOKENS = 16

# What the rows of a tensor stand for: every token, the tokens whose output is read, or whole sequences. A number is
# a level of a decoder's replay: the tokens from that many positions before `Span.needed` on.
Rows = Literal["tokens", "read", "sequences"] | int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def in_encoder(owner: str) -> bool:
    """Whether a cache is written from the encoder's states, and so for every token that is run."""
    return owner.startswith(("encoder.", "memories."))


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
    windows: Sequence[int] = ()  # as `pages`, for the window caches. Entries that no window reaches mean nothing
    before: Sequence[int] = ()  # the ids just before `start`, as many as `ModelSpec.lookback` asks for and exist

    # Replay. With these defaults, every layer runs on every token.
    kept: int = 0  # `pages` already hold the positions before this, which are not written again
    needed: int = 0  # the first position, in this step or a later one, whose output is wanted
    floors: tuple[int, int] = (0, 0)  # the first position that the encoder's windows hold, and the decoder's

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def positions(self, rows: Rows) -> range:
        """Those that a tensor has a row for."""
        if isinstance(rows, int):
            return range(min(self.stop, max(self.start, self.floors[1], self.needed - rows)), self.stop)
        if rows == "read":
            return range(self.start + self.read.start, self.start + self.read.stop)
        return range(self.start, self.stop if rows == "tokens" else self.start + 1)

    def floor(self, owner: str) -> int:
        """The first position that a window cache holds."""
        return self.floors[not in_encoder(owner)]


class Batch:
    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans

    @cached_property
    def tokens(self) -> list[int]:
        return [token for span in self.spans for token in span.tokens]

    @cached_property
    def positions(self) -> list[int]:
        return self.positions_of("tokens")

    def positions_of(self, rows: Rows) -> list[int]:
        return [position for span in self.spans for position in span.positions(rows)]

    @cached_property
    def segments(self) -> list[int]:
        return [segment for span in self.spans for segment in span.segments or [0] * len(span.tokens)]

    @cached_property
    def read(self) -> list[int]:
        """The rows of the tokens that are read."""
        return self.places("read", "tokens")

    def places(self, rows: Rows, among: Rows) -> list[int]:
        """Where each of some rows lies in a tensor that has more."""
        firsts = accumulate(self.lengths(among), initial=0)
        shifts = (first - start for first, start in zip(firsts, self.starts(among), strict=False))
        return [at + shift for span, shift in zip(self.spans, shifts, strict=True) for at in span.positions(rows)]

    def lengths(self, rows: Rows) -> list[int]:
        """How many of a tensor's rows belong to each span."""
        return [len(span.positions(rows)) for span in self.spans]

    def starts(self, rows: Rows) -> list[int]:
        """The position of each span's first row."""
        return [span.positions(rows).start for span in self.spans]
