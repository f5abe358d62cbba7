"""The one multiplication kernel, under both the linear layers and attention.

A panel is [depth, PANEL] words. In a `paired` panel each word holds two bfloat16 values
that follow each other along the summed axis.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gptserve.backends.cpu.language import (
    FLOATS,
    I32,
    I64,
    INT,
    Builder,
    Pointer,
    Value,
    call,
    emitter,
    kernel,
)
from gptserve.backends.cpu.target import BFLOAT16_DOT, LANES, PANEL, TILE_ROWS
from gptserve.backends.cpu.vectors import FLOAT_LANES, WORD_LANES, multiply_add, read, repeat, widen, write

LINE = 16  # words in a cache line
COLUMNS = range(0, PANEL, LANES)


@kernel
def multiply(
    rows: int, depth: int, paired: bool, x: Pointer, x_stride: int, panel: Pointer,
    start: Pointer, start_stride: int, out: Pointer, out_stride: int, ahead: Pointer, ahead_step: int,
) -> None:  # fmt: skip
    """out[rows, PANEL] = start + x @ panel, for at most TILE_ROWS rows.

    Meanwhile, `ahead_step` words from `ahead` are prefetched for each word of depth.
    """
    _tiles(rows, depth, paired, x, x_stride, panel, start, start_stride, out, out_stride, ahead, ahead_step)


@emitter(types.void, INT, INT, types.boolean, FLOATS, INT, FLOATS, FLOATS, INT, FLOATS, INT, FLOATS, INT)
def _tiles(
    builder: Builder, rows: Value, depth: Value, paired: Value, x: Value, x_stride: Value, panel: Value,
    start: Value, start_stride: Value, out: Value, out_stride: Value, ahead: Value, ahead_step: Value,
) -> None:  # fmt: skip
    """One loop for each row count and format, so that each keeps its sums in registers."""
    builder.function.attributes.add("noinline")

    def at(base: Value, index: Value, stride: Value, offset: int = 0) -> Value:
        return builder.gep(base, [builder.add(builder.mul(index, stride), I64(offset))])

    def emit_tile(row_count: int, is_paired: bool) -> None:
        sums = {}
        for row in range(row_count):
            for column in COLUMNS:
                initial = read(builder, at(start, I64(row), start_stride, column))
                sums[row, column] = cgutils.alloca_once_value(builder, initial)
        x_rows = [at(x, I64(row), x_stride) for row in range(row_count)]
        with cgutils.for_range(builder, depth) as loop:
            for line in range(0, PANEL, LINE):
                _prefetch(builder, at(ahead, loop.index, ahead_step, line))
            weights = {c: read(builder, at(panel, loop.index, I64(PANEL), c), WORD_LANES) for c in COLUMNS}
            _accumulate(builder, sums, x_rows, loop.index, weights, is_paired)
            body = builder.block
        _forbid_unrolling(builder.module, body.terminator)
        for (row, column), total in sums.items():
            write(builder, at(out, I64(row), out_stride, column), builder.load(total))

    done = builder.append_basic_block("done")
    switch = builder.switch(builder.select(paired, builder.neg(rows), rows), done)
    for row_count in range(1, TILE_ROWS + 1):
        for is_paired in (False, True):
            block = builder.append_basic_block("tile")
            switch.add_case(I64(-row_count if is_paired else row_count), block)
            builder.position_at_end(block)
            emit_tile(row_count, is_paired)
            builder.branch(done)
    builder.position_at_end(done)


def _accumulate(
    builder: Builder,
    sums: dict[tuple[int, int], Value],
    x_rows: list[Value],
    index: Value,
    weights: dict[int, Value],
    paired: bool,
) -> None:
    """Add one word of depth to every sum."""
    if paired and not BFLOAT16_DOT:
        even = builder.add(index, index)
        terms = [
            (builder.add(even, I64(odd)), {c: widen(builder, w, bool(odd)) for c, w in weights.items()})
            for odd in (0, 1)
        ]
    else:
        terms = [(index, {c: builder.bitcast(w, FLOAT_LANES) for c, w in weights.items()})]
    combine = _dot_pairs if paired and BFLOAT16_DOT else multiply_add
    for at, right in terms:
        for row, x_row in enumerate(x_rows):
            left = repeat(builder, builder.load(builder.gep(x_row, [at])))
            for column in COLUMNS:
                total = sums[row, column]
                builder.store(combine(builder, left, right[column], builder.load(total)), total)


class _BfloatType(ir.HalfType):  # type: ignore[misc]
    """llvmlite has no name for this LLVM type."""

    def __str__(self) -> str:
        return "bfloat"


def _dot_pairs(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    pairs = [builder.bitcast(value, ir.VectorType(_BfloatType(), 2 * LANES)) for value in (a, b)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_LANES, total, *pairs)


def _forbid_unrolling(module: ir.Module, back_edge: Value) -> None:
    """Unrolled, some row counts spill their sums and run at half speed."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)  # LLVM knows a loop by a node that refers to itself
    back_edge.set_metadata("llvm.loop", loop)


def _prefetch(builder: Builder, pointer: Value) -> None:
    for_reading, into_l2, data = I32(0), I32(2), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_l2, data)
