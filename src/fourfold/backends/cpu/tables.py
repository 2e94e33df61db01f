"""Describes a batch to the kernels, as lists of int32 in one array. A plan asks only for the lists that it reads."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Literal

from fourfold.backends.cpu.kernels.attention import KEY_BLOCK
from fourfold.backends.cpu.kernels.pages import Group
from fourfold.batch import Batch, Rows, pages_for

SPLIT_ROWS = 8  # the most rows that a group may have for its keys to be shared out among threads
_SPLIT_GROUPS = 4  # the most groups, for each thread: more keep all the threads busy as they are

# A span's own pages, its source's, or pages for keys that no later step reads.
PageRole = Literal["own", "source", "passing"]
Maker = Callable[[Batch, list[Sequence[int]]], Sequence[int]]  # also given the lists made before it


class Tables:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._numbers: dict[Hashable, int] = {}
        self._makers: list[Maker] = []

    def fill(self, batch: Batch) -> "array[int]":
        """Each list's offset and length, then the lists."""
        lists: list[Sequence[int]] = []
        words, offset = array("i"), 2 * len(self._makers)
        for make in self._makers:
            lists.append(items := make(batch, lists))
            words.append(offset)
            words.append(len(items))
            offset += len(items)
        for items in lists:
            words.extend(items)
        return words

    def _number(self, key: Hashable, make: Maker) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._makers)
            self._makers.append(make)
        return self._numbers[key]

    def field(self, name: str) -> int:
        return self._number(name, lambda batch, _: getattr(batch, name))

    def rows(self, rows: Rows) -> int:
        """A list with an item for each row."""
        return self.ends() if rows == "sequences" else self.field(rows)

    def ends(self) -> int:
        return self._number("ends", lambda batch, _: list(accumulate(batch.lengths("read"))))

    def pages(self, role: PageRole) -> int:
        """Each span's pages, end to end."""

        def make(batch: Batch, _: object) -> Sequence[int]:
            if role == "passing":
                return range(sum(pages_for(len(span.tokens)) for span in batch.spans))
            pages = array("i")
            for span in batch.spans:
                own = role == "own"
                pages.extend(
                    span.pages[: pages_for(span.stop)] if own else span.source_pages[: pages_for(span.source_length)]
                )
            return pages

        return self._number(("pages", role), make)

    def groups(self, role: PageRole, rows: Rows, size: int, pooled: bool = False) -> int:
        """The rows in `Group`s of at most `size`, split at its multiples.

        With `pooled`, position plays no part, so neighbours with one source, such as beams, may share a group.
        """

        def make(batch: Batch, _: object) -> Sequence[int]:
            words: list[int] = []
            row = first_page = 0
            source = None
            for span in batch.spans:
                position, stop = span.start, span.stop
                keys = span.source_length if role == "source" else stop
                if rows == "read":
                    position, stop = position + span.read.start, position + span.read.stop
                if pooled and span.source_pages is source and words[-4] + stop - position <= size:
                    words[-4] += stop - position
                    row += stop - position
                    position = stop
                while position < stop:
                    count = min(stop - position, size - position % size)
                    words += row, count, position, keys, first_page
                    row, position, source = row + count, position + count, span.source_pages
                first_page += pages_for(keys)
            return words

        return self._number(("groups", role, rows, size, pooled), make)

    def split(self, groups: int, capacity: int) -> int:
        """[pieces, rows]: how attention shares out long keys when there are few queries, within `capacity` rows."""

        def make(_: Batch, lists: list[Sequence[int]]) -> Sequence[int]:
            words = lists[groups]
            count = len(words) // Group.WORDS
            if self.threads > 1 and 0 < count <= _SPLIT_GROUPS * self.threads:
                pieces, rows = -(-max(words[3 :: Group.WORDS]) // KEY_BLOCK), max(words[1 :: Group.WORDS])
                if rows <= SPLIT_ROWS and count * pieces * rows <= capacity:
                    return pieces, rows
            return 1, 0

        return self._number(("split", groups, capacity), make)
