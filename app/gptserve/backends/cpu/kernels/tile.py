"""The one multiplication kernel, under both the linear layers and attention.

A panel is [depth, PANEL] words, in one of the `Format`s.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

from numba import types
from numba.core import cgutils

from gptserve.backends.cpu.kernels.integer_tile import COLUMNS, Cells, IntegerTile
from gptserve.backends.cpu.language.dots import dot_pairs
from gptserve.backends.cpu.language.primitives import (
    FLOATS,
    I64,
    INT,
    Builder,
    Pointer,
    Value,
    call,
    emitter,
    kept_apart,
    kernel,
    prefetch,
    rolled_loop,
)
from gptserve.backends.cpu.language.vectors import (
    FLOAT_LANES,
    WORD_LANES,
    multiply_add,
    read,
    read_float16,
    repeat,
    widen,
    write,
)
from gptserve.backends.cpu.layout.records import Format
from gptserve.backends.cpu.layout.sizes import LINE, SCORE_STRIDE, STREAM_PREFETCH_WORDS, STREAMS, depth_of
from gptserve.backends.cpu.layout.target import BFLOAT16_DOT, BYTE_TILE_ROWS, PANEL, TILE_ROWS, WIDENS_FLOAT16

FORMATS = [form for form in Format if WIDENS_FLOAT16 or form != Format.HALVES]
Shape = tuple[Format, int]  # The number counts rows.


@kernel
def tile_rows(form: int) -> int:
    return BYTE_TILE_ROWS if form >= Format.BYTES else TILE_ROWS


@kernel
def multiply(
    rows: int, depth: int, form: int, x: Pointer, x_stride: int, panel: Pointer,
    start: Pointer, start_stride: int, out: Pointer, out_stride: int, ahead: Pointer, ahead_step: int,
) -> None:  # fmt: skip
    """out[rows, PANEL] = start + x @ panel, for at most `tile_rows` rows.

    Meanwhile, `ahead_step` words from `ahead` are prefetched for each word of depth.
    """
    _tiles(rows, depth, form, x, x_stride, panel, start, start_stride, out, out_stride, ahead, ahead_step)


@emitter(types.void, INT, INT, INT, FLOATS, INT, FLOATS, FLOATS, INT, FLOATS, INT, FLOATS, INT)
def _tiles(
    builder: Builder, rows: Value, depth: Value, form: Value, x: Value, x_stride: Value, panel: Value,
    start: Value, start_stride: Value, out: Value, out_stride: Value, ahead: Value, ahead_step: Value,
) -> None:  # fmt: skip
    for case, count in _cases(builder, form, rows, _shapes(FORMATS)):
        x_rows, starts = _rows(builder, x, x_stride, count), _rows(builder, start, start_stride, count)
        sums = _variables(builder, count, [read(builder, cell) for cell in _cells(builder, starts)])
        if case >= Format.BYTES:
            IntegerTile(builder, case, x_rows, panel, ahead, ahead_step).add_to(sums, depth)
        else:
            _FloatTile(builder, case, x_rows, [panel] * count, [ahead], ahead_step).add_to(sums, depth)
        _write_sums(builder, sums, _rows(builder, out, out_stride, count))


@kernel
def multiply_row(
    depth: int, form: int, x: Pointer, panel: Pointer, bias: Pointer, step: int, out: Pointer
) -> None:
    """out[STREAMS, PANEL] = bias + x @ panel, for one row and for float panels that are `step` apart.

    With one panel, each product would wait for the sum before it, and the multipliers would mostly be idle.
    """
    _row_tiles(depth, form, x, panel, bias, step, out)


@emitter(types.void, INT, INT, FLOATS, FLOATS, FLOATS, INT, FLOATS)
def _row_tiles(
    builder: Builder, depth: Value, form: Value, x: Value, panel: Value, bias: Value, step: Value, out: Value
) -> None:
    for case, _ in _cases(builder, form, I64(1), [(one, 1) for one in FORMATS if one < Format.BYTES]):
        columns = builder.mul(step, I64(PANEL))
        panels = _rows(builder, panel, builder.mul(columns, depth), STREAMS)
        biases = _cells(builder, _rows(builder, bias, columns, STREAMS))
        sums = _variables(builder, STREAMS, [read(builder, cell) for cell in biases])
        aheads = [builder.gep(one, [I64(STREAM_PREFETCH_WORDS)]) for one in panels]
        _FloatTile(builder, case, [x] * STREAMS, panels, aheads, I64(PANEL)).add_to(sums, depth)
        _write_sums(builder, sums, _rows(builder, out, I64(PANEL), STREAMS))


@kernel
def multiply_blocks(
    rows: int, depth: int, form: int, x: Pointer, blocks: Pointer, offset: int,
    out: Pointer, out_stride: int, ahead: int,
) -> None:  # fmt: skip
    """out[rows, PANEL] = x @ panel, for a panel of cached values. The rows of `x` are SCORE_STRIDE apart.

    The panel has PANEL tokens in each of the `blocks`, from word `offset` on. What lies `ahead` words
    after it is prefetched.
    """
    _block_tiles(rows, depth, form, x, blocks, offset, out, out_stride, ahead)


@emitter(types.void, INT, INT, INT, FLOATS, types.CPointer(INT), INT, FLOATS, INT, INT)
def _block_tiles(
    builder: Builder, rows: Value, depth: Value, form: Value, x: Value, blocks: Value, offset: Value,
    out: Value, out_stride: Value, ahead: Value,
) -> None:  # fmt: skip
    for case, count in _cases(builder, form, rows, _shapes([Format.FLOATS, Format.PAIRS])):
        sums = _variables(builder, count, [FLOAT_LANES(0.0)] * (count * len(COLUMNS)))
        block_depth = I64(depth_of(PANEL, case == Format.PAIRS))
        x_step = I64(depth_of(PANEL, case == Format.PAIRS and BFLOAT16_DOT))
        block_count = builder.udiv(builder.add(depth, builder.sub(block_depth, I64(1))), block_depth)
        with rolled_loop(builder, block_count) as block:
            address = builder.load(builder.gep(blocks, [block]))
            panel = builder.gep(builder.inttoptr(address, x.type), [offset])
            x_rows = _rows(builder, builder.gep(x, [builder.mul(block, x_step)]), I64(SCORE_STRIDE), count)
            left = builder.sub(depth, builder.mul(block, block_depth))
            tile = _FloatTile(
                builder, case, x_rows, [panel] * count, [builder.gep(panel, [ahead])], I64(PANEL)
            )
            tile.add_to(sums, call(builder, "llvm.smin.i64", I64, left, block_depth))
        _write_sums(builder, sums, _rows(builder, out, out_stride, count))


def _shapes(formats: Iterable[Format]) -> list[Shape]:
    return [(form, count) for form in formats for count in range(1, tile_rows(form) + 1)]


def _cases(builder: Builder, form: Value, rows: Value, shapes: Iterable[Shape]) -> Iterator[Shape]:
    """Branch to code of its own for each format and row count, so that each keeps its sums in registers."""
    builder.function.attributes.add("noinline")
    done = builder.append_basic_block("done")
    switch = builder.switch(builder.add(builder.mul(form, I64(TILE_ROWS)), rows), done)
    for case, count in shapes:
        block = builder.append_basic_block("tile")
        switch.add_case(I64(case * TILE_ROWS + count), block)
        builder.position_at_end(block)
        yield case, count
        builder.branch(done)
    builder.position_at_end(done)


def _rows(builder: Builder, first: Value, stride: Value, count: int) -> list[Value]:
    return [builder.gep(first, [builder.mul(I64(row), stride)]) for row in range(count)]


def _cells(builder: Builder, rows: list[Value]) -> list[Value]:
    """Where each vector of a tile lies, row by row."""
    return [builder.gep(row, [I64(column)]) for row, column in product(rows, COLUMNS)]


def _variables(builder: Builder, count: int, values: list[Value]) -> Cells:
    cells = zip(product(range(count), COLUMNS), values, strict=True)
    return {cell: cgutils.alloca_once_value(builder, value) for cell, value in cells}


def _write_sums(builder: Builder, sums: Cells, rows: list[Value]) -> None:
    for cell, total in zip(_cells(builder, rows), sums.values(), strict=True):
        write(builder, cell, builder.load(total))


@dataclass
class _FloatTile:
    """Emits the loop for one row count and one format. Rows that share a panel or an input read it once."""

    builder: Builder
    form: Format
    x_rows: list[Value]
    panels: list[Value]  # Each row of sums has one.
    aheads: list[Value]
    ahead_step: Value

    def add_to(self, sums: Cells, depth: Value) -> None:
        builder = self.builder
        with rolled_loop(builder, depth) as word:
            for first in self.aheads:
                ahead = builder.gep(first, [builder.mul(word, self.ahead_step)])
                for line in range(0, PANEL, LINE):
                    prefetch(builder, builder.gep(ahead, [I64(line)]))
            if self.form == Format.FLOATS or (self.form == Format.PAIRS and BFLOAT16_DOT):
                self._accumulate(sums, word, word)
            else:
                even = builder.add(word, word)
                self._accumulate(sums, word, even)
                with kept_apart(builder, ahead):  # Mixed, the two halves would push sums out of registers.
                    self._accumulate(sums, word, builder.add(even, I64(1)), odd=True)

    def _accumulate(self, sums: Cells, word: Value, at: Value, odd: bool = False) -> None:
        """Add the products of word `at` of each row of inputs to its sums."""
        builder, read_once = self.builder, cache(partial(self._weights, word, odd))
        for (row, column), total in sums.items():
            weights = read_once(self.panels[row], column)
            x = read(builder, builder.gep(self.x_rows[row], [at]), weights.type.element)
            combine = dot_pairs if weights.type == WORD_LANES else multiply_add
            builder.store(combine(builder, repeat(builder, x), weights, builder.load(total)), total)

    def _weights(self, word: Value, odd: bool, panel: Value, column: int) -> Value:
        """One vector of a panel's row. If that has 16-bit pairs to widen, it is for the even or odd input."""
        builder = self.builder
        row = builder.gep(panel, [builder.mul(word, I64(PANEL))])
        if self.form == Format.HALVES:
            return read_float16(builder, row, I64(odd * PANEL + column))
        if self.form == Format.FLOATS:
            return read(builder, builder.gep(row, [I64(column)]))
        pairs = read(builder, builder.gep(row, [I64(column)]), WORD_LANES)
        return pairs if BFLOAT16_DOT else widen(builder, pairs, odd)
