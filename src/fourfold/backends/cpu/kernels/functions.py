"""Elementary functions of float32 vectors, good to about one part in a million."""

import math
from collections.abc import Callable, Sequence

from fourfold.backends.cpu.language.values import F32, I16, I32, Value, fma, intrinsic, maximum, minimum, select
from fourfold.spec import Activation

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # adding it rounds a float to an integer, which is then in the low bits

# 2**x for |x| <= 1/2, fitted for least relative error with the constant term held at exactly 1.
_EXP2 = (1.0, 0.693147089, 0.240222275, 0.0555065389, 0.00967231031, 0.00132803232)
_ROUGH_EXP2 = (1.0, 0.693283016, 0.242211019, 0.0550086141)  # within 1e-4
# x times the normal distribution's tail beyond x, for x from 0 to 4, within 2e-4 and zero at both ends.
_GELU_TAIL = (0.50063785, -0.39153349, -0.041615748, 0.1390457, -0.057201829, 0.0098508111, -0.00063748512)
# erfc(x) / exp(-x*x) in t = 1 / (1 + 0.3275911 x): Abramowitz and Stegun, 7.1.26.
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exp2(x: Value, rough: bool = False) -> Value:
    """2**x for x below 128: exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(-127.0, x)
    shifted = x + (ROUNDER + 127)
    return _polynomial(x - (shifted - (ROUNDER + 127)), _ROUGH_EXP2 if rough else _EXP2) * (
        shifted.view(I32) << 23
    ).view(F32)


def sigmoid(x: Value) -> Value:
    """Of one number, as exactly as the C library can."""
    return 1.0 / (intrinsic("exp", -x) + 1.0)


def _times_sigmoid(x: Value, negated_log2: Value) -> Value:
    return x / (exp2(minimum(126.0, negated_log2)) + 1.0)


def _gelu(x: Value) -> Value:
    size = abs(x)
    t = 1.0 / fma(size, 0.3275911 / math.sqrt(2), 1.0)
    tail = _polynomial(t, [c / 2 for c in _ERFC]) * t * exp2(x * x * (-LOG2_E / 2))
    return fma(-size, tail, maximum(0.0, x))


def _rough_gelu(x: Value) -> Value:
    size = minimum(abs(x), 4.0)
    return fma(-size, _polynomial(size, _GELU_TAIL), maximum(0.0, x))


def _gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return _times_sigmoid(x, x * fma(x * x, 0.044715 * slope, slope))


def _tanh(x: Value) -> Value:
    decay = exp2(abs(x) * (-2 * LOG2_E))
    near_zero = x * _polynomial(x * x, (1.0, -1 / 3, 2 / 15, -17 / 315))  # where 1 - decay loses its digits
    return select(abs(x) < 0.2, near_zero, intrinsic("copysign", (1.0 - decay) / (1.0 + decay), x))


ACTIVATIONS: dict[Activation | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": lambda x: maximum(0.0, x),
    "silu": lambda x: _times_sigmoid(x, x * -LOG2_E),
    "tanh": _tanh,
}
# For results that are about to be rounded to eight bits.
ROUGH_ACTIVATIONS = ACTIVATIONS | {"gelu": _rough_gelu}


def bfloat16_bits(x: Value) -> Value:
    """Round to the nearest bfloat16, ties to even, in the low half of each 32-bit lane."""
    bits = x.view(I32)
    return (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16


def widen_bfloat16(bits: Value) -> Value:
    assert bits.raw.type.element == I16
    return (bits.to(I32, signed=False) << 16).view(F32)
