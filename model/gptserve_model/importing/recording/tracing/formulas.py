"""Writes torch's pointwise operations with the few functions that a graph has."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.operations import Function

FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Term:
    """A node, with Python's operators."""

    builder: GraphBuilder
    node: int

    def __add__(self, other: "Operand") -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Term":
        return apply("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Term":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Term":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Term":
        return apply("div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Term":
        return apply("div", other, self)

    def __neg__(self) -> "Term":
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Term | float


def apply(function: Function, *operands: Operand) -> Term:
    builder = next(operand.builder for operand in operands if isinstance(operand, Term))
    nodes = [x.node if isinstance(x, Term) else builder.scalar(x) for x in operands]
    return Term(builder, builder.apply(function, *nodes))


def _function(name: Function) -> Callable[..., Term]:
    return lambda *operands: apply(name, *operands)


exp, log, floor, absolute = _function("exp"), _function("log"), _function("floor"), _function("abs")
less, equal, where = _function("less"), _function("equal"), _function("where")
maximum, minimum = _function("maximum"), _function("minimum")


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _negated(x: Term) -> Term:
    return equal(x, 0)


def _truth(x: Any) -> Any:
    return _negated(_negated(x)) if isinstance(x, Term) else float(bool(x))


def _sign(x: Term) -> Term:
    return less(0, x) - less(x, 0)


def _truncated(x: Term) -> Term:
    return floor(absolute(x)) * _sign(x)


def _divided(a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    quotient = apply("div", a, b)
    return {None: lambda x: x, "floor": floor, "trunc": _truncated}[rounding_mode](quotient)  # type: ignore[no-any-return]


def _power(x: Any, exponent: Any) -> Term:
    if isinstance(exponent, Term):
        return exp(exponent * (log(x) if isinstance(x, Term) else math.log(x)))
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent != int(exponent):
        return exp(log(x) * exponent)
    if exponent <= 0:
        return 1 / _power(x, -exponent) if exponent else where(x, 1, 1)
    if exponent == 1:
        return x  # type: ignore[no-any-return]
    half = _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _clamped(x: Term, low: Operand | None = None, high: Operand | None = None) -> Term:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    scaled = _times(x, beta)
    return _times(maximum(scaled, 0) + log(1 + exp(-absolute(scaled))), 1 / beta)  # type: ignore[no-any-return]


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return _times(maximum(x, 0) + _times(exp(_times(minimum(x, 0), input_scale)) - 1, alpha), scale)  # type: ignore[no-any-return]


def _leaky(x: Term, slope: Operand = 0.01) -> Term:
    return where(less(0, x), x, x * slope)


def _finite(x: Term, nan: float | None = None, high: float | None = None, low: float | None = None) -> Term:
    x = where(equal(x, math.inf), FLOAT32_MAX if high is None else high, where(equal(x, x), x, nan or 0))
    return where(equal(x, -math.inf), -FLOAT32_MAX if low is None else low, x)


SAME_NAME: tuple[Function, ...] = (
    "abs", "cos", "erf", "exp", "floor", "log", "maximum", "minimum", "mul", "relu", "rsqrt", "sigmoid",
    "silu", "sin", "sqrt", "tanh", "where",
)  # fmt: skip

# Each takes the arguments of the aten operation of its name. Truth values are 0 and 1.
FORMULAS: dict[str, Callable[..., Term]] = {
    **{name: _function(name) for name in SAME_NAME},
    "add": lambda a, b, alpha=1: apply("add", a, _times(b, alpha)),
    "sub": lambda a, b, alpha=1: apply("sub", a, _times(b, alpha)),
    "rsub": lambda a, b, alpha=1: apply("sub", b, _times(a, alpha)),
    "div": _divided,
    "floor_divide": lambda a, b: _divided(a, b, "floor"),
    "remainder": lambda a, b: a - _divided(a, b, "floor") * b,
    "fmod": lambda a, b: a - _divided(a, b, "trunc") * b,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "square": lambda x: x * x,
    "addcmul": lambda x, a, b, value=1: x + _times(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _times(a / b, value),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": lambda x: exp(x) - 1,
    "log1p": lambda x: log(x + 1),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "erfc": lambda x: 1 - apply("erf", x),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: (exp(x) - exp(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -floor(-x),
    "trunc": _truncated,
    "round": lambda x, decimals=0: _times(apply("round", _times(x, 10**decimals)), 10**-decimals),
    "cast": lambda x, dtype: _truth(x) if dtype == torch.bool else _truncated(x),
    "clamp": _clamped,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "masked_fill": lambda x, mask, fill: where(mask, fill, x),
    "nan_to_num": _finite,
    "eq": equal,
    "ne": lambda a, b: _negated(equal(a, b)),
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": lambda a, b: _negated(less(b, a)),
    "ge": lambda a, b: _negated(less(a, b)),
    "isnan": lambda x: _negated(equal(x, x)),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isfinite": lambda x: less(absolute(x), math.inf),
    "logical_not": _negated,
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: maximum(_truth(a), _truth(b)),
    "logical_xor": lambda a, b: absolute(_truth(a) - _truth(b)),
    # On whole numbers, these four are a program's steps instead.
    "bitwise_not": _negated,
    "bitwise_and": _function("mul"),
    "bitwise_or": maximum,
    "bitwise_xor": lambda a, b: absolute(a - b),
    "gelu": lambda x, approximate="none": apply("gelu" if approximate == "none" else "gelu_tanh", x),
    "softplus": _softplus,
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": _leaky,
    "_prelu_kernel": _leaky,
    "threshold": lambda x, bound, fill: where(less(bound, x), x, fill),
    "hardtanh": lambda x, low=-1, high=1: _clamped(x, low, high),
    "hardsigmoid": lambda x: _clamped(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamped(x + 3, 0, 6) / 6,
}
