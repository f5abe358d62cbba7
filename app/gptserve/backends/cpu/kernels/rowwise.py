"""Kernels that work on one row at a time: embedding, norms and copies."""

import math

import numpy as np

from gptserve.backends.cpu.kernels.quantizing import quantize_row
from gptserve.backends.cpu.kernels.records import Format, Kind, spec_at
from gptserve.backends.cpu.language.primitives import Float32, Pointer, Record, floats, ints, kernel, words
from gptserve.backends.cpu.language.target import LANES, PANEL
from gptserve.backends.cpu.language.vectors import first_lanes, fma, lane_sum, load, splat, store_at


@kernel
def compute_row(state: Record, op: Record, row: int, scratch: Pointer) -> None:
    source_row = spec_at(state.specs, row).row if op.kind == Kind.PICK else row
    source = floats(op.source) + source_row * op.source_stride
    target = floats(op.target) + row * op.target_stride
    if op.kind == Kind.EMBED:
        _embed(state, op, row, target)
    elif op.kind == Kind.NORM:
        weight, bias = floats(op.weight), floats(op.bias)
        normalized = scratch if op.smoothing else target
        normalize(source, normalized, op.size, weight, bias, state.norm_eps, state.centred, op.narrow)
        source = normalized
    elif op.kind == Kind.PICK:
        copy(source, target, op.source_stride, False)
    elif not op.smoothing:
        copy(source, target, op.size, op.narrow)
    if op.smoothing:
        quantize_row(source, target, op.size, floats(op.smoothing), scratch)


@kernel
def _embed(state: Record, op: Record, row: int, target: Pointer) -> None:
    """The table is packed as a linear layer is, so that a tied head shares it."""
    token = ints(state.tokens)[row]
    column = ints(op.weight) + (token // PANEL * op.depth * PANEL + token % PANEL)
    bits = words(target)
    for word in range(op.depth):
        value = column[word * PANEL]
        if op.format == Format.PAIRS:
            bits[2 * word], bits[2 * word + 1] = value << 16, value & -0x10000
        else:
            bits[word] = value
    position = floats(op.source) + ints(state.positions)[row] * op.source_stride
    for at in range(0, op.size, LANES):
        store_at(
            target, at, fma(load(target + at), state.embedding_scale, load(position + at)), op.size, False
        )


@kernel
def copy(source: Pointer, target: Pointer, size: int, narrow: bool) -> None:
    for at in range(0, size, LANES):
        store_at(target, at, load(source + at), size, narrow)


@kernel
def normalize(
    source: Pointer, target: Pointer, size: int, weight: Pointer, bias: Pointer,
    eps: Float32, centred: bool, narrow: bool,
) -> None:  # fmt: skip
    sums, squares = splat(0.0), splat(0.0)
    if centred:
        for at in range(0, size, LANES):
            sums = sums + first_lanes(load(source + at), size - at, 0.0)
    mean = np.float32(lane_sum(sums) / size)
    for at in range(0, size, LANES):
        deviation = first_lanes(load(source + at) - mean, size - at, 0.0)
        squares = fma(deviation, deviation, squares)
    scale = np.float32(1 / math.sqrt(lane_sum(squares) / size + eps))
    for at in range(0, size, LANES):
        value = fma((load(source + at) - mean) * scale, load(weight + at), load(bias + at))
        store_at(target, at, value, size, narrow)
