"""Records the documents that a conversion learns from, as time and memory allow, and holds them."""

from __future__ import annotations

from itertools import cycle
from random import Random

from fourfold.backends.machine import memory
from fourfold.conversion.budget import Deadline, Pace
from fourfold.conversion.corpus import Corpus
from fourfold.conversion.documents import document
from fourfold.conversion.teacher import Recording, Teacher

# Short documents are cheaper by the token, but retrieval weakens beyond the longest that were fitted.
LENGTHS = (2048, 1024, 4096, 1536, 2048, 3072, 1024, 8192, 2048, 1536)

_DRILL = 1024
_EPOCHS = 3
_MOST_TOKENS = 250_000  # held at once


class Recorder:
    def __init__(self, teacher: Teacher, corpus: Corpus, seconds: float, random: Random) -> None:
        """`seconds` is the time of the whole conversion, of which no one document may take much."""
        self.teacher, self.corpus, self.random, self.pace = teacher, corpus, random, Pace(teacher.spec)
        self.recordings: list[Recording] = []
        self.tokens = 0  # that were ever recorded
        self.shortest, self._lengths = min(teacher.longest, max(64, 3 * teacher.window)), cycle(LENGTHS)
        self._record(min(self.shortest, 96), range(len(teacher.layers), len(teacher.layers)), study=False)
        self._seconds = seconds

    def drill(self, boundaries: range) -> Recording:
        """A document full of repeats, whose habits stand alone and are never fitted."""
        length = self.pace.tokens(
            self._seconds / 40, self.shortest, max(self.shortest, min(self.teacher.longest, _DRILL))
        )
        return self._record(length, boundaries, study=True, drill=True)

    def add(self, boundaries: range, deadline: Deadline, tokens: int = _MOST_TOKENS, *, study: bool) -> None:
        """Record until there are that many tokens, or time or memory is used up. There is always one document."""
        while not self.recordings or (
            sum(map(len, self.recordings)) < min(tokens, _MOST_TOKENS) and self._has_room(deadline)
        ):
            most = min(self.teacher.longest, max(next(self._lengths), self.shortest))
            length = self.pace.tokens(min(self._seconds / 30, deadline.left), self.shortest, most)
            self.recordings.append(self._record(length, boundaries, study))
            self.tokens += length

    def keep(self, boundary: int) -> None:
        """Forget what only other boundaries need."""
        for recording in self.recordings:
            recording.states = {boundary: recording.states[boundary]}

    def _has_room(self, deadline: Deadline) -> bool:
        fits = sum(recording.bytes for recording in self.recordings) < memory() // 6
        return fits and self.wear(self.tokens) < 1 and deadline.left > self.pace.seconds(self.shortest)

    def wear(self, tokens: float) -> float:
        """From 0 to 1, when the text has been through so often, with new plants, that it teaches no more."""
        return min(1.0, tokens / (_EPOCHS * self.corpus.size)) if self.corpus.size else 0.0

    def _record(self, length: int, boundaries: range, study: bool, drill: bool = False) -> Recording:
        chosen = document(self.corpus, length, self.teacher.window, self.random, drill)
        with self.pace.timing(length):
            return self.teacher.record(chosen, boundaries, study)
