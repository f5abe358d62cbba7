"""What the kernels share: the decorator, the tables' layout, and the norm."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import triton
import triton.language as tl

# This marks whatever is no compile-time constant, since Triton accepts only its own types as annotations.
Value: TypeAlias = tl.tensor

kernel: Callable[[Callable[..., Any]], Any] = triton.jit

STRIP = tl.constexpr(128)  # A kernel that walks along rows takes this many columns at a time.


def word_of(table: np.dtype[np.void], field: str) -> Any:
    """A field's offset in its record, in 32-bit words, as a constant for kernels."""
    assert table.fields
    return tl.constexpr(table.fields[field][1] // 4)


@kernel
def load_float(word: Value, mask: Value = None) -> Value:
    return tl.load(word, mask).to(tl.float32, bitcast=True)


@kernel
def moments(rows: Value, live: Value, eps: Value, WIDTH: tl.constexpr, CENTRED: tl.constexpr) -> Value:
    """The mean to subtract and the scale to apply, for [rows, 1] pointers to float32 rows.

    Threads share out a strip in the same way for any number of rows, so the sums have one order.
    """
    strip = tl.arange(0, STRIP)[None, :]
    mean = tl.zeros((rows.shape[0], 1), tl.float32)
    if CENTRED:
        sums = tl.zeros((rows.shape[0], STRIP), tl.float32)
        for start in tl.range(0, WIDTH, STRIP, loop_unroll_factor=4):  # Unrolled loads overlap.
            sums += tl.load(rows + start + strip, live & (start + strip < WIDTH), 0.0)
        mean = tl.sum(sums, axis=1, keep_dims=True) / WIDTH
    squares = tl.zeros((rows.shape[0], STRIP), tl.float32)
    for start in tl.range(0, WIDTH, STRIP, loop_unroll_factor=4):
        inside = live & (start + strip < WIDTH)
        deviation = tl.where(inside, tl.load(rows + start + strip, inside) - mean, 0.0)
        squares += deviation * deviation
    return mean, tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / WIDTH + eps)


@kernel
def normalized(
    x: Value, mean: Value, scale: Value, norm: Value, columns: Value, WIDTH: tl.constexpr
) -> Value:
    """`norm` points to the weights and then the biases. The result is zero past the width."""
    inside = columns < WIDTH
    return (x - mean) * scale * tl.load(norm + columns, inside, 0.0) + tl.load(
        norm + WIDTH + columns, inside, 0.0
    )
