"""The kernels of AltUp's streams, of sparse gates and of Gemma 4's router."""

from fourfold.backends.cpu.kernels.arithmetic import dot, mean_of, variance
from fourfold.backends.cpu.kernels.functions import ACTIVATIONS
from fourfold.backends.cpu.kernels.step import Float, Floats, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language.control import either, loop, vectors, when
from fourfold.backends.cpu.language.values import F32, I32, Value, Variable, constant, current, fma, intrinsic, maximum
from fourfold.spec import Activation


@kernel
def rescale(thread: Thread, rows: Table, width: Value, x: Matrix, like: Matrix, floor: Float, out: Matrix) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, width):
        own, wanted = (dot(each[row], each[row], width) / width.to(F32) for each in (x, like))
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
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, experts * experts // lanes):
        scores, ids, shares = logits[row], out[row], out[row] + chosen
        found, peak = Variable(0), Variable(float("-inf"))
        for expert in loop(experts):
            own, better = scores[expert], Variable(0)
            for column, mask in vectors(experts, lanes):
                others = (scores + column).load(lanes)
                earlier = constant(I32, range(lanes)) < (expert - column).to(I32)
                beats = (others > own) | (others.equals(own) & earlier)
                better += intrinsic("ctpop", (beats if mask is None else beats & mask).bits())
            with when((better < chosen) & (found < chosen)):  # nothing beats a NaN, so too many may qualify
                ids[found], shares[found] = expert.to(F32), own
                peak.set(maximum(own, peak))
                found += 1
        total = Variable(0.0)
        for place in loop(chosen):
            shares[place] = intrinsic("exp", shares[place] - peak)
            total += shares[place]
        for place in loop(chosen):
            shares[place] = shares[place] / total * scales[ids[place].to(I32)]
