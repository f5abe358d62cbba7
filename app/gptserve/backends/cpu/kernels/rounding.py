"""Rounds float panels to the formats of `quantizing`. Each lane works on one output's weights by itself."""

import math

import numpy as np

from gptserve.backends.cpu.kernels.quantizing import MIN_PEAK, ROUNDER, level_words
from gptserve.backends.cpu.language.primitives import Pointer, Record, ceil_div, floats, kernel, out_of_line
from gptserve.backends.cpu.language.vectors import (
    Vector,
    absolute,
    fma,
    if_below,
    load,
    load_float16,
    load_paired,
    maximum,
    minimum,
    shift_in,
    splat,
    store,
    store_paired,
)
from gptserve.backends.cpu.layout.records import Format
from gptserve.backends.cpu.layout.sizes import GROUP, GROUP_WORDS
from gptserve.backends.cpu.layout.target import LANES, NIBBLE_OFFSET, PANEL, WEIGHT_OFFSET, WIDENS_FLOAT16

LOWEST, HIGHEST = np.float32(-NIBBLE_OFFSET), np.float32(15 - NIBBLE_OFFSET)  # These are signed levels.
MIN_EXACT_STEPS = 2.0  # With fewer, making a weight exact could double the step of all the others.
# The search cuts each end of a group's range by each of this many amounts, which are this many steps apart.
CUTS, CUT_STEPS = 4, 0.35
# For bytes it tries this many peaks. Each is higher by this share, which moves the largest by half a step.
PEAK_TRIALS, PEAK_GROWTH = 16, 0.004
DOMINANCE = 4  # An input with this many times the mean importance gets exact weights. It was set by hand.


@kernel
def round_panel(op: Record, index: int, spare: Pointer) -> None:
    """Round one panel of `op.size` inputs, and add what the centres give to its bias."""
    out_of_line()
    groups, rows = ceil_div(op.size, GROUP), level_words(op.target_format)
    spreads = floats(op.smoothing) + groups * GROUP
    importances, source = spreads + groups * GROUP, floats(op.source) + index * op.depth * PANEL
    for lane in range(0, PANEL, LANES):
        bias = floats(op.bias) + (index * PANEL + lane)
        for group in range(groups):
            first = group * GROUP
            out = floats(op.target) + ((index * groups + group) * (rows + 1) * PANEL + lane)
            store(bias, load(bias) + _read_group(op, source, lane, first, spare))
            if op.target_format == Format.BYTES:
                _round_to_bytes(spare, importances + first, out)
            else:
                _round_to_nibbles(spare, importances + first, out)


@kernel
def _read_group(op: Record, source: Pointer, lane: int, first: int, weights: Pointer) -> Vector:
    """Store the weights times their spreads, and return their product with the centres."""
    centres, centred = floats(op.smoothing), splat(0.0)
    spreads = centres + ceil_div(op.size, GROUP) * GROUP
    for at in range(first, first + GROUP):
        if at >= op.size:
            weight = splat(0.0)
        elif op.format == Format.PAIRS:
            weight = load_paired(source + ((at >> 1) * PANEL + lane), at & 1 == 1)
        elif WIDENS_FLOAT16 and op.format == Format.HALVES:
            weight = load_float16(source, at * PANEL + lane)
        else:
            weight = load(source + (at * PANEL + lane))
        centred = fma(weight, centres[at], centred)
        store(weights + (at - first) * LANES, weight * spreads[at])
    return centred


@kernel
def _round_to_bytes(weights: Pointer, importances: Pointer, out: Pointer) -> None:
    peaks = _choose_peaks(weights, importances)
    inverses, packed = 127.0 / peaks, splat(0.0)
    for at in range(GROUP):
        packed = shift_in(packed, fma(load(weights + at * LANES), inverses, ROUNDER + WEIGHT_OFFSET))
        store(out + (at >> 2) * PANEL, packed)
    store(out + GROUP_WORDS * PANEL, peaks / 127.0)


@kernel
def _choose_peaks(weights: Pointer, importances: Pointer) -> Vector:
    """What the level 127 stands for. Of slightly different grids, one happens to fit a group best."""
    least, widest, total = splat(MIN_PEAK), 0, np.float32(0)
    for at in range(GROUP):
        least = maximum(absolute(load(weights + at * LANES)), least)
        total += importances[at]
        if importances[at] > importances[widest]:
            widest = at
    peaks, best = least, splat(math.inf)
    for trial in range(PEAK_TRIALS):
        tried = least * np.float32(1 + trial * PEAK_GROWTH)
        if importances[widest] > DOMINANCE * total / GROUP:
            tried = _raised_to_fit(tried, load(weights + widest * LANES))
        inverses, error = 127.0 / tried, splat(0.0)
        for at in range(GROUP):
            steps = load(weights + at * LANES) * inverses
            miss = steps - ((steps + ROUNDER) - ROUNDER)
            error = fma(miss * importances[at], miss, error)
        error = error * (tried / least) * (tried / least)
        peaks, best = if_below(error, best, tried, peaks), minimum(error, best)
    return peaks


@kernel
def _raised_to_fit(peaks: Vector, weights: Vector) -> Vector:
    """Slightly larger peaks, under which these weights are a whole number of steps, and so exact.

    They belong to the input that varies most. Some inputs vary a hundred times more than the others, and
    rounding their weights would move the same logits the same way all through a text.
    """
    sizes = absolute(weights)
    steps = (fma(sizes / peaks, 127.0, -0.5) + ROUNDER) - ROUNDER
    return if_below(steps, MIN_EXACT_STEPS, peaks, maximum(sizes * 127.0 / maximum(steps, 1.0), peaks))


@kernel
def _nearest_level(steps: Vector) -> Vector:
    return (minimum(maximum(steps, LOWEST), HIGHEST) + ROUNDER) - ROUNDER


@kernel
def _choose_grid(weights: Pointer, importances: Pointer, out: Pointer) -> None:
    """Write the step and the middle with the least weighted squared error, among those that it tries.

    Each cut of the range assigns levels, and a line through the weights against those levels is a candidate.
    """
    span = HIGHEST - LOWEST
    low = high = load(weights)
    mean, total = splat(0.0), np.float32(0)
    for at in range(GROUP):
        weight = load(weights + at * LANES)
        low, high = minimum(weight, low), maximum(weight, high)
        mean, total = fma(weight, importances[at], mean), total + importances[at]
    mean, whole_step = mean / total, maximum(high - low, MIN_PEAK) / span
    # What follows counts in whole steps from the mean, so that no square overflows or vanishes.
    inverse = 1.0 / whole_step
    best, step, middle = splat(0.0), splat(1.0), (low - mean) * inverse - LOWEST
    for cut in range(CUTS * CUTS):
        below, above = np.float32(cut // CUTS * CUT_STEPS), np.float32(cut % CUTS * CUT_STEPS)
        stretch = span / (span - below - above)
        shift = ((mean - low) * inverse - below) * stretch + LOWEST
        levels = squares = products = splat(0.0)
        for at in range(GROUP):
            weight = (load(weights + at * LANES) - mean) * inverse
            level = _nearest_level(fma(weight, stretch, shift))
            weighted = level * importances[at]
            levels, squares = levels + weighted, fma(weighted, level, squares)
            products = fma(weighted, weight, products)
        # The small term keeps the slope finite if all the levels are alike.
        slope = products / (squares - levels * levels / total + squares * 1e-6)
        explained = slope * products
        step = if_below(best, explained, slope, step)
        middle = if_below(best, explained, 0.0 - slope * levels / total, middle)
        best = maximum(explained, best)
    store_paired(out, step * whole_step, False)
    store_paired(out, fma(middle, whole_step, mean), True)


@kernel
def _round_to_nibbles(weights: Pointer, importances: Pointer, out: Pointer) -> None:
    grid = out + level_words(Format.NIBBLES) * PANEL
    _choose_grid(weights, importances, grid)
    # The levels are chosen for the grid as it is stored, in bfloat16.
    inverse, middle = 1.0 / load_paired(grid, False), load_paired(grid, True)
    for word in range(level_words(Format.NIBBLES)):
        packed = splat(0.0)
        for at in range(8 * word, 8 * word + 4):
            low = _nearest_level((load(weights + at * LANES) - middle) * inverse) - LOWEST
            high = _nearest_level((load(weights + (at + 4) * LANES) - middle) * inverse) - LOWEST
            packed = shift_in(packed, fma(high, 16.0, low) + ROUNDER)
        store(out + word * PANEL, packed)
