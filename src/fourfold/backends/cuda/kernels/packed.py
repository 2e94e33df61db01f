# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Caches of eight and four bits, as `model/packed.py` defines them.

Attention decodes a block of them in registers. It never turns them back: the rotation that spreads a vector over its
channels keeps dot products, so it is applied to the queries and to the results instead.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels.codes import bytes_of, decode, encode, load_codes, store_codes
from fourfold.backends.cuda.kernels.rotary import load_rotated, pairs_of
from fourfold.backends.cuda.kernels.rows import constant
from fourfold.backends.cuda.launch import await_inputs, blocks, channels, launch, program
from fourfold.backends.cuda.step import PAGE, Paging, Pass, Places, destination
from fourfold.backends.cuda.tables import KEPT, LENGTH, RECORD
from fourfold.model import packed
from fourfold.spec.packing import GAINS, LEAST_E4M3, LEAST_UNIT, PACKINGS, padded

_GAINS = tl.constexpr(tuple(map(float, GAINS)))
_LEAST_E4M3, _LEAST_UNIT = tl.constexpr(LEAST_E4M3), tl.constexpr(LEAST_UNIT)


@cache  # graphs hold their addresses
def _spreading(width: int, device: torch.device) -> Tensor:
    return packed.rotate(torch.eye(width)).to(device)


def spread(
    step: Pass,
    dtype: torch.dtype,
    x: Tensor,
    heads: int,
    inputs: int,
    outputs: int,
    rotation: Tensor | None = None,  # by position, which comes first
    partial: bool = False,  # the heads are followed by a number for each, which is copied
) -> Tensor:
    """`packed.rotate` of each head, which has `inputs` channels before and `outputs` after."""
    out, matrix = step.empty(len(x), heads * (outputs + partial), dtype), _spreading(padded(inputs), x.device)
    sizes = heads, inputs, outputs, len(matrix), pairs_of(rotation), partial
    launch(
        _spread,
        (blocks(len(x) * heads, 32), blocks(outputs, 64)),
        x,
        rotation,
        matrix,
        out,
        len(x),
        x.stride(0),
        *sizes,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _spread(
    x,
    rotation,
    matrix,
    out,
    rows,
    stride,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PARTIAL: tl.constexpr,
):
    await_inputs()
    vector, output = program(0) * 32 + tl.arange(0, 32)[:, None], tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    row, head = vector // HEADS, vector % HEADS
    x, out, real = x + row * stride, out + row * (HEADS * (OUTPUTS + PARTIAL)), row < rows
    y = tl.zeros((32, 64), tl.float32)
    for first in range(0, INPUTS, 16):
        channel = first + tl.arange(0, 16)
        inputs = load_rotated(
            x + head * INPUTS, channel[None, :], real & (channel < INPUTS)[None, :], rotation, row, PAIRS
        )
        weights = tl.load(matrix + channel[:, None] * WIDTH + output, output < OUTPUTS, 0.0)
        y = tl.dot(inputs.to(tl.float32), weights, y, input_precision="ieee")
    tl.store(out + head * OUTPUTS + output, y, real & (output < OUTPUTS))
    if PARTIAL:
        tl.store(out + HEADS * OUTPUTS + head, tl.load(x + HEADS * INPUTS + head, real), real)


@triton.jit
def _gain(slot):
    gain = tl.full(slot.shape, _GAINS[PAGE - 1], tl.float32)
    for index in tl.static_range(PAGE - 1):
        if _GAINS[index] != _GAINS[PAGE - 1]:
            gain = tl.where(slot == index, _GAINS[index], gain)
    return gain


@triton.jit
def _load_vectors(vectors, inside, DIM: tl.constexpr, CODE: tl.constexpr):
    """[vectors, channels], from a column of pointers."""
    unit = tl.load((vectors + bytes_of(DIM, CODE)).to(tl.pointer_type(tl.int16)), inside, 0).to(tl.int32) << 16
    return load_codes(vectors, inside, 0, DIM, channels(DIM), CODE) * unit.to(tl.float32, bitcast=True)


@triton.jit
def read(data, page, exists, STRIDE: tl.constexpr, DIM: tl.constexpr, CODE: tl.constexpr, PREDICTED: tl.constexpr):
    """[keys, channels] of one head, for keys that are whole pages. Those that do not exist are finite."""
    KEYS: tl.constexpr = page.shape[0]
    slot = tl.arange(0, KEYS)[:, None] % PAGE
    x = _load_vectors(data + (page[:, None] * (PAGE + PREDICTED) + slot) * STRIDE, exists[:, None], DIM, CODE)
    if PREDICTED:
        pages = tl.max(tl.where(exists, page, -1).reshape(KEYS // PAGE, PAGE), 1)[:, None]
        bases = _load_vectors(data + (pages * (PAGE + 1) + PAGE) * STRIDE, pages >= 0, DIM, CODE)
        steps = (x * _gain(slot)).reshape(KEYS // PAGE, PAGE, channels(DIM))
        x += (tl.cumsum(steps, 1) - steps + bases[:, None, :]).reshape(x.shape)
    return x


def write(
    step: Pass, x: Tensor, dim: int, pool: Tensor, places: Places, paging: Paging, rotation: Tensor | None = None
) -> None:
    (_, slots, heads, size), code = pool.shape, step.cache.kv
    x = spread(step, torch.float32, x, heads, dim, padded(dim), rotation)
    shares = constant(tuple(1 / peak for peak in PACKINGS[code].peaks), torch.float32, x.device)
    sizes = heads, padded(dim), size, code, len(shares), slots > PAGE.value
    launch(_write, (len(x),), x, pool, places, paging, shares, *sizes, num_warps=8)


@triton.jit
def _encode(scaled, CODE: tl.constexpr):
    if CODE == "fp8":
        size = tl.where(tl.abs(scaled) < _LEAST_E4M3 / 2, 0.0, tl.maximum(tl.abs(scaled), _LEAST_E4M3))
        scaled = tl.where(scaled < 0, -size, size)
    return encode(scaled, CODE)


@triton.jit
def _store_vectors(vectors, inside, x, shares, DIM: tl.constexpr, CODE: tl.constexpr):
    """Store each row of x with whichever unit rounds it best, and give what it will be read as."""
    largest = tl.max(tl.abs(x), 1)[:, None]
    bits = tl.maximum(largest * shares, _LEAST_UNIT).to(tl.int32, bitcast=True)
    units = (bits + 0x7FFF + (bits >> 16 & 1) >> 16 << 16).to(tl.float32, bitcast=True)  # the nearest bfloat16
    if shares.shape[1] > 1:
        scaled = x[:, None, :] * (1 / units)[:, :, None]
        missed, size = scaled - decode(_encode(scaled, CODE), CODE), units / tl.maximum(largest, _LEAST_UNIT)
        best = tl.argmin(tl.sum(missed * missed, 2) * size * size, 1)[:, None]
        unit = tl.sum(tl.where(tl.arange(0, shares.shape[1])[None, :] == best, units, 0.0), 1)[:, None]
    else:
        unit = units
    codes = _encode(x * (1 / unit), CODE)
    store_codes(vectors, inside, codes, DIM, CODE)
    half = (unit.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    tl.store((vectors + bytes_of(DIM, CODE)).to(tl.pointer_type(tl.int16)), half, inside)
    return decode(codes, CODE) * unit


@triton.jit
def _write(
    x,
    pool,
    places,
    paging,
    shares,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BYTES: tl.constexpr,
    CODE: tl.constexpr,
    PEAKS: tl.constexpr,
    PREDICTED: tl.constexpr,
):
    """A key's prediction needs those before it, so the first new row of each page writes all the page's new keys."""
    await_inputs()
    row, head = program(0), tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    position, page, fresh = destination(places, paging, row, row >= 0)
    channel, slot, real = tl.arange(0, channels(DIM))[None, :], position % PAGE, head < HEADS
    x, inside = x + (row * HEADS + head) * DIM + channel, real & (channel < DIM)
    peaks = tl.load(shares + tl.arange(0, PEAKS))[None, :]
    vectors = pool + (page * (PAGE + PREDICTED) * HEADS + head) * BYTES
    if PREDICTED:
        span = tl.load(places.spans + row)
        record = paging.records + span * RECORD
        first = (tl.load(places.spans + row - 1, row > 0, -1) != span) | (position == tl.load(record + KEPT))
        if fresh & (first | (slot == 0)):
            base = vectors + PAGE * HEADS * BYTES
            if slot == 0:
                prediction = _store_vectors(base, real, tl.load(x, inside, 0.0), peaks, DIM, CODE)
            else:
                prediction = _load_vectors(base, real, DIM, CODE)
            for index in range(slot):
                prediction += _gain(index + 0 * head) * _load_vectors(vectors + index * HEADS * BYTES, real, DIM, CODE)
            for index in range(slot, tl.minimum(PAGE, tl.load(record + LENGTH) - position + slot)):
                change = tl.load(x + (index - slot) * HEADS * DIM, inside, 0.0) - prediction
                stored = _store_vectors(vectors + index * HEADS * BYTES, real, change, peaks, DIM, CODE)
                prediction += _gain(index + 0 * head) * stored
    elif fresh:
        _store_vectors(vectors + slot * HEADS * BYTES, real, tl.load(x, inside, 0.0), peaks, DIM, CODE)
