"""An output file that survives its job being stopped at any moment, and takes each row exactly once.

After a batch has reached the disk, the journal beside it is given the number of rows and bytes so far, with a digest of
those input rows and one of those bytes. To resume, both digests are worked out again and whatever follows those bytes
is cut off.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from fourfold.errors import Error, InputError
from fourfold.files.journal import Journal, NotResumable, write_through
from fourfold.files.rows import Row
from fourfold.files.writers import Writer
from fourfold.storage import file_digest

Opener = Callable[[str, int], int]

log = logging.getLogger("fourfold")


class Output:
    """Use as a context manager. Nothing that exists is changed before the first rows are ready to be written."""

    def __init__(self, path: Path, overwrite: bool, input_path: Path | None = None) -> None:
        self.path = path = Path(os.path.realpath(path)) if os.path.islink(path) else path
        self._overwrite = overwrite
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
        if os.path.exists(path) and not path.is_file():
            raise InputError(f"--output must be an ordinary file, and {path} is not. To print results, use --json.")

    def __enter__(self) -> Output:
        with self._writing(), ExitStack() as files:
            try:
                self._journal = files.enter_context(closing(Journal(self._journal_path)))
            except BlockingIOError:
                raise Error(f"Another job is writing {self.path}. Let it end, or choose another --output.") from None
            if self.path.exists() and not self._journal.has_job and not self._overwrite:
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
        if self._journal.has_job and (self._data_path.exists() or self.path.exists()):  # or the user threw it away
            try:
                with self._writing():
                    return self._resume(rows)
            except NotResumable as reason:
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
            if unnamed := tuple(field for field in fields if field not in self._names):  # a later release may add one
                columns = (column for row in rows for column in row.columns)
                self._names |= result_names(columns if self._writer.keeps_columns else [], unnamed, prefix)
            if self._data is None:
                self._start()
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
                write_through(self._data, encoded, self._size)
            except BaseException:  # a full disk, say: leave no half of a row
                self._data.truncate(self._size)
                raise
            self._data_digest.update(encoded)
            for row in rows:
                self._input_digest.update(_content(row))
            size, count = self._size + len(encoded), self.rows + len(rows)
            failed = self.failed + sum(row.problem is not None for row in rows)
            digests = {"input": self._input_digest.hexdigest(), "output": self._data_digest.hexdigest()}
            self._journal.add({"rows": count, "failed": failed, "bytes": size, **digests})
            self._size, self.rows, self.failed = size, count, failed
            self._write_header()

    def publish(self) -> None:
        """Make the file hold the rows so far. The job can still be resumed."""
        if not self._writer.spooled:
            return
        with self._writing():
            try:
                with open(self._draft_path, "wb", opener=_with_permissions_of(self._spool_path)) as draft:
                    self._writer.publish(self._spool_path, draft)
                    draft.flush()
                    os.fsync(draft.fileno())
                self._journal.add({"published": file_digest(self._draft_path)})
                self._draft_path.replace(self.path)
            finally:
                self._draft_path.unlink(missing_ok=True)

    def finish(self) -> None:
        if self._data is None:
            raise InputError(f"There were no rows to write to {self.path}.")
        self.publish()
        self._journal_path.unlink()
        self._spool_path.unlink(missing_ok=True)

    def _start(self) -> None:
        # In this order, a journal never stands beside a file that is not its own.
        self._journal.clear()
        opener = _with_permissions_of(self.path)
        self.path.unlink(missing_ok=True)
        self._spool_path.unlink(missing_ok=True)
        self._journal.start({"job": self._job, "names": self._names})
        self._size = self._writer.header_bytes
        self._open_data(opener)

    def _resume(self, rows: Iterator[Row]) -> Iterator[Row]:
        first, later = self._journal.read()
        if changed := [name for name in first["job"] | self._job if first["job"].get(name) != self._job.get(name)]:
            raise NotResumable(f"it was started with a different {', '.join(changed)}")
        published = {entry.get("published") for entry in later}
        if self._writer.spooled and self.path.exists() and file_digest(self.path) not in published:
            raise NotResumable("the file has been changed since")
        input_digest, data_digest, size = xxhash.xxh3_128(), xxhash.xxh3_128(), self._writer.header_bytes
        if done := next((entry for entry in reversed(later) if "rows" in entry), None):
            size = done["bytes"]
            with suppress(FileNotFoundError), self._data_path.open("rb") as data:
                data.seek(self._writer.header_bytes)
                while block := data.read(min(2**20, size - data.tell())):
                    data_digest.update(block)
            if data_digest.hexdigest() != done["output"]:
                raise NotResumable(f"{self._data_path} has been changed or removed since")
            self._rows_read = True
            for row in islice(rows, done["rows"]):
                input_digest.update(_content(row))
            if input_digest.hexdigest() != done["input"]:
                raise NotResumable(f"the input's first {done['rows']:,} rows are not the ones that were done")
            self.rows, self.failed = done["rows"], done["failed"]
            log.info("Resuming %s after %s rows.", self.path, f"{self.rows:,}")
        self._names, self._size, self._input_digest, self._data_digest = first["names"], size, input_digest, data_digest
        self._journal.resume()
        self._open_data(_with_permissions_of(self._data_path))
        return rows

    def _open_data(self, opener: Opener) -> None:
        self._data = self._files.enter_context(open(self._data_path, "r+b", buffering=0, opener=opener))  # noqa: SIM115
        self._data.truncate(self._size)
        self._write_header()

    def _write_header(self) -> None:
        if self._data and (header := self._writer.header(self.rows)):
            write_through(self._data, header, 0)

    def _first_clash(self, rows: list[Row]) -> tuple[int, str] | None:
        taken = set(self._names.values()) if self._writer.keeps_columns else ()
        return next(((index, name) for index, row in enumerate(rows) for name in taken if name in row.columns), None)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot write {self.path}: {error.strerror or error}.") from error


def _with_permissions_of(model: Path) -> Opener:
    """Creates a file that no more people can read than can read `model`, so that a private output stays private."""
    mode = model.stat().st_mode & 0o666 | 0o600 if model.exists() else 0o666
    return lambda name, flags: os.open(name, flags | os.O_CREAT, mode)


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
