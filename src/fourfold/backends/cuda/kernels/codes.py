# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The numbers of `model/formats.py`, by integer arithmetic, so that a GPU needs no instructions for them.

A CODE is "int8", "fp8" (E4M3), "fp4" (E2M1) or "e8m0". Codes are held as 32-bit integers. A ROUNDING names one of its
`FORMATS`.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def block_size(rounding):
    return 16 if rounding == "q4kv" else 32


@triton.constexpr_function
def value_code(rounding):
    return "fp8" if rounding == "q8" else "fp4"


@triton.constexpr_function
def scale_code(rounding):
    return "fp8" if rounding == "q4kv" else "e8m0"


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode(codes, CODE: tl.constexpr):
    """A small float's bits, moved to their places in a float16, are off only by the bias of the exponent."""
    if CODE == "fp8":
        x = _half((codes & 0x7F) << 7 | (codes & 0x80) << 8) * 256.0
    elif CODE == "fp4":
        x = _half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
    elif CODE == "e8m0":
        x = tl.maximum(codes << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        x = (codes << 24 >> 24).to(tl.float32)
    return x


@triton.jit
def _to_float(x, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr, LARGEST: tl.constexpr, SIGN: tl.constexpr):
    """Adding a number whose last bit is worth one step rounds to the nearest step, and to the even one on a tie."""
    size = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 + LEAST_EXPONENT)
    large = exponent + (23 - MANTISSA) << 23
    steps = (size + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
    return (exponent - (127 + LEAST_EXPONENT) << MANTISSA) + steps | x.to(tl.int32, bitcast=True) >> 31 & SIGN


@triton.jit
def encode(x, CODE: tl.constexpr):
    if CODE == "fp8":
        codes = _to_float(x, 3, -6, 448.0, 0x80)
    elif CODE == "fp4":
        codes = _to_float(x, 1, 0, 6.0, 8)
    elif CODE == "e8m0":
        codes = x.to(tl.int32, bitcast=True) + 0x7FFFFF >> 23
    else:
        codes = (tl.minimum(tl.maximum(x, -127.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True) & 0xFF
    return codes


@triton.constexpr_function
def bytes_of(count, code):
    return count // 2 if code == "fp4" else count


@triton.jit
def load_codes(rows, inside, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CODE: tl.constexpr):
    """[rows, BLOCK] numbers from `first` on, of the WIDTH that start at each pointer of a column. Zeros elsewhere."""
    byte = (first // 2 if CODE == "fp4" else first) + tl.arange(0, bytes_of(BLOCK, CODE))[None, :]
    codes = tl.load(rows + byte, inside & (byte < bytes_of(WIDTH, CODE)), 0).to(tl.int32)
    if CODE == "fp4":
        codes = tl.join(codes & 15, codes >> 4).reshape(codes.shape[0], BLOCK)
    return decode(codes, CODE)


@triton.jit
def store_codes(rows, inside, codes, WIDTH: tl.constexpr, CODE: tl.constexpr):
    if CODE == "fp4":
        low, high = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2).split()
        whole = low | high << 4
    else:
        whole = codes
    byte = tl.arange(0, whole.shape[1])[None, :]
    tl.store(rows + byte, whole.to(tl.uint8), inside & (byte < bytes_of(WIDTH, CODE)))


@triton.jit
def load_blocks(rows, scales, inside, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROUNDING: tl.constexpr):
    """As `load_codes`, with each block times its scale."""
    SIZE: tl.constexpr = block_size(ROUNDING)
    x = load_codes(rows, inside, first, WIDTH, BLOCK, value_code(ROUNDING))
    factors = load_codes(scales, inside, first // SIZE, WIDTH // SIZE, BLOCK // SIZE, scale_code(ROUNDING))
    return (x.reshape(x.shape[0], BLOCK // SIZE, SIZE) * factors[:, :, None]).reshape(x.shape)


@triton.jit
def split_blocks(x, ROUNDING: tl.constexpr):
    """The codes [rows, blocks, size] and the scales of some rows, with the ties of `model.formats`."""
    SIZE: tl.constexpr = block_size(ROUNDING)
    grouped = x.reshape(x.shape[0], x.shape[1] // SIZE, SIZE)
    largest = tl.max(tl.abs(grouped), 2)
    if ROUNDING == "q4kv":
        wanted = tl.div_rn(tl.maximum(largest, 6 * 2.0**-9), 6.0)
    elif ROUNDING == "q4idx":
        wanted = tl.maximum(largest, 6 * 2.0**-126) * (1 / 6)
    else:
        wanted = tl.maximum(largest, 1e-4) * (1 / 448)
    scales = encode(wanted, scale_code(ROUNDING))
    return encode(tl.div_rn(grouped, decode(scales, scale_code(ROUNDING))[:, :, None]), value_code(ROUNDING)), scales
