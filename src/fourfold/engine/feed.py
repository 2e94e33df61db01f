"""What several searches have written, taken between steps for a reader on another thread."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from fourfold.engine.results import FinishReason
from fourfold.engine.sampling import Sampling
from fourfold.engine.search import Search

Odds = tuple[int, float, list[tuple[float, int]]]  # a token, its log-probability, and the likeliest tokens with theirs


@dataclass(slots=True)
class Written:
    """One output's tokens since it was last taken. No later step changes any of this."""

    output: int  # counted through all the searches
    tokens: list[int]
    finish: FinishReason | None
    logprobs: Any  # the draft's linked list, which ends with these tokens

    def odds(self) -> list[Odds]:
        found: list[Odds] = []
        link = self.logprobs
        while link and len(found) < len(self.tokens):
            entry, link = link
            found.append(entry)
        return found[::-1]


def output_count(search: Search) -> int:
    return search.width if isinstance(search, Sampling) else search.options.n


class Feed:
    def __init__(self, searches: Sequence[Search]) -> None:
        self._open: dict[Search, tuple[int, list[int]]] = {}  # its first output's number, and where each has got to
        first = 0
        for search in searches:
            self._open[search] = first, [search.prompt_length] * output_count(search)
            first += output_count(search)

    def take(self) -> Iterator[Written]:
        """The best beams are not known until the end, so they come whole."""
        # Searches start in order, so a long queue need not be looked through at every step.
        started = takewhile(lambda search: search.cached_tokens is not None, self._open)
        for search in list(started):
            first, positions = self._open[search]
            if search.done:
                del self._open[search]
            elif not isinstance(search, Sampling):
                continue
            for index, draft in enumerate(search.outputs):
                if len(draft.tokens) > positions[index]:
                    yield Written(
                        first + index, draft.tokens[positions[index] :].tolist(), draft.finish, draft.logprobs
                    )
                    positions[index] = len(draft.tokens)
