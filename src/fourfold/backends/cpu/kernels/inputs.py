"""The first half of a linear op: normalise each row and put it in the form that the tiles multiply."""

from functools import reduce
from operator import add
from typing import Any

from fourfold.backends.cpu.kernels.dots import Int8, Int16, dot_for
from fourfold.backends.cpu.kernels.functions import ROUNDER
from fourfold.backends.cpu.kernels.rowwise import normalize_run
from fourfold.backends.cpu.kernels.step import Float, Floats, Matrix, Table, Thread, given, kernel
from fourfold.backends.cpu.language.control import cases, loop, when
from fourfold.backends.cpu.language.pointers import Pointer
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I16,
    I32,
    Value,
    Variable,
    constant,
    current,
    fma,
    intrinsic,
    maximum,
    minimum,
    round_up,
    select,
    zeros,
)
from fourfold.spec import Precision

BLOCK = 64  # inputs are padded to whole blocks, and int8 and int4 rotate each block by a Hadamard matrix
_SMALLEST = 1e-18  # unit. Its square is still a normal number
_MULTIPLIER = 128
HEADER = 64  # bytes before a row's inputs. The first four are its scale


@kernel
def prepare(
    thread: Thread,
    rows: Table,
    width: Value,
    x: Matrix,
    norm_weight: Floats,
    norm_bias: Floats,
    centred: Value,
    eps: Float,
    offset: Float,
    balance: Floats,  # a factor for each channel, which int16 may lack. For int8 and int4, then a term to add
    out: Matrix,
    *,
    precision: Precision,
) -> None:
    dot, padded = dot_for(precision, current.target), round_up(width, BLOCK)
    normalised, rotated = thread.scratch.view(F32), thread.scratch.view(F32) + padded
    for row in thread.share_rows(rows.count, width):
        source = Variable(x[row].address)
        with when(given(norm_weight)):
            normalize_run(x[row], normalised, width, norm_weight, norm_bias, centred, eps, offset)
            source.set(normalised.address)
        with when(width < padded):
            for column in loop(0, padded, dot.lanes):
                inside = constant(I32, range(dot.lanes)) < (width - column).to(I32)
                (normalised + column).store(select(inside, (Pointer(source, F32) + column).load(dot.lanes), 0.0))
            source.set(normalised.address)
        values, inputs = Pointer(source, F32), out[row].view(I8) + HEADER
        if isinstance(dot, Int8):
            _rotate(values, balance, padded, rotated)
            unit = (
                _quantise_runs(dot, rotated, padded, inputs, normalised)
                if dot.narrow
                else _quantise(dot, rotated, padded, inputs)
            )
            poison = Variable(zeros(F32, dot.lanes))  # maxima pass over a NaN, which the result must not
            for start in loop(0, padded // (BLOCK // dot.lanes), dot.lanes):
                poison += (rotated + start).load(dot.lanes) * 0.0
            out[row][0] = unit + poison.sum()
        elif isinstance(dot, Int16):
            with when(given(balance)):
                for column in loop(0, padded, dot.lanes):
                    (rotated + column).store((values + column).load(dot.lanes) * (balance + column).load(dot.lanes))
                source.set(rotated.address)
            values = Pointer(source, F32)
            out[row][0] = unit = dot.unit(values, padded)
            inverse = 1.0 / unit
            for column in loop(0, padded, dot.lanes):
                dot.write_inputs(inputs, column, (values + column).load(dot.lanes) * inverse)
        else:
            for column in loop(0, padded, dot.lanes):
                dot.write_inputs(inputs, column, (values + column).load(dot.lanes))


def mixed_blocks(blocks: Any) -> Any:
    """How many blocks are rotated together: a power of two that divides their number. For values or integers."""
    return (blocks | 8) & -(blocks | 8)


def _butterflies(vectors: list[Value]) -> list[Value]:
    for span in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
        vectors = [vectors[i ^ span] - own if i & span else own + vectors[i ^ span] for i, own in enumerate(vectors)]
    return vectors


def _rotate(x: Pointer, balance: Pointer, width: Value, out: Pointer) -> None:
    """Balance the channels, rotate each block, then rotate across blocks. The blocks' vectors are dealt out in
    turn, so that no run of inputs holds only the block with an outlier."""
    lanes = current.target.lanes
    for start in loop(0, width, BLOCK):
        block = []
        for column in range(0, BLOCK, lanes):
            vector, factor, term = ((at + start + column).load(lanes) for at in (x, balance, balance + width))
            vector = fma(vector, factor, term)
            for span in (1 << bit for bit in range(lanes.bit_length() - 1)):
                signs = constant(F32, [-1.0 if lane & span else 1.0 for lane in range(lanes)])
                vector = fma(vector, signs, vector.shuffle(lane ^ span for lane in range(lanes)))
            block.append(vector)
        for index, vector in enumerate(_butterflies(block)):
            (out + (index * width + start) // len(block)).store(vector)
    share = width // (BLOCK // lanes)
    for count in cases(mixed_blocks(width // BLOCK), (2, 4, 8)):
        for start in loop(0, width, share):
            for first in loop(start, start + share // count, lanes):
                places = [out + first + share // count * index for index in range(count)]
                for place, vector in zip(places, _butterflies([at.load(lanes) for at in places]), strict=True):
                    place.store(vector)


def _quantise(dot: Int8, x: Pointer, width: Value, out: Pointer) -> Value:
    """Write the row as bytes, and return what one unit of them is worth."""
    largest = Variable(zeros(F32, BLOCK))
    for start in loop(0, width, BLOCK):
        largest.set(maximum(abs((x + start).load(BLOCK)), largest))
    unit = maximum(largest.reduce(maximum) / 127, _SMALLEST)
    inverse = 1.0 / unit
    for start in loop(0, width, BLOCK):
        (out + start).store(_bytes(dot, (x + start).load(BLOCK), inverse))
    return unit


def _quantise_runs(dot: Int8, x: Pointer, width: Value, out: Pointer, spare: Pointer) -> Value:
    """As `_quantise`, but each 16 inputs that share a 16-bit lane take the least multiple of the unit that fits."""
    run, most = 4 * dot.RUN, Variable(zeros(F32, 8))
    for index in loop(width // run):
        squares = [part * part for part in ((x + index * run + column).load(8) for column in range(0, run, 8))]
        length, peak = reduce(add, squares), reduce(maximum, squares)
        for span in (4, 1):  # of each four inputs, the first two share a lane, and so do the last two
            order = [lane ^ span for lane in range(8)]
            length, peak = length + length.shuffle(order), maximum(peak, peak.shuffle(order))
        # Rounding moves each input by up to a half, so the length of 16 by up to 2.
        needed = intrinsic("sqrt", maximum(length * (dot.INPUT_LENGTH - 2) ** -2.0, peak * 127**-2.0))
        (spare + index * 8).store(needed)
        most.set(maximum(needed, most))
    greatest_multiplier = minimum(_MULTIPLIER, 2**16 * 16 // width - 2)  # keeps the whole sum within 32 bits
    unit = maximum(most.reduce(maximum) / greatest_multiplier.to(F32), _SMALLEST)
    inverse = 1.0 / unit
    for index in loop(width // run):
        # A hair below, so that rounding cannot push the largest up to the next multiple.
        multipliers = maximum(intrinsic("ceil", fma((spare + index * 8).load(8), inverse, -1e-4)), 1.0)
        inverses, at = (inverse / multipliers).shuffle([*range(8)] * 4), out + index * dot.RUN_BYTES
        at.store(_bytes(dot, (x + index * run).load(run), inverses))
        (at + run).store((multipliers + ROUNDER).view(I16).shuffle((0, 4)))
    return unit


def _bytes(dot: Int8, x: Value, inverse: Value) -> Value:
    return fma(x, inverse, ROUNDER + dot.input_zero).view(I32).to(I8)
