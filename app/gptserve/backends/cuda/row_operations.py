"""What each operation of a row program computes, as Triton source."""

from dataclasses import replace
from typing import assert_never

import numpy as np
import torch

from gptserve.backends.cuda.packing import PackedWeights
from gptserve.backends.cuda.row_writer import FIRST, At, Groups, RowValue, RowWriter
from gptserve_model.graph import operations as ops
from gptserve_model.graph.check import EXACT_INTEGERS
from gptserve_model.graph.features import INDEX, NODE, features_of

# Triton's own `/` is approximate, which `floor` would show. Its `maximum` would hide an overflow.
FUNCTIONS: dict[ops.Function, str] = {
    **{name: f'functions.activate({{0}}, "{name}")' for name in ops.ACTIVATIONS},
    "abs": "tl.abs({0})",
    "cos": "tl.cos({0})",
    "erf": "tl.erf({0})",
    "exp": "tl.exp({0})",
    "floor": "tl.floor({0})",
    "log": "tl.log({0})",
    "round": "functions.round_to_even({0})",
    "rsqrt": "tl.rsqrt({0})",
    "sigmoid": "tl.sigmoid({0})",
    "sin": "tl.sin({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "functions.tanh({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "tl.div_rn({0}, {1})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "equal": "({0} == {1}).to(tl.float32)",
    "less": "({0} < {1}).to(tl.float32)",
    "where": "tl.where({0} != 0, {1}, {2})",
}
INTEGER_FUNCTIONS: dict[ops.IntegerFunction, str] = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "floor_divide": "functions.floor_divide({0}, {1})",
    "remainder": "tl.where({1} == 0, 0, {0} - functions.floor_divide({0}, {1}) * {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
BEYOND_KEYS = 2**62  # Every ranking key is nearer to zero than this.

GraphOperation = (
    ops.Tokens | ops.Positions | ops.Lookup | ops.IntegerProgram | ops.Select | ops.Elementwise | ops.Reduce
    | ops.Norm | ops.Rotary | ops.Route | ops.Gather
)  # fmt: skip


class RowOperations:
    """Makes values out of values. A model's numbers are formatted as such, and its strings are only keys."""

    def __init__(self, writer: RowWriter, weights: PackedWeights, device: torch.device) -> None:
        self._writer, self._weights, self._device = writer, weights, device
        self._source, self._let = writer.source, writer.source.let

    def apply(self, operation: GraphOperation, *inputs: RowValue) -> RowValue:
        match operation:
            case ops.Tokens():
                return self._writer.load("tokens + token", 1)
            case ops.Positions():
                return self._writer.load("positions + token", 1)
            case ops.Lookup():
                return self._table_row(operation.table, self._index(inputs[0], FIRST, operation.table.rows))
            case ops.IntegerProgram():
                return self._integer_program(operation, inputs)
            case ops.Select():
                return self._select(operation, inputs)
            case ops.Elementwise():
                return self._map(FUNCTIONS[operation.function], *inputs)
            case ops.Reduce():
                return (self._sum if operation.function == "sum" else self._max)(inputs[0], operation.size)
            case ops.Norm():
                return self._norm(operation, inputs[0])
            case ops.Rotary():
                return self._rotary(operation, inputs[0])
            case ops.Route():
                return self._route(operation, inputs[0])
            case ops.Gather():
                return self._gather(operation, *inputs)
        assert_never(operation)

    def vector(self, name: str) -> RowValue:
        vector = self._weights.contiguous(name)
        return self._writer.load(self._source.argument(vector), len(vector))

    def strided(self, x: RowValue, start: int, count: int, stride: int = 1) -> RowValue:
        if (start, count, stride) == (0, x.width, 1):
            return x
        return self._reindexed(x, count, f"{start:d} + {{0}} * {stride:d}")

    def _reindexed(self, x: RowValue, width: int, index: str) -> RowValue:
        """Feature i is the feature of `x` that the template `index` makes of i."""
        return self._writer.value(width, lambda at: self._read(x, index.format(at.feature), at.mask), x)

    def _read(self, x: RowValue, feature: str, mask: str) -> str:
        return x.at(FIRST if x.width == 1 else At(self._let(feature), mask))

    def _index(self, x: RowValue, at: At, size: int) -> str:
        return self._let(f"functions.as_index({x.at(at)}, {size:d})")

    def _table_row(self, view: ops.View, row: str) -> RowValue:
        table = self._weights.tensors[view.name]
        address = self._writer.row_of(table, f"{row}.to(tl.int64)")
        return self._writer.load(address, view.columns, table.stride(1))

    def _map(self, template: str, *inputs: RowValue) -> RowValue:
        width = max(x.width for x in inputs)

        def operand(x: RowValue, at: At) -> str:
            return (
                x.at(at)
                if x.width == width
                else self._read(x, f"{at.feature} // {width // x.width}", at.mask)
            )

        return self._writer.value(
            width, lambda at: template.format(*(operand(x, at) for x in inputs)), *inputs
        )

    def _integer_program(self, program: ops.IntegerProgram, inputs: tuple[RowValue, ...]) -> RowValue:
        numbers = [self._let(f"{self._index(x, FIRST, EXACT_INTEGERS)}.to(tl.int64)") for x in inputs]
        numbers += [self._let(f"tl.full((1, 1, 1), {number:d}, tl.int64)") for number in program.constants]
        for step in program.steps:
            numbers.append(
                self._let(INTEGER_FUNCTIONS[step.function].format(numbers[step.left], numbers[step.right]))
            )
        clamped = f"tl.minimum(tl.maximum({numbers[-1]}, 0), {EXACT_INTEGERS - 1})"
        return self._writer.value(1, lambda _: f"{clamped}.to(tl.float32)")

    def _select(self, select: ops.Select, inputs: tuple[RowValue, ...]) -> RowValue:
        """Several spans become a table of places in the inputs, as if those were side by side."""
        if len(select.spans) == 1:
            (span,) = select.spans
            return self.strided(inputs[span.input], span.start, span.count, span.stride)
        features = features_of(replace(select, inputs=tuple(range(len(inputs)))))
        starts = np.cumsum([0, *(x.width for x in inputs)])
        places = torch.from_numpy(starts[features[:, NODE]] + features[:, INDEX])
        table = self._source.argument(places.to(self._device, torch.int32))

        def expression(at: At) -> str:
            place, result = self._let(f"tl.load({table} + {at.feature}, {at.mask}, -1)"), "0.0"
            for x, start in zip(inputs, starts.tolist(), strict=False):
                inside = self._let(f"({place} >= {start}) & ({place} < {start + x.width})")
                result = self._let(
                    f"tl.where({inside}, {self._read(x, f'{place} - {start}', inside)}, {result})"
                )
            return result

        return self._writer.value(len(places), expression, *inputs)

    def _accumulate(self, x: RowValue, groups: Groups, function: ops.Function, neutral: str) -> str:
        """Combine each group's features down to one for each lane."""
        total = self._writer.accumulator(groups, neutral, "tl.float32", groups.lanes)
        with self._writer.members(groups) as (_, at):
            more = self._let(f"tl.where({at.mask}, {x.at(at)}, {neutral})")
            self._source.line(f"{total} = {FUNCTIONS[function].format(total, more)}")
        return total

    def _sum(self, x: RowValue, size: int) -> RowValue:
        def result(groups: Groups) -> str:
            return self._let(f"tl.sum({self._accumulate(x, groups, 'add', '0.0')}, 2, keep_dims=True)")

        return self._writer.for_each_group(x.width, size, result)

    def _max(self, x: RowValue, size: int) -> RowValue:
        def result(groups: Groups) -> str:
            peaks = self._accumulate(x, groups, "maximum", 'float("-inf")')
            # `tl.max` passes over NaN, so any is added back.
            nans = f"tl.sum(tl.where({peaks} != {peaks}, {peaks}, 0.0), 2, keep_dims=True)"
            return self._let(f"tl.max({peaks}, 2, keep_dims=True) + {nans}")

        return self._writer.for_each_group(x.width, size, result)

    def _norm(self, norm: ops.Norm, x: RowValue) -> RowValue:
        if norm.centred:
            x = self._map(f"{{0}} - {{1}} / {norm.size:d}", x, self._sum(x, norm.size))
        squares = self._sum(self._map("{0} * {0}", x), norm.size)
        x = self._map(f"{{0}} * tl.rsqrt({{1}} / {norm.size:d} + {float(norm.eps)})", x, squares)
        for template, view in (("{0} * {1}", norm.gain), ("{0} + {1}", norm.bias)):
            if view:
                vector = self.vector(view.name)
                if vector.width < x.width:
                    vector = self._reindexed(vector, x.width, f"{{0}} % {vector.width}")
                x = self._map(template, x, vector)
        return x

    def _rotary(self, rotary: ops.Rotary, x: RowValue) -> RowValue:
        let, pairs = self._let, rotary.table.columns // 2
        angles = self._table_row(rotary.table, "tl.load(positions + token)")
        apart = 1 if rotary.interleaved else pairs

        def expression(at: At) -> str:
            place = let(f"{at.feature} % {rotary.head_size:d}")
            turns, second = let(f"{at.mask} & ({place} < {2 * pairs})"), let(f"{place} // {apart} % 2")
            pair = f"{place} // 2" if rotary.interleaved else f"{place} % {pairs}"
            cos, sin = (self._read(angles, f"{pair} + {start}", turns) for start in (0, pairs))
            own, other = x.at(at), self._read(x, f"{at.feature} + (1 - 2 * {second}) * {apart}", turns)
            return f"tl.where({turns}, {own} * {cos} + (2 * {second} - 1) * {other} * {sin}, {own})"

        return self._writer.value(x.width, expression, x, x, angles, angles)

    def _route(self, route: ops.Route, x: RowValue) -> RowValue:
        """Each pass finds the greatest key below the one that the pass before found."""
        writer, source = self._writer, self._source
        with (
            writer.scratch(x.width // route.size * route.count) as (address, chosen),
            writer.groups(x.width, route.size) as groups,
        ):
            last = writer.accumulator(groups, str(BEYOND_KEYS), "tl.int64", lanes=1)
            with source.loop(0, route.count, 1) as rank:
                best = writer.accumulator(groups, str(-BEYOND_KEYS), "tl.int64", groups.lanes)
                with writer.members(groups) as (place, at):
                    key = self._let(f"functions.ranking_key({x.at(at)}, {place})")
                    source.line(
                        f"{best} = tl.where({at.mask} & ({key} < {last}) & ({key} > {best}), {key}, {best})"
                    )
                source.line(f"{last} = tl.max({best}, 2, keep_dims=True)")
                feature = self._let(f"{groups.at.feature} * {route.count:d} + {rank}")
                writer.store_at(address, At(feature, groups.at.mask), f"functions.ranked_place({last})")
        return chosen

    def _gather(self, gather: ops.Gather, x: RowValue, indices: RowValue) -> RowValue:
        each = indices.width // (x.width // gather.size)

        def expression(at: At) -> str:
            place = self._index(indices, at, gather.size)
            return self._read(x, f"{at.feature} // {each} * {gather.size:d} + {place}", at.mask)

        return self._writer.value(indices.width, expression, x, indices)
