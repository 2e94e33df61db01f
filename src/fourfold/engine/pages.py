"""Who holds which page of the KV cache."""

from array import array
from collections.abc import Container, Iterable
from heapq import heappop, heappush
from typing import TypeAlias

from fourfold.backends.base import PageStore
from fourfold.batch import PAGE_TOKENS, pages_for

Ints: TypeAlias = array  # of int32; Python 3.11 cannot subscript it

_NO_PAGE = -1
_FIRST_RESERVE = 16


class PagePool:
    """Hands out the lowest free pages, so that a prompt's are consecutive and the memory in use stays compact.

    Pages form a tree. Each holds a reference to the page before it, and a page table holds one to its last page
    alone, so sharing a table costs the same however long it is.
    """

    def __init__(self, store: PageStore, limit: int) -> None:
        self.store, self.limit = store, limit
        self._references: list[int] = []
        self._previous: list[int] = []
        self._free: list[int] = []  # a heap

    @property
    def used(self) -> int:
        return len(self._references) - len(self._free)

    @property
    def available(self) -> int:
        return self.limit - self.used

    def extend(self, table: Ints, tokens: int) -> None:
        """Give a table room for that many tokens. The caller has checked that the pages are available."""
        count = pages_for(tokens) - len(table)
        if count > len(self._free):
            self._grow(count)
        for _ in range(count):
            table.append(self._take(table[-1] if table else _NO_PAGE))  # the table's reference passes to the new page

    def open(self, table: Ints, position: int) -> bool:
        """Make a table's next position writable: add a page, or copy a shared one. False if no page is left."""
        index = position // PAGE_TOKENS
        if index < len(table) and self._references[table[index]] == 1:
            return True
        if not self._free:
            if not self.available:
                return False
            self._grow(1)
        if index == len(table):
            table.append(self._take(table[-1]))
            return True
        shared = table[index]
        previous = self._previous[shared]
        table[index] = self._take(previous)
        self.store.copy(shared, table[index])
        self._references[shared] -= 1
        if previous != _NO_PAGE:
            self._references[previous] += 1
        return True

    def share(self, table: Ints, pages: int | None = None) -> Ints:
        """A second table of the same pages, or of the first few."""
        copy = table[:pages]
        if copy:
            self._references[copy[-1]] += 1
        return copy

    def release(self, table: Ints) -> None:
        """Empty a table, and free the pages that nothing else holds."""
        page = table[-1] if table else _NO_PAGE
        del table[:]
        self.let_go(page)

    def table_ending(self, page: int | None) -> Ints:
        """A new table of a page and all those before it."""
        table = array("i")
        if page is not None:
            self.hold(page)
            while page != _NO_PAGE:
                table.append(page)
                page = self._previous[page]
        table.reverse()
        return table

    def hold(self, page: int) -> None:
        self._references[page] += 1

    def is_shared(self, page: int) -> bool:
        return self._references[page] > 1

    def follows(self, page: int, pages: Container[int]) -> bool:
        """Whether the page before it, if there is one, is among those."""
        return self._previous[page] == _NO_PAGE or self._previous[page] in pages

    def let_go(self, page: int) -> None:
        while page != _NO_PAGE:
            self._references[page] -= 1
            if self._references[page]:
                break
            heappush(self._free, page)
            page = self._previous[page]

    def recount(self, held: Iterable[int]) -> None:
        """Start again with one hold on each of these pages, among which are all those before them."""
        size = len(self._references)
        self._previous += [_NO_PAGE] * (size - len(self._previous))  # growing may have been interrupted
        self._references = references = [0] * size
        for page in held:
            references[page] += 1
            if self._previous[page] != _NO_PAGE:
                references[self._previous[page]] += 1
        self._free = [page for page in range(size) if not references[page]]

    def _take(self, previous: int) -> int:
        page = heappop(self._free)
        self._references[page], self._previous[page] = 1, previous
        return page

    def _grow(self, wanted: int) -> None:
        """Growing may copy the whole store, so it doubles."""
        assert wanted <= self.available
        old = len(self._references)
        size = min(self.limit, max(self.used + wanted, 2 * old, _FIRST_RESERVE))
        self.store.reserve(size)
        self._references += [0] * (size - old)
        self._previous += [_NO_PAGE] * (size - old)
        self._free += range(old, size)  # larger than all the others, so it is still a heap
