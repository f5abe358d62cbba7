"""Paged causal attention: one kernel, with one tile shape, for prefill and decoding alike."""

import triton.language as tl

from gptserve.backends.cuda.language import Value, kernel, word_of
from gptserve.backends.tables import SPAN, words_in

SPAN_WORDS = tl.constexpr(words_in(SPAN))
ROW = word_of(SPAN, "row")
ROWS = word_of(SPAN, "rows")
POSITION = word_of(SPAN, "position")
BLOCKS = word_of(SPAN, "blocks")
WANTED = word_of(SPAN, "wanted")


@kernel
def attend(
    span_count: Value, spans: Value, lists: Value, queries: Value, keys: Value, values: Value, out: Value,
    kv_width: Value, scale: Value, least_wanted: Value,
    GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMENSIONS: tl.constexpr,
) -> None:  # fmt: skip
    """One span's rows, for the GROUP query heads that share one KV head.

    Keys are walked in fixed tiles from position 0. A tile that a row cannot see changes none
    of its bits, so the row does not depend on the rest of its span.
    """
    if tl.program_id(0) >= tl.load(span_count):
        return
    span = spans + tl.program_id(0) * SPAN_WORDS
    if tl.load(span + WANTED) < least_wanted:
        return
    rows, position, blocks = tl.load(span + ROWS), tl.load(span + POSITION), lists + tl.load(span + BLOCKS)
    head, known = tl.program_id(1), position + rows

    query = tl.arange(0, QUERIES)[:, None]  # This is head `query % GROUP` of row `query // GROUP`.
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    row = query // GROUP
    at = (
        (tl.load(span + ROW) + row) * kv_width * GROUP
        + (head * GROUP + query % GROUP) * HEAD_SIZE
        + dimensions
    )
    inside = (row < rows) & (dimensions < HEAD_SIZE)
    q = tl.load(queries + at, inside, 0.0)

    peak = tl.full((QUERIES, 1), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES, 1), tl.float32)
    mixed = tl.zeros((QUERIES, DIMENSIONS), tl.float32)
    for start in range(0, known, KEYS):
        key = start + tl.arange(0, KEYS)
        slot = tl.load(blocks + start // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + key % BLOCK_SIZE
        cached = slot[:, None] * kv_width + head * HEAD_SIZE + dimensions
        written = (key[:, None] < known) & (dimensions < HEAD_SIZE)  # The rest of the block is stale.
        k, v = tl.load(keys + cached, written, 0.0), tl.load(values + cached, written, 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(key[None, :] <= position + row, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
        weights, rescale = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(weights, axis=1, keep_dims=True)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale, input_precision="ieee")
        peak = new_peak
    tl.store(out + at, mixed / total, inside)
