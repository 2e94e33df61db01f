"""Tokenized examples, and the order in which a run meets them.

Every random choice follows from the seed and the step alone, so a run needs to remember neither to resume.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.int32]

HELD_OUT_SHARE = 20  # one example in this many
MOST_HELD_OUT = 1000
_ORDER, _NOISE, _SPLIT = range(3)  # the streams of random numbers


def ids(values: Sequence[int] | NDArray[np.integer]) -> Ids:
    return np.asarray(values, np.int32)


@dataclass(frozen=True, slots=True)
class Example:
    tokens: Ids
    targets: NDArray[np.int32 | np.float32]  # one for each scored position, or one for a pooled sequence
    scored: Ids | range | None = None  # the positions that have a target, in order. None: the sequence is pooled
    source: Ids | None = None  # what an encoder-decoder's encoder reads
    segments: Sequence[int] | None = None

    def __len__(self) -> int:
        """The tokens that the model reads."""
        return len(self.tokens) + (0 if self.source is None else len(self.source))


# Makes an example anew each time that it is met, by masking part of it.
Noise = Callable[[Example, np.random.Generator], Example]


@dataclass(frozen=True)
class Dataset:
    examples: list[Example] = field(default_factory=list)
    noise: Noise | None = None

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))

    def digest(self) -> str:
        running = xxhash.xxh3_128()
        for example in self.examples:
            for part in (example.tokens, example.targets, example.scored, example.source, example.segments):
                running.update(part.tobytes() + b"|" if isinstance(part, np.ndarray) else repr(part).encode())
        return running.hexdigest()

    def split(self) -> tuple[Dataset, Dataset]:
        """The examples to train on, and those held out. The seed plays no part, so that runs can be compared."""
        count = min(len(self) // HELD_OUT_SHARE, MOST_HELD_OUT)
        order = np.random.default_rng(_SPLIT).permutation(len(self))
        kept, held = ([self.examples[index] for index in np.sort(part)] for part in (order[count:], order[:count]))
        return replace(self, examples=kept), replace(self, examples=held)

    def batch(self, step: int, size: int, seed: int) -> list[Example]:
        """The examples of a step, counted from 0. Each epoch has its own order, and a batch may span two."""
        places = (divmod(place, len(self)) for place in range(step * size, (step + 1) * size))
        return [self._met(int(_order(len(self), seed, epoch)[place]), seed, epoch) for epoch, place in places]

    def fixed(self) -> list[Example]:
        """Every example, with the same noise in every run."""
        return [self._met(index, 0, 0) for index in range(len(self))]

    def _met(self, index: int, seed: int, epoch: int) -> Example:
        example = self.examples[index]
        return self.noise(example, np.random.default_rng([_NOISE, seed, epoch, index])) if self.noise else example


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([_ORDER, seed, epoch]).permutation(count)


def passes(examples: list[Example], most_tokens: int, processes: int = 1) -> Iterator[list[list[Example]]]:
    """A step as rounds of one pass for each process, of even sizes, with like lengths together.

    A pass is empty if there are too few examples, and holds more than `most_tokens` only if one example does.
    """
    ordered = sorted(examples, key=len, reverse=True)
    left = sum(map(len, ordered))
    start = 0
    while start < len(ordered):
        groups = []
        to_fill = -(-left // (most_tokens * processes)) * processes
        for done in range(processes):
            stop, size, share = start, 0, left / (to_fill - done)
            while stop < len(ordered) and size < share and (not size or size + len(ordered[stop]) <= most_tokens):
                stop, size = stop + 1, size + len(ordered[stop])
            groups.append(ordered[start:stop])
            start, left = stop, left - size
        yield groups
