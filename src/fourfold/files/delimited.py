"""CSV and TSV as spreadsheets save them. Every cell stays the text that it was."""

from __future__ import annotations

import csv
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from fourfold.errors import InputError
from fourfold.files.readers import LINE_LIMIT, InputFile
from fourfold.files.rows import Row, Wanted, find_column, listed

_HEADER_WITHIN = 50  # lines
_UNIT_SEPARATOR = "\x1f"

log = logging.getLogger("fourfold")


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    delimiter: str
    above: tuple[list[str], ...]  # the records before it

    @property
    def width(self) -> int:
        return _filled(self.cells)

    @property
    def certain(self) -> bool:
        """Whether what lies above is a title, and not a header with some rows, one of which happens to say "text"."""
        if not self.above or not _filled(self.above[-1]):
            return True
        return self.width > 1 and all(_filled(cells) <= 1 for cells in self.above)


def read_delimited(file: InputFile, wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(LINE_LIMIT)
    lines = file.lines()
    top = list(islice(lines, min(max(_HEADER_WITHIN, file.header_line or 0), sys.maxsize)))
    delimiters = file.delimiter or ("\t" if file.kind == "tsv" else ",;\t|")
    if top and (stated := re.fullmatch(r"sep=(.)\s*", top[0])):  # Excel's way to name the delimiter
        delimiters, top[0] = file.delimiter or stated[1], "\n"
    if not any(line.strip() for line in top) and len(top) < _HEADER_WITHIN:
        return
    header = _find_header(file, top, delimiters, wanted)
    if not file.header_line and any(map(_filled, header.above)):
        log.info("%s: the header is on line %d. What is above it is left out.", file.name, header.line)

    # "a, b" is a habit of the whole file. Without it, a space after a delimiter is part of the cell.
    spaced = header.width > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
    # A lone column does not show its delimiter, and programs that use another one leave its commas unquoted.
    delimiter = header.delimiter if len(header.cells) > 1 or file.delimiter else _UNIT_SEPARATOR
    table = chain(top[header.line - 1 :], lines)
    reader = csv.reader(table, **_dialect(file, delimiter), skipinitialspace=spaced, strict=True)
    line = header.line
    try:
        names = _names(next(reader))
        line = header.line + reader.line_num
        for cells in reader:
            if "".join(cells).strip():
                yield _row(file.place(line), names, cells, header.delimiter)
            line = header.line + reader.line_num
    except csv.Error as error:  # where the next row begins is now unknown, so this one cannot be skipped
        raise InputError(
            f"{file.place(line)}: a quoted cell that begins in this row is not closed properly ({error}). Double the "
            "quotes inside it, or pass --no-quotes if quotes are ordinary characters in this file."
        ) from error


def _dialect(file: InputFile, delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE if file.no_quotes else csv.QUOTE_MINIMAL}


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _records(file: InputFile, top: list[str], delimiter: str) -> Iterator[_Header]:
    """Each record near the top, as the header that it might be."""
    line = file.header_line or 1
    start, above = line, list[list[str]]()
    reader = csv.reader(top[start - 1 :], **_dialect(file, delimiter))
    with suppress(csv.Error):
        for cells in islice(reader, 1 if file.header_line else None):
            yield _Header(line, cells, delimiter, tuple(above))
            line = start + reader.line_num
            above.append(cells)


def _find_header(file: InputFile, top: list[str], delimiters: str, wanted: Wanted) -> _Header:
    """The first record that names the wanted columns, under the delimiter that gives it the most."""

    def lacks(record: _Header) -> list[str]:
        cells = [cell.strip(' "') for cell in record.cells]
        return [names[0] for names in wanted if find_column(names, cells) is None]

    tables = [[record for record in _records(file, top, delimiter) if record.width] for delimiter in delimiters]
    matches = [match for table in tables if (match := next((each for each in table if not lacks(each)), None))]
    if matches:
        header = max(matches, key=lambda match: (match.certain, match.width))
        if not header.certain:
            raise InputError(
                f"{file.place(header.line)} could be the header, but the lines above it look like part of the table. "
                f"Pass --header-line {header.line} if it is, or else name the right column with --column."
            )
        return header
    if not any(tables):
        raise InputError(f"{file.place(file.header_line or 1)}: there is no header here. Pass its --header-line.")
    # For the message only: the first of the records that have the commonest width, a title being narrower.
    widths = Counter((record.width, record.delimiter) for table in tables for record in table)
    shape = max(widths, key=lambda shape: (shape[0] > 1 and widths[shape] > 1, widths[shape], shape[0]))
    likely = next(record for table in tables for record in table if (record.width, record.delimiter) == shape)
    raise InputError(
        f"{file.name} has no column called {listed(lacks(likely))}. Line {likely.line} has {listed(likely.cells)}. "
        "Name one with --column, or pass --format text if the file is one text a line with no header."
    )


def _names(cells: list[str]) -> list[str]:
    """Distinct names for the header's cells, without the unnamed ones at its end."""
    while cells and not cells[-1].strip():
        cells.pop()
    taken, names = set(cells), dict[str, None]()
    for position, name in enumerate(cells, 1):
        if name in names:
            while name in taken:
                name = f"{name or 'column'}_{position}"
            taken.add(name)
        names[name] = None
    return list(names)


def _row(place: str, names: list[str], cells: list[str], delimiter: str) -> Row:
    row = Row(place, dict(zip(names, cells, strict=False)))
    if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
        row.problem = (
            f"The header names {len(names)} columns and this row has {len(cells)}. Give each column a name, put quotes "
            f"around a cell that holds {delimiter!r} or a line break, or pass --delimiter if the file uses another."
        )
        if len(cells) > len(names):
            row.columns[names[-1]] = delimiter.join(cells[len(names) - 1 :])  # so that a kept row loses nothing
    return row
