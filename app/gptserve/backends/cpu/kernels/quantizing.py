"""The integer formats, and the kernels that put inputs into them and look rows up in them.

A linear layer computes W x + b as (W * spread) ((x - centre) / spread) + (b + W centre), so an
input's usual value goes through the exact weights and a large input is shared between both sides.
Each side is then rounded in groups of GROUP inputs:

    a row of inputs   for each group: GROUP_WORDS words of int8, their scale, where sums start, and their sum
    a weight panel    for each group: rows of words that hold the levels, and then a last row

    BYTES     A weight is level * step. The last row has the steps, in float32.
    NIBBLES   A weight is (level - 8) * step + middle. The last row has both, as a bfloat16 pair.
              A word's low nibbles are for one word of inputs, and its high nibbles for the next.

A layer's `smoothing` is the address of the centres and then of a factor for each input,
both padded with zeros to whole groups.
"""

import numpy as np

from gptserve.backends.cpu.language.dots import first_total
from gptserve.backends.cpu.language.primitives import Pointer, ceil_div, kernel, out_of_line, words
from gptserve.backends.cpu.language.vectors import (
    absolute,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    pair_sums,
    splat,
    store,
    store_low_bytes,
)
from gptserve.backends.cpu.layout import sizes
from gptserve.backends.cpu.layout.records import Format
from gptserve.backends.cpu.layout.sizes import (
    GROUP,
    INPUT_SCALE,
    INPUT_START,
    INPUT_STEP,
    INPUT_SUM,
)
from gptserve.backends.cpu.layout.target import LANES, NIBBLE_OFFSET, PANEL, X86_PAIR_DOT

ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
MIN_PEAK = 1e-30  # This stands for the peak of a group of zeros, so that nothing is divided by zero.

level_words = kernel(sizes.level_words)


@kernel
def quantize_row(
    source: Pointer, target: Pointer, size: int, form: int, smoothing: Pointer, spare: Pointer
) -> None:
    """`spare` has room for the padded row, and may be `source`."""
    out_of_line()
    groups = ceil_div(size, GROUP)
    factors = smoothing + groups * GROUP
    for group in range(groups):
        first, out = group * GROUP, target + group * INPUT_STEP
        peaks, sums = splat(MIN_PEAK), splat(0.0)
        for at in range(first, first + GROUP, LANES):
            value = first_lanes(
                (load(source + at) - load(smoothing + at)) * load(factors + at), size - at, 0.0
            )
            store(spare + at, value)
            peaks = maximum(absolute(value), peaks)
            # A pair's products are added in 16 bits, which hold 255 * 128. Keeping a pair's sum in range too
            # costs a fraction of a bit, and saves a third of the multiplier's work.
            if X86_PAIR_DOT and form == Format.BYTES:
                peaks = maximum(absolute(pair_sums(value)), peaks)
        peak = lane_max(peaks)
        inverse = np.float32(127) / peak
        for at in range(0, GROUP, LANES):
            rounded = fma(load(spare + (first + at)), inverse, ROUNDER)
            store_low_bytes(out + at // 4, rounded)
            sums = sums + (rounded - ROUNDER)
        total = lane_sum(sums)
        scale = peak * np.float32(1 / 127) + total * np.float32(0)  # A NaN must stay a NaN.
        out[INPUT_SCALE], out[INPUT_SUM] = scale, scale * total
        words(out)[INPUT_START] = first_total(form == Format.NIBBLES, sums)


@kernel
def dequantize_row(source: Pointer, target: Pointer, size: int, smoothing: Pointer) -> None:
    """The weights of one output in NIBBLES. `source` is its first word in its panel."""
    out_of_line()
    rows, factors = level_words(Format.NIBBLES), smoothing + ceil_div(size, GROUP) * GROUP
    for first in range(0, size, GROUP):
        group = words(source) + first // GROUP * (rows + 1) * PANEL
        pair = group[rows * PANEL]
        step, middle = np.int32(pair << 16).view(np.float32), np.int32(pair & -0x10000).view(np.float32)
        for at in range(min(GROUP, size - first)):
            level = (group[(at >> 3) * PANEL] >> (8 * (at & 3) + (at & 4))) & 15
            target[first + at] = (np.float32(level - NIBBLE_OFFSET) * step + middle) * factors[first + at]
