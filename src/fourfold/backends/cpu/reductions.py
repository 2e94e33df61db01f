"""The passes over a vocabulary that choosing and scoring tokens make, as kernels that the caller runs by itself."""

import ctypes
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from fourfold.backends.base import Logits
from fourfold.backends.cpu import compiler
from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.step import Matrix
from fourfold.backends.cpu.language.control import either, loop, vectors, when, while_
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import (
    F32,
    F64,
    Value,
    Variable,
    constant,
    intrinsic,
    maximum,
    minimum,
    select,
    zeros,
)
from fourfold.backends.cpu.target import Target

_LANES = 32
_RUN = 1024  # values that are summed apart, or a large total would swallow the many small ones
_NEVER, _LOWEST = float("-inf"), float(np.finfo(np.float32).min)
_SIGNATURE = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)

Kernel = Callable[[Pointer, Pointer], None]


def _load(row: Pointer, column: Value, mask: Value | None) -> Value:
    part = (row + column).load(_LANES, mask)
    return part if mask is None else select(mask, part, _NEVER)


def _peak(row: Pointer, width: Value) -> Value:
    peaks = Variable(constant(F32, [_NEVER] * _LANES))
    for column, mask in vectors(width, _LANES):
        peaks.set(maximum(_load(row, column, mask), peaks))
    return peaks.reduce(maximum)


def log_sum_exp(arguments: Pointer, out: Pointer) -> None:
    rows, count, width = Matrix(arguments[0], arguments[1]), arguments[2], arguments[3]
    for index in loop(count):
        peak, total = _peak(rows[index], width), Variable(zeros(F32, _LANES))
        for start in loop(0, width, _RUN):
            part = Variable(zeros(F32, _LANES))
            for column, mask in vectors(minimum(width - start, _RUN), _LANES):
                part += exp2((_load(rows[index] + start, column, mask) - peak) * LOG2_E)
            total += part
        out.view(F32)[index] = intrinsic("log", total.sum()) + peak


def weights(arguments: Pointer, scale: Pointer) -> None:
    row, width = Pointer(arguments[0], F32), arguments[3]
    peak, factor = _peak(row, width), scale.view(F32)[0]
    for column, mask in vectors(width, _LANES):
        (row + column).store(exp2((_load(row, column, mask) - peak) * factor), mask)


def top(arguments: Pointer, numbers: Pointer) -> None:
    """`numbers` holds the scores of a heap, then their places, then each row's offset. The heap's root is its worst."""
    rows, count, width, wanted = Matrix(arguments[0], arguments[1]), arguments[2], arguments[3], arguments[4]
    scores, places, offsets = numbers.view(F64), numbers + wanted, numbers.view(F64) + 2 * wanted
    for index in loop(count):
        row, offset = rows[index], offsets[index]
        bar = Variable(_least_to_beat(scores[0], offset))
        for column, mask in vectors(width, _LANES):
            candidates = Variable((_load(row, column, mask) >= bar).bits())
            for _ in while_(lambda: candidates.differs(0)):  # noqa: B023
                token = column + intrinsic("ctpop", (candidates & -candidates) - 1)
                candidates.set(candidates & (candidates - 1))
                with when((score := row[token].to(F64) + offset) > scores[0]):
                    _replace_root(scores, places, wanted, score, index * width + token)
                    bar.set(_least_to_beat(scores[0], offset))


def _least_to_beat(score: Value, offset: Value) -> Value:
    return maximum((score - offset).to(F32), _LOWEST)


def _replace_root(scores: Pointer, places: Pointer, size: Value, score: Value, place: Value) -> None:
    """Of two equal scores, that of the later place is the worse. The new place is the latest."""
    hole, left = Variable(0), Variable(1)
    for _ in while_(lambda: left < size):
        right = minimum(left + 1, size - 1)
        tied = scores[right].equals(scores[left]) & (places[right] > places[left])
        child = select((scores[right] < scores[left]) | tied, right, left)
        for sinks in either(scores[child] < score):
            if sinks:
                scores[hole], places[hole] = scores[child], places[child]
                hole.set(child)
            left.set(2 * child + 1 if sinks else size)
    scores[hole], places[hole] = score, place


class CpuReductions:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._compiled: dict[Kernel, Callable[[int, int], None]] = {}

    def _run(self, kernel: Kernel, rows: Logits, numbers: "array[float]", *more: int) -> None:
        assert rows.dtype == np.float32 and rows.strides[1] == 4
        if kernel not in self._compiled:
            self._compiled[kernel] = _SIGNATURE(compiler.address(kernel, self.target))
        arguments = array("q", (rows.ctypes.data, rows.strides[0] // 4, *rows.shape, *more))
        self._compiled[kernel](arguments.buffer_info()[0], numbers.buffer_info()[0])

    def log_sum_exp(self, rows: Logits) -> list[float]:
        self._run(log_sum_exp, rows, out := array("f", bytes(4 * len(rows))))
        return out.tolist()

    def weights(self, row: Logits, temperature: float) -> Logits:
        self._run(weights, row[None], array("f", [LOG2_E / temperature]))
        return row

    def top(self, rows: Logits, count: int, offsets: Sequence[float]) -> tuple[list[float], list[int]]:
        self._run(top, rows, numbers := array("d", [*[_NEVER] * (2 * count), *offsets]), count)
        places = memoryview(numbers)[count : 2 * count].cast("B").cast("q")
        ranked = sorted([(-score, place) for score, place in zip(numbers, places, strict=False) if score > _NEVER])
        return [-cost for cost, _ in ranked], [place for _, place in ranked]
