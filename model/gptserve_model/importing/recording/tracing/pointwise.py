"""Makes the nodes for a pointwise call."""

import math
from itertools import pairwise

import torch

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import Features
from gptserve_model.importing.recording.tracing import integers
from gptserve_model.importing.recording.tracing.evaluation import sample
from gptserve_model.importing.recording.tracing.formulas import FORMULAS, Term, minimum
from gptserve_model.importing.recording.tracing.reader import Reader
from gptserve_model.importing.recording.tracing.rows import Grid, Layout, Rows, repeats_in
from gptserve_model.importing.recording.tracing.values import Source, Unsupported, Value, mapped

Operands = dict[Value, Features]


class Pointwise:
    """Operands are broadcast to the result's shape, and read in one layout."""

    def __init__(self, builder: GraphBuilder, reader: Reader) -> None:
        self._builder = builder
        self._reader = reader
        self._integers = integers.Integers(builder)

    def rows(self, source: Source) -> Rows:
        spread = {operand: operand.broadcast(source.shape) for operand in source.operands}
        layout = self._reader.layout(list(spread.values()))
        operands = {operand: self._reader.read(value, layout) for operand, value in spread.items()}
        whole_numbers = not source.dtype.is_floating_point and source.dtype != torch.bool
        if whole_numbers and source.operation in integers.OPERATIONS:
            return Rows(layout, source.shape, self._integer_function(source, layout, operands))
        if source.operation not in FORMULAS:
            raise Unsupported("a graph has no such function")
        return Rows(layout, source.shape, self._formula(source, operands))

    def of_parameters(self, source: Source, grid: Grid) -> Features | None:
        """Some elements of a function of parameters, such as 1 + w, if nodes can compute it."""
        if source.operation not in FORMULAS or not source.dtype.is_floating_point:
            return None
        operands = {x: self._reader.features(x.broadcast(source.shape), grid) for x in source.operands}
        return self._formula(source, operands)

    def _formula(self, source: Source, operands: Operands) -> Features:
        """An operand that repeats its features, as a broadcast does, is read without the repeats."""
        width = len(operands[source.operands[0]])
        repeats = {operand: repeats_in(features) for operand, features in operands.items()}
        if any(larger % smaller for smaller, larger in pairwise(sorted(repeats.values()))):
            repeats = dict.fromkeys(repeats, math.gcd(*repeats.values()))

        def term(operand: Value) -> Term:
            return Term(self._builder, self._builder.select(operands[operand][:: repeats[operand]]))

        if any(isinstance(argument, float) and math.isnan(argument) for argument in source.args):
            raise Unsupported("it takes a number that Python computed from activations")
        args, kwargs = mapped(Value, term, (source.args, source.kwargs))
        result = FORMULAS[source.operation](*args, **kwargs)
        if source.dtype == torch.bool and source.operation == "add":
            result = minimum(result, 1)
        features = self._builder.features(result.node)
        return features.repeat(width // len(features), axis=0)

    def _integer_function(self, source: Source, layout: Layout, operands: Operands) -> Features:
        width = len(operands[source.operands[0]])
        arguments = [
            self._expressions(x.broadcast(source.shape), layout, operands[x])
            if isinstance(x, Value)
            else [int(x)] * width
            for x in source.args
        ]
        steps = [integers.step(source, list(args)) for args in zip(*arguments, strict=True)]
        if source.operation in integers.SIGNED:
            features = self._formula(source, operands)
        else:
            programs = [self._integers.program(step) for step in steps]
            features = self._builder.features(self._builder.join(programs))
        for (node, index, _), step in zip(features.tolist(), steps, strict=True):
            self._integers.expressions[node, index] = step
        return features

    def _expressions(self, operand: Value, layout: Layout, features: Features) -> list[integers.Expression]:
        if not operand.source.from_tokens:  # A constant may be too large for a float, so it is read again.
            places = [grid.rows[:, None] + grid.columns for grid in layout.grids(operand.shape)]
            tables = [sample(operand, each.ravel()).view(each.shape) for each in places]
            if all(bool((table == table[0]).all()) for table in tables):
                return [int(number) for table in tables for number in table[0].tolist()]
        return [self._integers.expression(*feature) for feature in features.tolist()]
