"""The work that the scheduler is given."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fourfold.engine.pages import Ints
from fourfold.engine.replay import Replay
from fourfold.engine.windows import Window
from fourfold.families import Adapter

if TYPE_CHECKING:
    from fourfold.engine.cache import Cache

_NO_REPLAY = Replay()


@dataclass(slots=True)
class History:
    """One sequence's tokens, of which the first `cached` have their keys and values in `pages`."""

    tokens: Ints
    pages: Ints
    cached: int = 0
    window: Window = field(default_factory=Window)
    replay: Replay = _NO_REPLAY
    names: list[bytes] = field(default_factory=list)  # in the prefix cache, of each number of its pages. Empty: unused
    marks: tuple[int, ...] = ()  # the numbers of pages after which its windows are saved there


class Request:
    """Sequences of one length that advance together after a common source: one, or a prompt's samples or beams."""

    job: Job
    read: range | None = None  # the positions still to be read. None: each sequence's last, again and again
    segments: Ints | None = None
    width = 1  # the most sequences that it ever holds
    paged = True  # whether keys and values outlive a step
    whole = False  # whether all its tokens must be in one step
    pooled = False  # whether the rows that it reads become one
    decoding = False  # whether each sequence lacks only its last token
    done = False
    salt: str | None = None  # it shares prefixes only with requests that have the same
    cached_tokens: int | None = None  # found in the prefix cache, once it has started
    approximation: Replay | None = None  # with window replay, its first plan, which a preemption must repeat
    speculative = False  # whether `advance` can take rows for guesses
    guess: Sequence[int] = ()  # the tokens that follow its last in this step

    def __init__(self, history: History, source: Ints | None = None) -> None:
        self.histories: Sequence[History] = [history]
        self.source = source
        self.prompt_length = self.max_length = len(history.tokens)
        self.source_pages = array("i")

    @property
    def first_read(self) -> int:
        """The first position whose output is still wanted."""
        return self.read.start if self.read else len(self.histories[0].tokens) - 1

    def advance(self, rows: Any, cache: Cache) -> None:
        """Take a step's output for this request, which is only lent. Set `done` when no more is needed."""
        raise NotImplementedError

    def repair(self) -> None:
        """Get back to a state that leads to the same answer: `advance` may have been interrupted anywhere."""
        raise NotImplementedError


class Job:
    """One call's requests. They fail or are cancelled together, and take turns with other jobs' to start."""

    error: Exception | None = None
    cancelled = False
    alone = False  # whether it gets steps to itself, after one that it shared went wrong

    def __init__(self, program: str, adapter: Adapter | None, requests: list[Request]) -> None:
        self.program, self.adapter, self.requests = program, adapter, requests
        self.waiting = deque(requests)
        self.unfinished = len(requests)

    def ended(self) -> bool:
        return not self.unfinished or self.error is not None
