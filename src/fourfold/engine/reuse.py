"""Moves sequences' pages and windows into the prefix cache and out again, through memory and the disk."""

import struct

import numpy as np

from fourfold.batch import PAGE_TOKENS
from fourfold.engine.pages import PagePool
from fourfold.engine.prefix_folder import PrefixFolder
from fourfold.engine.prefixes import Prefixes, Saved, extend_names
from fourfold.engine.replay import Mode, Replay, resume
from fourfold.engine.requests import History
from fourfold.engine.windows import Window, WindowPool

_FLOORS = struct.Struct("<ii")


class Reuse:
    def __init__(self, pool: PagePool, windows: WindowPool, memory_bytes: int, folder: PrefixFolder | None) -> None:
        self._pool, self._windows, self._folder = pool, windows, folder
        self.memory = Prefixes(pool, windows, memory_bytes)

    def share_pages(self, history: History, most: int) -> None:
        """Start a sequence's table with the pages that memory holds of its first `most`."""
        extend_names(history.names, history.tokens, most)
        history.pages = self.memory.find(history.names[1 : most + 1])

    def load_pages(self, history: History, found: int, most: int) -> int:
        """Fill the pages after the first `found` from the disk, as far as it goes. Returns how many now are filled."""
        while self._folder and found < most and (data := self._folder.read(_page_file(history, found + 1))) is not None:
            self._pool.store.write([history.pages[found]], np.frombuffer(data, np.uint8)[None])
            found += 1
        self.memory.add(history.pages, history.names[1 : found + 1])
        return found

    def restore_windows(self, history: History, replay: Replay, mode: Mode) -> Replay:
        """Give a sequence the latest saved windows that spare it any of its replay, and return the shorter plan."""
        for pages in range(replay.kept // PAGE_TOKENS, replay.start // PAGE_TOKENS, -1):
            position, saved = pages * PAGE_TOKENS, self.memory.find_windows(history.names[pages])
            if saved and (shorter := resume(replay, mode, position, saved.floors)):
                history.window = self._windows.share(saved.window)
                return shorter
            data = self._folder.read(_windows_file(history, pages)) if self._folder and not saved else None
            if data and (shorter := resume(replay, mode, position, _FLOORS.unpack_from(data))):
                reached = self._windows.reaching(position)
                self._windows.open(history.window, reached.start * PAGE_TOKENS, position)
                contents = np.frombuffer(data, np.uint8, offset=_FLOORS.size).reshape(len(reached), -1)
                self._windows.store.write(history.window.held, contents)
                return shorter
        return replay

    def save(self, history: History, pages: int) -> None:
        """Keep a sequence's first pages in memory, and its windows at each of its marks that it has reached."""
        extend_names(history.names, history.tokens, pages)
        for mark in history.marks:
            if mark <= pages and (saved := self._windows_held(history, mark)):
                self.memory.add_windows(history.names[mark], Saved(self._windows.share(saved.window), saved.floors))
        self.memory.add(history.pages, history.names[1 : pages + 1])

    def persist(self, history: History, pages: int) -> None:
        """Write to the disk what `save` kept."""
        folder = self._folder
        if folder is None:
            return
        count = min(pages, folder.limit_bytes // max(1, self._pool.store.page_bytes))
        files = [_page_file(history, index + 1) for index in range(count)]
        for file, page in zip(files, history.pages, strict=False):
            if not folder.has(file) and not folder.write(file, self._pool.store.read([page]).ravel()):
                break
        for mark in (mark for mark in history.marks if mark <= count):
            files.append(file := _windows_file(history, mark))
            saved = self._windows_held(history, mark) or self.memory.find_windows(history.names[mark])
            if saved and not folder.has(file):
                folder.write(file, _FLOORS.pack(*saved.floors) + self._windows.store.read(saved.window.held).tobytes())
        folder.used(files)

    def _windows_held(self, history: History, mark: int) -> Saved | None:
        """A view of a sequence's windows after that many pages, if it has got there and still holds them."""
        window, first = history.window, self._windows.reaching(mark * PAGE_TOKENS).start
        if window.first <= first and mark <= len(window.table):
            return Saved(Window(window.table[:mark], first), history.replay.floors)
        return None


def _page_file(history: History, pages: int) -> str:
    return f"{history.names[pages].hex()}.page"


def _windows_file(history: History, pages: int) -> str:
    return f"{history.names[pages].hex()}.windows"
