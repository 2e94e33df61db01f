"""Who holds which page of the window caches, which keep only a sequence's last few tokens."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from fourfold.backends.base import PageStore
from fourfold.batch import PAGE_TOKENS, pages_for
from fourfold.engine.pages import Ints

_FIRST_RESERVE = 16


@dataclass(slots=True)
class Window:
    """A table with an entry for every page of a sequence, of which only those from `first` on are held."""

    table: Ints = field(default_factory=lambda: array("i"))
    first: int = 0

    @property
    def held(self) -> Ints:
        return self.table[self.first :]


class WindowPool:
    """It never refuses a page: requests are admitted only when their windows will fit."""

    def __init__(self, store: PageStore, behind: int, limit: int = 2**31) -> None:
        self.store, self._behind, self.limit = store, behind, limit
        self._references: list[int] = []
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return len(self._references) - len(self._free)

    def reaching(self, position: int) -> range:
        """The pages that a token at the start of that position's page reads."""
        page = position // PAGE_TOKENS
        return range(max(0, page - pages_for(self._behind)), page)

    def pages_to_decode(self, tokens: int) -> int:
        """The most that one sequence holds: its window, the page that `trim` spares, and two being written."""
        return min(pages_for(tokens), pages_for(self._behind) + 3)

    def open(self, window: Window, start: int, stop: int) -> None:
        """Make those positions writable."""
        table, index = window.table, start // PAGE_TOKENS
        if not table:
            table += array("i", [0]) * index
            window.first = index
        if index < len(table) and self._references[shared := table[index]] > 1:
            table[index] = self._take()
            self.store.copy(shared, table[index])
            self._references[shared] -= 1
        table.extend(self._take() for _ in range(pages_for(stop) - len(table)))

    def trim(self, window: Window, position: int) -> None:
        """Give back what no token from `position` on reads. One more page stays, so that a few can be taken back."""
        first = min(self.reaching(position).start - 1, len(window.table))
        if first > window.first:
            self._drop(window.table[window.first : first])
            window.first = first

    def share(self, window: Window) -> Window:
        copy = Window(window.table[:], window.first)
        for page in copy.held:
            self._references[page] += 1
        return copy

    def release(self, window: Window) -> None:
        self._drop(window.held)
        window.table, window.first = array("i"), 0

    def recount(self, held: Iterable[Window]) -> None:
        """Start again with these windows alone, and free all other pages."""
        self._references = references = [0] * len(self._references)
        for window in held:
            for page in window.held:
                references[page] += 1
        self._free = [page for page in reversed(range(len(references))) if not references[page]]

    def _take(self) -> int:
        if not self._free:
            old = len(self._references)
            size = max(old + 1, min(self.limit, max(_FIRST_RESERVE, old + old // 2)))
            self.store.reserve(size)
            self._references += [0] * (size - old)
            self._free += reversed(range(old, size))
        self._references[page := self._free.pop()] = 1
        return page

    def _drop(self, pages: Ints) -> None:
        for page in reversed(pages):
            self._references[page] -= 1
            if not self._references[page]:
                self._free.append(page)
