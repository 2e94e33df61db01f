# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The kernels that read a linear layer's weight, as floats or as packed integers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels.edges import finish, tile_outputs
from fourfold.backends.cuda.launch import await_inputs, fixed, program
from fourfold.backends.cuda.weights import Matrix


class Operand(NamedTuple):
    data: Tensor  # Triton's tuples keep the name `values` for themselves
    scales: Tensor | None
    inputs: tl.constexpr
    words: tl.constexpr  # in a row: floats, or packed integers
    bits: tl.constexpr
    planes: tl.constexpr  # weights in a word


def operand_of(weight: Matrix) -> Operand:
    sizes = weight.inputs, weight.values.shape[1], weight.bits, 32 // (weight.bits or 32)
    return Operand(weight.values, weight.scales, *map(fixed, sizes))


@triton.jit
def _plane(words, PLANE: tl.constexpr, BITS: tl.constexpr):
    """One field of each word, as a float. It is set in a mantissa, which is far quicker than converting an integer."""
    if BITS:
        SHIFT: tl.constexpr = 23 - BITS - PLANE * BITS
        moved = words << SHIFT if SHIFT >= 0 else words >> -SHIFT
        pattern = moved & (2**BITS - 1 << 23 - BITS) | 127 + BITS << 23
        return pattern.to(tl.float32, bitcast=True) - 1.5 * 2**BITS
    else:
        return words.to(tl.float32)


@triton.jit
def unpack(out, weight, outputs, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    row, word = program(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < outputs) & (word < weight.words)
    words = tl.load(weight.data + row * weight.words + word, inside)
    scale = tl.load(weight.scales + row * (weight.words // weight.bits) + word // weight.bits, inside).to(tl.float32)
    for plane in tl.static_range(weight.planes):
        column = plane * weight.words + word
        values = _plane(words, plane, weight.bits) * scale
        tl.store(out + row * weight.inputs + column, values, inside & (column < weight.inputs))


@triton.jit
def _load_block(weight, output, exists, first, BLOCK: tl.constexpr, RUN: tl.constexpr):
    """[outputs, BLOCK] words of the weight, and the scale of each RUN of them."""
    word = first + tl.arange(0, BLOCK)[None, :]
    inside = exists & (word < weight.words)
    words = tl.load(weight.data + output * weight.words + word, inside, 0, eviction_policy="evict_first")
    scale = 1.0
    if weight.bits:
        GROUPS: tl.constexpr = weight.words // weight.bits
        group = (first // RUN + tl.arange(0, BLOCK // RUN)[None, :]) // (weight.bits // RUN)
        scale = tl.load(weight.scales + output * GROUPS + group, exists & (group < GROUPS), 0.0)
    return words, scale


@triton.jit
def matvec(x, gains, eps, offset, weight, edges, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr):
    """Each block of weights is asked for a turn ahead: the first while the kernel before is still running."""
    output, exists = tile_outputs(tl.program_id(0), edges, OUTPUTS)
    output, exists = output[:, None], exists[:, None]
    coming, coming_scales = _load_block(weight, output, exists, 0, BLOCK, 4)
    await_inputs()
    sums, squares = tl.zeros((OUTPUTS, BLOCK // 4), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, weight.words, BLOCK):
        words, group_scales = coming, coming_scales
        if weight.words > BLOCK:
            coming, coming_scales = _load_block(weight, output, exists, first + BLOCK, BLOCK, 4)
        word = first + tl.arange(0, BLOCK)[None, :]
        products = tl.zeros((OUTPUTS, BLOCK), tl.float32)
        for plane in tl.static_range(weight.planes):
            column = plane * weight.words + word
            inside = (word < weight.words) & (column < weight.inputs)
            inputs = tl.load(x + column, inside, 0.0).to(tl.float32)
            if gains is not None:  # an RMS norm's divisor is one number, so it can wait until the end
                squares += inputs * inputs
                inputs *= tl.load(gains + column, inside, 0.0) + offset
            products += _plane(words, plane, weight.bits) * inputs
        sums += tl.sum(products.reshape(OUTPUTS, BLOCK // 4, 4), 2) * group_scales
    y = tl.sum(sums, 1)[None, :]
    if gains is not None:
        y *= tl.rsqrt(tl.sum(squares) / weight.inputs + eps)
    row = tl.zeros((1, 1), tl.int32)
    finish(y, row, row == 0, tl.program_id(0), edges)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x, rows, weight, edges, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr
):
    """Each split of the inputs writes rows of its own."""
    await_inputs()
    COLUMNS: tl.constexpr = triton.cdiv(edges.width, OUTPUTS // 2 if edges.gated else OUTPUTS)
    block, row = tl.program_id(0) % COLUMNS, program(0) // COLUMNS * ROWS + tl.arange(0, ROWS)[:, None]
    output, exists = tile_outputs(block, edges, OUTPUTS)
    output, exists = output[:, None], exists[:, None]
    y = tl.zeros((ROWS, OUTPUTS), tl.float32)
    TURNS: tl.constexpr = triton.cdiv(weight.words, BLOCK * SPLITS)
    for turn in range(TURNS):
        first = (tl.program_id(1) * TURNS + turn) * BLOCK if SPLITS > 1 else turn * BLOCK
        words, group_scales = _load_block(weight, output, exists, first, BLOCK, weight.bits)
        word = first + tl.arange(0, BLOCK)[None, :]
        for plane in tl.static_range(weight.planes):
            column = plane * weight.words + word
            inside = (row < rows) & (word < weight.words) & (column < weight.inputs)
            inputs = tl.load(x + row * weight.inputs + column, inside, 0.0)
            if weight.bits:
                levels = _plane(words, plane, weight.bits).reshape(OUTPUTS, BLOCK // weight.bits, weight.bits)
                operand = (levels * group_scales[:, :, None]).reshape(OUTPUTS, BLOCK).to(inputs.dtype)
            else:
                operand = words
            y = tl.dot(inputs, operand.T, y, input_precision="ieee")
    finish(y, program(1) * rows + row, row < rows, block, edges)
