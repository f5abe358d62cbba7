"""Picks a token from a row of logits without sorting it. Rows are padded with minus infinity."""

import math

import numpy as np

from gptserve.backends import noise
from gptserve.backends.cpu.kernels.records import adjustment_at, draw_at, pick_at
from gptserve.backends.cpu.kernels.rowwise import copy
from gptserve.backends.cpu.language.primitives import (
    Float32,
    Pointer,
    Record,
    ceil_div,
    floats,
    ints,
    kernel,
    words,
)
from gptserve.backends.cpu.language.target import LANES
from gptserve.backends.cpu.language.vectors import (
    any_at_least,
    exp,
    if_below,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from gptserve.backends.interface import NO_TOKEN

GROUP = 16 * LANES  # logits that one vector of peaks stands for
LOWEST = float(np.finfo(np.float32).min)

token_hash = kernel(noise.token_hash)


def scratch_words(size: int) -> int:
    """Adjusted logits, candidates' values, their ids, and a spare row."""
    return 4 * (size + 2 * LANES)


@kernel
def run_sampler(state: Record, op: Record, row: int, scratch: Pointer) -> None:
    draw = draw_at(state.draws, row)
    pick = pick_at(state.picks, draw.pick)
    size = ceil_div(op.size, LANES) * LANES
    values = scratch + (size + LANES)
    ids, spare = words(values + (size + LANES)), values + 2 * (size + LANES)
    logits = raw = floats(op.source) + row * op.source_stride

    if draw.adjustment_count or draw.allowed >= 0:
        logits = scratch
        copy(raw, logits, size, False)
        for index in range(draw.adjustment_count):
            change = adjustment_at(state.lists + 4 * draw.adjustments, index)
            old = logits[change.token]
            logits[change.token] = (old / change.penalty if old > 0 else old * change.penalty) + change.shift
        if draw.allowed >= 0:
            _mask(logits, op.size, ints(state.lists) + draw.allowed)

    count = _keep_top(logits, size, draw.top_k if draw.inverse_temperature else 1, values, ids, spare)
    peak = _peak(values, count)
    if not math.isfinite(peak):
        pick.token = NO_TOKEN
        return
    winner = _race(draw, values, ids, count, peak, spare) if draw.inverse_temperature else 0
    pick.token = ids[winner] if draw.forced == NO_TOKEN else draw.forced

    if draw.logprobs >= 0:
        peak = _peak(raw, size)
        log_total = math.log(_odds(raw, size, peak, np.float32(1), spare))
        pick.logprob = raw[pick.token] - peak - log_total
        count = _keep_top(raw, size, draw.logprobs, values, ids, spare) if draw.logprobs else 0
        pick.top_count = min(count, draw.logprobs)
        for rank in range(pick.top_count):
            best = 0
            for index in range(count):
                if values[index] > values[best]:
                    best = index
            pick.top_tokens[rank], pick.top_logprobs[rank] = ids[best], values[best] - peak - log_total
            values[best] = -math.inf


@kernel
def _mask(logits: Pointer, size: int, allowed: Pointer) -> None:
    for index in range(size):
        logits[index] = logits[index] if allowed[index >> 5] >> (index & 31) & 1 else np.float32(-math.inf)


@kernel
def _keep_top(logits: Pointer, size: int, k: int, values: Pointer, ids: Pointer, peaks: Pointer) -> int:
    """List the `k` greatest logits and their ties, in id order. With k = 0, list them all."""
    for index in range(0 if k else size):
        values[index], ids[index] = logits[index], index
    if k == 0:
        return size

    # k logits at least reach the kth greatest of some peaks, and few more than k do.
    peak_count = 0
    for start in range(0, size, GROUP):
        best = splat(-math.inf)
        for at in range(start, min(start + GROUP, size), LANES):
            best = maximum(load(logits + at), best)
        store(peaks + peak_count, best)
        peak_count += LANES
    floor, count = _cutoff(peaks, peak_count, np.float32(k), False), 0
    for at in range(0, size, LANES):
        if any_at_least(load(logits + at), floor):
            for index in range(at, at + LANES):
                values[count], ids[count] = logits[index], index
                count += logits[index] >= floor
    store(values + count, -math.inf)

    floor, kept = _cutoff(values, count, np.float32(k), False), 0
    for index in range(count):
        values[kept], ids[kept] = values[index], ids[index]
        kept += values[index] >= floor
    store(values + kept, -math.inf)
    return kept


@kernel
def _race(draw: Record, values: Pointer, ids: Pointer, count: int, peak: Float32, uniforms: Pointer) -> int:
    """Apply top-p and min-p, and return the index with the greatest odds / noise (see `noise`)."""
    total = _odds(values, count, peak, draw.inverse_temperature, values)
    floor = draw.min_p
    if draw.top_p < 1:
        floor = max(floor, _cutoff(values, count, max(draw.top_p * total, np.float32(1)), True))
    key = draw.noise_key
    for index in range(count):
        uniforms[index] = np.float32(np.int32(token_hash(key, np.int64(ids[index])) >> 1)) * np.float32(
            2**-31
        )

    winner, record = 0, 1e-30
    for at in range(0, count, LANES):
        # The noise exceeds its uniform, so most tokens are ruled out without a logarithm.
        if any_at_least(load(values + at), maximum(load(uniforms + at) * (0.999 * record), floor)):
            for index in range(at, min(at + LANES, count)):
                if values[index] >= floor and values[index] >= 0.999 * record * uniforms[index]:
                    uniform = (token_hash(key, np.int64(ids[index])) + 0.5) / 2**32
                    score = values[index] / -math.log1p(-uniform)
                    if score > record:
                        winner, record = index, score
    return winner


@kernel
def _cutoff(values: Pointer, count: int, target: Float32, weighed: bool) -> Float32:
    """The greatest floor such that the values at or over it number `target`, or sum to it if `weighed`.

    It bisects on bit patterns, and is the lowest finite number if no floor will do.
    """
    low, high, floor = -0x7F7FFFFF, 0x7F800000, np.float32(LOWEST)
    while low < high:
        middle = (low + high + 1) >> 1
        trial = np.uint32(middle if middle >= 0 else 0x80000000 - middle).view(np.float32)
        sums = splat(0.0)
        for at in range(0, count, LANES):
            lanes = load(values + at)
            sums = sums + if_below(lanes, trial, 0.0, lanes if weighed else splat(1.0))
        if lane_sum(sums) >= target:
            low, floor = middle, trial
        else:
            high = middle - 1
    return floor


@kernel
def _peak(values: Pointer, count: int) -> Float32:
    best = splat(-math.inf)
    for at in range(0, count, LANES):
        best = maximum(load(values + at), best)
    return lane_max(best)


@kernel
def _odds(
    values: Pointer, count: int, peak: Float32, inverse_temperature: Float32, target: Pointer
) -> Float32:
    """Write each value's probability relative to the peak's, and return their sum."""
    sums = splat(0.0)
    for at in range(0, count, LANES):
        odds = exp((load(values + at) - peak) * inverse_temperature)
        store(target + at, odds)
        sums = sums + odds
    return lane_sum(sums)
