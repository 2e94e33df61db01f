"""How token ids are cut to fit a model's limit, and framed by its special tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from fourfold.errors import InputError
from fourfold.families import Checkpoint
from fourfold.families.tokenizer import Tokenizer
from fourfold.tasks.abilities import tokenizer_of

OVERLAP = 128  # tokens that neighbouring windows share, as when BERT was tuned on long contexts
STRETCH = 2**16  # characters. A tokenizer needs over 100 bytes for each that it works on

_SEAM = re.compile(r"(?<=\S) (?=\w)")  # no token holds both sides of this
_PROBE = "the 1 a ."


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts round one text or a pair, and the segment id of every part."""

    before: list[int]
    between: list[int]
    after: list[int]
    segment_ids: tuple[list[int], int, list[int], int, list[int]] | None = None  # None: all 0

    @cached_property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def wrap(self, first: list[int], second: list[int] | tuple[()] = ()) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def segments(self, first_length: int, second_length: int) -> list[int] | None:
        if self.segment_ids is None:
            return None
        before, first, between, second, after = self.segment_ids
        return before + [first] * first_length + between + [second] * second_length + after


class Frames:
    """A checkpoint's frames, found by watching its tokenizer frame a sample. A query is then tokenized only once."""

    def __init__(self, checkpoint: Checkpoint, lower_case: bool = False) -> None:
        self._checkpoint, self._lower_case = checkpoint, lower_case

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = tokenizer_of(self._checkpoint)
        return tokenizer.lowering() if self._lower_case else tokenizer

    @cached_property
    def single(self) -> Frame:
        return self._watch(None)

    @cached_property
    def pair(self) -> Frame:
        return self._watch(_PROBE)

    def _watch(self, second: str | None) -> Frame:
        length = len(self.tokenizer.backend.encode(_PROBE, add_special_tokens=False))
        framed = self.tokenizer.backend.encode(_PROBE, second)
        ids, types = framed.ids, framed.type_ids
        own = [position for position, special in enumerate(framed.special_tokens_mask) if not special]
        before, after = slice(own[0]), slice(own[-1] + 1, None)
        between = slice(own[length - 1] + 1, own[length]) if second else slice(0)
        segment_ids = types[before], types[own[0]], types[between], types[own[-1]], types[after]
        segmented = self.tokenizer.uses_segments and any(types) and self._has_segments()
        return Frame(ids[before], ids[between], ids[after], segment_ids if segmented else None)

    def _has_segments(self) -> bool:
        return any(stack.embedding and stack.embedding.segments for stack in self._checkpoint.spec.stacks.values())


def stretches(text: str) -> Iterator[tuple[int, str]]:
    """A text in parts that can be tokenized apart, each with its offset."""
    start = 0
    while seam := _SEAM.search(text, start + STRETCH):
        yield start, text[start : seam.start()]
        start = seam.start()
    yield start, text[start:]


def consecutive(length: int, room: int) -> list[range]:
    """Windows that hold each token once. An empty text has one empty window."""
    return [range(start, min(start + room, length)) for start in range(0, length or 1, room)]


def overlapping(length: int, room: int) -> list[range]:
    """Windows such that whatever one of them cuts short lies well inside the next."""
    overlap = min(OVERLAP, room // 3)
    return [range(start, min(start + room, length)) for start in range(0, max(1, length - overlap), room - overlap)]


def centres(windows: list[range]) -> list[range]:
    """For each window, the tokens that lie further from an edge in it than in any other."""
    cuts = [0, *((earlier.stop + later.start) // 2 for earlier, later in pairwise(windows)), windows[-1].stop]
    return [range(start, stop) for start, stop in pairwise(cuts)]


def room_beside(name: str, length: int, other_length: int, room: int) -> int:
    """The room for one text in windows that each repeat another, of `length` tokens, which `name` describes."""
    most = room - max(1, min(other_length, room // 8))  # smaller windows would be many, and say little
    if length > most:
        raise InputError(
            f"{name} has {length} tokens, and this model reads {room} at once, the other text included. "
            f"Shorten it to {most} tokens."
        )
    return room - length


def truncated_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps when the longer is cut first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
