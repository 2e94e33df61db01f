"""Writing pages and reports. A file is whole or as it was, and none of the user's is replaced unasked."""

from __future__ import annotations

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fourfold.errors import Error, InputError, shown
from fourfold.pages import shell
from fourfold.storage import drafting

File = str | os.PathLike[str]

HTML = (".html", ".htm")


class Page(ABC):
    """A result that can be shown as a page, in a file or in a notebook."""

    @abstractmethod
    def html(self) -> str:
        """One page that works offline."""

    def save(self, path: File, overwrite: bool = False) -> Path:
        """Write the page. Without `overwrite`, the only file that it replaces is another of fourfold's pages."""
        destination(path, overwrite, endings=HTML)
        return write(path, self.html(), overwrite)

    def _repr_html_(self) -> str:
        return shell.framed(self.html())


class Unsaved(Error):
    """The work was done, but a file could not be written. `result` is what the call would have returned."""

    result: Any


@contextmanager
def keeping(result: object) -> Iterator[None]:
    """A write that fails in here does not take `result` with it."""
    try:
        yield
    except Error as error:
        unsaved = Unsaved(error.reason)
        unsaved.result = result
        raise unsaved from error


def is_page(path: File) -> bool:
    return Path(str(path)).suffix.lower() in HTML


def destination(
    path: File, overwrite: bool = False, inputs: Iterable[object] = (), endings: tuple[str, ...] = ()
) -> Path:
    """Where `path` leads, if it may be written. Ask before slow work."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InputError(f"The output must be a file's name, such as page.html, not {shown(path)}.")
    try:
        found = Path(os.path.realpath(os.path.expanduser(path)))
        if not found.parent.is_dir() or not os.access(found.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: {found.parent} is not a folder that can be written to.")
        if found.exists() and not found.is_file():
            raise InputError(f"The output must be an ordinary file, and {path} is not. Give a name such as page.html.")
        read = (os.path.expanduser(each) for each in inputs if isinstance(each, str | os.PathLike))
        if found.exists() and any(os.path.exists(each) and found.samefile(each) for each in read):
            raise InputError(f"{path} is an input, which is never overwritten. Choose another name.")
        if endings and Path(path).suffix.lower() not in endings:
            raise InputError(f"{path} should end in {' or '.join(endings)}, which is what would be written to it.")
        if found.exists() and not overwrite:
            with found.open("rb") as file:
                if file.read(len(shell.OPENING)) not in (b"", shell.OPENING.encode()):
                    raise InputError(f"{path} exists. Pass --overwrite to replace it, or choose another name.")
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Choose another name.") from error
    return found


def write(path: File, text: str, overwrite: bool = False) -> Path:
    found = destination(path, overwrite)
    try:
        with drafting(found.parent, ".{}.fourfold-draft") as (draft, file):
            with suppress(OSError):  # a page holds the user's text, so one that was made private stays so
                shutil.copymode(found, draft)
            file.write(text.encode(errors="replace"))  # a file's name may hold a lone surrogate
            file.flush()
            os.fsync(file.fileno())
            draft.replace(found)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Free some space, or choose another folder.") from error
    return found
