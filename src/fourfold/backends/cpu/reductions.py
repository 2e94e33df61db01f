"""The passes over a vocabulary that beam search makes at every step, as kernels that the caller runs by itself."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fourfold.backends.base import Logits
from fourfold.backends.cpu import compiler
from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.step import Matrix
from fourfold.backends.cpu.language.control import loop, vectors, when, while_
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import F32, Value, Variable, constant, intrinsic, maximum, select, zeros
from fourfold.backends.cpu.target import Target

_LANES = 32
_NEVER = float("-inf")


def _load(row: Pointer, column: Value, mask: Value | None) -> Value:
    part = (row + column).load(_LANES, mask)
    return part if mask is None else select(mask, part, _NEVER)


def log_sum_exp(arguments: Pointer, out: Pointer) -> None:
    rows, count, width = Matrix(arguments[0], arguments[1]), arguments[2], arguments[3]
    for index in loop(count):
        peaks, total = Variable(constant(F32, [_NEVER] * _LANES)), Variable(zeros(F32, _LANES))
        for column, mask in vectors(width, _LANES):
            peaks.set(maximum(_load(rows[index], column, mask), peaks))
        peak = peaks.reduce(maximum)
        for column, mask in vectors(width, _LANES):
            total += exp2((_load(rows[index], column, mask) - peak) * LOG2_E)
        out.view(F32)[index] = intrinsic("log", total.sum()) + peak


def best_of_each_row(arguments: Pointer, out: Pointer) -> None:
    """For each row, its `wanted` best tokens as words, or -1 past the last; then, after all the rows, their values."""
    rows, count, width, wanted = Matrix(arguments[0], arguments[1]), arguments[2], arguments[3], arguments[4]
    for index in loop(count):
        row, tokens = rows[index], out + index * wanted
        values = (out + count * wanted).view(F32) + index * wanted
        for rank in loop(wanted):
            tokens[rank], values[rank] = -1, _NEVER
        for column, mask in vectors(width, _LANES):
            candidates = Variable((_load(row, column, mask) > values[wanted - 1]).bits())
            for _ in while_(lambda: candidates.differs(0)):  # noqa: B023
                token = column + intrinsic("ctpop", (candidates & -candidates) - 1)
                candidates.set(candidates & (candidates - 1))
                rank = Variable(wanted - 1)
                with when(row[token] > values[rank]):
                    for _ in while_(lambda: (rank > 0) & (row[token] > values[maximum(rank - 1, 0)])):  # noqa: B023
                        tokens[rank], values[rank] = tokens[rank - 1], values[rank - 1]
                        rank.set(rank - 1)
                    tokens[rank], values[rank] = token, row[token]


class CpuReductions:
    def __init__(self, target: Target) -> None:
        self.target = target

    @cached_property
    def _kernels(self) -> list[Any]:
        signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        return [signature(compiler.address(kernel, self.target)) for kernel in (log_sum_exp, best_of_each_row)]

    def _run(self, kernel: int, rows: Logits, out: "array[Any]", *more: int) -> None:
        assert rows.dtype == np.float32 and rows.strides[1] == 4
        arguments = array("q", (rows.ctypes.data, rows.strides[0] // 4, *rows.shape, *more))
        self._kernels[kernel](arguments.buffer_info()[0], out.buffer_info()[0])

    def log_sum_exp(self, rows: Logits) -> list[float]:
        self._run(0, rows, out := array("f", bytes(4 * len(rows))))
        return out.tolist()

    def top(self, rows: Logits, count: int, offsets: Sequence[float]) -> tuple[list[float], list[int]]:
        found, width = len(rows) * count, rows.shape[1]
        self._run(1, rows, out := array("q", bytes(16 * found)), count)
        values = memoryview(out)[found:].cast("B").cast("f")
        ranked = sorted(
            (-values[place] - offsets[place // count], place // count * width + out[place])
            for place in range(found)
            if out[place] >= 0
        )[:count]
        return [-value for value, _ in ranked], [place for _, place in ranked]
