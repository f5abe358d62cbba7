"""Samples a token from a row of logits without sorting it. It pads the row with minus infinity."""

import math

import numpy as np

from gptserve.backends import noise
from gptserve.backends.cpu.kernels.readers import adjustment_at, result_at, spec_at
from gptserve.backends.cpu.kernels.rowwise import copy
from gptserve.backends.cpu.language.primitives import (
    Float32,
    Pointer,
    Record,
    ceil_div,
    floats,
    ints,
    kernel,
    out_of_line,
    words,
)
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
from gptserve.backends.cpu.layout.target import LANES
from gptserve.backends.interface import NO_TOKEN

GROUP = 16 * LANES  # One vector of peaks stands for this many logits.
LOWEST = float(np.finfo(np.float32).min)

splitmix, token_hash = kernel(noise.splitmix), kernel(noise.token_hash)


@kernel
def sample(state: Record, op: Record, row: int, scratch: Pointer) -> None:
    out_of_line()
    spec = spec_at(state.specs, row)
    result = result_at(state.results, spec.result)
    size = ceil_div(op.size, LANES) * LANES
    values = scratch + (size + LANES)
    ids, spare = words(values + (size + LANES)), values + 2 * (size + LANES)
    logits = raw = floats(op.source) + row * op.source_stride
    store(raw + op.size, -math.inf)

    if spec.adjustment_count or spec.allowed >= 0:
        logits = scratch
        copy(raw, logits, size, False)
        for index in range(spec.adjustment_count):
            change = adjustment_at(state.lists + 4 * spec.adjustments, index)
            old = logits[change.token]
            shift = change.bias
            if change.count:
                shift -= spec.presence_penalty + spec.frequency_penalty * np.float32(change.count)
            logits[change.token] = (old / change.penalty if old > 0 else old * change.penalty) + shift
        if spec.allowed >= 0:
            _mask(logits, op.size, ints(state.lists) + spec.allowed)

    count = _keep_top(logits, size, spec.top_k if spec.inverse_temperature else 1, values, ids, spare)
    peak = _peak(values, count)
    if not math.isfinite(peak):
        result.token = NO_TOKEN
        return
    winner = _gumbel_argmax(spec, values, ids, count, peak, spare) if spec.inverse_temperature else 0
    result.token = ids[winner] if spec.forced == NO_TOKEN else spec.forced

    if spec.logprobs >= 0:
        peak = _peak(raw, size)
        log_total = math.log(_odds(raw, size, peak, np.float32(1), spare))
        result.logprob = raw[result.token] - peak - log_total
        count = _keep_top(raw, size, spec.logprobs, values, ids, spare) if spec.logprobs else 0
        result.top_count = min(count, spec.logprobs)
        for rank in range(result.top_count):
            best = 0
            for index in range(count):
                if values[index] > values[best]:
                    best = index
            result.top_tokens[rank], result.top_logprobs[rank] = ids[best], values[best] - peak - log_total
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

    # At least k logits reach the kth greatest of the groups' peaks, and few more do, so it is a first cutoff.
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
def _gumbel_argmax(
    spec: Record, values: Pointer, ids: Pointer, count: int, peak: Float32, uniforms: Pointer
) -> int:
    """Apply top-p and min-p, and return the index with the greatest odds / noise (see `noise`)."""
    total = _odds(values, count, peak, spec.inverse_temperature, values)
    floor = spec.min_p
    if spec.top_p < 1:
        floor = max(floor, _cutoff(values, count, max(spec.top_p * total, np.float32(1)), True))
    key = np.int64(splitmix(spec.noise_counter) >> 1)
    for index in range(count):
        bits = np.int32(token_hash(key, np.int64(ids[index])) >> 1)
        uniforms[index] = np.float32(bits) * np.float32(2**-31)

    winner, best_score = 0, 1e-30
    for at in range(0, count, LANES):
        # The noise exceeds its uniform, so most tokens are ruled out without a logarithm.
        if any_at_least(load(values + at), maximum(load(uniforms + at) * (0.999 * best_score), floor)):
            for index in range(at, min(at + LANES, count)):
                if values[index] >= floor and values[index] >= 0.999 * best_score * uniforms[index]:
                    uniform = (token_hash(key, np.int64(ids[index])) + 0.5) / 2**32
                    score = values[index] / -math.log1p(-uniform)
                    if score > best_score:
                        winner, best_score = index, score
    return winner


@kernel
def _cutoff(values: Pointer, count: int, target: Float32, weighted: bool) -> Float32:
    """The greatest floor such that the values at or over it number `target`, or sum to it if `weighted`.

    It bisects on bit patterns, and is the lowest finite number if no floor will do. It stops early at a lower
    floor that keeps the same values.
    """
    low, high, floor = -0x7F7FFFFF, 0x7F800000, np.float32(LOWEST)
    while low < high and (weighted or count > target):
        middle = (low + high + 1) >> 1
        trial = np.uint32(middle if middle >= 0 else 0x80000000 - middle).view(np.float32)
        sums = splat(0.0)
        for at in range(0, count, LANES):
            lanes = load(values + at)
            sums = sums + if_below(lanes, trial, 0.0, lanes if weighted else splat(1.0))
        total = lane_sum(sums)
        if total == target and not weighted:
            return trial
        if total >= target:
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
