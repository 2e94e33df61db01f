"""Rows through a model, a batch at a time and in order. A bad row costs no other row its result."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fourfold.errors import Error, InputError
from fourfold.files.rows import Row

_BATCH_CHARACTERS = 200_000  # ends a batch of long texts early, so that work is saved about as often as with short ones
_NAMED_FAILURES = 20

log = logging.getLogger("fourfold")


class BadRow(InputError):
    def __init__(self, row: Row) -> None:
        super().__init__(f"{row.place}: {row.problem}" if row.place else str(row.problem))


def finished(
    rows: Iterable[Row], call: Callable[[list[Row]], list[dict[str, Any]]], size: int, keep_going: bool
) -> Iterator[list[Row]]:
    """Batches with their results. Unless `keep_going`, the rows before a bad one are given and then it is raised."""
    failures = 0
    for batch in _batches(rows, size):
        _run(batch, call, keep_going)
        for index, row in enumerate(batch):
            if row.problem is None:
                continue
            if not keep_going:
                if index:
                    yield batch[:index]
                raise BadRow(row)
            row.result = {"error": row.problem}
            failures += 1
            if failures <= _NAMED_FAILURES:
                log.warning("%s", BadRow(row))
        yield batch


def _batches(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    batch: list[Row] = []
    characters = 0
    try:
        for row in rows:
            batch.append(row)
            characters += sum(len(value) for value in row.columns.values() if isinstance(value, str | bytes | list))
            if len(batch) == size or characters > _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    except InputError:  # the file cannot be read past here, but what came before is good
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def _run(batch: list[Row], call: Callable[[list[Row]], list[dict[str, Any]]], keep_going: bool) -> None:
    """Give each row its result or its problem. Unless `keep_going`, rows after the first bad one get neither."""
    usable = []
    for row in batch:
        if row.problem is None:
            usable.append(row)
        elif not keep_going:
            break
    waiting = [usable]
    while waiting:
        if not (rows := waiting.pop()):
            continue
        try:
            results = call(rows)
        except Error as error:
            if error.index is None:  # an option or the model is at fault, not a row
                raise
            rows[error.index].problem = error.reason
            waiting += [rows[error.index + 1 :] if keep_going else [], rows[: error.index]]
        else:
            for row, result in zip(rows, results, strict=True):
                row.result = result
