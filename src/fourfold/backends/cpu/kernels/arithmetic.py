"""Sums along a row, and the product of two."""

from functools import reduce
from operator import mul

from fourfold.backends.cpu.kernels.step import Matrix, Table, Thread, kernel
from fourfold.backends.cpu.language.control import loop, vectors
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import (
    F32,
    Index,
    Value,
    Variable,
    current,
    fma,
    intrinsic,
    maximum,
    select,
    value,
    zeros,
)

SUM_LANES = 32  # several registers wide, so that a sum does not wait on each addition


def mean_of(x: Pointer, width: Value) -> Value:
    total = Variable(zeros(F32, SUM_LANES))
    for column, mask in vectors(width, SUM_LANES):
        total += (x + column).load(SUM_LANES, mask)
    return total.sum() / width.to(F32)


def variance(x: Pointer, width: Value, mean: Value) -> Value:
    squares = Variable(zeros(F32, SUM_LANES))
    for column, mask in vectors(width, SUM_LANES):
        deviation = (x + column).load(SUM_LANES, mask) - mean
        deviation = deviation if mask is None else select(mask, deviation, 0.0)
        squares.set(fma(deviation, deviation, squares))
    return squares.sum() / width.to(F32)


def sum_of_products(width: Index, *factors: Pointer) -> Value:
    total = Variable(zeros(F32, SUM_LANES))
    for column, mask in vectors(width, SUM_LANES):
        *others, last = ((factor + column).load(SUM_LANES, mask) for factor in factors)
        total.set(fma(reduce(mul, others), last, total))
    return total.sum()


def softmax(x: Pointer, count: Value) -> None:
    """In place, for a few numbers."""
    highest = Variable(x[0])
    for index in loop(count):
        highest.set(maximum(x[index], highest))
    for index in loop(count):
        x[index] = intrinsic("exp", x[index] - highest)
    divide_by_sum(x, value(1), count, value(0.0))


def divide_by_sum(x: Pointer, stride: Value, count: Value, guard: Value) -> None:
    total = Variable(0.0)
    for index in loop(count):
        total += x[index * stride]
    for index in loop(count):
        x[index * stride] /= total + guard


@kernel
def multiply(thread: Thread, rows: Table, width: Value, x: Matrix, y: Matrix, out: Matrix, *, single: bool) -> None:
    """With `single`, a row of y is one number."""
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        for column, mask in vectors(width, lanes):
            factor = y[row][0] if single else (y[row] + column).load(lanes)
            (out[row] + column).store((x[row] + column).load(lanes) * factor, mask)
