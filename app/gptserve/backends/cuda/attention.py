"""Paged causal attention: one kernel, with one tile shape, for prefill and decoding alike."""

import triton.language as tl

from gptserve.backends.cuda.functions import tanh
from gptserve.backends.cuda.language import Value, shared_kernel, slot_of, word_of
from gptserve.backends.tables import SPAN, words_in

SPAN_WORDS = tl.constexpr(words_in(SPAN))
ROW = word_of(SPAN, "row")
ROWS = word_of(SPAN, "rows")
POSITION = word_of(SPAN, "position")
BLOCKS = word_of(SPAN, "blocks")
WANTED = word_of(SPAN, "wanted")


@shared_kernel
def attend(
    count: Value, spans: Value, lists: Value, queries: Value, keys: Value, values: Value, out: Value,
    sliding: Value, window: Value, least_wanted: Value,
    scale: Value, soft_cap: Value, distance_bias: Value, distances: Value, sinks: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    HEADS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    KEY_LANES: tl.constexpr, VALUE_LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One span's rows, for HEADS of the GROUP query heads that share a KV head, and VALUE_LANES features.

    Tiles of keys begin at multiples of KEYS. A tile that a row cannot see changes none of its bits, so the
    row does not depend on the rest of its span.
    """
    if tl.program_id(0) >= tl.load(count):
        return
    span = spans + tl.program_id(0) * SPAN_WORDS
    if tl.load(span + WANTED) < least_wanted:
        return
    rows, position, blocks = tl.load(span + ROWS), tl.load(span + POSITION), lists + tl.load(span + BLOCKS)
    oldest, known = tl.maximum(position + 1 - window, 0), position + rows

    query = tl.arange(0, QUERIES)[:, None]
    kv_head = tl.program_id(1) % KV_HEADS
    row, member = query // HEADS, tl.program_id(1) // KV_HEADS * HEADS + query % HEADS
    head, live = kv_head * GROUP + member, (row < rows) & (member < GROUP)
    place = (tl.load(span + ROW) + row).to(tl.int64) * (KV_HEADS * GROUP) + head
    key_lanes = tl.arange(0, KEY_LANES)[None, :]
    value_lanes = tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES)[None, :]
    queries += place * KEY_SIZE + key_lanes
    q = tl.load(queries, live & (key_lanes < KEY_SIZE), 0.0)

    peak = tl.full((QUERIES, 1), float("-inf"), tl.float32)
    total = tl.full((QUERIES, 1), 0, tl.float32)
    mixed = tl.full((QUERIES, VALUE_LANES), 0, tl.float32)
    for start in range(oldest // KEYS * KEYS, known, KEYS):
        key = start + tl.arange(0, KEYS)
        cached = (slot_of(blocks, start, sliding) + tl.arange(0, KEYS)[:, None]) * KV_HEADS + kv_head
        written = (key[:, None] >= oldest) & (key[:, None] < known)  # The rest of the block may be stale.
        key_tile = keys + cached * KEY_SIZE + key_lanes
        k = tl.load(key_tile, written & (key_lanes < KEY_SIZE), 0.0)
        v = tl.load(values + cached * VALUE_SIZE + value_lanes, written & (value_lanes < VALUE_SIZE), 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if KEY_SIZE > KEY_LANES:  # The head is too large for one tile.
            for lane in range(KEY_LANES, KEY_SIZE, KEY_LANES):
                more_q = tl.load(queries + lane, live & (lane + key_lanes < KEY_SIZE), 0.0)
                more_k = tl.load(key_tile + lane, written & (lane + key_lanes < KEY_SIZE), 0.0)
                scores = tl.dot(more_q, tl.trans(more_k), scores, input_precision="ieee")
        scores *= scale
        if soft_cap is not None:
            scores = soft_cap * tanh(scores / soft_cap)
        distance = position + row - key[None, :]
        visible = (distance >= 0) & (distance < window)
        if distance_bias is not None:
            biases = distance_bias + head.to(tl.int64) * distances
            scores += tl.load(biases + tl.minimum(distance, distances - 1), live & visible, 0.0)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # A row may have seen no key yet.
        weights, rescale = tl.exp(scores - base), tl.exp(peak - base)
        total = total * rescale + tl.sum(weights, axis=1, keep_dims=True)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale, input_precision="ieee")
        peak = new_peak
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head, live, 0.0) - peak)
    tl.store(out + place * VALUE_SIZE + value_lanes, mixed / total, live & (value_lanes < VALUE_SIZE))
