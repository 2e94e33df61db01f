"""The kernels that work on one row at a time."""

from fourfold.backends.cpu.kernels.arithmetic import SUM_LANES, mean_of, variance
from fourfold.backends.cpu.kernels.functions import ACTIVATIONS, widen_bfloat16
from fourfold.backends.cpu.kernels.step import Bytes, Float, Floats, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language.control import either, loop, vectors, when
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import F16, F32, I16, Value, Variable, current, intrinsic, maximum, select
from fourfold.spec import Activation, Pooling


@kernel
def lookup(
    thread: Thread,
    ids: Table,
    table: Bytes,
    length: Value,  # later ids read the first row
    width: Value,
    scale: Float,
    offset: Value,
    addend: Matrix,
    out: Matrix,
    *,
    dtype: str,
) -> None:
    lanes = current.target.lanes
    entries = table.view({"float32": F32, "float16": F16, "bfloat16": I16}[dtype])
    for row in thread.share_rows(ids.count, width):
        entry = entries + select(ids[row] + offset < length, ids[row] + offset, 0) * width
        for column in loop(0, width, lanes):
            stored = (entry + column).load(lanes)
            x = Variable((widen_bfloat16(stored) if dtype == "bfloat16" else stored.to(F32)) * scale)
            with when(given(addend)):
                x += (addend[row] + column).load(lanes)
            (out[row] + column).store(x)


@kernel
def add(thread: Thread, rows: Table, width: Value, x: Matrix, y: Matrix, out: Matrix) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        for column in loop(0, width, lanes):
            (out[row] + column).store((x[row] + column).load(lanes) + (y[row] + column).load(lanes))


@kernel
def select_rows(thread: Thread, read: Table, width: Value, x: Matrix, out: Matrix) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(read.count, width):
        source = x[read[row]]
        for column in loop(0, width, lanes):
            (out[row] + column).store((source + column).load(lanes))


@kernel
def activate(
    thread: Thread, rows: Table, width: Value, x: Matrix, out: Matrix, *, activation: Activation, gated: bool
) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        for column in loop(0, width, lanes):
            y = ACTIVATIONS[activation]((x[row] + column).load(lanes))
            (out[row] + column).store(y * (x[row] + width + column).load(lanes) if gated else y)


def normalize_run(
    x: Pointer, out: Pointer, width: Value, weight: Pointer, bias: Pointer, centred: Value, eps: Value, offset: Value
) -> None:
    mean = Variable(0.0)
    with when(centred > 0):
        mean.set(mean_of(x, width))
    factor, lanes = 1.0 / intrinsic("sqrt", variance(x, width, mean) + eps), current.target.lanes
    for biased in either(given(bias)):
        for column, mask in vectors(width, lanes):
            y = ((x + column).load(lanes) - mean) * factor * ((weight + column).load(lanes) + offset)
            (out + column).store(y + (bias + column).load(lanes) if biased else y, mask)


@kernel
def normalize(
    thread: Thread,
    rows: Table,
    width: Value,
    run: Value,
    x: Matrix,
    weight: Floats,
    bias: Floats,
    centred: Value,
    eps: Float,
    offset: Float,
    out: Matrix,
) -> None:
    for row in thread.share_rows(rows.count, width):
        for start in loop(0, width, run):
            normalize_run(x[row] + start, out[row] + start, run, weight, bias, centred, eps, offset)


@kernel
def rotation(thread: Thread, positions: Table, frequencies: Floats, pairs: Value, scale: Float, out: Matrix) -> None:
    for row in thread.share_rows(positions.count, pairs * 64):
        for pair in loop(pairs):
            angle = positions[row].to(F32) * frequencies[pair]
            out[row][pair] = intrinsic("cos", angle) * scale
            out[row][pairs + pair] = intrinsic("sin", angle) * scale


@kernel
def rotate(
    thread: Thread, rows: Table, width: Value, head_dim: Value, pairs: Value, x: Matrix, rotation: Matrix, out: Matrix
) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        for head in loop(0, width, head_dim):
            source, target = x[row] + head, out[row] + head
            for pair, mask in vectors(pairs, lanes):
                cos, sin = (rotation[row] + pair).load(lanes), (rotation[row] + pairs + pair).load(lanes)
                first, second = (source + pair).load(lanes), (source + pairs + pair).load(lanes)
                (target + pair).store(first * cos - second * sin, mask)
                (target + pairs + pair).store(second * cos + first * sin, mask)
            for channel in loop(2 * pairs, head_dim):
                target[channel] = source[channel]


@kernel
def merge(
    thread: Thread,
    rows: Table,
    heads: Value,
    dim: Value,
    part: Matrix,
    denominators: Bytes,  # for each part, the address and the stride of its log denominators
    out: Matrix,
    *,
    parts: int,
) -> None:
    """Write one part's columns of the merged output."""
    words, lanes = denominators.view(thread.job.element), current.target.lanes
    for row in thread.share_rows(rows.count, heads * dim):
        for head in loop(heads):
            own, total = part[row][heads * dim + head], Variable(0.0)
            for other in range(parts):
                total += intrinsic("exp", Matrix(words[2 * other], words[2 * other + 1])[row][head] - own)
            for channel, mask in vectors(dim, lanes):
                column = head * dim + channel
                (out[row] + column).store((part[row] + column).load(lanes) / total, mask)


@kernel
def pool(thread: Thread, ends: Table, width: Value, x: Matrix, out: Matrix, *, pooling: Pooling) -> None:
    """`ends` holds the row after each sequence's last."""
    for sequence in thread.share(ends.count):
        start, stop = select(sequence > 0, ends[sequence - 1], 0), ends[sequence]
        count = (stop - start).to(F32)
        for column, mask in vectors(width, SUM_LANES):
            result = Variable((x[stop - 1 if pooling == "last" else start] + column).load(SUM_LANES))
            if pooling not in ("first", "last"):
                for row in loop(start + 1, stop):
                    new = (x[row] + column).load(SUM_LANES)
                    new = new * (row - start + 1).to(F32) if pooling == "weighted_mean" else new
                    result.set(maximum(new, result) if pooling == "max" else result + new)
            divisors = {"mean": count, "mean_sqrt": intrinsic("sqrt", count), "weighted_mean": count * (count + 1) / 2}
            (out[sequence] + column).store(result / divisors.get(pooling, 1.0), mask)
