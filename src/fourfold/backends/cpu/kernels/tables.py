"""Describes a batch to the kernels. Python writes one record for each span; the first steps make tables of them.

That split keeps Python's share small, which matters because each step leaves its code out of the processor's cache.
"""

from array import array
from collections.abc import Iterator
from enum import IntEnum

from fourfold.backends.cpu.kernels.pages import Group
from fourfold.backends.cpu.kernels.softmax import KEY_BLOCK
from fourfold.backends.cpu.kernels.step import Table, Thread, kernel
from fourfold.backends.cpu.language import (
    Value,
    Variable,
    cases,
    ceil_div,
    loop,
    maximum,
    minimum,
    select,
    value,
    when,
    while_,
)
from fourfold.batch import PAGE_TOKENS, Batch

SPLIT_CAPACITY = 1024  # blocks of keys, times their queries, that attention may share out at once
_SPLIT_ROWS = 8  # the most rows that a group may have for its keys to be shared out among threads
_SPLIT_GROUPS = 4  # the most groups, for each thread: more keep all the threads busy as they are
_HEADER = 9


def records(batch: Batch) -> "tuple[array[int], int, int]":
    """The records, the number of tokens, and the number that are read."""
    words, tokens, read, source = array("i", (len(batch.spans),)), 0, 0, None
    for span in batch.spans:
        count, wanted, segments = len(span.tokens), span.read, span.segments or ()
        same_source, source = span.source_pages is source, span.source_pages
        words.extend((count, len(segments), len(span.pages), len(source)))
        words.extend((span.start, wanted.start, len(wanted), span.source_length, same_source))
        words.extend(span.tokens)
        words.extend(segments)
        words.extend(span.pages)
        words.extend(source)
        tokens += count
        read += len(wanted)
    return words, tokens, read


class _Record:
    """A span. Its four lists are given as where they start among the records."""

    def __init__(self, thread: Thread, at: Value) -> None:
        self.count, self.segment_count, page_count, source_page_count, *rest = (
            thread.records[at + n] for n in range(_HEADER)
        )
        self.start, self.read_start, self.read_count, self.source_length, self.same_source = rest
        self.tokens = at + _HEADER
        self.segments = self.tokens + self.count
        self.pages = self.segments + self.segment_count
        self.source_pages = self.pages + page_count
        self.end = self.source_pages + source_page_count


def _spans(thread: Thread) -> Iterator[_Record]:
    at = Variable(1)
    for _ in loop(thread.records[0]):
        yield (record := _Record(thread, at.get()))
        at.set(record.end)


class Field(IntEnum):
    TOKENS = 0
    POSITIONS = 1
    SEGMENTS = 2
    READ = 3  # the row of each token that is read
    SEQUENCES = 4  # the row after each sequence's last that is read
    PASSING_PAGES = 5  # simply numbered


class Role(IntEnum):
    """Whose pages hold a cache: the span's, its source's, or nobody's, for keys that no later step reads."""

    OWN = 0
    SOURCE = 1
    PASSING = 2


@kernel
def field(thread: Thread, name: Value, out: Table) -> None:
    for _ in thread.share(value(1)):
        for chosen in cases(name, Field):
            count, row, read = Variable(0), Variable(0), Variable(0)
            for span in _spans(thread):
                read += span.read_count
                lengths = {Field.READ: span.read_count, Field.SEQUENCES: value(1)}
                lengths[Field.PASSING_PAGES] = ceil_div(span.count, PAGE_TOKENS)
                for index in loop(lengths.get(Field(chosen), span.count)):
                    segment = thread.records[select(span.segment_count > 0, span.segments + index, 0)]
                    out.items[count] = {
                        Field.TOKENS: thread.records[span.tokens + minimum(index, span.count - 1)],
                        Field.POSITIONS: span.start + index,
                        Field.SEGMENTS: select(span.segment_count > 0, segment, 0),
                        Field.READ: row + span.read_start + index,
                        Field.SEQUENCES: read,
                        Field.PASSING_PAGES: count,
                    }[Field(chosen)]
                    count += 1
                row += span.count
            out.items[-1] = count


@kernel
def groups(thread: Thread, role: Value, only_read: Value, size: Value, pooled: Value, out: Table, split: Table) -> None:
    """The rows in `Group`s of at most `size`, divided at its multiples.

    If `pooled`, position plays no part, so neighbours with one source, such as beams, may share a group. `split` gets
    [pieces, rows]: with few queries and many keys, attention shares out each group's blocks of keys.
    """
    for _ in thread.share(value(1)):
        words, row, passing_pages, most_keys, most_rows, open_source = (Variable(0) for _ in range(6))
        for span in _spans(thread):
            position = Variable(span.start + select(only_read > 0, span.read_start, 0))
            stop = position + select(only_read > 0, span.read_count, span.count)
            keys = select(role.equals(Role.SOURCE), span.source_length, span.start + span.count)
            pages = select(role.equals(Role.OWN), span.pages, span.source_pages)
            pages = select(role.equals(Role.PASSING), passing_pages, pages)
            open_source.set(open_source & span.same_source & pooled)  # whether the last group has this span's source
            with when(open_source > 0):
                joined = out[words - Group.WORDS + 1] + stop - position
                with when(joined <= size):
                    out.items[words - Group.WORDS + 1] = joined
                    most_rows.set(maximum(most_rows, joined))
                    row += stop - position
                    position.set(stop)
            for _ in while_(lambda: position < stop):  # noqa: B023
                count = minimum(stop - position, size - position % size)
                for word, number in enumerate((row, count, position, keys, pages)):
                    out.items[words + word] = number
                for variable, new in ((words, words + Group.WORDS), (row, row + count), (position, position + count)):
                    variable.set(new)
                most_rows.set(maximum(most_rows, count))
                open_source.set(1)
            most_keys.set(maximum(most_keys, keys))
            passing_pages += ceil_div(span.count, PAGE_TOKENS)
        count, pieces = words // Group.WORDS, ceil_div(most_keys, KEY_BLOCK)
        few = (thread.threads > 1) & (count <= _SPLIT_GROUPS * thread.threads) & (most_rows <= _SPLIT_ROWS)
        split.items[0] = select(few & (count * pieces * most_rows <= SPLIT_CAPACITY), pieces, 1)
        split.items[1], out.items[-1] = most_rows, words
