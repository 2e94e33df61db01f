"""A forward pass over given tokens."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fourfold.engine.cache import Cache
from fourfold.engine.pages import Ints
from fourfold.engine.requests import History, Request

# Turns some of an input's output rows into as many smaller ones, given the input's index and the rows' positions.
Reducer = Callable[[NDArray[np.float32], int, range], NDArray[Any]]


class Pass(Request):
    read: range
    output: NDArray[Any]

    def __init__(self, tokens: Ints, source: Ints | None, read: range, index: int, reduce: Reducer | None) -> None:
        super().__init__(History(tokens, array("i")), source)
        self.read = self._wanted = read
        self.prompt_length = read.start + 1
        self._index, self._reduce = index, reduce

    def advance(self, rows: NDArray[np.float32], cache: Cache) -> None:
        read = self.read
        count = len(read) if self.pooled else len(rows)
        if self._reduce:
            rows = self._reduce(rows, self._index, read[:count])
        if count == len(self._wanted):
            self.output = rows.copy()
        else:
            first = read.start - self._wanted.start
            if not first:
                self.output = np.empty((len(read), *rows.shape[1:]), rows.dtype)
            self.output[first : first + count] = rows
        if count == len(read):
            cache.keep(self.histories[0], self._wanted.start)
        self.read = read[count:]
        self.done = not self.read

    def repair(self) -> None:
        self.done = not self.read
