"""Dot products of what one word holds, in the instructions that the processor has for them."""

from collections.abc import Sequence

from llvmlite import ir
from numba import types

from gptserve.backends.cpu.language.primitives import I32, Builder, Value, call, emitter
from gptserve.backends.cpu.language.vectors import FLOAT_LANES, VECTOR, WORD_LANES
from gptserve.backends.cpu.layout.target import (
    ARM_BYTE_DOT,
    LANES,
    NIBBLE_OFFSET,
    WEIGHT_OFFSET,
    X86_BYTE_DOT,
    X86_PAIR_DOT,
)

BYTES, SHORTS = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


class _BfloatType(ir.HalfType):  # type: ignore[misc]
    """llvmlite has no name for this LLVM type."""

    def __str__(self) -> str:
        return "bfloat"


def dot_pairs(builder: Builder, x: Value, weights: Value, total: Value) -> Value:
    """Add to each lane of `total` the two products of its bfloat16 pairs. It needs BFLOAT16_DOT."""
    pairs = [builder.bitcast(value, ir.VectorType(_BfloatType(), 2 * LANES)) for value in (x, weights)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_LANES, total, *pairs)


def dot_bytes(builder: Builder, x: Value, weights: Value, total: Value) -> Value:
    """Add to each word of `total` the four products of its bytes in `x` and in `weights`."""
    if X86_BYTE_DOT:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORD_LANES, total, weights, x)
    if ARM_BYTE_DOT:
        halves = [_sdot(builder, range(at, at + 4), x, weights, total) for at in (0, 4)]
        return builder.shuffle_vector(*halves, WORD_LANES(list(range(LANES))))
    if X86_PAIR_DOT:  # `quantize_row` keeps the sum of each pair of inputs too small for this to saturate.
        return builder.add(total, _add_halves(builder, _pair_products(builder, x, weights)))
    # LLVM turns 16-bit products that are added in pairs into one instruction of SSE2 and later.
    for odd in (False, True):
        products = builder.mul(_widened(builder, x, odd), _widened(builder, weights, odd))
        first, second = (_lanes(builder, products, range(at, 2 * LANES, 2)) for at in (0, 1))
        total = builder.add(total, builder.add(first, second))
    return total


def dot_nibbles(builder: Builder, x: Value, levels: Value, total: Value) -> Value:
    """The same for 4-bit levels, which have been unpacked to a byte each.

    `total` begins as `first_total` and is read through `nibble_total`. Between those, a word may hold two
    16-bit sums. These may wrap on the way, but each ends a group within 32 * 8 * 127, and so is exact.
    """
    if not X86_PAIR_DOT:
        return dot_bytes(builder, x, levels, total)
    sums = builder.add(builder.bitcast(total, SHORTS), _pair_products(builder, x, levels))
    return builder.bitcast(sums, WORD_LANES)


def nibble_total(builder: Builder, total: Value) -> Value:
    return _add_halves(builder, builder.bitcast(total, SHORTS)) if X86_PAIR_DOT else total


@emitter(types.int32, types.boolean, VECTOR)
def first_total(builder: Builder, nibbles: Value, sums: Value) -> Value:
    """What cancels the offset that makes the weights unsigned. `sums` adds up the vectors of a group."""
    finite = builder.select(builder.fcmp_ordered("ord", sums, sums), sums, FLOAT_LANES(0.0))
    offset = builder.select(nibbles, WORD_LANES(-NIBBLE_OFFSET), WORD_LANES(-WEIGHT_OFFSET))
    parts = builder.mul(builder.fptosi(finite, WORD_LANES), offset)
    low, high = (_sum_of(builder, parts, [lane for lane in range(LANES) if lane & 2 == at]) for at in (0, 2))
    if not X86_PAIR_DOT:
        return builder.add(low, high)
    halves = builder.or_(builder.and_(low, I32(0xFFFF)), builder.shl(high, I32(16)))
    return builder.select(nibbles, halves, builder.add(low, high))


def _pair_products(builder: Builder, signed: Value, unsigned: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    return call(builder, name, SHORTS, builder.bitcast(unsigned, BYTES), builder.bitcast(signed, BYTES))


def _add_halves(builder: Builder, shorts: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return call(builder, name, WORD_LANES, shorts, SHORTS(1))


def _sum_of(builder: Builder, words: Value, lanes: Sequence[int]) -> Value:
    return call(builder, f"llvm.vector.reduce.add.v{len(lanes)}i32", I32, _lanes(builder, words, lanes))


def _sdot(builder: Builder, lanes: range, x: Value, weights: Value, total: Value) -> Value:
    sides = [
        builder.bitcast(_lanes(builder, v, lanes), ir.VectorType(ir.IntType(8), 16)) for v in (x, weights)
    ]
    total = _lanes(builder, total, lanes)
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *sides)


def _widened(builder: Builder, words: Value, odd: bool) -> Value:
    """The even or the odd bytes, with their signs, as 32-bit values."""
    value = builder.bitcast(words, SHORTS)
    value = builder.ashr(value if odd else builder.shl(value, SHORTS(8)), SHORTS(8))
    return builder.sext(value, ir.VectorType(I32, 2 * LANES))


def _lanes(builder: Builder, value: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(value, value, ir.VectorType(I32, len(lanes))(list(lanes)))
