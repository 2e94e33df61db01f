"""The work that the scheduler is given."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fourfold.engine.pages import Ints, PagePool
from fourfold.families import Adapter


@dataclass(slots=True)
class History:
    """One sequence's tokens, of which the first `cached` have their keys and values in `pages`."""

    tokens: Ints
    pages: Ints
    cached: int = 0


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

    def __init__(self, history: History, source: Ints | None = None) -> None:
        self.histories: Sequence[History] = [history]
        self.source = source
        self.source_pages = array("i")

    def advance(self, rows: Any, pool: PagePool) -> None:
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
