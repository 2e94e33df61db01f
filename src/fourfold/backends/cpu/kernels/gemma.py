"""The kernels of AltUp's streams, of sparse gates and of Gemma 4's router."""

from fourfold.backends.cpu.kernels.arithmetic import mean_of, softmax, sum_of_products, variance
from fourfold.backends.cpu.kernels.functions import ACTIVATIONS
from fourfold.backends.cpu.kernels.ranking import Best, rank
from fourfold.backends.cpu.kernels.step import Float, Floats, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language.control import either, loop, vectors
from fourfold.backends.cpu.language.values import F32, Value, current, fma, intrinsic, maximum
from fourfold.spec import Activation


@kernel
def rescale(thread: Thread, rows: Table, width: Value, x: Matrix, like: Matrix, floor: Float, out: Matrix) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        own, wanted = (sum_of_products(width, each[row], each[row]) / width.to(F32) for each in (x, like))
        factor = intrinsic("sqrt", wanted / maximum(floor, own))
        for column in loop(0, width, lanes):
            (out[row] + column).store((x[row] + column).load(lanes) * factor)


@kernel
def mix_streams(
    thread: Thread, rows: Table, width: Value, x: Matrix, shares: Matrix, out: Matrix, *, streams: int
) -> None:
    """`width` is that of one stream."""
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width * streams):
        for column, mask in vectors(width, lanes):
            values = [(x[row] + stream * width + column).load(lanes) for stream in range(streams)]
            for stream, mixed in enumerate(values):
                for other, value in enumerate(values):
                    mixed = fma(value, shares[row][stream * streams + other], mixed)
                (out[row] + stream * width + column).store(mixed, mask)


@kernel
def correct_streams(
    thread: Thread,
    rows: Table,
    width: Value,  # of one stream
    streams: Value,
    predicted: Matrix,
    expected: Matrix,
    actual: Matrix,
    gains: Matrix,
    update: Matrix,
    out: Matrix,
) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width * streams):
        for stream in loop(streams):
            gain, start = gains[row][stream] + 1.0, stream * width
            for updated in either(given(update) & (stream > 0)):
                for column, mask in vectors(width, lanes):
                    surprise = (actual[row] + column).load(lanes) - (expected[row] + column).load(lanes)
                    y = fma(surprise, gain, (predicted[row] + start + column).load(lanes))
                    (out[row] + start + column).store(y + (update[row] + column).load(lanes) if updated else y, mask)


@kernel
def sparse_gate(
    thread: Thread, rows: Table, width: Value, x: Matrix, deviations: Float, out: Matrix, *, activation: Activation
) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        gate, mean = x[row], mean_of(x[row], width)
        cutoff = fma(intrinsic("sqrt", variance(gate, width, mean)), deviations, mean)
        for column in loop(0, width, lanes):
            y = ACTIVATIONS[activation](maximum(0.0, (gate + column).load(lanes) - cutoff))
            (out[row] + column).store(y * (gate + width + column).load(lanes))


@kernel
def route_by_softmax(
    thread: Thread, rows: Table, experts: Value, chosen: Value, logits: Matrix, scales: Floats, out: Matrix
) -> None:
    for row in thread.share_rows(rows.count, 16 * experts):
        best, ids, shares = Best(thread.scratch, chosen), out[row], out[row] + chosen
        for expert in loop(experts):
            best.offer(rank(logits[row][expert]), expert)
        best.trim()
        for place in loop(chosen):
            ids[place], shares[place] = best.ids[place], logits[row][best.ids[place]]
        softmax(shares, chosen)
        for place in loop(chosen):
            shares[place] *= scales[best.ids[place]]
