"""The prefix cache in memory: whole pages of earlier sequences, and the windows at a few places in them.

A page is named by a digest of its tokens and of the name before it. The first name comes from everything else that
decides keys and values, so entries of different adapters, modes or salts never meet.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from fourfold.batch import PAGE_TOKENS
from fourfold.engine.pages import Ints, PagePool
from fourfold.engine.replay import Floors
from fourfold.engine.windows import Window, WindowPool

_ENTRY_BYTES = 256  # what Python spends on keeping one


def first_name(*identity: object) -> bytes:
    return blake2b(repr(identity).encode(), digest_size=16).digest()


def extend_names(names: list[bytes], tokens: Ints, pages: int) -> None:
    """`names[n]` stands for the first n pages. The hash is cryptographic, since callers choose the tokens."""
    for page in range(len(names) - 1, pages):
        content = tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS].tobytes()
        names.append(blake2b(names[page] + content, digest_size=16).digest())


@dataclass(slots=True)
class Saved:
    window: Window
    floors: Floors


class Prefixes:
    def __init__(self, pool: PagePool, windows: WindowPool, limit_bytes: int) -> None:
        self._pool, self._windows, self.limit_bytes = pool, windows, limit_bytes
        self.bytes = self.pages = 0
        self._pages: dict[bytes, int] = {}
        # Each page's name, and each name's windows, least recently used first. A page is always younger than those
        # that follow it, which hold it. Two sequences that ran together may leave two pages of one name.
        self._entries: OrderedDict[int | bytes, bytes | Saved] = OrderedDict()
        self._saved: OrderedDict[bytes, Saved] = OrderedDict()  # the windows among them

    def recover(self) -> None:
        """Become the pools' only holder, after a change to them or to this was cut short at any point.

        Only `_entries` is trusted: an entry is added once it is written and held, and removed before it is let go.
        """
        pages: dict[int, bytes] = {}
        windows: dict[bytes, Saved] = {}
        for key, entry in reversed(list(self._entries.items())):
            match key, entry:
                case bytes(name), Saved() as saved:
                    windows[name] = saved
                case int(page), bytes(name) if self._pool.follows(page, pages):
                    pages[page] = name
                case _:  # `add` had not yet reached the page before it
                    del self._entries[key]
        self._saved = OrderedDict(reversed(windows.items()))
        self._pages = {name: page for page, name in reversed(pages.items())}
        self.pages = len(pages)
        self.bytes = len(pages) * self._page_bytes + sum(map(self._size, self._saved.values()))
        self._pool.recount(pages)
        self._windows.recount(saved.window for saved in self._saved.values())

    def find(self, names: Sequence[bytes]) -> Ints:
        """A new table of the longest known start of those pages."""
        page = next((self._pages[name] for name in reversed(names) if name in self._pages), None)
        return self._pool.table_ending(page)

    def add(self, table: Ints, names: Sequence[bytes]) -> None:
        """Keep as many of a table's first pages as there are names, or as there is room for."""
        count = min(len(names), self.limit_bytes // self._page_bytes)
        for page, name in zip(reversed(table[:count]), reversed(names[:count]), strict=True):
            if page not in self._entries:
                self._pool.hold(page)
                self._entries[page] = name
                self.bytes, self.pages = self.bytes + self._page_bytes, self.pages + 1
            self._entries.move_to_end(page)
            self._pages[name] = page
        self._shrink()

    def find_windows(self, name: bytes) -> Saved | None:
        if saved := self._saved.get(name):
            self._entries.move_to_end(name)
            self._saved.move_to_end(name)
        return saved

    def add_windows(self, name: bytes, saved: Saved) -> None:
        """Take over the windows at the end of the page of that name."""
        if self.find_windows(name) or self._size(saved) > self.limit_bytes:
            return self._windows.release(saved.window)
        self._entries[name] = self._saved[name] = saved
        self.bytes += self._size(saved)
        self._shrink()

    def evict(self) -> bool:
        """Let go of the least recently used entry. False if there is none."""
        if not self._entries:
            return False
        self._forget(*self._entries.popitem(last=False))
        return True

    def free_pages(self, wanted: int) -> None:
        """Evict until the pool has that many. What running sequences hold would free nothing, so it stays."""
        entries, spared = self._entries, []
        while entries and self._pool.available < wanted:
            key, entry = entries.popitem(last=False)
            page = key if isinstance(key, int) else self._pages.get(key)
            if page is not None and self._pool.is_shared(page):
                spared.append((key, entry))
            else:
                self._forget(key, entry)
        for key, entry in reversed(spared):
            entries[key] = entry
            entries.move_to_end(key, last=False)

    def free_windows(self, most: int) -> None:
        """Evict saved windows until no more than that many window pages are in use."""
        while self._saved and self._windows.used > most:
            name = next(iter(self._saved))
            self._forget(name, self._entries.pop(name))

    @property
    def window_pages(self) -> int:
        return len({page for saved in list(self._saved.values()) for page in saved.window.held})

    def _forget(self, key: int | bytes, entry: bytes | Saved) -> None:
        if isinstance(key, bytes):
            saved = self._saved.pop(key)
            self.bytes -= self._size(saved)
            return self._windows.release(saved.window)
        assert isinstance(entry, bytes)
        if self._pages.get(entry) == key:
            del self._pages[entry]
        self.bytes, self.pages = self.bytes - self._page_bytes, self.pages - 1
        self._pool.let_go(key)

    @property
    def _page_bytes(self) -> int:
        return self._pool.store.page_bytes + _ENTRY_BYTES

    def _size(self, saved: Saved) -> int:
        table, first = saved.window.table, saved.window.first
        return (len(table) - first) * self._windows.store.page_bytes + table.itemsize * len(table) + _ENTRY_BYTES

    def _shrink(self) -> None:
        while self.bytes > self.limit_bytes:
            self.evict()
