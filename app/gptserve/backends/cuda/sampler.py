"""Samples a token from each row of logits without sorting it: one program for each spec.

Top-k and top-p each come down to a floor on the logit, which is found by bisection. A program
passes lists between its own threads through memory, so a barrier follows each write.
"""

from types import FunctionType

import numpy as np
import triton.language as tl

from gptserve.backends import interface, noise
from gptserve.backends.cuda.language import Value, kernel, load_float, word_of
from gptserve.backends.interface import ADJUSTMENT
from gptserve.backends.tables import RESULT, SPEC, words_in

LANES = tl.constexpr(2048)
SCRATCH_ROWS = tl.constexpr(3)  # Each spec has the adjusted logits, the candidates' values, and their ids.
LOWEST = tl.constexpr(float(np.finfo(np.float32).min))
NO_TOKEN = tl.constexpr(interface.NO_TOKEN)

SPEC_WORDS = tl.constexpr(words_in(SPEC))
NOISE_KEY = word_of(SPEC, "noise_key")
TOP_K = word_of(SPEC, "top_k")
LOGPROBS = word_of(SPEC, "logprobs")
ADJUSTMENTS = word_of(SPEC, "adjustments")
ADJUSTMENT_COUNT = word_of(SPEC, "adjustment_count")
ALLOWED = word_of(SPEC, "allowed")
FORCED = word_of(SPEC, "forced")
INVERSE_TEMPERATURE = word_of(SPEC, "inverse_temperature")
TOP_P = word_of(SPEC, "top_p")
MIN_P = word_of(SPEC, "min_p")

RESULT_WORDS = tl.constexpr(words_in(RESULT))
TOKEN = word_of(RESULT, "token")
LOGPROB = word_of(RESULT, "logprob")
TOP_COUNT = word_of(RESULT, "top_count")
TOP_TOKENS = word_of(RESULT, "top_tokens")
TOP_LOGPROBS = word_of(RESULT, "top_logprobs")

ADJUSTMENT_WORDS = tl.constexpr(words_in(ADJUSTMENT))
ADJUSTED_TOKEN = word_of(ADJUSTMENT, "token")
PENALTY = word_of(ADJUSTMENT, "penalty")
SHIFT = word_of(ADJUSTMENT, "shift")

# This is the shared function, given the globals that Triton looks for.
token_hash = kernel(FunctionType(noise.token_hash.__code__, {"__name__": __name__, "tl": tl, "Any": Value}))


@kernel
def sample(
    count: Value,
    specs: Value,
    lists: Value,
    logits: Value,
    size: Value,
    scratch: Value,
    room: Value,
    results: Value,
) -> None:
    """`room` is the length of a scratch row: at least `size`, and at least LANES."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    spec, result, raw = specs + row * SPEC_WORDS, results + row * RESULT_WORDS, logits + row * size
    adjusted = scratch + row * SCRATCH_ROWS * room
    values, ids = adjusted + room, (adjusted + 2 * room).to(tl.pointer_type(tl.int32))

    source = raw
    if (tl.load(spec + ADJUSTMENT_COUNT) > 0) | (tl.load(spec + ALLOWED) >= 0):
        _adjust(raw, size, spec, lists, adjusted)
        source = adjusted
    peak, token = _argmax(source, size)
    if tl.abs(peak) == float("inf"):
        tl.store(result + TOKEN, NO_TOKEN)
        tl.store(result + TOP_COUNT, 0)
        return

    inverse_temperature = load_float(spec + INVERSE_TEMPERATURE)
    if inverse_temperature > 0:
        top_k, top_p = tl.load(spec + TOP_K), load_float(spec + TOP_P)
        listed = _list_top(source, size, top_k, peak, values, ids)
        floor = tl.full((), LOWEST, tl.float32)
        if top_k > 0:
            floor = _cutoff(values, listed, top_k, peak, 0.0)
        if top_p < 1:
            target = tl.maximum(top_p * _mass(values, listed, floor, peak, inverse_temperature), 1.0)
            floor = tl.maximum(floor, _cutoff(values, listed, target, peak, inverse_temperature))
        token = _gumbel_argmax(spec, values, ids, listed, floor, peak, inverse_temperature)
    token = tl.where(tl.load(spec + FORCED) == NO_TOKEN, token, tl.load(spec + FORCED))
    tl.store(result + TOKEN, token)
    if tl.load(spec + LOGPROBS) >= 0:
        _write_logprobs(raw, size, token, tl.load(spec + LOGPROBS), values, ids, result)


@kernel
def _load(values: Value, start: Value, count: Value) -> Value:
    index = start + tl.arange(0, LANES)
    return index, tl.load(values + index, index < count, float("-inf"))


@kernel
def _adjust(raw: Value, size: Value, spec: Value, lists: Value, adjusted: Value) -> None:
    changes, count, allowed = (
        lists + tl.load(spec + ADJUSTMENTS),
        tl.load(spec + ADJUSTMENT_COUNT),
        tl.load(spec + ALLOWED),
    )
    for start in range(0, size, LANES):
        index, lanes = _load(raw, start, size)
        bits = tl.load(lists + allowed + index // 32, (allowed >= 0) & (index < size), -1)
        tl.store(
            adjusted + index, tl.where((bits >> (index % 32)) & 1 == 1, lanes, float("-inf")), index < size
        )
    tl.debug_barrier()
    for start in range(0, count, LANES):
        index = start + tl.arange(0, LANES)
        change, inside = changes + index * ADJUSTMENT_WORDS, index < count
        token, penalty = tl.load(change + ADJUSTED_TOKEN, inside, 0), load_float(change + PENALTY, inside)
        old = tl.load(adjusted + token, inside, 0.0)
        new = tl.where(old > 0, old / penalty, old * penalty) + load_float(change + SHIFT, inside)
        tl.store(adjusted + token, new, inside)
    tl.debug_barrier()


@kernel
def _reduce_argmax(scores: Value, labels: Value) -> Value:
    """The greatest score, and the lowest label that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, labels, 2**31 - 1))


@kernel
def _argmax(values: Value, count: Value) -> Value:
    """The greatest value and its first index. NaN is never the greatest."""
    best, where = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, count, LANES, loop_unroll_factor=4):
        index, lanes = _load(values, start, count)
        best, where = tl.where(lanes > best, lanes, best), tl.where(lanes > best, index, where)
    return _reduce_argmax(best, where)


@kernel
def _mass(values: Value, count: Value, floor: Value, peak: Value, inverse_temperature: Value) -> Value:
    """The odds, relative to the peak, of the values at or over `floor`.

    With an inverse temperature of 0, that is their count.
    """
    sums = tl.zeros((LANES,), tl.float32)
    for start in range(0, count, LANES):
        _, lanes = _load(values, start, count)
        sums += tl.where(lanes >= floor, tl.exp((lanes - peak) * inverse_temperature), 0.0)
    return tl.sum(sums)


@kernel
def _cutoff(values: Value, count: Value, target: Value, peak: Value, inverse_temperature: Value) -> Value:
    """The greatest floor whose mass reaches `target`, built bit by bit; LOWEST if there is none."""
    floor, rank = tl.full((), LOWEST, tl.float32), tl.full((), -(2**31), tl.int64)
    for bit in range(31, -1, -1):
        trial_rank = rank + (tl.full((), 1, tl.int64) << bit)
        bits = tl.where(trial_rank >= 0, trial_rank, -(2**31) - trial_rank)  # Floats are sign and magnitude.
        trial = bits.to(tl.int32).to(tl.float32, bitcast=True)
        if _mass(values, count, trial, peak, inverse_temperature) >= target:
            floor, rank = trial, trial_rank
    return floor


@kernel
def _list_top(source: Value, size: Value, k: Value, peak: Value, values: Value, ids: Value) -> Value:
    """List, in id order, the `k` greatest finite logits and a few more. With k = 0, list them all."""
    floor = tl.full((), LOWEST, tl.float32)
    tl.debug_barrier()
    if k > 0:  # At least k logits reach the kth greatest of the lanes' peaks, so it is a first cutoff.
        peaks = tl.full((LANES,), float("-inf"), tl.float32)
        for start in tl.range(0, size, LANES, loop_unroll_factor=4):
            peaks = tl.maximum(peaks, _load(source, start, size)[1])
        tl.store(values + tl.arange(0, LANES), peaks)
        tl.debug_barrier()
        floor = _cutoff(values, LANES, k, peak, 0.0)
        tl.debug_barrier()
    listed = tl.zeros((), tl.int32)
    for start in range(0, size, LANES):
        index, lanes = _load(source, start, size)
        kept = (lanes >= floor).to(tl.int32)
        place = listed + tl.cumsum(kept) - 1
        tl.store(values + place, lanes, kept == 1)
        tl.store(ids + place, index, kept == 1)
        listed += tl.sum(kept)
    tl.debug_barrier()
    return listed


@kernel
def _gumbel_argmax(
    spec: Value,
    values: Value,
    ids: Value,
    count: Value,
    floor: Value,
    peak: Value,
    inverse_temperature: Value,
) -> Value:
    """Apply the floor and min-p, and return the id with the greatest odds / noise (see `noise`)."""
    key, min_p = tl.load((spec + NOISE_KEY).to(tl.pointer_type(tl.int64))), load_float(spec + MIN_P)
    best, winner = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, count, LANES):
        index, lanes = _load(values, start, count)
        token = tl.load(ids + index, index < count, 0)
        bits = token_hash(key, token.to(tl.int64))
        # A series for -log(1 - u) keeps the precision of small values of u, which are the ones that win.
        u, rest = (bits.to(tl.float32) + 0.5) * 2.0**-32, ((2**32 - bits).to(tl.float32) - 0.5) * 2.0**-32
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
        exponential = tl.where(u < 1 / 32, series, -tl.log(rest))
        odds = tl.exp((lanes - peak) * inverse_temperature)
        score = tl.where((lanes >= floor) & (odds >= min_p), odds / exponential, float("-inf"))
        best, winner = tl.where(score > best, score, best), tl.where(score > best, token, winner)
    return _reduce_argmax(best, winner)[1]


@kernel
def _write_logprobs(
    raw: Value, size: Value, token: Value, wanted: Value, values: Value, ids: Value, result: Value
) -> None:
    """The model's own log-probabilities of `token` and of the `wanted` likeliest."""
    peak, _ = _argmax(raw, size)
    log_total = tl.log(_mass(raw, size, LOWEST, peak, 1.0))
    tl.store(result + LOGPROB, (tl.load(raw + token) - peak - log_total).to(tl.int32, bitcast=True))
    listed = tl.zeros((), tl.int32)
    if wanted > 0:
        listed = _list_top(raw, size, wanted, peak, values, ids)
    tl.store(result + TOP_COUNT, tl.minimum(wanted, listed))
    for rank in range(tl.minimum(wanted, listed)):
        value, place = _argmax(values, listed)
        tl.store(result + TOP_TOKENS + rank, tl.load(ids + place))
        tl.store(result + TOP_LOGPROBS + rank, (value - peak - log_total).to(tl.int32, bitcast=True))
        tl.store(values + place, float("-inf"))
        tl.debug_barrier()
