"""Paged attention. Keys and values are cached as panels, so both products are `multiply`.

A block's keys are one panel with a column for each token. Its values are panels with a
row of depth for each token.
"""

import math

from gptserve.backends.cpu.kernels.rowwise import copy, normalize
from gptserve.backends.cpu.kernels.tile import multiply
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
from gptserve.backends.cpu.language.target import LANES, PANEL, TILE_ROWS
from gptserve.backends.cpu.language.vectors import (
    exp,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_at,
    store_paired,
)


def scratch_words(head_room: int, score_stride: int) -> int:
    """Room for one head that is being normalised, and for each tile row's query, result, total and scores."""
    return head_room + TILE_ROWS * (2 * head_room + score_stride) + PANEL


@kernel
def store_kv(state: Record, op: Record, span: Record, head: int, scratch: Pointer) -> None:
    """Write the span's keys and values for one KV head into its block."""
    keys = _cached_panels(state, op, span, head, span.position // PANEL)
    values = keys + state.key_depth * PANEL
    size, packed = state.head_size, scratch + state.head_room
    for row in range(span.rows):
        position = span.position + row
        slot, qkv = position % PANEL, floats(op.source) + (span.row + row) * op.source_stride
        _norm_and_rotate(
            state, qkv + (state.heads + head) * size, op.bias, position, scratch, packed, state.paired
        )
        for word in range(state.key_depth):
            words(keys)[word * PANEL + slot] = words(packed)[word]

        value = qkv + (state.heads + state.kv_heads + head) * size
        for at in range(0, state.value_panels * PANEL, LANES):
            lanes = first_lanes(load(value + at), size - at, 0.0)
            column = values + (at // PANEL * state.value_depth * PANEL + at % PANEL)
            if state.paired:
                store_paired(column + slot // 2 * PANEL, lanes, slot % 2 == 1)
            else:
                store(column + slot * PANEL, lanes)


@kernel
def attend(state: Record, op: Record, span: Record, head: int, scratch: Pointer) -> None:
    """Attention for the span's rows and for all the query heads that share one KV head."""
    size, room, stride = state.head_size, state.head_room, state.score_stride
    queries = scratch + room
    results = queries + TILE_ROWS * room
    totals = results + TILE_ROWS * room
    scores = totals + PANEL
    zeros, group = floats(state.zeros), state.heads // state.kv_heads
    value_offset, value_words = state.key_depth * PANEL, state.value_depth * PANEL

    # Query q is head q % group of row q // group.
    for first in range((span.rows - span.wanted) * group if op.picked else 0, span.rows * group, TILE_ROWS):
        count = min(TILE_ROWS, span.rows * group - first)
        known = span.position + (first + count - 1) // group + 1
        blocks = ceil_div(known, PANEL)
        for q in range(count):
            row, query_head = (first + q) // group, head * group + (first + q) % group
            query = floats(op.source) + ((span.row + row) * op.source_stride + query_head * size)
            _norm_and_rotate(
                state, query, op.weight, span.position + row, scratch, queries + q * room, state.narrow
            )

        for block in range(blocks):
            keys = _cached_panels(state, op, span, head, block)
            following = _cached_panels(state, op, span, head, (block + 1) % blocks)
            ahead = following + (value_offset if block + 1 == blocks else 0)
            out = scores + block * PANEL
            multiply(
                count, state.key_depth, state.kv_format, queries, room, keys,
                zeros, 0, out, stride, ahead, PANEL,
            )  # fmt: skip

        for q in range(count):
            totals[q] = _softmax(state, scores + q * stride, span.position + (first + q) // group + 1, known)

        for block in range(blocks):
            tokens = min(PANEL, known - block * PANEL)  # The later slots hold stale values.
            depth = ceil_div(tokens, 2) if state.paired else tokens
            weights = scores + block * (PANEL // 2 if state.narrow else PANEL)
            values = _cached_panels(state, op, span, head, block) + value_offset
            following = _cached_panels(state, op, span, head, min(block + 1, blocks - 1)) + value_offset
            for index in range(state.value_panels):
                out, offset = results + index * PANEL, index * value_words
                start, start_stride = (out, room) if block else (zeros, 0)
                multiply(
                    count, depth, state.kv_format, weights, stride, values + offset,
                    start, start_stride, out, room, following + offset, PANEL,
                )  # fmt: skip

        for q in range(count):
            row, query_head = (first + q) // group, head * group + (first + q) % group
            target, begin = floats(op.target) + (span.row + row) * op.target_stride, query_head * size
            for at in range(0, size, LANES):
                store_at(
                    target, begin + at, load(results + (q * room + at)) / totals[q], begin + size, op.narrow
                )


@kernel
def _cached_panels(state: Record, op: Record, span: Record, head: int, index: int) -> Pointer:
    """One KV head's panels in the `index`th block of the span's sequence."""
    block = ints(state.lists)[span.blocks + index]
    return floats(state.pool) + (
        block * state.block_stride + (op.layer * state.kv_heads + head) * state.head_stride
    )


@kernel
def _norm_and_rotate(
    state: Record, head: Pointer, norm: int, position: int, spare: Pointer, target: Pointer, narrow: bool
) -> None:
    """Normalise and rotate a query or key head as the model asks, and write it with zeros after it."""
    size, half = state.head_size, state.head_size // 2
    if norm:
        normalize(head, spare, size, floats(norm), floats(state.zeros), state.norm_eps, False, False)
        head = spare
    if state.rotary:
        angles = floats(state.rotary) + position * size
        for at in range(0, half, LANES):
            cos, sin = load(angles + at), load(angles + (half + at))
            first, second = load(head + at), load(head + (half + at))
            store_at(target, at, first * cos - second * sin, half, narrow)
            store_at(target, half + at, fma(second, cos, first * sin), size, narrow)
    else:
        copy(head, target, size, narrow)
        if size % 2:
            store_at(target, size, 0.0, size + 1, narrow)


@kernel
def _softmax(state: Record, scores: Pointer, visible: int, known: int) -> Float32:
    """Replace scores by unnormalised weights, which are zero from `visible` on. Returns their sum."""
    peaks, sums = splat(-math.inf), splat(0.0)
    for at in range(0, visible, LANES):
        peaks = maximum(first_lanes(load(scores + at), visible - at, -math.inf), peaks)
    peak = lane_max(peaks)
    for at in range(0, known, LANES):
        weights = first_lanes(exp((load(scores + at) - peak) * state.score_scale), visible - at, 0.0)
        sums = sums + weights
        store_at(scores, at, weights, at + LANES, state.narrow)
    return lane_sum(sums)
