# mypy: allow-untyped-defs
"""The kernels that read a linear layer's weight, as floats or as packed integers."""

import triton
import triton.language as tl

from fourfold.backends.cuda.kernels.edges import finish, tile_outputs
from fourfold.backends.cuda.launch import await_inputs, program


@triton.jit
def _plane(words, PLANE: tl.constexpr, BITS: tl.constexpr):
    """One field of each word, as a float. It is set in a mantissa, which is far quicker than converting an integer."""
    if BITS:
        SHIFT: tl.constexpr = 23 - BITS - PLANE * BITS
        moved = words << SHIFT if SHIFT >= 0 else words >> -SHIFT
        pattern = moved & ((1 << BITS) - 1 << 23 - BITS) | 127 + BITS << 23
        return pattern.to(tl.float32, bitcast=True) - 1.5 * (1 << BITS)
    else:
        return words.to(tl.float32)


@triton.jit
def unpack(
    weight,
    scales,
    out,
    outputs,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    await_inputs()
    row, word = program(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < outputs) & (word < WORDS)
    words = tl.load(weight + row * WORDS + word, inside)
    scale = tl.load(scales + row * (WORDS // BITS) + word // BITS, inside).to(tl.float32)
    for plane in tl.static_range(32 // BITS):
        column = plane * WORDS + word
        tl.store(out + row * INPUTS + column, _plane(words, plane, BITS) * scale, inside & (column < INPUTS))


@triton.jit
def _load_block(
    weight,
    scales,
    output,
    exists,
    first,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
):
    """[outputs, BLOCK] words of the weight, and the scale of each RUN of them."""
    word = first + tl.arange(0, BLOCK)[None, :]
    words = tl.load(weight + output * WORDS + word, exists & (word < WORDS), 0, eviction_policy="evict_first")
    scale = 1.0
    if BITS:
        group = (first // RUN + tl.arange(0, BLOCK // RUN)[None, :]) // (BITS // RUN)
        scale = tl.load(scales + output * (WORDS // BITS) + group, exists & (group < WORDS // BITS), 0.0)
    return words, scale


@triton.jit(do_not_specialize=["rows"])
def matvec(
    x,
    gains,
    eps,
    offset,
    weight,
    scales,
    bias,
    addend,
    out,
    rows,
    scale,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each block of weights is asked for a turn ahead: the first while the kernel before is still running."""
    output, exists = tile_outputs(tl.program_id(0), WIDTH, GATED, OUTPUTS)
    output, exists = output[:, None], exists[:, None]
    coming, coming_scales = _load_block(weight, scales, output, exists, 0, WORDS, BITS, BLOCK, 4)
    await_inputs()
    sums, squares = tl.zeros((OUTPUTS, BLOCK // 4), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, WORDS, BLOCK):
        words, group_scales = coming, coming_scales
        if WORDS > BLOCK:
            coming, coming_scales = _load_block(weight, scales, output, exists, first + BLOCK, WORDS, BITS, BLOCK, 4)
        word = first + tl.arange(0, BLOCK)[None, :]
        products = tl.zeros((OUTPUTS, BLOCK), tl.float32)
        for plane in tl.static_range(32 // BITS if BITS else 1):
            column = plane * WORDS + word
            inside = (word < WORDS) & (column < INPUTS)
            inputs = tl.load(x + column, inside, 0.0).to(tl.float32)
            if gains is not None:  # an RMS norm's divisor is one number, so it can wait until the end
                squares += inputs * inputs
                inputs *= tl.load(gains + column, inside, 0.0) + offset
            products += _plane(words, plane, BITS) * inputs
        sums += tl.sum(products.reshape(OUTPUTS, BLOCK // 4, 4), 2) * group_scales
    y = tl.sum(sums, 1)[None, :]
    if gains is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    row = tl.zeros((1, 1), tl.int32)
    finish(y, row, tl.program_id(0), bias, addend, out, rows, scale, WIDTH, ACTIVATION, GATED)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x,
    weight,
    scales,
    bias,
    addend,
    out,
    rows,
    scale,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    await_inputs()
    COLUMNS: tl.constexpr = triton.cdiv(WIDTH, OUTPUTS // 2 if GATED else OUTPUTS)
    block, row = tl.program_id(0) % COLUMNS, program(0) // COLUMNS * ROWS + tl.arange(0, ROWS)[:, None]
    output, exists = tile_outputs(block, WIDTH, GATED, OUTPUTS)
    output, exists = output[:, None], exists[:, None]
    y = tl.zeros((ROWS, OUTPUTS), tl.float32)
    TURNS: tl.constexpr = triton.cdiv(WORDS, BLOCK * SPLITS)
    for turn in range(TURNS):
        first = (tl.program_id(1) * TURNS + turn) * BLOCK if SPLITS > 1 else turn * BLOCK
        words, group_scales = _load_block(weight, scales, output, exists, first, WORDS, BITS, BLOCK, BITS)
        word = first + tl.arange(0, BLOCK)[None, :]
        for plane in tl.static_range(32 // BITS if BITS else 1):
            column = plane * WORDS + word
            inputs = tl.load(x + row * INPUTS + column, (row < rows) & (word < WORDS) & (column < INPUTS), 0.0)
            if BITS:
                levels = _plane(words, plane, BITS).reshape(OUTPUTS, BLOCK // BITS, BITS)
                operand = (levels * group_scales[:, :, None]).reshape(OUTPUTS, BLOCK).to(inputs.dtype)
            else:
                operand = words
            y = tl.dot(inputs, operand.T, y, input_precision="ieee")
    out += program(1) * rows * WIDTH
    finish(y, row, block, bias, addend, out, rows, scale, WIDTH, ACTIVATION, GATED)
