# mypy: allow-untyped-defs
"""The small ops of particular mechanisms that would each be many launches in PyTorch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels.edges import activate
from fourfold.backends.cuda.kernels.rows import constant
from fourfold.backends.cuda.launch import await_inputs, blocks, launch, power_of_two, program
from fourfold.backends.cuda.step import Pass
from fourfold.spec import Activation
from fourfold.spec.deepseek import Streams

_BLOCK = tl.constexpr(1024)


@triton.jit
def _moments(x, WIDTH: tl.constexpr, centre):
    """A row's mean, and its mean square about a centre."""
    sums, squares = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, WIDTH, _BLOCK):
        column = first + tl.arange(0, _BLOCK)
        y = tl.load(x + column, column < WIDTH, 0.0)
        sums += y
        squares += tl.where(column < WIDTH, (y - centre) * (y - centre), 0.0)
    return tl.sum(sums) / WIDTH, tl.sum(squares) / WIDTH


def rescale(step: Pass, dtype: torch.dtype, x: Tensor, like: Tensor, floor: float) -> Tensor:
    out = step.empty(len(x), x.shape[1], dtype)
    launch(_rescale, (len(x),), x, like, out, x.stride(0), like.stride(0), float(floor), x.shape[1], like.shape[1])
    return out


@triton.jit
def _rescale(x, like, out, stride, like_stride, floor, WIDTH: tl.constexpr, LIKE_WIDTH: tl.constexpr):
    await_inputs()
    x, out = x + program(0) * stride, out + program(0) * WIDTH
    own, wanted = _moments(x, WIDTH, 0.0)[1], _moments(like + program(0) * like_stride, LIKE_WIDTH, 0.0)[1]
    for first in range(0, WIDTH, _BLOCK):
        column = first + tl.arange(0, _BLOCK)
        y = tl.load(x + column, column < WIDTH) * tl.sqrt(wanted / tl.maximum(own, floor))
        tl.store(out + column, y, column < WIDTH)


def sparse_gate(step: Pass, dtype: torch.dtype, x: Tensor, activation: Activation, deviations: float) -> Tensor:
    out = step.empty(len(x), x.shape[1] // 2, dtype)
    launch(_sparse_gate, (len(x),), x, out, x.stride(0), float(deviations), out.shape[1], activation)
    return out


@triton.jit
def _sparse_gate(x, out, stride, deviations, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr):
    await_inputs()
    x, out = x + program(0) * stride, out + program(0) * WIDTH
    mean = _moments(x, WIDTH, 0.0)[0]
    cut = mean + tl.sqrt(_moments(x, WIDTH, mean)[1]) * deviations
    for first in range(0, WIDTH, _BLOCK):
        column = first + tl.arange(0, _BLOCK)
        gate = activate(tl.maximum(tl.load(x + column, column < WIDTH, 0.0) - cut, 0.0), ACTIVATION)
        tl.store(out + column, gate * tl.load(x + WIDTH + column, column < WIDTH, 0.0), column < WIDTH)


def mix_streams(step: Pass, dtype: torch.dtype, x: Tensor, shares: Tensor, streams: int) -> Tensor:
    out, width = step.empty(len(x), x.shape[1], dtype), x.shape[1] // streams
    launch(_mix_streams, (len(x), blocks(width, 256)), x.contiguous(), shares.contiguous(), out, width, streams, 256)
    return out


@triton.jit
def _mix_streams(x, shares, out, width, STREAMS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    first, stream = program(0) * STREAMS, tl.arange(0, triton.next_power_of_2(STREAMS))[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = (first + stream) * width + column, (stream < STREAMS) & (column < width)
    y = tl.load(x + at, inside, 0.0)
    for source in tl.static_range(STREAMS):
        share = tl.load(shares + (first + stream) * STREAMS + source, stream < STREAMS, 0.0)
        y += share * tl.load(x + (first + source) * width + column, column < width, 0.0)
    tl.store(out + at, y, inside)


def correct_streams(
    step: Pass,
    dtype: torch.dtype,
    predicted: Tensor,
    expected: Tensor,
    actual: Tensor,
    gains: Tensor,
    update: Tensor | None,
) -> Tensor:
    out = step.empty(len(predicted), predicted.shape[1], dtype)
    inputs = (None if x is None else x.contiguous() for x in (predicted, expected, actual, gains, update))
    launch(
        _correct_streams, (len(out), blocks(actual.shape[1], 256)), *inputs, out, actual.shape[1], gains.shape[1], 256
    )
    return out


@triton.jit
def _correct_streams(
    predicted, expected, actual, gains, update, out, width, STREAMS: tl.constexpr, BLOCK: tl.constexpr
):
    await_inputs()
    row, stream = program(0), tl.arange(0, triton.next_power_of_2(STREAMS))[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    one, at = row * width + column, (row * STREAMS + stream) * width + column
    inside = (stream < STREAMS) & (column < width)
    error = tl.load(actual + one, column < width, 0.0) - tl.load(expected + one, column < width, 0.0)
    error *= tl.load(gains + row * STREAMS + stream, stream < STREAMS, 0.0) + 1
    if update is not None:
        error += tl.where(stream > 0, tl.load(update + one, column < width, 0.0), 0.0)
    tl.store(out + at, tl.load(predicted + at, inside, 0.0) + error, inside)


def stream_weights(
    step: Pass, dtype: torch.dtype, x: Tensor, projected: Tensor, base: Tensor, scale: Tensor, streams: Streams
) -> Tensor:
    out, inputs = step.empty(len(x), len(base), dtype), (x.contiguous(), projected.contiguous(), base, scale)
    sizes = x.shape[1], streams.count, power_of_two(streams.count)
    launch(_stream_weights, (len(x),), *inputs, out, streams.eps, streams.guard, streams.iterations, *sizes)
    return out


@triton.jit(do_not_specialize=["iterations"])
def _stream_weights(
    x, projected, base, scale, out, eps, guard, iterations, WIDTH: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr
):
    await_inputs()
    factor = tl.rsqrt(_moments(x + program(0) * WIDTH, WIDTH, 0.0)[1] + eps)
    projected, out = projected + program(0) * (N * (N + 2)), out + program(0) * (N * (N + 2))
    stream, part = tl.arange(0, TILE)[None, :], tl.arange(0, 2)[:, None]  # reading, then writing
    at = part * N + stream
    logits = tl.load(projected + at, stream < N, 0.0) * factor * tl.load(scale + part) + tl.load(base + at, stream < N)
    tl.store(out + at, tl.where(part == 0, tl.sigmoid(logits) + guard, 2 * tl.sigmoid(logits)), stream < N)

    source = tl.arange(0, TILE)[:, None]
    cell, inside = (2 + source) * N + stream, (source < N) & (stream < N)
    scores = tl.load(projected + cell, inside, 0.0) * factor * tl.load(scale + 2) + tl.load(base + cell, inside, -1e30)
    mixing = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixing = tl.where(inside, mixing / tl.sum(mixing, 1)[:, None] + guard, 0.0)
    mixing = tl.where(inside, mixing / (tl.sum(mixing, 0)[None, :] + guard), 0.0)
    for _ in range(iterations - 1):
        mixing = tl.where(inside, mixing / (tl.sum(mixing, 1)[:, None] + guard), 0.0)
        mixing = tl.where(inside, mixing / (tl.sum(mixing, 0)[None, :] + guard), 0.0)
    tl.store(out + cell, mixing, inside)


def map_heads(
    step: Pass, dtype: torch.dtype, x: Tensor, table: Tensor, bias: Tensor, chosen: tuple[int, ...]
) -> Tensor:
    (count, inputs, outputs), heads = table.shape, constant(chosen, torch.int32, x.device)
    out, grid = step.empty(len(x), count * outputs, dtype), (blocks(len(x), 16), count, blocks(outputs, 64))
    launch(_map_heads, grid, x, table, bias, heads, out, len(x), x.stride(0), inputs, outputs)
    return out


@triton.jit(do_not_specialize=["rows"])
def _map_heads(x, table, bias, heads, out, rows, stride, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr):
    await_inputs()
    row, number = program(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1)
    output = tl.program_id(2) * 64 + tl.arange(0, 64)[None, :]
    x += row * stride + tl.load(heads + number) * INPUTS
    y = tl.zeros((16, 64), tl.float32) + tl.load(bias + number * OUTPUTS + output, output < OUTPUTS, 0.0)
    for first in range(0, INPUTS, 32):
        channel = first + tl.arange(0, 32)
        inputs = tl.load(x + channel[None, :], (row < rows) & (channel < INPUTS)[None, :], 0.0)
        at = (number * INPUTS + channel[:, None]) * OUTPUTS + output
        weights = tl.load(table + at, (channel < INPUTS)[:, None] & (output < OUTPUTS), 0.0)
        y = tl.dot(inputs, weights, y, input_precision="ieee")
    tl.store(out + (row * tl.num_programs(1) + number) * OUTPUTS + output, y, (row < rows) & (output < OUTPUTS))
