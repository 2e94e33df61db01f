"""Describes a batch to the kernels. Python writes one record for each span; the first steps make tables of them.

That split keeps Python's share small, which matters because each step leaves its code out of the processor's cache.
"""

from array import array
from collections.abc import Iterator
from enum import IntEnum

from fourfold.backends.cpu.kernels.pages import Group
from fourfold.backends.cpu.kernels.step import Table, Thread, kernel
from fourfold.backends.cpu.language.control import cases, loop, when, while_
from fourfold.backends.cpu.language.values import Value, Variable, ceil_div, maximum, minimum, select, value
from fourfold.batch import PAGE_TOKENS, Batch, Rows

_HEADER = 15
_TOKENS, _READ = -2, -1


def rows_code(rows: Rows) -> int:
    """A kind of rows as a kernel's argument."""
    return rows if isinstance(rows, int) else {"tokens": _TOKENS, "read": _READ}[rows]


def records(batch: Batch) -> "tuple[array[int], int, int]":
    """The records, the number of tokens, and the number that are read."""
    words, tokens, read, source = array("i", (len(batch.spans),)), 0, 0, None
    for span in batch.spans:
        count, wanted, segments = len(span.tokens), span.read, span.segments or ()
        same_source, source = span.source_pages is source, span.source_pages
        words.extend((len(span.before), count, len(segments), len(span.pages), len(span.windows), len(source)))
        words.extend((span.start, wanted.start, len(wanted), span.source_length, same_source))
        words.extend((span.kept, span.needed, *span.floors))
        for items in (span.before, span.tokens, segments, span.pages, span.windows, source):
            if items:
                words.extend(items)
        tokens += count
        read += len(wanted)
    return words, tokens, read


class Record:
    """A span. Its lists are given as where they start among the records. `before` ends where `tokens` starts."""

    def __init__(self, thread: Thread, at: Value) -> None:
        words = [thread.records[at + n] for n in range(_HEADER)]
        self.at = at
        self.before_count, self.count, self.segment_count, page_count, window_count, source_page_count = words[:6]
        self.start, self.read_start, self.read_count, self.source_length, self.same_source = words[6:11]
        self.kept, self.needed, *self.floors = words[11:]
        self.tokens = at + _HEADER + self.before_count
        self.segments = self.tokens + self.count
        self.pages = self.segments + self.segment_count
        self.windows = self.pages + page_count
        self.source_pages = self.windows + window_count
        self.end = self.source_pages + source_page_count

    def positions(self, rows: Value) -> tuple[Value, Value]:
        """The start and stop of `Span.positions`, for a `rows_code`."""
        stop, read = self.start + self.count, self.start + self.read_start
        level = minimum(stop, maximum(maximum(self.start, self.floors[1]), self.needed - rows))
        first = select(rows.equals(_TOKENS), self.start, select(rows.equals(_READ), read, level))
        return first, select(rows.equals(_READ), read + self.read_count, stop)


def _spans(thread: Thread) -> Iterator[Record]:
    at = Variable(1)
    for _ in loop(thread.records[0]):
        yield (record := Record(thread, at.get()))
        at.set(record.end)


class Field(IntEnum):
    """What a table holds: an item for each row of some kind, but for the last two."""

    TOKENS = 0
    POSITIONS = 1
    SEGMENTS = 2
    PLACES = 3  # where it lies among the rows of another kind
    RECORDS = 4  # where its span's record starts
    SEQUENCES = 5  # the row after each sequence's last
    PASSING_PAGES = 6  # simply numbered


class Role(IntEnum):
    """Whose pages hold a cache: the span's, its source's, nobody's (no later step reads the keys), or its windows'."""

    OWN = 0
    SOURCE = 1
    PASSING = 2
    ENCODER_WINDOW = 3
    DECODER_WINDOW = 4


@kernel
def field(thread: Thread, name: Value, rows: Value, among: Value, out: Table) -> None:
    for _ in thread.share(value(1)):
        for chosen in cases(name, Field):
            count, row, rows_so_far = Variable(0), Variable(0), Variable(0)
            for span in _spans(thread):
                (first, stop), (wider_first, wider_stop) = span.positions(rows), span.positions(among)
                rows_so_far += stop - first
                lengths = {Field.SEQUENCES: value(1), Field.PASSING_PAGES: ceil_div(span.count, PAGE_TOKENS)}
                for index in loop(lengths.get(Field(chosen), stop - first)):
                    token = minimum(first + index - span.start, span.count - 1)
                    segment = thread.records[select(span.segment_count > 0, span.segments + token, 0)]
                    out.items[count] = {
                        Field.TOKENS: thread.records[span.tokens + token],
                        Field.POSITIONS: first + index,
                        Field.SEGMENTS: select(span.segment_count > 0, segment, 0),
                        Field.PLACES: row + first + index - wider_first,
                        Field.RECORDS: span.at,
                        Field.SEQUENCES: rows_so_far,
                        Field.PASSING_PAGES: count,
                    }[Field(chosen)]
                    count += 1
                row += wider_stop - wider_first
            out.items[-1] = count


@kernel
def groups(
    thread: Thread, role: Value, rows: Value, size: Value, pooled: Value, writing: Value, out: Table, most: Table
) -> None:
    """The rows in `Group`s of at most `size`, divided at its multiples. In `writing`, less those that pages hold.

    If `pooled`, position plays no part, so neighbours with one source, such as beams, may share a group. A span that
    fits one group is divided only in `writing`. `most` gets the most keys, and the most rows, that a group has.
    """
    for _ in thread.share(value(1)):
        words, row, passing_pages, most_keys, most_rows, open_source = (Variable(0) for _ in range(6))
        for span in _spans(thread):
            first, stop = span.positions(rows)
            position = Variable(minimum(stop, maximum(first, select(role.equals(Role.OWN), writing * span.kept, 0))))
            row += position - first
            keys = select(role.equals(Role.SOURCE), span.source_length, span.start + span.count)
            pages = select(role.equals(Role.OWN), span.pages, span.windows)
            pages = select(role.equals(Role.SOURCE), span.source_pages, pages)
            pages = select(role.equals(Role.PASSING), passing_pages, pages)
            floor = select(role.equals(Role.ENCODER_WINDOW), span.floors[0], 0)
            floor = select(role.equals(Role.DECODER_WINDOW), span.floors[1], floor)
            open_source.set(open_source & span.same_source & pooled)  # whether the last group has this span's source
            with when(open_source > 0):
                joined = out[words - Group.WORDS + 1] + stop - position
                with when(joined <= size):
                    out.items[words - Group.WORDS + 1] = joined
                    most_rows.set(maximum(most_rows, joined))
                    row += stop - position
                    position.set(stop)
            for _ in while_(lambda: position < stop):  # noqa: B023
                whole = writing.equals(0) & (stop - first <= size)
                count = minimum(stop - position, select(whole, size, size - position % size))
                for word, number in enumerate((row, count, position, floor, keys, pages)):
                    out.items[words + word] = number
                for variable, new in ((words, words + Group.WORDS), (row, row + count), (position, position + count)):
                    variable.set(new)
                most_rows.set(maximum(most_rows, count))
                open_source.set(1)
            most_keys.set(maximum(most_keys, keys))
            passing_pages += ceil_div(span.count, PAGE_TOKENS)
        most.items[0], most.items[1], out.items[-1] = most_keys, most_rows, words
