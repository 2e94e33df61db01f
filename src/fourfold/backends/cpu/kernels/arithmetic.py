"""The kernels of the ops in `model/arithmetic.py`."""

from fourfold.backends.cpu.kernels.step import Floats, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.language import F32, Pointer, Value, Variable, current, fma, vectors, zeros

SUM_LANES = 32  # several registers wide, so that a sum does not wait on each addition


def dot(x: Pointer, y: Pointer, width: Value) -> Value:
    total = Variable(zeros(F32, SUM_LANES))
    for column, mask in vectors(width, SUM_LANES):
        total.set(fma((x + column).load(SUM_LANES, mask), (y + column).load(SUM_LANES, mask), total))
    return total.sum()


@kernel
def multiply(thread: Thread, rows: Table, width: Value, x: Matrix, y: Matrix, out: Matrix, *, single: bool) -> None:
    """With `single`, a row of y is one number."""
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        for column, mask in vectors(width, lanes):
            factor = y[row][0] if single else (y[row] + column).load(lanes)
            (out[row] + column).store((x[row] + column).load(lanes) * factor, mask)


@kernel
def thin_linear(
    thread: Thread, rows: Table, outputs: Value, inputs: Value, x: Matrix, weight: Floats, out: Matrix
) -> None:
    for index in thread.share_rows(rows.count * outputs, inputs):
        row, output = index // outputs, index % outputs
        out[row][output] = dot(x[row], weight + output * inputs, inputs)
