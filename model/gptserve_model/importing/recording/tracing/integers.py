"""Keeps arithmetic on whole numbers exact. A hash of two tokens passes through values that no float holds."""

from dataclasses import dataclass

import torch

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import features_at
from gptserve_model.graph.operations import IntegerFunction, IntegerProgram, IntegerStep, Positions
from gptserve_model.importing.recording.tracing.formulas import Term, less
from gptserve_model.importing.recording.tracing.values import Source, Unsupported


@dataclass(frozen=True)
class Input:
    """A feature that a program reads."""

    node: int
    index: int
    lag: int


@dataclass(frozen=True)
class Step:
    """A function of two expressions."""

    function: IntegerFunction
    left: "Expression"
    right: "Expression"


Expression = Input | Step | int

FUNCTIONS: dict[str, IntegerFunction] = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "floor_divide": "floor_divide",
    "div": "floor_divide",
    "remainder": "remainder",
    "fmod": "remainder",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}
SHIFTS: dict[str, IntegerFunction] = {
    "bitwise_left_shift": "mul",
    "__lshift__": "mul",
    "bitwise_right_shift": "floor_divide",
    "__rshift__": "floor_divide",
}
OPERATIONS = {*FUNCTIONS, *SHIFTS, "rsub", "neg", "bitwise_not"}
# A program cannot give a negative number, so these are done in floats too, for readers other than programs.
SIGNED = {"add", "sub", "rsub", "mul", "neg"}


def step(source: Source, args: list[Expression]) -> Expression:
    """The call that made a source, on some expressions."""
    operation, dtype = source.operation, source.dtype
    if operation in ("neg", "bitwise_not"):
        return Step("sub", 0 if operation == "neg" else -1, args[0])
    left, right = args[:2][::-1] if operation == "rsub" else args[:2]
    if (alpha := args[2] if len(args) > 2 else source.kwargs.get("alpha", 1)) != 1:
        right = Step("mul", right, alpha)
    if operation in SHIFTS:
        if not isinstance(right, int):
            raise Unsupported("it shifts by a number of bits that varies")
        result = Step(SHIFTS[operation], left, 2**right)
    else:
        result = Step(FUNCTIONS[operation.replace("rsub", "sub")], left, right)
    if dtype == torch.int64 or result.function not in ("add", "sub", "mul"):
        return result
    limits = torch.iinfo(dtype)
    return Step("add", Step("and", Step("sub", result, limits.min), limits.max - limits.min), limits.min)


class Integers:
    """Remembers the expression behind each feature that is a whole number."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.expressions: dict[tuple[int, int], Expression] = {}
        self._builder = builder

    def expression(self, node: int, index: int, lag: int) -> Expression:
        known = self.expressions.get((node, index))
        if known is None or lag == 0:
            return Input(node, index, lag) if known is None else known
        begun = less(lag - 1, Term(self._builder, self._builder.add(Positions(()))))
        return Step("mul", _lagged(known, lag), Input(begun.node, 0, 0))

    def program(self, expression: Expression) -> int:
        parts = list(dict.fromkeys(_parts(expression)))
        inputs = [part for part in parts if isinstance(part, Input)]
        constants = [part for part in parts if isinstance(part, int)]
        steps = [part for part in parts if isinstance(part, Step)]
        numbers = {part: number for number, part in enumerate([*inputs, *constants, *steps])}
        nodes = [self._builder.select(features_at(each.node, each.index, each.lag)) for each in inputs]
        program = IntegerProgram(
            tuple(nodes),
            tuple(constants),
            tuple(IntegerStep(each.function, numbers[each.left], numbers[each.right]) for each in steps),
        )
        return self._builder.add(program)


def _parts(expression: Expression) -> list[Expression]:
    """An expression, after all of those in it."""
    if isinstance(expression, Step):
        return [*_parts(expression.left), *_parts(expression.right), expression]
    return [expression]


def _lagged(expression: Expression, lag: int) -> Expression:
    if isinstance(expression, Step):
        return Step(expression.function, _lagged(expression.left, lag), _lagged(expression.right, lag))
    if isinstance(expression, Input):
        return Input(expression.node, expression.index, expression.lag + lag)
    return expression
