"""The best few of a stream of scores, in memory that does not grow with the stream."""

from typing import Any

from fourfold.backends.cpu.language.control import loop, when
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import I32, I64, Value, Variable, constant, maximum, select, value, zeros

_LANES = 32
_LOWEST = -(2**31)


def rank(score: Value) -> Value:
    """A whole number that orders as the score does. NaN comes last, but is still better than nothing."""
    bits = (maximum(score, float("-inf")) + 0.0).view(I32)
    return (bits ^ (bits.shift_signed(31) & 0x7FFFFFFF)).to(I64)


class Best:
    """Keeps the `wanted` highest ranks, and of equal ones the first. They stay in the order in which they came."""

    def __init__(self, memory: Pointer, wanted: Value) -> None:
        self.wanted, self.count, self._bar = wanted, Variable(0), Variable(_LOWEST)
        self.ranks, self.ids = memory.view(I32), memory.view(I32) + self.words(wanted) // 2

    @staticmethod
    def words(wanted: Any) -> Any:
        """The memory that it needs. For values or integers."""
        return 4 * (wanted + _LANES)

    def offer(self, rank: Value, id: Value) -> None:
        with when(rank > self._bar):
            self.ranks[self.count], self.ids[self.count] = rank, id
            self.count += 1
            with when(self.count.equals(2 * self.wanted + _LANES)):
                self.trim()

    def trim(self) -> None:
        """Drop all but those that are wanted."""
        with when(self.count > self.wanted):
            (self.ranks + self.count).store(constant(I32, [_LOWEST] * _LANES))
            self._bar.set(_LOWEST)
            for bit in loop(32):  # the worst rank that is kept, a bit at a time
                trial = self._bar + (value(1 << 31) >> bit)
                self._bar.set(select(self._above(trial - 1) >= self.wanted, trial, self._bar))
            ties, kept = Variable(self.wanted - self._above(self._bar)), Variable(0)
            for index in loop(self.count):
                rank = self.ranks[index]
                self.ranks[kept], self.ids[kept] = rank, self.ids[index]
                tied = rank.equals(self._bar) & (ties > 0)
                kept += (tied | (rank > self._bar)).to(I64, signed=False)
                ties.set(ties - tied.to(I64, signed=False))
            self.count.set(kept)

    def _above(self, bar: Value) -> Value:
        counts = Variable(zeros(I32, _LANES))
        for start in loop(0, self.count, _LANES):
            counts += ((self.ranks + start).load(_LANES) > bar.to(I32)).to(I32)
        return -counts.sum().to(I64)
