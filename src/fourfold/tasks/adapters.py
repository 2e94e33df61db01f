"""Which LoRA adapter a call runs with."""

import os
import threading
from pathlib import Path

from fourfold.errors import InputError
from fourfold.families import Adapter, Checkpoint, open_adapter
from fourfold.tasks.arguments import describe

REMEMBERED = 32

Stamp = frozenset[tuple[str, int, int, int, int]]


class Adapters:
    """The adapters that one model has opened. A folder is read again only when its files have changed."""

    def __init__(self, checkpoint: Checkpoint, default: object = None) -> None:
        self._checkpoint = checkpoint
        self._opened: dict[str, tuple[Stamp, Adapter]] = {}  # least recently used first
        self._lock = threading.Lock()
        self.default: Adapter | None = None
        self.default = self.choose(default)

    def choose(self, source: object) -> Adapter | None:
        """None is the default adapter, and False is none."""
        if source is None:
            return self.default
        if source is False:
            return None
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise InputError(f"adapter must be a LoRA folder, or False for none, not {describe(source)}.")
        name = os.fspath(source)
        stamp = _stamp(Path(os.path.expanduser(name)))
        with self._lock:
            known = self._opened.pop(name, None)
            adapter = known[1] if known and known[0] == stamp else open_adapter(name, self._checkpoint)
            self._opened[name] = stamp, adapter
            if len(self._opened) > REMEMBERED:
                del self._opened[next(iter(self._opened))]
        return adapter


def _stamp(folder: Path) -> Stamp:
    try:
        files = {entry.name: entry.stat() for entry in os.scandir(folder) if entry.name.startswith("adapter")}
    except (OSError, ValueError):  # not a folder: `open_adapter` explains
        return frozenset()
    return frozenset((name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in files.items())
