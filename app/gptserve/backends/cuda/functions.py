"""The functions of single features that Triton lacks, or that a graph defines in its own way."""

import triton.language as tl

from gptserve.backends.cuda.language import Value, kernel
from gptserve_model.graph.check import EXACT_INTEGERS

PLACES = tl.constexpr(EXACT_INTEGERS)  # No group has more features, and it is a power of two.


@kernel
def activate(x: Value, ACTIVATION: tl.constexpr) -> Value:
    if ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        y = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "relu":
        y = tl.where(x < 0, 0.0, x)
    else:
        tl.static_assert(ACTIVATION == "relu2")
        y = tl.where(x < 0, 0.0, x * x)
    return y


@kernel
def tanh(x: Value) -> Value:
    """Near zero the formula cancels, and a soft cap would magnify the error, so a series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    size = 1 - 2 / (tl.exp(2 * tl.minimum(tl.abs(x), 20.0)) + 1)
    return tl.where(tl.abs(x) >= 0.25, tl.where(x < 0, -size, size), series)


@kernel
def round_to_even(x: Value) -> Value:
    below = tl.floor(x)
    middle, odd = below + 0.5, below != 2 * tl.floor(below * 0.5)
    return tl.where((x != below) & ((x > middle) | ((x == middle) & odd)), below + 1, below)


@kernel
def as_index(x: Value, size: Value) -> Value:
    """Features as whole numbers in [0, size). NaN is 0."""
    return tl.where(x > 0, tl.minimum(x, size - 1.0), 0.0).to(tl.int32)


@kernel
def floor_divide(a: Value, b: Value) -> Value:
    """Of int64s. Triton's own division rounds toward zero, and is undefined for 0 and may be for -1."""
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    quotient = a // divisor
    rest = a - quotient * divisor
    quotient -= ((rest != 0) & ((rest ^ divisor) < 0)).to(tl.int64)
    return tl.where(divisor == b, quotient, a * b)


@kernel
def ranking_key(x: Value, place: Value) -> Value:
    """An int64 that is greater for a greater feature, and then for a lower place. NaN is the greatest."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    ordered = tl.where(x != x, 0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude))
    return ordered.to(tl.int64) * PLACES + (~place & (PLACES - 1))


@kernel
def ranked_place(key: Value) -> Value:
    """The place that a `ranking_key` was made from, as a feature."""
    return (~key & (PLACES - 1)).to(tl.float32)
