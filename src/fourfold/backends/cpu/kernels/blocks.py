"""One block of a head's keys and values, made ready for all the tiles that read it, while they fetch the next."""

from collections.abc import Callable
from typing import NamedTuple

from fourfold.backends.cpu.kernels.codes import CODES, Packed
from fourfold.backends.cpu.kernels.functions import widen_bfloat16
from fourfold.backends.cpu.kernels.packed import base_words, key_units
from fourfold.backends.cpu.kernels.pages import Head
from fourfold.backends.cpu.language.control import loop, while_
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Index,
    Value,
    Variable,
    ceil_div,
    maximum,
    minimum,
    select,
    zeros,
)
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.batch import PAGE_TOKENS

KEY_BLOCK = 256
BLOCK_PAGES = KEY_BLOCK // PAGE_TOKENS
LINE = 4 * PAGE_TOKENS
_STREAMS, _RUN_BYTES, _WHOLE = 4, 4 * LINE, 1 << 12


def expanded_bytes(layout: HeadLayout) -> int:
    """Room for a block, and its bases, as float32."""
    return 4 * (KEY_BLOCK + PAGE_TOKENS) * (layout.key_channels + layout.channels) if layout.packing else 0


class Block:
    """Pages are numbered from its start. After them, predicted keys have one more: that of the others' bases."""

    def __init__(self, head: Head, number: Value, first: Value, stop: Value) -> None:
        self.layout, self.number, self.first, self.stop = head.layout, number, first, stop
        layout = self.layout
        self._keys, self._values = local(I64, BLOCK_PAGES + 1), local(I64, BLOCK_PAGES)
        self._key_units, self._value_units = local(F32, KEY_BLOCK + PAGE_TOKENS), local(F32, KEY_BLOCK)
        self._has_value_units = Variable(0)
        bases = local(I32, (layout.key_steps + 1) * PAGE_TOKENS)
        base_units = key_units(layout, bases.view(I8))
        if layout.predicted:
            base_units.store(zeros(I16, PAGE_TOKENS))
        for page in loop(first, stop):
            keys, values = head.keys(number * BLOCK_PAGES + page), head.values(number * BLOCK_PAGES + page)
            self._keys[page], self._values[page] = keys.address, values.address
            if layout.unit_bytes:
                self.key_units(page).store(self._units(key_units(layout, keys)))
            if layout.predicted:
                words = base_words(layout, keys)
                for step in range(layout.key_steps):
                    (bases + (step * PAGE_TOKENS) + page).store((words + step).load(1))
                base_units[page] = (words + layout.key_steps).view(I16)[0]
        if layout.predicted:
            self._keys[BLOCK_PAGES] = bases.address
            self.key_units(BLOCK_PAGES).store(self._units(base_units))

    def _units(self, at: Pointer) -> Value:
        if self.layout.packing:
            return widen_bfloat16(at.view(I16).load(PAGE_TOKENS)) * (1 / CODES[self.layout.kv].gain)
        return at.view(F32).load(PAGE_TOKENS)

    def read_value_units(self) -> None:
        """As late as can be, since the values may still be on their way."""
        layout = self.layout
        for page in loop(self.first, select(self._has_value_units > 0, 0, self.stop)) if layout.unit_bytes else ():
            units = self._units(self.values(page) + (layout.value_bytes - PAGE_TOKENS * layout.unit_bytes))
            self.value_units(page).store(minimum(maximum(units, 0.0), 1e30))  # unwritten slots may hold anything
        self._has_value_units.set(1)

    def keys(self, page: Index) -> Pointer:
        return Pointer(self._keys[page], I8)

    def values(self, page: Index) -> Pointer:
        return Pointer(self._values[page], I8)

    def key_units(self, page: Index) -> Pointer:
        return self._key_units + page * PAGE_TOKENS

    def value_units(self, page: Index) -> Pointer:
        return self._value_units + page * PAGE_TOKENS

    def expand(self, dot: Packed, room: Pointer) -> None:
        """Decode the block once, for many tiles. From now on its pages are those that `dot.plain` reads."""
        layout, free = self.layout, Variable(room.address)

        def move(addresses: Pointer, page: Value, lines: int) -> None:
            source, target = Pointer(addresses[page], I8), Pointer(free.get(), I8)
            for line in loop(0, lines * LINE, LINE):
                for column in range(0, LINE, 4 * dot.lanes):
                    for part, weights in enumerate(dot.expanded(source + line + column)):
                        (target + line * dot.parts + (part * LINE + column)).store(weights)
            addresses[page] = target.address
            free.set(free + lines * dot.parts * LINE)

        self.read_value_units()
        for page in loop(self.first, self.stop + int(layout.predicted)):
            move(self._keys, select(page < self.stop, page, BLOCK_PAGES), layout.key_steps)
        for page in loop(self.first, self.stop):
            move(self._values, page, layout.channels // dot.depth)


class Coming(NamedTuple):
    """A run of a head's pages, or what lies `shift` bytes after each of them."""

    first: Value
    pages: Value
    shift: Value


class Fetcher:
    """Prefetches one part of each of some pages, at an even pace over the work that comes before them.

    They are dealt to several streams, which memory serves faster than one.
    """

    def __init__(self, part: Callable[[Value], Pointer], size: int, coming: Coming, work: Value) -> None:
        """`work` is how many pages will be multiplied meanwhile."""
        self._addresses, self._size, self._runs = local(I64, BLOCK_PAGES), size, max(1, round(size / _RUN_BYTES))
        for page in loop(coming.pages):
            self._addresses[page] = part(coming.first + page).address + coming.shift
        pages = coming.pages
        self._last, self._stream_runs = pages * self._runs - 1, ceil_div(pages * self._runs, _STREAMS)
        self._cost = select(pages > 0, maximum(1, work * _WHOLE // maximum(self._stream_runs * _STREAMS, 1)), 1 << 60)
        self._turn, self._credit = Variable(0), Variable(0)

    def after(self, pages: float) -> None:
        """That many more pages have been multiplied."""
        self._credit += round(pages * _WHOLE)
        for _ in while_(lambda: self._credit >= self._cost):
            run = minimum(self._turn % _STREAMS * self._stream_runs + self._turn // _STREAMS, self._last).to(I32)
            stride, page = ceil_div(self._size, self._runs), run // self._runs
            at = Pointer(self._addresses[page.to(I64)], I8) + ((run - page * self._runs) * stride).to(I64)
            for line in range(0, stride, LINE):
                (at + line).prefetch()
            self._credit.set(self._credit - self._cost)
            self._turn += 1
