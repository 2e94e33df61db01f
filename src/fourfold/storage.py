"""The folder of things that are slow to make and safe to lose: compiled kernels, packed weights, parsed configs.

Entries are named by a digest of everything they were made from, so a stale one is never found, only evicted.
"""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import xxhash

from fourfold.errors import Error

LIMIT_BYTES = 40 * 2**30
_SLOW_BYTES = 2**30  # reading more than this is worth a notice
_SETTLED_SECONDS = 0.05  # longer than the kernel's clock tick: a later write cannot keep the timestamp
_LOCKED_SECONDS = 60  # far longer than a writer takes from making a file to locking it

_STARTED, _PROCESS = time.time(), os.urandom(8).hex()
_digested: set[Path] = set()

log = logging.getLogger("fourfold")


def announce(message: str, *args: object) -> None:
    """Explain a long pause. A program that has not set up logging shows only warnings, so there this is one."""
    level = logging.INFO if log.hasHandlers() else logging.WARNING
    log.log(level, message, *args, stacklevel=2, extra={"pause": True})


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def folder() -> Path:
    named = os.environ.get("FOURFOLD_CACHE") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fourfold")
    return Path(os.path.expanduser(named).removeprefix("~"))  # a container's user may have no home


@cache
def code_digest(*parts: str) -> str:
    """A digest of this package's source files and subpackages with those names."""
    paths = [Path(__file__).parent / part for part in parts]
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    found = xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))
    _digested.update(files)
    return found + _upgrade_mark(files)


def _upgrade_mark(sources: Iterable[Path]) -> str:
    """Empty, unless the package has changed under this process, whose entries then match neither version."""
    return _PROCESS if any(not each.exists() or each.stat().st_ctime > _STARTED for each in sources) else ""


def file_digest(path: Path) -> str:
    """A digest of the file's content, read again only when the file has been touched."""
    stat = path.stat()
    if stat.st_size < 2**20:
        return _read_digest(path)
    identity = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = folder() / "digests" / digest(identity)
    with suppress(OSError):
        if len(known := note.read_bytes()) == 32 and known.isalnum():
            return known.decode()
    settled = time.time() - stat.st_ctime > _SETTLED_SECONDS
    if stat.st_size > _SLOW_BYTES:
        announce("Reading %s through once, to know it by its content.", path)
    found = _read_digest(path)
    if settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(found)
    return found


def _read_digest(path: Path) -> str:
    running = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            running.update(block)
    return running.hexdigest()


def cached(kind: str, key: str, write: Callable[[BinaryIO], object]) -> Path:
    """The entry for `key`, made by `write` unless an undamaged one exists."""
    for root in _roots():
        with suppress(OSError):
            # An entry is a folder that holds one file, named by its own digest.
            for path in (root / kind / key).iterdir():
                if file_digest(path) == path.name:
                    with suppress(OSError):
                        os.utime(path.parent)
                    return path
    return _create(kind, key, write)


_fallback: list[tempfile.TemporaryDirectory[str]] = []


def _roots() -> list[Path]:
    return [folder(), *(Path(temporary.name) for temporary in _fallback)]


def _writable(kind: str) -> Path:
    with suppress(OSError):
        (folder() / kind).mkdir(parents=True, exist_ok=True)
        if os.access(folder() / kind, os.W_OK):
            return folder() / kind
    if not _fallback:
        _fallback.append(tempfile.TemporaryDirectory(prefix="fourfold-"))
        log.warning("Cannot write to %s, so nothing new is kept for later. Set FOURFOLD_CACHE to move it.", folder())
    (parent := Path(_fallback[0].name) / kind).mkdir(exist_ok=True)
    return parent


def _create(kind: str, key: str, write: Callable[[BinaryIO], object]) -> Path:
    parent = folder()
    try:
        parent = _writable(kind)
        try:
            path = _write_entry(parent, key, write)
        except FileNotFoundError:  # the folder was deleted meanwhile
            path = _write_entry(_writable(kind), key, write)
    except OSError as error:
        raise Error(f"Cannot write to {parent}: {error}. Free some space, or set FOURFOLD_CACHE.") from error
    with suppress(OSError):  # another process may be evicting too
        _evict(parent, keep=path)
    return path


def _write_entry(parent: Path, key: str, write: Callable[[BinaryIO], object]) -> Path:
    with drafting(parent, "{}.partial") as (partial, file):
        write(file)
        file.flush()
        entry = parent / (key + _upgrade_mark(list(_digested)))
        entry.mkdir(exist_ok=True)
        return partial.replace(entry / _read_digest(partial))


@contextmanager
def drafting(parent: Path, pattern: str) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file to fill and rename, or else it is removed: now, or by the next writer if this process is killed."""
    _remove_abandoned(parent.glob(pattern.format("*")))
    draft = parent / pattern.format(os.urandom(8).hex())
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield draft, file
    finally:
        with suppress(OSError):
            draft.unlink()


def _remove_abandoned(drafts: Iterable[Path]) -> None:
    """A living writer holds its file's lock from before the first byte."""
    for draft in drafts:
        with suppress(OSError):
            if (stat := draft.stat()).st_size or time.time() - stat.st_mtime > _LOCKED_SECONDS:
                with draft.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()


def _evict(parent: Path, keep: Path) -> None:
    """Remove the least recently used entries past the limit or half the room."""
    if keep.stat().st_size < 2**20:  # small entries cannot fill a disk, and are many to list
        return
    entries, total = sorted(parent.glob("*/*"), key=lambda path: path.parent.stat().st_mtime, reverse=True), 0
    disk = os.statvfs(parent)
    room = disk.f_bavail * disk.f_frsize + sum(path.stat().st_size for path in entries)
    for path in entries:
        total += path.stat().st_size
        if total > min(LIMIT_BYTES, room // 2) and path != keep:
            path.unlink()
            path.parent.rmdir()
