"""Hyper-connections: the weights with which a token's streams are read and mixed, and the mixing."""

from collections.abc import Callable

from fourfold.backends.cpu.kernels.arithmetic import SUM_LANES, divide_by_sum, softmax, sum_of_products
from fourfold.backends.cpu.kernels.functions import sigmoid
from fourfold.backends.cpu.kernels.step import Float, Floats, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language.control import either, loop, vectors
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import F32, Value, Variable, fma, intrinsic, select, value, zeros


def rms(x: Pointer, width: Value, eps: Value) -> Value:
    return intrinsic("sqrt", sum_of_products(width, x, x) / width.to(F32) + eps)


@kernel
def stream_weights(
    thread: Thread,
    rows: Table,
    count: Value,
    iterations: Value,
    guard: Float,
    eps: Float,
    width: Value,
    x: Matrix,
    projected: Matrix,
    base: Floats,
    scale: Floats,
    out: Matrix,
) -> None:
    for row in thread.share_rows(rows.count, width):
        weights, inverse = out[row], 1.0 / rms(x[row], width, eps)
        for index in loop(count * (count + 2)):
            factor = scale[select(index < 2 * count, index // count, 2)]
            weights[index] = factor * (projected[row][index] * inverse) + base[index]
        for index in loop(count):
            weights[index] = sigmoid(weights[index]) + guard
            weights[count + index] = 2.0 * sigmoid(weights[count + index])
        mixing = weights + 2 * count
        for source in loop(count):
            softmax(mixing + source * count, count)
        for index in loop(count * count):
            mixing[index] += guard
        for turn in loop(2 * iterations - 1):  # columns, then rows and columns in turn
            across = (turn % 2).equals(1)
            for line in loop(count):
                divide_by_sum(mixing + select(across, line * count, line), select(across, 1, count), count, guard)


def _blend(x: Pointer, weight: Callable[[Value], Value], count: Value, width: Value, mask: Value | None) -> Value:
    total = Variable(zeros(F32, SUM_LANES))
    for stream in loop(count):
        total.set(fma((x + stream * width).load(SUM_LANES, mask), weight(stream), total))
    return total.get()


@kernel
def read_streams(
    thread: Thread, rows: Table, width: Value, count: Value, x: Matrix, weights: Matrix, out: Matrix
) -> None:
    """With no weights, their mean."""
    for row in thread.share_rows(rows.count, count * width):
        for weighted in either(given(weights)):
            for column, mask in vectors(width, SUM_LANES):
                weight = weights[row].__getitem__ if weighted else lambda _: value(1.0)
                total = _blend(x[row] + column, weight, count, width, mask)
                (out[row] + column).store(total if weighted else total / count.to(F32), mask)


@kernel
def write_streams(
    thread: Thread, rows: Table, width: Value, count: Value, x: Matrix, update: Matrix, weights: Matrix, out: Matrix
) -> None:
    for task in thread.share_rows(rows.count * count, count * width):
        row, target = task // count, task % count
        share, mixing = weights[row][count + target], weights[row] + 2 * count + target
        for column, mask in vectors(width, SUM_LANES):
            mixed = _blend(x[row] + column, lambda source: mixing[source * count], count, width, mask)  # noqa: B023
            mixed = fma((update[row] + column).load(SUM_LANES, mask), share, mixed)
            (out[row] + target * width + column).store(mixed, mask)
