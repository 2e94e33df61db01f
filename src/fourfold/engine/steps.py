"""One step as it is filled: which of each request's tokens go in, and which rows come back to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fourfold.batch import Span
from fourfold.engine.cache import Cache
from fourfold.engine.pages import Ints
from fourfold.engine.requests import History, Request
from fourfold.families import Adapter

_NONE, _ONE = range(0), range(1)


@dataclass(slots=True)
class Step:
    program: str
    adapter: Adapter | None
    cache: Cache
    tokens_left: int
    rows_left: int
    spans: list[Span] = field(default_factory=list)
    readers: list[tuple[Request, int]] = field(default_factory=list)  # each request, with its number of output rows
    pieces: list[tuple[Request, History]] = field(default_factory=list)  # of prompts

    def can_take(self, request: Request) -> bool:
        """One that cannot be split has to fit, or to be the first."""
        if not (request.whole and self.spans):
            return True
        assert request.read is not None
        return len(request.histories[0].tokens) <= self.tokens_left and len(request.read) <= self.rows_left

    def add_source(self, request: Request, source: Sequence[int]) -> None:
        self.spans.append(Span(source, _NONE, 0, request.source_pages))
        self.readers.append((request, 0))
        self.tokens_left -= len(source)

    def add_last_tokens(self, request: Request, guess: Ints | None) -> None:
        """Of a decoding request, whose next positions are open. The guess goes in too if there is a page for it."""
        histories, cache = request.histories, self.cache
        count, first = len(histories), histories[0]
        if guess and cache.open(first, first.cached + 1 + len(guess)):
            request.guess, count = guess, 1 + len(guess)
            self.spans.append(cache.span(request, first, first.tokens[-1:] + guess, range(count)))
        else:
            self.spans += [cache.span(request, history, history.tokens[-1:], _ONE) for history in histories]
        self.readers.append((request, count))
        self.tokens_left -= count
        self.rows_left -= count

    def add_chunk(self, request: Request) -> None:
        """As much of a prompt as fits."""
        history = request.histories[0]
        end, wanted = len(history.tokens), request.read
        if len(request.histories) > 1:
            # Beams or samples that were preempted catch up one by one, then take their last tokens together.
            end, wanted = end - 1, _NONE
            history = next(each for each in request.histories if each.cached < end)
        elif wanted is None:
            wanted = range(end - 1, end)
        start = history.cached
        first = max(start, wanted.start)
        if not request.whole:
            end = min(end, start + self.tokens_left, first + self.rows_left if wanted else end)
        if end <= start or not self.can_take(request):
            return
        last = min(end, wanted.stop)
        read = range(first - start, last - start) if first < last else _NONE
        self.spans.append(self.cache.span(request, history, history.tokens[start:end], read))
        if request.paged:
            self.pieces.append((request, history))
        self.readers.append((request, 1 if request.pooled else len(read)))
        self.tokens_left -= end - start
        self.rows_left -= len(read)
        request.decoding = lacks_only_last(request)


def lacks_only_last(request: Request) -> bool:
    return request.read is None and all(each.cached >= len(each.tokens) - 1 for each in request.histories)
