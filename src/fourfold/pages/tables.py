"""Tables that read the same in a terminal and on a page, and the short forms of the figures in them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import starmap

from rich.cells import cell_len

from fourfold.pages import shell

_NOTE_WIDTH = 100


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]  # of the columns after the first, which names the rows
    rows: Sequence[Sequence[str]]
    note: str = ""
    words: int = 1  # how many of the first columns are words, and so set to the left

    def text(self) -> str:
        lines = [[self.title, *self.header], *([f"  {name}", *cells] for name, *cells in self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(column: int, cell: str) -> str:
            gap = " " * (widths[column] - cell_len(cell))  # a Chinese character or an emoji takes two places
            return cell + gap if column < self.words else gap + cell

        shown = ["  ".join(starmap(padded, enumerate(line))).rstrip() for line in lines]
        return "\n".join([*shown, *textwrap.wrap(self.note, _NOTE_WIDTH, initial_indent="  ", subsequent_indent="  ")])

    def html(self, picture: str = "") -> str:
        """A card, with our own markup for a picture above the figures."""
        note = f'<p class="muted small">{escape(self.note)}</p>' if self.note else ""
        table = shell.table(["", *self.header], self.rows)
        return f'<section class="card words-{self.words}"><h2>{escape(self.title)}</h2>{picture}{table}{note}</section>'


def text(tables: Iterable[Table]) -> str:
    return "\n\n".join(table.text() for table in tables)


def _scaled(value: float, base: int, units: Sequence[str], digits: int = 3) -> str:
    """In the largest unit that leaves at least 1."""
    power = max((power for power in range(len(units)) if abs(value) >= 0.9995 * base**power), default=0)
    value /= base**power
    return (f"{value:.0f}" if abs(value) >= 999.5 else f"{value:.{digits}g}") + units[power]


def count(value: float, digits: int = 3) -> str:
    return _scaled(value, 1000, ("", "K", "M", "B", "T"), digits)


def size(value: float) -> str:
    return _scaled(value, 1024, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"))


def metric(value: float, unit: str) -> str:
    return _scaled(value, 1000, [f" {prefix}{unit}".rstrip() for prefix in ("", "k", "M", "G", "T", "P", "E")])


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, (" µs", " ms", " s"))
