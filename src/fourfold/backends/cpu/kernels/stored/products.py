"""Sends tokens through stored matrices. One scheme serves a plain matrix, a grouped one and a layer's experts.

Each row of the input has `parts` slots, and each slot goes through one matrix: a routed expert, or else the one with
the part's number. Slots are sorted by matrix into jobs, so that a matrix is read once for all its tokens, and one that
no token chose is not touched.
"""

from fourfold.backends.cpu.kernels.functions import ACTIVATIONS
from fourfold.backends.cpu.kernels.step import Bytes, Float, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.kernels.stored import floats, integers
from fourfold.backends.cpu.kernels.stored.strips import Format, Strip
from fourfold.backends.cpu.language.control import loop, vectors, when
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I32,
    I64,
    Value,
    Variable,
    ceil_div,
    current,
    maximum,
    minimum,
    select,
    value,
    zeros,
)
from fourfold.spec import Activation

JOB_WORDS = 3  # the matrix, the first of its sorted slots, and how many
MATRIX_WORDS = 3  # the addresses of its values and of its scales, and the row that it starts at


@kernel
def dispatch(
    thread: Thread, rows: Table, parts: Value, matrices: Value, most: Value, routes: Matrix, jobs: Table, slots: Table
) -> None:
    """A counting sort. A job has at most `most` slots. A slot that names no matrix is in none."""
    places = thread.scratch.view(I32)

    def matrix_of(slot: Value) -> Value:
        number = Variable(slot % parts)
        with when(given(routes)):
            named = routes[slot // parts][slot % parts]
            number.set(select((named >= 0.0) & (named < matrices.to(F32)), named.to(I64), matrices))
        return number.get()

    for _ in thread.share(value(1)):
        for number in loop(matrices + 1):
            places[number] = 0
        for slot in loop(rows.count * parts):
            places[matrix_of(slot)] += 1
        first, words = Variable(0), Variable(0)
        for number in loop(matrices):
            count = places[number]
            places[number], pieces = first, ceil_div(count, most)
            for piece in loop(pieces):
                start, stop = (count * each // pieces for each in (piece, piece + 1))
                for word, item in enumerate((number, first + start, stop - start)):
                    jobs.items[words + word] = item
                words += JOB_WORDS
            first += count
        places[matrices] = first
        for slot in loop(rows.count * parts):
            number = matrix_of(slot)
            slots.items[places[number]] = slot
            places[number] += 1
        jobs.items[-1] = words


@kernel
def multiply(
    thread: Thread,
    jobs: Table,
    slots: Table,
    parts: Value,
    matrices: Bytes,
    width: Value,
    outputs: Value,  # of one matrix
    height: Value,  # of a strip. It divides an FP8 tile's
    strips: Value,
    x: Matrix,
    part_stride: Value,  # in x. With 0, a row's slots share one input
    out: Matrix,
    *,
    stored: Format,
    integer: bool,
) -> None:
    inputs, results = (local(I64, floats.TOKENS) for _ in range(2))
    for task in thread.share(jobs.count // JOB_WORDS * strips):
        number, first, tokens = (jobs[task // strips * JOB_WORDS + word] for word in range(JOB_WORDS))
        values, scales, top = (matrices.view(I64)[number * MATRIX_WORDS + word] for word in range(MATRIX_WORDS))
        for token in loop(tokens):
            row, part = slots[first + token] // parts, slots[first + token] % parts
            inputs[token] = (x[row] + part * part_stride).address
            results[token] = (out[row] + (part * outputs - top)).address
        start = (top // height + task % strips) * height
        rows = maximum(start, top), minimum(start + height, top + outputs)
        strip = Strip(stored, Pointer(values, I8), Pointer(scales, I8), width, *rows, tokens, inputs, results)
        with when(strip.first < strip.stop):
            integers.multiply(strip) if integer else floats.multiply(strip, thread.scratch)


@kernel
def gate(
    thread: Thread,
    rows: Table,
    parts: Value,
    width: Value,
    limit: Float,
    gates: Matrix,
    ups: Matrix,
    routes: Matrix,  # if given, each part is weighed by its share
    out: Matrix,
    *,
    activation: Activation,
) -> None:
    lanes = current.target.lanes
    for slot in thread.share_rows(rows.count * parts, 4 * width):
        row, part, share = slot // parts, slot % parts, Variable(1.0)
        with when(given(routes)):
            share.set(routes[row][parts + part])
        for column, mask in vectors(width, lanes):
            opening, up = (minimum(limit, (each[row] + part * width + column).load(lanes)) for each in (gates, ups))
            inner = ACTIVATIONS[activation](opening) * maximum(-limit, up) * share
            (out[row] + part * width + column).store(inner, mask)


@kernel
def add_experts(
    thread: Thread, rows: Table, width: Value, parts: Value, routes: Matrix, x: Matrix, out: Matrix
) -> None:
    lanes = current.target.lanes
    for row in thread.share_rows(rows.count, parts * width):
        for column in loop(0, width, lanes):
            total = Variable(zeros(F32, lanes))
            for part in loop(parts):
                with when(routes[row][part] >= 0.0):
                    total += (x[row] + part * width + column).load(lanes)
            (out[row] + column).store(total)
