"""Rows through a model, a batch at a time and in order. A bad row costs no other row its result."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from fourfold.bulk import Result, attempt
from fourfold.errors import InputError
from fourfold.files.rows import Row

_BATCH_CHARACTERS = 200_000  # ends a batch of long texts early, so that work is saved about as often as with short ones
_NAMED_FAILURES = 20

Call = Callable[[list[Row]], list[Result]]

log = logging.getLogger("fourfold")


class BadRow(InputError):
    def __init__(self, row: Row) -> None:
        super().__init__(f"{row.place}: {row.problem}" if row.place else str(row.problem))


def finished(rows: Iterable[Row], call: Call, size: int, keep_going: bool, at_once: int = 1) -> Iterator[list[Row]]:
    """Batches with their results. Unless `keep_going`, the rows before a bad one are given and then it is raised."""
    failures = 0
    for batch in _attempted(_batches(rows, size), call, keep_going, at_once):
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


def _attempted(batches: Iterator[list[Row]], call: Call, keep_going: bool, at_once: int) -> Iterator[list[Row]]:
    """In order. Several are under way at once where other processes do the work."""
    if at_once == 1:
        for batch in batches:
            attempt(batch, call, keep_going)
            yield batch
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    threads, begun = ThreadPoolExecutor(at_once), deque[tuple[list[Row], Future[None]]]()

    def oldest(leaving: int) -> Iterator[list[Row]]:
        while len(begun) > leaving:
            batch, work = begun.popleft()
            work.result()
            yield batch

    try:
        while True:
            try:
                batch = next(batches, [])
            except InputError:
                yield from oldest(leaving=0)
                raise
            if not batch:
                break
            begun.append((batch, threads.submit(attempt, batch, call, keep_going)))
            yield from oldest(leaving=at_once)
        yield from oldest(leaving=0)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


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
