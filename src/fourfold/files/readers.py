"""Files and standard input as rows. A row that cannot be used is passed on with its problem, in its place."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fourfold.errors import InputError, shown
from fourfold.files.rows import Row, Wanted

TEXT_COLUMN = "input"  # what the one column of plain text is called
LINE_LIMIT = 2**26  # characters
FORMATS = ("text", "document", "csv", "tsv", "jsonl", "parquet")

_BY_SUFFIX = {
    **dict.fromkeys(("", ".txt", ".text", ".md", ".log"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
}


def checked_encoding(name: Any) -> str:
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{shown(name)} is not a text encoding, such as cp1252, utf-16 or shift_jis.") from None
    return name


def checked_delimiter(given: Any) -> str:
    delimiter = "\t" if given in ("tab", "\\t") else given
    if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"{shown(given)} is not a delimiter: give one character such as ';', or the word tab.")
    return delimiter


@dataclass(frozen=True)
class InputFile:
    path: Path | None = None  # None: standard input
    format: str | None = None  # None: by the extension
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = None
    no_quotes: bool = False

    @property
    def name(self) -> str:
        return str(self.path or "standard input")

    @property
    def kind(self) -> str:
        suffix = self.path.suffix.lower() if self.path else ""
        if not self.format and suffix not in _BY_SUFFIX:
            raise InputError(
                f"Cannot tell what {self.name} holds from its extension. Save it as .txt, .csv, .tsv, .jsonl or "
                ".parquet, or pass --format if it is one of those already."
            )
        return self.format or _BY_SUFFIX[suffix]

    @property
    def has_columns(self) -> bool:
        return self.kind not in ("text", "document")

    @property
    def rereadable(self) -> bool:
        return self.path is not None and os.path.isfile(self.path)

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def rows(self, wanted: Wanted = ()) -> Iterator[Row]:
        """Every row that is not empty. The `wanted` columns show where a table's header is."""
        kind = self.kind
        if kind not in ("csv", "tsv") and (self.delimiter or self.header_line or self.no_quotes):
            raise InputError(
                f"--delimiter, --header-line and --no-quotes are for CSV and TSV, but {self.name} is read as {kind}. "
                "Pass --format csv if it is a table."
            )
        try:
            if kind == "parquet":
                from fourfold.files.parquet import read_parquet

                if self.path is None or (self.path.exists() and not self.rereadable):
                    raise InputError(f"Parquet is read from one file, and {self.name} is not one.")
                yield from read_parquet(self.path)
            elif kind in ("csv", "tsv"):
                from fourfold.files.delimited import read_delimited

                yield from read_delimited(self, wanted)
            elif kind == "document":
                yield Row(self.name, {TEXT_COLUMN: "".join(self.lines(newline=None))})
            else:
                for number, line in enumerate(self.lines(), 1):
                    if line.strip():
                        place, line = self.place(number), line.rstrip("\r\n")
                        yield _json_row(place, line) if kind == "jsonl" else Row(place, {TEXT_COLUMN: line})
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from error

    def estimate_rows(self) -> int | None:
        """For a progress bar. Counting line ends is quick, and too high only by empty lines and cells with breaks."""
        if self.path is None or not self.rereadable or self.kind == "document":
            return None
        if self.kind == "parquet":
            from fourfold.files.parquet import count_rows

            return count_rows(self.path)
        with self.path.open("rb") as file:
            return sum(block.count(b"\n") for block in iter(partial(file.read, 2**20), b"")) or None

    def lines(self, newline: str | None = "") -> Iterator[str]:
        """Decoded lines with their ends. Bytes that do not decode are kept until here, so that their line is known."""
        number = 0
        try:
            with open(
                self.path or sys.stdin.fileno(),
                encoding=self.encoding,
                errors="surrogateescape",
                newline=newline,
                closefd=self.path is not None,
            ) as file:
                for line in iter(partial(file.readline, LINE_LIMIT), ""):
                    if len(line) == LINE_LIMIT:
                        raise InputError(f"{self.place(number + 1)}: it passes the limit of {LINE_LIMIT:,} characters.")
                    line.encode()
                    number += 1
                    yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError as error:
            raise InputError(
                f"{self.place(number + 1)}: this is not {self.encoding} text. Save the file as UTF-8, or name its "
                "encoding: --encoding cp1252 for most Windows files, or --encoding utf-16 for Excel's Unicode text."
            ) from error


def _json_row(place: str, line: str) -> Row:
    try:
        value = json.loads(line)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        return Row(place, problem="A \\u escape is half of a character. Remove it or add its other half.")
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        problem = f"This is not JSON ({cause})."
    else:
        if isinstance(value, dict):
            return Row(place, value, original=line.strip())
        if isinstance(value, str):
            return Row(place, {"text": value})
        problem = "This is not a JSON object."
    if line.lstrip().startswith("["):
        return Row(place, problem="This is a JSON array. JSON Lines has one object on each line: jq -c '.[]' makes it.")
    return Row(place, problem=f'{problem} Each line must be one whole object, such as {{"text": "Hello"}}.')
