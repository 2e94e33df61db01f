"""An output file that survives its job being stopped at any moment, and takes each row exactly once.

Beside it lies a journal. Its first line says what the job is. Each later line is written after a batch has reached the
disk, and gives the number of rows and bytes so far, with a digest of those input rows and one of those bytes. To
resume, both digests are worked out again and whatever follows those bytes is cut off.
"""

from __future__ import annotations

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from fourfold.errors import Error, InputError
from fourfold.files.rows import Row
from fourfold.files.writers import Writer
from fourfold.storage import file_digest

JOURNAL_VERSION = 1

log = logging.getLogger("fourfold")


class _NotResumable(Exception):
    """Says why the journal's job is not this one."""


class Output:
    """Use as a context manager. Nothing that exists is changed before the first rows are ready to be written."""

    def __init__(self, path: Path, overwrite: bool, input_path: Path | None = None) -> None:
        self.path, self._overwrite = path, overwrite
        self.rows = 0
        self.failed = 0
        self._journal_path, self._spool_path, self._draft_path = (
            path.with_name(f"{path.name}.fourfold-{role}") for role in ("journal", "rows", "draft")
        )
        self._files = ExitStack()
        self._data: BinaryIO | None = None
        self._names: dict[str, str] = {}
        self._size = 0
        self._input_digest, self._data_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
        for written in (path, self._journal_path, self._spool_path, self._draft_path):
            with suppress(OSError):  # standard input is descriptor 0, and may be the same file too
                if os.path.samestat(written.stat(), os.stat(input_path or 0)):
                    raise InputError(f"{written} is the input, which is never overwritten. Choose another --output.")
        if path.exists() and not path.is_file():
            raise InputError(f"--output must be an ordinary file, and {path} is not. To print results, use --json.")

    def __enter__(self) -> Output:
        with self._writing(), ExitStack() as files:
            self._journal = files.enter_context(self._journal_path.open("a+b", buffering=0))
            try:
                fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"Another job is writing {self.path}. Let it end, or choose another --output.") from None
            files.callback(self._drop_unused_journal)
            self._recorded = self._journal_path.read_bytes().rpartition(b"\n")[0]  # without a line that was cut short
            if self.path.exists() and not self._recorded and not self._overwrite:
                raise InputError(f"{self.path} exists. Pass --overwrite to replace it, or choose another --output.")
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def begin(
        self, writer: Writer, job: dict[str, Any], rows: Iterator[Row], reread: Callable[[], Iterator[Row]] | None
    ) -> Iterator[Row]:
        """The rows that are still to be done. `job` holds everything but the input that decides the results."""
        self._writer, self._job = writer, json.loads(json.dumps(job, default=str))
        self._data_path = self._spool_path if writer.spooled else self.path
        self._rows_read = False
        if self._recorded and (self._data_path.exists() or self.path.exists()):  # or the user threw the job away
            try:
                with self._writing():
                    return self._resume(rows)
            except _NotResumable as reason:
                if not self._overwrite or (self._rows_read and not reread):
                    again = "pass --overwrite" if reread else f"delete {self._journal_path} and pass --overwrite"
                    raise InputError(
                        f"The unfinished job in {self.path} cannot be resumed: {reason}. Run it as it was, choose "
                        f"another --output, or to start again {again}."
                    ) from None
                log.info("Starting %s again: %s.", self.path, reason)
        return reread() if reread and self._rows_read else rows

    def write(self, rows: list[Row], fields: tuple[str, ...], prefix: str = "") -> None:
        """Add finished rows. Their results have some of `fields`, each of which gets a column of its own."""
        with self._writing():
            if self._data is None:
                columns = (column for row in rows for column in row.columns)
                self._start(result_names(columns if self._writer.keeps_columns else [], fields, prefix))
            assert self._data is not None
            if clash := self._first_clash(rows):
                index, column = clash
                if index:
                    self.write(rows[:index], fields)
                raise InputError(
                    f"{rows[index].place}: this is the first row with a column {column!r}, a name that a result has "
                    "taken. Rename it, or start again with --result-prefix."
                )
            named = [replace(row, result={self._names[k]: v for k, v in row.result.items()}) for row in rows]
            encoded = self._writer.encode(named)
            try:
                _write(self._data, encoded, self._size)
            except BaseException:  # a full disk, say: leave no half of a row
                self._data.truncate(self._size)
                raise
            self._data_digest.update(encoded)
            for row in rows:
                self._input_digest.update(_content(row))
            size, count = self._size + len(encoded), self.rows + len(rows)
            failed = self.failed + sum(row.problem is not None for row in rows)
            digests = {"input": self._input_digest.hexdigest(), "output": self._data_digest.hexdigest()}
            self._record({"rows": count, "failed": failed, "bytes": size, **digests})
            self._size, self.rows, self.failed = size, count, failed
            self._write_header()

    def publish(self) -> None:
        """Make the file hold the rows so far. The job can still be resumed."""
        if not self._writer.spooled:
            return
        with self._writing():
            try:
                with self._draft_path.open("wb") as draft:
                    self._writer.publish(self._spool_path, draft)
                    draft.flush()
                    os.fsync(draft.fileno())
                self._record({"published": file_digest(self._draft_path)})
                self._draft_path.replace(self.path)
            finally:
                self._draft_path.unlink(missing_ok=True)

    def finish(self) -> None:
        if self._data is None:
            raise InputError(f"There were no rows to write to {self.path}.")
        self.publish()
        self._journal_path.unlink()
        self._spool_path.unlink(missing_ok=True)

    def _start(self, names: dict[str, str]) -> None:
        # In this order, a journal never stands beside a file that is not its own.
        self._journal.truncate(0)
        self.path.unlink(missing_ok=True)
        self._record({"version": JOURNAL_VERSION, "job": self._job, "names": names})
        self._names, self._size = names, self._writer.header_bytes
        self._open_data()

    def _resume(self, rows: Iterator[Row]) -> Iterator[Row]:
        names, done, published = self._read_journal()
        if self._writer.spooled and self.path.exists() and file_digest(self.path) not in published:
            raise _NotResumable("the file has been changed since")
        input_digest, data_digest, size = xxhash.xxh3_128(), xxhash.xxh3_128(), self._writer.header_bytes
        if done:
            size = done["bytes"]
            with suppress(FileNotFoundError), self._data_path.open("rb") as data:
                data.seek(self._writer.header_bytes)
                while block := data.read(min(2**20, size - data.tell())):
                    data_digest.update(block)
            if data_digest.hexdigest() != done["output"]:
                raise _NotResumable(f"{self._data_path} has been changed or removed since")
            self._rows_read = True
            for row in islice(rows, done["rows"]):
                input_digest.update(_content(row))
            if input_digest.hexdigest() != done["input"]:
                raise _NotResumable(f"the input's first {done['rows']:,} rows are not the ones that were done")
            self.rows, self.failed = done["rows"], done["failed"]
            log.info("Resuming %s after %s rows.", self.path, f"{self.rows:,}")
        self._names, self._size, self._input_digest, self._data_digest = names, size, input_digest, data_digest
        self._journal.truncate(len(self._recorded) + 1)
        self._open_data()
        return rows

    def _read_journal(self) -> tuple[dict[str, str], dict[str, Any] | None, set[str]]:
        """The results' column names, the last finished batch, and the digests of the files made from the spool."""
        try:
            first, *later = map(json.loads, self._recorded.split(b"\n"))
            if first["version"] != JOURNAL_VERSION:
                raise _NotResumable(f"its journal has format {first['version']}, not {JOURNAL_VERSION}")
            changed = [name for name in {**first["job"], **self._job} if first["job"].get(name) != self._job.get(name)]
            if changed:
                raise _NotResumable(f"it was started with a different {', '.join(changed)}")
            keys = ("rows", "failed", "bytes", "input", "output")
            done = next(({key: entry[key] for key in keys} for entry in reversed(later) if "rows" in entry), None)
            return first["names"], done, {entry["published"] for entry in later if "published" in entry}
        except (ValueError, KeyError, TypeError):
            raise _NotResumable(f"{self._journal_path} is damaged") from None

    def _open_data(self) -> None:
        descriptor = os.open(self._data_path, os.O_RDWR | os.O_CREAT, 0o666)
        self._data = self._files.enter_context(open(descriptor, "r+b", buffering=0))  # noqa: SIM115
        self._data.truncate(self._size)
        self._write_header()

    def _write_header(self) -> None:
        if self._data and (header := self._writer.header(self.rows)):
            _write(self._data, header, 0)

    def _record(self, entry: dict[str, Any]) -> None:
        _write(self._journal, json.dumps(entry).encode() + b"\n", 0)  # the journal is open for appending

    def _first_clash(self, rows: list[Row]) -> tuple[int, str] | None:
        taken = set(self._names.values()) if self._writer.keeps_columns else ()
        return next(((index, name) for index, row in enumerate(rows) for name in taken if name in row.columns), None)

    def _drop_unused_journal(self) -> None:
        with suppress(OSError):
            if not os.fstat(self._journal.fileno()).st_size:
                self._journal_path.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot write {self.path}: {error.strerror or error}.") from error


def _write(file: BinaryIO, data: bytes, offset: int) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())


def _content(row: Row) -> bytes:
    return ascii(row.original if isinstance(row.original, str) else row.columns).encode()


def result_names(columns: Iterable[str], fields: tuple[str, ...], prefix: str = "") -> dict[str, str]:
    """A column name for each field, apart from the input's. Many tools ignore case, so this does too."""
    taken = {column.strip().casefold() for column in columns}
    names = {}
    for field in fields:
        name = prefix + field
        while name.casefold() in taken:
            name = f"result_{name}"
        if name != prefix + field:
            log.info("The input has a column %r, so that result goes in %r.", prefix + field, name)
        names[field] = name
    return names
