"""The output formats. Each turns finished rows into bytes that are only ever appended, which is what lets a job resume.

CSV and Parquet state their columns once for all rows, and JSON Lines may bring a new one at any row. So those two
append to a spool, and the file is made from the spool when the job ends.
"""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fourfold.errors import InputError
from fourfold.files.jsontext import to_json
from fourfold.files.rows import Row


class Writer:
    spooled = False
    keeps_columns = True
    header_bytes = 0  # room at the start for a header that changes as rows are added

    def encode(self, rows: list[Row]) -> bytes:
        raise NotImplementedError

    def header(self, rows: int) -> bytes:
        return b""

    def publish(self, spool: Path, target: BinaryIO) -> None:
        raise NotImplementedError


class JsonLines(Writer):
    def encode(self, rows: list[Row]) -> bytes:
        return "".join(self._line(row) + "\n" for row in rows).encode()

    @staticmethod
    def _line(row: Row) -> str:
        if isinstance(row.original, str) and row.columns:  # parsing and printing it again could respell its numbers
            return f"{row.original[:-1].rstrip()}, {to_json(row.result)[1:]}"
        return to_json(row.columns | row.result)


class Array(Writer):
    """One float32 row for each input. A row with no vector is NaN, so that the others keep their places."""

    keeps_columns = False
    header_bytes = 128

    def __init__(self, field: str, width: int) -> None:
        self.field, self.missing = field, np.full(width, np.nan, "<f4")

    def encode(self, rows: list[Row]) -> bytes:
        vectors = [row.result.get(self.field, self.missing) for row in rows]
        return np.vstack(vectors).astype("<f4", copy=False).tobytes()

    def header(self, rows: int) -> bytes:
        header = io.BytesIO()
        shape = (rows, len(self.missing))
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        assert header.tell() == self.header_bytes  # NumPy leaves room for the first axis to grow
        return header.getvalue()


class Delimited(Writer):
    spooled = True

    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter

    def encode(self, rows: list[Row]) -> bytes:
        """Two lines for each batch: its columns' names, which are quick to read alone, then its cells."""
        cells = [{name: _cell(value) for name, value in (row.columns | row.result).items()} for row in rows]
        names = list(dict.fromkeys(name for row in cells for name in row))
        return f"{json.dumps(names)}\n{json.dumps(cells)}\n".encode()

    def publish(self, spool: Path, target: BinaryIO) -> None:
        with spool.open("rb") as lines:
            names = dict.fromkeys(name for line, _ in zip(lines, lines, strict=True) for name in json.loads(line))
            lines.seek(0)
            text = io.TextIOWrapper(target, "utf-8", newline="")
            table = csv.writer(text, delimiter=self.delimiter)
            if names:
                table.writerow(map(_cell, names))
            for _, line in zip(lines, lines, strict=True):
                table.writerows([row.get(name, "") for name in names] for row in json.loads(line))
            text.detach()


_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]\s*\S")
_NUMBER = re.compile(r"\s*[+-]\d+(?:[.,]\d+)*(?:[eE][+-]?\d+)?%?\s*|\s*[+-][.,]\d+\s*")


def _cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None:
        return ""
    if not isinstance(value, str):
        text = to_json(value)
        return json.loads(text) if text.startswith('"') else text
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def output_format(path: Path, vectors: bool) -> str:
    suffix = path.suffix.lower()
    if suffix == ".npy" and not vectors:
        raise InputError("A .npy file holds one vector for each input, which only embed gives. Write .jsonl instead.")
    if suffix not in (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".npy"):
        raise InputError(f"The extension chooses the format of {path}. Use .jsonl, .csv, .tsv, .parquet or .npy.")
    return suffix


def open_writer(suffix: str, width: int = 0) -> Writer:
    if suffix == ".parquet":
        from fourfold.files.parquet import Parquet

        return Parquet()
    if suffix in (".csv", ".tsv"):
        return Delimited("," if suffix == ".csv" else "\t")
    return Array("embedding", width) if suffix == ".npy" else JsonLines()
