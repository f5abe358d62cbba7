"""The loops, loads and stores of a generated kernel, in which each row is computed by itself.

A value is a rule for computing any of its features, and nothing is written until a loop asks for some. So
chains of functions, selects and lookups stay in registers. Only sums over groups, and rules that have grown
too long, go through a row of scratch memory, with a barrier before other threads read them.

Every tensor in the kernel has the axes [rows, groups, features], of which any may have length 1.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton import next_power_of_2

from gptserve.backends.cuda.kernel_source import KernelSource, kernel_from
from gptserve.backends.cuda.language import word_of
from gptserve.backends.cuda.tiles import RowTile
from gptserve.backends.lowering.program import Rows
from gptserve.backends.tables import SPEC, words_in
from gptserve_model.arithmetic import ceil_div, round_up

# A rule is written out again for each reader, so a longer one is stored. This keeps the source's length
# in proportion to the program's, and is several times what a soft cap or a gate takes.
LONGEST_RULE = 32


class At(NamedTuple):
    """The variables that say which features are wanted. Where the mask is off, an index may be anything."""

    feature: str
    mask: str


FIRST = At("zero", "everywhere")


@dataclass(frozen=True)
class RowValue:
    """`at` writes the lines that compute some features in float32, and returns their variable."""

    width: int
    at: Callable[[At], str]
    length: int = 1  # This is about how many operations `at` writes.


class Groups(NamedTuple):
    """`at_once` of the groups that a row is divided into, whose members are taken `lanes` at a time."""

    at: At
    at_once: int
    size: int
    lanes: int


class RowKernel(NamedTuple):
    """A finished kernel. Besides `tensors`, it takes the step's tables, and `scratch` if that has a width."""

    kernel: Any
    rows: Rows
    tile: RowTile
    programs_per_row: int
    tensors: dict[str, Tensor]
    scratch_width: int


class RowWriter:
    """Writes one kernel. In its source, `row` is a row of its own kind, and `token` is that row's token."""

    def __init__(self, rows: Rows, tile: RowTile) -> None:
        self.source = source = KernelSource()
        self._rows, self._tile = rows, tile
        self._scratch_width = self._widest_store = 0
        self._one_program = False  # A row needs sums or barriers, so it cannot be shared among programs.
        source.line("row_count = tl.load(count)")
        source.line(f"if tl.program_id(0) * {tile.rows} >= row_count:")
        source.line("    return")
        source.line(f"row = tl.program_id(0) * {tile.rows} + tl.arange(0, {tile.rows})[:, None, None]")
        source.line("live = row < row_count")
        # Spare rows repeat the last one, so that only stores need to leave them out.
        source.line("row = tl.minimum(row, row_count - 1).to(tl.int64)")
        sampled = f"tl.load(specs + row * {words_in(SPEC)} + {word_of(SPEC, 'row').value}).to(tl.int64)"
        source.line(f"token = {'row' if rows == 'tokens' else sampled}")
        source.line("zero = tl.full((1, 1, 1), 0, tl.int32)")
        source.line("everywhere = zero == 0")

    def finish(self) -> RowKernel:
        text = self.source.text(*["scratch"] * bool(self._scratch_width))
        programs = 1 if self._one_program else ceil_div(self._widest_store, self._tile.columns)
        return RowKernel(
            kernel_from(text), self._rows, self._tile, programs, self.source.tensors, self._scratch_width
        )

    def value(self, width: int, expression: Callable[[At], str], *inputs: RowValue) -> RowValue:
        """A value whose expression reads each of `inputs` once."""
        length = 1 + sum(x.length for x in inputs)
        value = RowValue(width, lambda at: self.source.let(expression(at)), length)
        if width == 1:
            return _in_register(value.at(FIRST))
        if length <= LONGEST_RULE:
            return value
        with self.scratch(width) as (address, stored):
            self.store(value, address)
        return stored

    def row_of(self, tensor: Tensor, row: str) -> str:
        """The address of a row of a matrix."""
        return self.source.let(f"{self.source.argument(tensor)} + {row} * {tensor.stride(0)}")

    def load(self, address: str, width: int, stride: int = 1) -> RowValue:
        def expression(at: At) -> str:
            offset = at.feature if stride == 1 else f"{at.feature}.to(tl.int64) * {stride}"
            return f"tl.load({address} + {offset}, {at.mask}, 0.0).to(tl.float32)"

        return self.value(width, expression)

    def store(self, x: RowValue, address: str) -> None:
        source, columns = self.source, self._tile.columns
        self._widest_store = max(self._widest_store, x.width)
        with source.loop(
            f"tl.program_id(1) * {columns}", x.width, f"tl.num_programs(1) * {columns}"
        ) as start:
            at = self._range(start, min(columns, next_power_of_2(x.width)), x.width, "None, None, :")
            self.store_at(address, at, x.at(at))

    def store_at(self, address: str, at: At, features: str) -> None:
        self.source.line(f"tl.store({address} + {at.feature}, {features}, live & {at.mask})")

    @contextmanager
    def scratch(self, width: int) -> Iterator[tuple[str, RowValue]]:
        """An address to fill within the `with` block, and the value that is there after it."""
        self._one_program = True
        # Each value has all its rows together, so that a row's address does not depend on later values.
        start = f"scratch + tl.num_programs(0).to(tl.int64) * {self._tile.rows * self._scratch_width}"
        address = self.source.let(f"{start} + row * {round_up(width, 4)}")
        self._scratch_width += round_up(width, 4)

        def stored(at: At) -> str:
            return self.source.let(f"tl.load({address} + {at.feature}, {at.mask}, 0.0)")

        yield address, RowValue(width, stored)
        self.source.line("tl.debug_barrier()")

    def for_each_group(self, width: int, size: int, result: Callable[[Groups], str]) -> RowValue:
        """One feature for each group of `size` features."""
        if width == size:
            self._one_program = True
            return _in_register(result(Groups(FIRST, 1, size, self._lanes(size))))
        with self.scratch(width // size) as (address, stored), self.groups(width, size) as groups:
            self.store_at(address, groups.at, result(groups))
        return stored

    @contextmanager
    def groups(self, width: int, size: int) -> Iterator[Groups]:
        lanes = self._lanes(size)
        count = min(next_power_of_2(width // size), self._tile.columns // lanes)
        with self.source.loop(0, width // size, count) as start:
            yield Groups(self._range(start, count, width // size, "None, :, None"), count, size, lanes)

    def accumulator(self, groups: Groups, initial: str, dtype: str, lanes: int) -> str:
        return self.source.variable(
            f"tl.full(({self._tile.rows}, {groups.at_once}, {lanes}), {initial}, {dtype})"
        )

    @contextmanager
    def members(self, groups: Groups) -> Iterator[tuple[str, At]]:
        """A loop over the groups' features, which gives their places in the group and in the row."""
        let = self.source.let
        with self.source.loop(0, groups.size, groups.lanes) as start:
            member = self._range(start, groups.lanes, groups.size, "None, None, :")
            feature = let(f"{groups.at.feature} * {groups.size:d} + {member.feature}")
            yield member.feature, At(feature, let(f"{groups.at.mask} & {member.mask}"))

    def _lanes(self, size: int) -> int:
        return min(int(next_power_of_2(size)), self._tile.columns)

    def _range(self, start: str, count: int, end: int, axes: str) -> At:
        index = self.source.let(f"{start} + tl.arange(0, {count})[{axes}]")
        return At(index, self.source.let(f"{index} < {end:d}"))


def _in_register(variable: str) -> RowValue:
    return RowValue(1, lambda _: variable, length=0)
