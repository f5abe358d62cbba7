"""A vector of LANES floats as a Numba type, in portable LLVM. A scalar converts to it by repetition."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from gptserve.backends.cpu.language.primitives import FLOATS, I32, I64, INT, Builder, Value, call, emitter
from gptserve.backends.cpu.layout.target import LANES

Vector: TypeAlias = Any

FLOAT_LANES = ir.VectorType(ir.FloatType(), LANES)
WORD_LANES = ir.VectorType(I32, LANES)
HALF_LANES = ir.VectorType(ir.IntType(16), LANES)
BYTE_LANES = ir.VectorType(ir.IntType(8), LANES)


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for LANES floats that are held in registers."""

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float) else None


VECTOR = VectorType(f"float32x{LANES}")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOAT_LANES))


# Pieces of IR, for emitters.


def repeat(builder: Builder, scalar: Value) -> Value:
    one = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(one, one, WORD_LANES(0))


def read(builder: Builder, pointer: Value, kind: Any = FLOAT_LANES) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def write(builder: Builder, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_LANES, a, b, c)


def widen(builder: Builder, pairs: Value, odd: bool) -> Value:
    """The even or odd bfloat16 of each word, as float32."""
    bits = builder.and_(pairs, WORD_LANES(-0x10000)) if odd else builder.shl(pairs, WORD_LANES(16))
    return builder.bitcast(bits, FLOAT_LANES)


def read_float16(builder: Builder, pointer: Value, index: Value) -> Value:
    """A vector of float16, from this index on, as float32. It needs WIDENS_FLOAT16."""
    pointer = builder.gep(builder.bitcast(pointer, ir.HalfType().as_pointer()), [index])
    return builder.fpext(read(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), FLOAT_LANES)


def _rounded(builder: Builder, value: Value) -> Value:
    """The nearest bfloat16, ties to even, in the low half of each word."""
    bits = builder.bitcast(value, WORD_LANES)
    odd = builder.and_(builder.lshr(bits, WORD_LANES(16)), WORD_LANES(1))
    return builder.lshr(builder.add(bits, builder.add(odd, WORD_LANES(0x7FFF))), WORD_LANES(16))


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed(
        "<", WORD_LANES(list(range(LANES))), repeat(builder, builder.trunc(count, I32))
    )


def _write_first(builder: Builder, pointer: Value, value: Value, count: Value) -> None:
    """Write min(count, LANES) lanes, and do not touch the memory after them."""
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            write(builder, pointer, value)
        with part:
            name = f"llvm.masked.store.v{LANES}{value.type.element.intrinsic_name}.p0"
            call(builder, name, ir.VoidType(), value, pointer, I32(2), _first_lanes(builder, count))


def _greater(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _swapped(builder: Builder, value: Value, distance: int) -> Value:
    return builder.shuffle_vector(value, value, WORD_LANES([lane ^ distance for lane in range(LANES)]))


def _fold(builder: Builder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes as a fixed tree."""
    distance = LANES // 2
    while distance:
        value = combine(value, _swapped(builder, value, distance))
        distance //= 2
    return builder.extract_element(value, I32(0))


# What kernels use.


@lower_cast(types.Float, VectorType)  # type: ignore[untyped-decorator]
def _scalar_to_vector(context: Any, builder: Builder, source: Any, _: Any, value: Value) -> Value:
    return repeat(builder, context.cast(builder, value, source, types.float32))


def _define_operator(operation: Any, instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return VECTOR(VECTOR, VECTOR) if VECTOR in (left, right) else None

    type_callable(operation)(lambda _: typer)
    lower_builtin(operation, VECTOR, VECTOR)(
        lambda _, builder, __, values: getattr(builder, instruction)(*values)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@emitter(VECTOR, VECTOR)
def splat(_: Builder, value: Value) -> Value:
    return value


@emitter(VECTOR, FLOATS)
def load(builder: Builder, pointer: Value) -> Value:
    """May read past a row's end: every buffer has a spare vector after it."""
    return read(builder, pointer)


@emitter(types.void, FLOATS, VECTOR)
def store(builder: Builder, pointer: Value, value: Value) -> None:
    write(builder, pointer, value)


@emitter(types.void, FLOATS, INT, VECTOR, INT, types.boolean)
def store_at(builder: Builder, row: Value, index: Value, value: Value, size: Value, narrow: Value) -> None:
    """Write from element `index` of a row of `size` elements, which are bfloat16 if `narrow`."""
    count = builder.sub(size, index)
    with builder.if_else(narrow) as (as_halves, as_floats):
        with as_halves:
            pointer = builder.gep(builder.bitcast(row, ir.IntType(16).as_pointer()), [index])
            _write_first(builder, pointer, builder.trunc(_rounded(builder, value), HALF_LANES), count)
        with as_floats:
            _write_first(builder, builder.gep(row, [index]), value, count)


@emitter(types.void, FLOATS, VECTOR, types.boolean)
def store_paired(builder: Builder, pointer: Value, value: Value, odd: Value) -> None:
    """Write one bfloat16 of each word. The even one comes first, and clears the odd one."""
    halves = _rounded(builder, value)
    even = builder.and_(read(builder, pointer, WORD_LANES), WORD_LANES(0xFFFF))
    write(
        builder, pointer, builder.select(odd, builder.or_(even, builder.shl(halves, WORD_LANES(16))), halves)
    )


@emitter(VECTOR, FLOATS, types.boolean)
def load_paired(builder: Builder, pointer: Value, odd: Value) -> Value:
    pairs = read(builder, pointer, WORD_LANES)
    return builder.select(odd, widen(builder, pairs, True), widen(builder, pairs, False))


@emitter(VECTOR, FLOATS, INT)
def load_float16(builder: Builder, pointer: Value, index: Value) -> Value:
    return read_float16(builder, pointer, index)


@emitter(types.void, FLOATS, VECTOR)
def store_low_bytes(builder: Builder, pointer: Value, value: Value) -> None:
    """The lowest byte of each lane, side by side."""
    write(builder, pointer, builder.trunc(builder.bitcast(value, WORD_LANES), BYTE_LANES))


@emitter(VECTOR, VECTOR, VECTOR)
def shift_in(builder: Builder, packed: Value, value: Value) -> Value:
    """Each word of `packed` moved down a byte, with the lowest byte of `value`'s on top."""
    low, high = builder.bitcast(packed, WORD_LANES), builder.bitcast(value, WORD_LANES)
    joined = builder.or_(builder.lshr(low, WORD_LANES(8)), builder.shl(high, WORD_LANES(24)))
    return builder.bitcast(joined, FLOAT_LANES)


@emitter(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return multiply_add(builder, a, b, c)


@emitter(VECTOR, VECTOR, VECTOR)
def maximum(builder: Builder, a: Value, b: Value) -> Value:
    """`b` where either is NaN."""
    return _greater(builder, a, b)


@emitter(VECTOR, VECTOR, VECTOR)
def minimum(builder: Builder, a: Value, b: Value) -> Value:
    """`b` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@emitter(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_equal(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)


@emitter(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_below(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@emitter(VECTOR, VECTOR, INT, VECTOR)
def first_lanes(builder: Builder, value: Value, count: Value, rest: Value) -> Value:
    return builder.select(_first_lanes(builder, count), value, rest)


@emitter(types.boolean, VECTOR, VECTOR)
def any_at_least(builder: Builder, a: Value, b: Value) -> Value:
    return call(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), builder.fcmp_ordered(">=", a, b))


@emitter(VECTOR, VECTOR)
def pair_sums(builder: Builder, value: Value) -> Value:
    """Lanes 0 and 1 both get their sum, and so on."""
    return builder.fadd(value, _swapped(builder, value, 1))


@emitter(types.float32, VECTOR)
def first_lane(builder: Builder, value: Value) -> Value:
    return builder.extract_element(value, I32(0))


@emitter(types.float32, VECTOR)
def lane_sum(builder: Builder, value: Value) -> Value:
    return _fold(builder, value, builder.fadd)


@emitter(types.float32, VECTOR)
def lane_max(builder: Builder, value: Value) -> Value:
    return _fold(builder, value, lambda a, b: _greater(builder, a, b))


def _llvm_function(name: str) -> Callable[[Vector], Vector]:
    @emitter(VECTOR, VECTOR)
    def function(builder: Builder, x: Value) -> Value:
        return call(builder, f"llvm.{name}.v{LANES}f32", FLOAT_LANES, x)

    return function


absolute, floor, nearest, sqrt = map(_llvm_function, ("fabs", "floor", "rint", "sqrt"))
# These call the C library for each lane.
cos, log, sin = map(_llvm_function, ("cos", "log", "sin"))


@emitter(VECTOR, VECTOR)
def exp(builder: Builder, x: Value) -> Value:
    """To about one part in ten million, for x <= 88. Exactly 0 below -87."""
    rounder = FLOAT_LANES(1.5 * 2**23 + 127)  # Adding this leaves a biased exponent in the low bits.
    biased = multiply_add(builder, x, FLOAT_LANES(1.4426950408889634), rounder)
    twos = builder.fsub(biased, rounder)
    rest = multiply_add(builder, twos, FLOAT_LANES(-0.693359375), x)  # log 2 is in two parts, for precision.
    rest = multiply_add(builder, twos, FLOAT_LANES(2.1219444e-4), rest)
    series = FLOAT_LANES(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(builder, series, rest, FLOAT_LANES(1 / factorial))
    power = builder.bitcast(builder.shl(builder.bitcast(biased, WORD_LANES), WORD_LANES(23)), FLOAT_LANES)
    vanishes = builder.fcmp_ordered("<", x, FLOAT_LANES(-87.0))
    return builder.select(vanishes, FLOAT_LANES(0.0), builder.fmul(series, power))
