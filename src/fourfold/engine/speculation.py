"""Guessing a sequence's next tokens, so that one step can verify several.

A step reads the model's logits after each guess, and every token is then chosen just as it would have been alone, with
the same random numbers. A guess only decides whether the next row is of any use. So output never changes, greedy or
sampled.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fourfold.backends import Backend
from fourfold.batch import Batch, Span
from fourfold.engine.pages import Ints
from fourfold.engine.requests import Request
from fourfold.spec import Drafter

MOST_GUESSES = 11  # with the token before them, two tiles of a matrix product. Windows can take back a page at most
_LONGEST_PAUSE = 32


@dataclass(slots=True)
class Luck:
    """How one request's guesses have fared."""

    length: int = 3  # how many are worth making
    misses: int = 0  # in a row, with not even the first right
    pause: int = 0  # steps to sit out

    def note(self, guessed: int, right: int) -> None:
        self.length = min(MOST_GUESSES, max(self.length, guessed + 2)) if right == guessed else max(2, right + 1)
        self.misses = 0 if right else self.misses + 1
        self.pause = min(_LONGEST_PAUSE, 2 ** min(self.misses, 16) // 2 - 1) if self.misses else 0


class Guesser:
    program = "tokens"  # the one that generation runs

    def __init__(self) -> None:
        self._luck: dict[Request, Luck] = {}
        self.drafted = self.accepted = 0

    def guess(self, requests: Sequence[Request], room: int) -> dict[Request, Ints]:
        """For decoding requests of one sequence each, with one adapter. All the guesses together fit `room`."""
        wanted = {}
        for request in requests:
            luck = self._luck.setdefault(request, Luck())
            left = request.max_length - len(request.histories[0].tokens) - 1
            if luck.pause:
                luck.pause -= 1
            elif (most := min(left, room // len(requests), MOST_GUESSES)) > 0:
                wanted[request] = most
        return self._propose(wanted) if wanted else {}

    def note(self, request: Request, guessed: int, right: int) -> None:
        self.drafted += guessed
        self.accepted += right
        self._luck[request].note(guessed, right)

    def dismiss(self, request: Request) -> None:
        self._luck.pop(request, None)

    def recover(self) -> None:
        self._luck = {}

    def _propose(self, most: Mapping[Request, int]) -> dict[Request, Ints]:
        raise NotImplementedError


class Lookup(Guesser):
    """Text that has begun to repeat the prompt, the source or itself will go on, and the likelier the longer it has."""

    _MATCHES = ((3, 2), (5, 5), (10, MOST_GUESSES))  # tokens that match, and guesses that this is worth

    def _propose(self, most: Mapping[Request, int]) -> dict[Request, Ints]:
        guesses = {}
        for request, limit in most.items():
            tokens = request.histories[0].tokens
            earlier = request.source + tokens if request.source else tokens
            text = earlier[:-1].tobytes()
            for size, worth in self._MATCHES:
                if len(tokens) < size or (after := _after_last(text, tokens[-size:])) is None:
                    break
                count, rest = min(worth, limit), earlier[after : after + MOST_GUESSES]
                guesses[request] = (rest * count)[:count]  # a match that runs up to the end is a loop
        return guesses


def _after_last(text: bytes, ending: Ints) -> int | None:
    """The index of the token that follows the last place where `ending` occurs."""
    wanted, stop = ending.tobytes(), len(text)
    while (place := text.rfind(wanted, 0, stop)) >= 0:
        if not place % ending.itemsize:
            return place // ending.itemsize + len(ending)
        stop = place + len(wanted) - 1
    return None


class OwnDrafter(Guesser):
    """The model's own draft layers propose a block, of which the part that they are confident of is verified."""

    program = "verify"
    _WORTHWHILE = 0.2  # the least chance of being reached and right

    def __init__(self, backend: Backend, drafter: Drafter) -> None:
        super().__init__()
        self._backend, self._block = backend, drafter.block
        self._fillers = array("i", [drafter.filler]) * (drafter.block - 1)

    def _propose(self, most: Mapping[Request, int]) -> dict[Request, Ints]:
        requests = [request for request in most if request.histories[0].cached]
        if not requests:
            return {}
        spans = [
            Span(
                history.tokens[-1:] + self._fillers,
                range(self._block),
                history.cached,
                history.pages,
                windows=history.window.table,
                floors=history.replay.floors,
            )
            for history in (request.histories[0] for request in requests)
        ]
        blocks = self._backend.run("draft", Batch(spans), requests[0].job.adapter).reshape(len(spans), self._block, 2)
        chances = np.exp(-np.logaddexp(0, -blocks[:, :, 1]).cumsum(1))
        counts = np.maximum(1, (chances >= self._WORTHWHILE).sum(1))
        return {
            request: array("i", block[: min(count, most[request]), 0].astype(np.int32).tolist())
            for request, block, count in zip(requests, blocks, counts, strict=True)
        }
