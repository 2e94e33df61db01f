"""The kernels round a converted decoder's attention to its global cache."""

from fourfold.backends.cpu.kernels.arithmetic import sum_of_products
from fourfold.backends.cpu.kernels.functions import LOG2_E, exp2
from fourfold.backends.cpu.kernels.step import Bytes, Float, Floats, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.kernels.stored.floats import widened
from fourfold.backends.cpu.kernels.stored.strips import BITS
from fourfold.backends.cpu.language.control import loop, vectors, when
from fourfold.backends.cpu.language.values import (
    I32,
    Value,
    Variable,
    ceil_div,
    current,
    fma,
    maximum,
    minimum,
    select,
)

_ROWS = 16  # of a task, for which one head's weights stay in the processor's cache
_UNSEEN = -1e30


@kernel
def map_heads(
    thread: Thread,
    rows: Table,
    heads: Value,
    chosen: Bytes,  # int32: the head of x that each map reads
    inputs: Value,
    outputs: Value,
    x: Matrix,
    table: Bytes,
    bias: Floats,
    out: Matrix,
    *,
    unroll: int,  # divides `inputs`
    dtype: str,
) -> None:
    """The sums stay in the output, so that a lone token reads the weights once, in the order in which they lie."""
    lanes, line_bytes = current.target.lanes, outputs * (BITS[dtype] // 8)
    for task in thread.share(ceil_div(rows.count, _ROWS) * heads):
        head, first = task % heads, task // heads * _ROWS
        for row in loop(first, minimum(first + _ROWS, rows.count)):
            source, sums = x[row] + chosen.view(I32)[head] * inputs, out[row] + head * outputs
            for column, mask in vectors(outputs, lanes):
                (sums + column).store((bias + head * outputs + column).load(lanes, mask), mask)
            for start in loop(0, inputs, unroll):
                factors = [source[start + step].spread(lanes) for step in range(unroll)]
                lines = [table + (head * inputs + start + step) * line_bytes for step in range(unroll)]
                for column, mask in vectors(outputs, lanes):
                    total = (sums + column).load(lanes, mask)
                    for factor, line in zip(factors, lines, strict=True):
                        total = fma(factor, widened(dtype, line, column, mask), total)
                    (sums + column).store(total, mask)


@kernel
def blend(
    thread: Thread,
    positions: Table,
    heads: Value,
    dim: Value,
    places: Bytes,  # int32: each head's place among the readers, or -1
    first_seen: Value,  # the positions that see the sink
    last_seen: Value,
    scale: Float,
    near: Matrix,
    far: Matrix,
    far_totals: Matrix,
    plain: Matrix,
    q: Matrix,
    far_key: Floats,
    far_bias: Floats,
    sink_key: Floats,
    sink_value: Floats,
    out: Matrix,
) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(positions.count, heads * dim):
        sees_sink = (positions[row] >= first_seen) & (positions[row] <= last_seen)
        for head in loop(heads):
            at, reads, place = head * dim, places.view(I32)[head] >= 0, maximum(places.view(I32)[head], 0)
            distant = Variable(_UNSEEN)
            with when(reads):
                common = fma(sum_of_products(dim, plain[row] + at, far_key + place * dim), scale, far_bias[place])
                distant.set(far_totals[row][place] + common)
            sink = select(sees_sink, sum_of_products(dim, q[row] + at, sink_key + at) * scale, _UNSEEN)
            totals = [near[row][heads * dim + head], sink, distant.get()]
            highest = maximum(maximum(totals[0], totals[1]), totals[2])
            shares = [exp2((total - highest).spread(lanes) * LOG2_E) for total in totals]
            inverse = 1.0 / (shares[0] + shares[1] + shares[2])
            outputs = near[row] + at, sink_value + at, far[row] + place * dim
            for channel, mask in vectors(dim, lanes):
                first, second, third = ((each + channel).load(lanes, mask) for each in outputs)
                mixed = fma(third, shares[2], fma(second, shares[1], first * shares[0]))
                (out[row] + at + channel).store(mixed * inverse, mask)
