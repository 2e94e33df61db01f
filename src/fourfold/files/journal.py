"""The record of an unfinished job, in JSON Lines. It is also the lock that keeps a second job from the same output.

The first line says what the job is. Each later one stands alone and carries a check of its own, so a line that is
damaged or cut short costs only the work since the line before it.
"""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

VERSION = 2

Entry = dict[str, Any]


class NotResumable(Exception):
    """Says why the journal's job cannot be taken up."""


class Journal:
    def __init__(self, path: Path) -> None:
        """Raises BlockingIOError if another process holds it."""
        self.path, self._file = path, path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._recorded = path.read_bytes().rpartition(b"\n")[0]  # without a line that was cut short
        except OSError:
            self._file.close()
            raise

    @property
    def has_job(self) -> bool:
        return bool(self._recorded)

    def read(self) -> tuple[Entry, list[Entry]]:
        """The first entry, and those of the later ones that are undamaged."""
        first, *later = self._recorded.split(b"\n")
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if (version := json.loads(first)["version"]) != VERSION:
                writer = "a later fourfold, so upgrade" if version > VERSION else "an earlier fourfold"
                raise NotResumable(f"its journal has format {version}, from {writer}")
        if (job := _checked(first)) is None:
            raise NotResumable(f"{self.path} is damaged")
        return job, list(filter(None, map(_checked, later)))

    def start(self, entry: Entry) -> None:
        self.add({"version": VERSION} | entry)

    def resume(self) -> None:
        self._file.truncate(len(self._recorded) + 1)

    def add(self, entry: Entry) -> None:
        line = json.dumps(entry | {"check": _check(entry)}) + "\n"
        write_through(self._file, line.encode(), 0)  # the file is open for appending

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        with self._file, suppress(OSError):
            if not os.fstat(self._file.fileno()).st_size:
                self.path.unlink()


def _check(entry: Entry) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(entry).encode())


def _checked(line: bytes) -> Entry | None:
    with suppress(ValueError, RecursionError):
        entry = json.loads(line)
        if isinstance(entry, dict) and entry.pop("check", None) == _check(entry):
            return entry
    return None


def write_through(file: BinaryIO, data: bytes, offset: int) -> None:
    """Returns once all of the data is on the disk."""
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())
