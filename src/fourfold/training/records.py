"""The user's data as rows, and which of their columns plays which part."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fourfold.errors import InputError
from fourfold.files.readers import TEXT_COLUMN, InputFile
from fourfold.files.rows import Row, find_column, listed
from fourfold.storage import log
from fourfold.tasks.arguments import describe, string
from fourfold.training.options import Folder, Options

Data = Folder | Iterable[Folder | Mapping[str, Any]]

_TEXT = ("text", "content", "sentence", "document", TEXT_COLUMN)
_PROMPT = ("prompt", "instruction", "question")
_ANSWER = ("completion", "response", "output", "answer", "target")

# By objective: the usual names of the input, of a second text that goes with it, and of the target.
_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "mlm": (_TEXT, (), ()),
    "next-token": (("messages", *_PROMPT, *_TEXT, "source"), ("context", "input"), _ANSWER),
    "seq2seq": ((*_PROMPT, *_TEXT, "article", "source"), ("context", "input"), (*_ANSWER, "summary", "summaries")),
    "classify": (
        (*_TEXT, "sentence1", "text1", "question1", "premise", "query", "question"),
        ("text_pair", "sentence2", "text2", "question2", "hypothesis", "passage"),
        ("label", "labels", "class", "category", "target", "score"),
    ),
    "tag": (("tokens", "words", *_TEXT), (), ("tags", "ner_tags", "labels")),
}
_FLAGS = ("--column", "--pair-column", "--target-column")
# Lists as pandas and spreadsheets write them in a CSV cell. Taken as text, they would be learned brackets and all.
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]""")
_WRITTEN_LABELS = re.compile(r"""\s*\[\s*(['"]|\d+[\s,]+\d|\d*\s*\]\s*$)""")


@dataclass(frozen=True)
class Record:
    place: str
    input: Any
    pair: Any = None
    target: Any = None

    def text(self, part: str = "input") -> str:
        value = getattr(self, part)
        if isinstance(value, str) and value.strip():
            return string(value)
        if value is None or isinstance(value, str):
            raise InputError(f"The {part} is empty. Fill it in, or remove the row.")
        raise InputError(f"The {part} is {describe(value)}, which is not text. Store it as a string.")

    def prompt(self) -> str:
        """The input, followed by its context if it has one."""
        return f"{self.text()}\n\n{self.text('pair')}" if self.pair and str(self.pair).strip() else self.text()

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place}: {error.reason}") from None


@dataclass(frozen=True)
class Table:
    records: list[Record]
    columns: list[str]  # used or not
    has_pairs: bool
    has_targets: bool
    has_prompts: bool  # the input's column is named as a prompt's is

    @property
    def has_chats(self) -> bool:
        return isinstance(self.records[0].input, list)

    def require_targets(self, what: str, otherwise: str = "") -> None:
        if not self.has_targets:
            raise InputError(
                f"{self.records[0].place}: No column holds {what}. The data has {listed(self.columns)}. "
                f"Name one with --target-column{otherwise}."
            )

    def texts(self) -> Iterator[str]:
        """All the text that a tokenizer for this data should learn from."""
        for record in self.records:
            for value in (record.input, record.pair, record.target):
                items = [value] if isinstance(value, str) else value if isinstance(value, list) else []
                parts = [item.get("content") if isinstance(item, Mapping) else item for item in items]
                with record.blamed():
                    yield string(" ".join(part for part in parts if isinstance(part, str)))


def read_table(data: Data, objective: str, options: Options, name: str = "data") -> Table:
    """The first row to have a column settles its name, so that no later one is read from another by chance."""
    asked = options.column, options.pair_column, options.target_column
    names = [(given,) if given else usual for given, usual in zip(asked, _NAMES[objective], strict=True)]
    records: list[Record] = []
    chosen: list[str | None] = [None] * 3
    columns: dict[str, None] = {}
    has_labels = objective in ("classify", "tag")
    for row in _rows(data, name, options, names[0], by_line=has_labels):
        if row.problem:
            raise InputError(f"{row.place}: {row.problem}")
        if not records or not row.columns.keys() <= columns.keys():
            columns |= dict.fromkeys(row.columns)
            first = row.columns.get(chosen[0] or find_column(names[0], row.columns) or "")
            if objective == "next-token" and isinstance(first, list) and not options.pair_column:
                names[1] = ("tools",)  # a conversation has no place for a context
            chosen = _choose(replace(row, columns=columns), names, asked, chosen)
        for column in (chosen[0], chosen[2]):
            if column is not None and column not in row.columns:
                raise InputError(f"{row.place}: There is no column {column!r}, as earlier rows have. Add it.")
        record = Record(row.place, *(None if column is None else row.columns.get(column) for column in chosen))
        cell, written = (record.target, _WRITTEN_LABELS) if has_labels else (record.input, _WRITTEN_CHAT)
        if isinstance(cell, str) and written.match(cell):
            raise InputError(
                f"{row.place}: {reprlib.repr(cell)} is a list that was saved as text. Save the data as .jsonl or "
                ".parquet, with real lists."
            )
        records.append(record)
    if not records:
        raise InputError(f"The {name} has no rows. Give a file with at least one example.")
    if unused := [column for column in columns if column not in chosen]:
        log.info(
            "The %s is read from the columns %s, and not from %s.", name, listed(filter(None, chosen)), listed(unused)
        )
    prompts = str(chosen[0]).strip().casefold() in _PROMPT
    return Table(records, list(columns), chosen[1] is not None, chosen[2] is not None, prompts)


def _choose(
    row: Row, names: list[tuple[str, ...]], asked: Sequence[str | None], settled: list[str | None]
) -> list[str | None]:
    chosen: list[str | None] = []
    reserved = [*settled, *(find_column([given], row.columns) for given in asked if given)]
    for flag, wanted, given, known in zip(_FLAGS, names, asked, settled, strict=True):
        free = [column for column in row.columns if given or column not in (*chosen, *reserved)]
        column = known or find_column(wanted, free)
        if column is None and not given and not chosen and len(free) == 1:
            column = free[0]
        if column is None and (given or not chosen):
            raise InputError(
                f"{row.place}: There is no column {given or 'text'!r}. This row has {listed(row.columns) or 'none'}. "
                f"Name one with {flag}."
            )
        chosen.append(column)
    return chosen


def _rows(data: Data, name: str, options: Options, wanted: Sequence[str], by_line: bool) -> Iterator[Row]:
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable | os.PathLike):
        raise InputError(f"{name} must be a file, a list of files or a list of dicts, not {describe(data)}.")
    for index, item in enumerate([data] if isinstance(data, str | os.PathLike) else data):
        if isinstance(item, Mapping):
            yield Row(f"Row {index} of the {name}", {str(key): _plain(value) for key, value in item.items()})
        elif isinstance(item, str | os.PathLike) and os.path.exists(path := os.path.expanduser(item)):
            reading = options.format, options.encoding, options.delimiter, options.header_line, options.no_quotes
            file = InputFile(Path(path), *reading)
            if file.kind == "text" and not options.format and not by_line:  # prose runs on across its lines
                file = replace(file, format="document")
            yield from file.rows([wanted])
        else:
            fix = 'Check the name. Text itself goes in a dict, such as {"text": "Hello"}.'
            raise InputError(f"The {name} names {describe(item)}, which is not a file. {fix}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
