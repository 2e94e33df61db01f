"""The kernel that writes packed pages, as `model/packed.py` defines them."""

from operator import or_

from fourfold.backends.cpu.kernels.codes import CODES
from fourfold.backends.cpu.kernels.functions import bfloat16_bits
from fourfold.backends.cpu.kernels.pages import Group, Head
from fourfold.backends.cpu.kernels.step import Bytes, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.language.control import loop, vectors, when
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I16,
    I32,
    Index,
    Value,
    Variable,
    constant,
    fma,
    maximum,
    select,
    value,
    zeros,
)
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.batch import PAGE_TOKENS
from fourfold.spec.packing import CHANNELS, GAINS, LEAST_UNIT, PACKINGS, hartley, padded

_UNROLLED_RUNS = 4


def rotated(x: Pointer, dim: int) -> Pointer:
    """A rotated and padded copy of a vector."""
    runs = padded(dim) // CHANNELS
    spread, out, weights = local(F32, padded(dim)), local(F32, padded(dim)), local(F32, runs + 1)
    weights.store(constant(F32, [*hartley(runs), 0.0]))
    for channel, mask in vectors(dim, CHANNELS):
        run = (x + channel).load(CHANNELS, mask)
        for span in (1, 2, 4, 8):
            signs = constant(F32, [-1.0 if lane & span else 1.0 for lane in range(CHANNELS)])
            run = fma(run, signs, run.shuffle(lane ^ span for lane in range(CHANNELS)))
        (spread + channel).store(run)
    for row in map(value, range(runs)) if runs <= _UNROLLED_RUNS else loop(runs):
        total = zeros(F32, CHANNELS)
        for column in range(runs):
            total = fma((spread + column * CHANNELS).load(CHANNELS), weights[row * column % runs], total)
        (out + row * CHANNELS).store(total)
    return out


def _unit(x: Pointer, width: int, kv: str) -> Value:
    """The unit in which the vector rounds best, which a bfloat16 holds."""
    peaks, largest = PACKINGS[kv].peaks, Variable(zeros(F32, CHANNELS))
    for channel in loop(0, width, CHANNELS):
        largest.set(maximum(largest, abs((x + channel).load(CHANNELS))))
    shares = constant(F32, [1 / peaks[index % len(peaks)] for index in range(CHANNELS)])
    units = local(F32, CHANNELS)
    units.store((bfloat16_bits(maximum(LEAST_UNIT, shares * largest.reduce(maximum))) << 16).view(F32))
    best, least = Variable(units[0]), Variable(float("inf"))
    for index in loop(len(peaks)) if len(peaks) > 1 else ():
        inverse, size, squares = 1.0 / units[index], units[index] / units[0], Variable(zeros(F32, CHANNELS))
        for channel in loop(0, width, CHANNELS):
            scaled = abs((x + channel).load(CHANNELS)) * inverse
            miss = scaled - abs(CODES[kv].round(scaled))
            squares.set(fma(miss, miss, squares))
        error = squares.sum() * (size * size)
        best.set(select(error < least, units[index], best))
        least.set(select(error < least, error, least))
    return best.get()


class _Key:
    """Where one key's words lie, and its unit."""

    def __init__(self, layout: HeadLayout, words: Pointer, stride: int, unit: Pointer) -> None:
        self.layout, self.code, self.unit = layout, CODES[layout.kv], unit
        self._words, self._stride = words.view(I32), stride
        self._places = constant(I32, [self.code.place(lane % layout.depth) for lane in range(CHANNELS)])  # type: ignore[misc]

    def _word(self, channel: Value, later: Index) -> Pointer:
        return self._words + (channel // self.layout.depth + later) * self._stride

    def write(self, x: Pointer) -> None:
        layout, unit = self.layout, _unit(x, self.layout.key_channels, self.layout.kv)
        self.unit[0], inverse = unit.view(I32) >> 16, 1.0 / unit
        for channel in loop(0, layout.key_channels, CHANNELS):
            codes = self.code.encode((x + channel).load(CHANNELS) * inverse) << self._places
            for later, word in enumerate(codes.split(layout.depth)):
                self._word(channel, later).store(word.reduce(or_))

    def add_to(self, total: Pointer, gain: Value | float) -> None:
        depth, factor = self.layout.depth, (self.unit[0].to(I32) << 16).view(F32) * gain
        lanes = constant(I32, range(CHANNELS))
        for channel in loop(0, self.layout.key_channels, CHANNELS):
            words = self._word(channel, 0).load(1)
            for later in range(1, CHANNELS // depth):
                words = select(lanes >= later * depth, self._word(channel, later).load(1), words)
            numbers = self.code.decode((words >> self._places & (1 << self.code.bits) - 1).to(I8))
            (total + channel).store(fma(numbers, factor, (total + channel).load(CHANNELS)))


@kernel
def store_packed(
    thread: Thread,
    groups: Table,  # split only between pages, whose tokens share words and predictions
    tokens: Table,
    passing_pages: Matrix,
    pool: Bytes,
    offset: Value,
    page_bytes: Value,
    heads: Value,
    k: Matrix,
    v: Matrix,
    *,
    layout: HeadLayout,
) -> None:
    prediction = local(F32, layout.key_channels)
    for task in thread.share(groups.count // Group.WORDS * heads):
        group, number = Group(groups, task // heads), task % heads
        head = Head(thread, layout, pool, offset, page_bytes, number, group, passing_pages)
        for index in loop(group.rows):
            row, position = group.row + index, group.position + index
            page, slot = position // PAGE_TOKENS, position % PAGE_TOKENS
            keys, key = head.keys(page), rotated(k[row] + number * layout.key_dim, layout.key_dim)
            if layout.predicted:
                _subtract_prediction(layout, keys, slot, key, prediction, index.equals(0))
            _slot(layout, keys, slot).write(key)
            _write_value(layout, head.values(page), slot, rotated(v[row] + number * layout.value_dim, layout.value_dim))


def key_units(layout: HeadLayout, keys: Pointer) -> Pointer:
    return (keys + 4 * PAGE_TOKENS * layout.key_steps).view(I16)


def base_words(layout: HeadLayout, keys: Pointer) -> Pointer:
    """Its unit follows them."""
    return (key_units(layout, keys) + PAGE_TOKENS).view(I32)


def _slot(layout: HeadLayout, keys: Pointer, slot: Value) -> _Key:
    return _Key(layout, keys + 4 * slot, PAGE_TOKENS, key_units(layout, keys) + slot)


def _subtract_prediction(
    layout: HeadLayout, keys: Pointer, slot: Value, key: Pointer, prediction: Pointer, afresh: Value
) -> None:
    """The prediction comes from the page's bytes alone. Unless `afresh`, it is the previous slot's, to be updated."""
    words, gains = base_words(layout, keys), local(F32, PAGE_TOKENS)
    base, afresh = _Key(layout, words, 1, (words + layout.key_steps).view(I16)), afresh | slot.equals(0)
    gains.store(constant(F32, GAINS))
    with when(slot.equals(0)):
        base.write(key)
    with when(afresh):
        prediction.store(zeros(F32, layout.key_channels))
        base.add_to(prediction, 1.0)
    for earlier in loop(select(afresh, 0, slot - 1), slot):
        _slot(layout, keys, earlier).add_to(prediction, gains[earlier])
    for channel in loop(0, layout.key_channels, CHANNELS):
        (key + channel).store((key + channel).load(CHANNELS) - (prediction + channel).load(CHANNELS))


def _write_value(layout: HeadLayout, values: Pointer, slot: Value, x: Pointer) -> None:
    code, unit = CODES[layout.kv], _unit(x, layout.channels, layout.kv)
    (values + (layout.value_bytes - 2 * PAGE_TOKENS)).view(I16)[slot], inverse = unit.view(I32) >> 16, 1.0 / unit
    words, place = values.view(I32) + slot // layout.depth * CHANNELS, value(code.place(slot % layout.depth))
    others = ~(value((1 << code.bits) - 1) << place).to(I32)
    for channel in loop(0, layout.channels, CHANNELS):
        codes = code.encode((x + channel).load(CHANNELS) * inverse) << place.to(I32)
        run = words + channel * (PAGE_TOKENS // layout.depth)
        run.store(run.load(CHANNELS) & others | codes)
