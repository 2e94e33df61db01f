"""The prefix cache on disk: a file for each page, and for each saved set of windows. Processes may share a folder.

A file is a checksum of its name and contents, then the contents. It appears by a rename, so a reader finds all of it
or none, and one that is damaged anyhow is a miss. Names cover the code that wrote them, so the layout may change.
"""

import errno
import logging
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from fourfold.errors import InputError

log = logging.getLogger("fourfold")

LIMIT_BYTES = 10 * 2**30
_CHECKSUM_BYTES = 16
_LEAST_BYTES = 4096  # what a file counts as
_ABANDONED_SECONDS = 600  # a partial file this old belongs to a process that was killed
_OURS = re.compile(r"[0-9a-f]{32}\.(page|windows|partial)")  # the folder may hold the user's files too


class PrefixFolder:
    def __init__(self, path: str | os.PathLike[str], limit_bytes: int = LIMIT_BYTES) -> None:
        try:
            self.path, self.limit_bytes = Path(path).expanduser().absolute(), limit_bytes
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"prefix_cache cannot use {path} as its folder: {str(error).rstrip('.')}. Name another."
            ) from None
        self._room = 0  # how much more may be written before the folder is measured again
        self._warned = False

    def read(self, name: str) -> memoryview | None:
        try:
            with open(self.path / name, "rb", buffering=0) as file:
                data = memoryview(file.readall())
        except OSError:
            return None
        if data[:_CHECKSUM_BYTES] == _checksum(name, data[_CHECKSUM_BYTES:]):
            return data[_CHECKSUM_BYTES:]
        with suppress(OSError):  # so that it is written again
            (self.path / name).unlink()
        return None

    def has(self, name: str) -> bool:
        return os.path.exists(self.path / name)

    def write(self, name: str, contents: Any) -> bool:
        """False if it could not be done, which costs the caller nothing but a later miss."""
        partial = self.path / f"{os.urandom(16).hex()}.partial"
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # Keys and values can be turned back into the prompt, so only their owner may read them.
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_checksum(name, contents))
                file.write(contents)
                self._room -= max(_LEAST_BYTES, file.tell())
            partial.replace(self.path / name)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot write prefixes to %s, so they are kept in memory only: %s.", self.path, error)
            self._warned = True
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._room = -1  # evicting may help
            return False
        finally:
            with suppress(OSError):
                partial.unlink()
        return True

    def used(self, names: Iterable[str]) -> None:
        """Make these the most recently used, the first most of all, and evict others if the folder is too large."""
        now = time.time_ns()
        for age, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now - 1000 * age,) * 2)
        if self._room < 0:
            with suppress(OSError):
                self._evict()

    def _evict(self) -> None:
        files = []
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):  # another process is evicting too
                if not _OURS.fullmatch(entry.name):
                    continue
                stat = entry.stat()
                if not entry.name.endswith(".partial"):
                    files.append((stat.st_mtime_ns, max(_LEAST_BYTES, stat.st_size), entry.path))
                elif time.time() - stat.st_mtime > _ABANDONED_SECONDS:
                    os.unlink(entry.path)
        total = sum(size for _, size, _ in files)
        limit = min(self.limit_bytes, (total + shutil.disk_usage(self.path).free) // 2)
        self._room = limit // 16  # measuring takes a while, so a sixteenth is cleared ahead
        for _, size, path in sorted(files):
            if total <= limit - self._room:
                break
            Path(path).unlink(missing_ok=True)
            total -= size


def _checksum(name: str, contents: Any) -> bytes:
    running = xxhash.xxh3_128(name.encode())
    running.update(contents)
    return running.digest()
