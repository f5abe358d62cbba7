"""Bounds and multiples that still hold after llguidance, and then the client, round numbers to doubles."""

import math
from decimal import ROUND_DOWN, Context, Decimal
from typing import Any, TypeGuard

from gptserve.engine.errors import InvalidRequestError

MAX_EXACT_INTEGER = 2**53  # Every integer up to here is exact as a double.
MAX_EXACT_DIGITS = 15  # A decimal with this many digits survives the trip through a double.
LARGEST_INTEGER = 2**63 - 4096  # llguidance's bounds are 64-bit integers, which it reads as doubles.
LARGEST_NUMBER = 10**18 - 4096  # It writes the next power of ten as such an integer.
SMALLEST_BOUND = 1e-40  # Its regex for a bound nests a group for each digit, and overflows at about 60.
REMAINDER_LIMIT = 2**32  # It computes remainders in 32 bits, and does not notice an overflow.
INWARD = {"minimum": 1, "maximum": -1}
EXCLUSIVE = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def is_misread(value: float) -> bool:
    """Whether llguidance would write another number for this one."""
    if abs(value) > MAX_EXACT_INTEGER:
        return isinstance(value, int) or Decimal(repr(value)) != value
    # Its JSON parser rounds the digits to a double, and then rounds again as it divides.
    _, digits, exponent = Decimal(repr(value)).as_tuple()
    return float("".join(map(str, digits))) / float(f"1e{-int(exponent)}") != abs(value)


def tighten_bounds(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Move the schema's bounds inward, in place. Returns further schemas that the value must meet."""
    further = []
    integer = _is_integer(schema)
    largest = LARGEST_INTEGER if integer else LARGEST_NUMBER
    for inclusive, inward in INWARD.items():
        exclusive = EXCLUSIVE[inclusive]
        # Draft 4 spells an exclusive bound as a switch.
        if schema.get(exclusive) is True and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
        for keyword in (inclusive, exclusive):
            if not is_number(bound := schema.get(keyword)):
                continue
            if bound * inward > largest:
                raise InvalidRequestError("json_schema", f"{keyword} must be within {largest:.1e} of zero")
            if abs(bound) >= MAX_EXACT_INTEGER:
                whole = max(-largest, min(largest, int(bound)))
                # The bound moves inward by a few roundings.
                schema[keyword] = whole + inward * (4 * abs(whole) // MAX_EXACT_INTEGER)
            elif keyword == exclusive and not integer:  # Otherwise 0.99999999999999999 would be read as 1.
                del schema[keyword]
                further.append(_within(inclusive, _next_decimal(bound, inward)))
            elif is_misread(bound) or 0 < abs(bound) < SMALLEST_BOUND:
                schema[keyword] = _next_decimal(bound, inward)
    return further


def _next_decimal(bound: float, inward: int) -> float:
    """The nearest number on that side which is short enough to be read exactly."""
    if abs(bound) < SMALLEST_BOUND:
        return inward * SMALLEST_BOUND if bound * inward >= 0 else 0.0
    return float(Context(prec=MAX_EXACT_DIGITS).next_toward(Decimal(repr(bound)), Decimal(inward * math.inf)))


def _within(keyword: str, bound: float) -> dict[str, Any]:
    """llguidance does not let a number stop partway through its bound, as 0.9 does in 0.99999."""
    if bound * INWARD[keyword] >= 0:
        return {keyword: bound}
    exact = Decimal(repr(bound))
    prefixes = [float(exact.quantize(Decimal(10) ** -places, ROUND_DOWN)) for places in (1, 2, 3)]
    return {"anyOf": [{keyword: bound}, {"enum": [one for one in prefixes if not is_misread(one)]}]}


def tighten_multiple(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Replace `multipleOf`, in place. Returns further schemas that the value must meet."""
    if not is_number(step := schema["multipleOf"]) or step <= 0:
        raise InvalidRequestError("json_schema", "multipleOf must be a number above zero")
    digits, places = _digits(step)
    if places > MAX_EXACT_DIGITS or (digits > 1 and 10 * digits + 9 * 10**places >= REMAINDER_LIMIT):
        raise InvalidRequestError(
            "json_schema", f"multipleOf {step} needs more than the 32 bits in which remainders are found"
        )
    if not (divisors := _countable_divisors(step)):
        raise InvalidRequestError(
            "json_schema",
            f"multipleOf {step} cannot be enforced, because llguidance rounds this step as it reads it; "
            "ask for a whole number of a smaller unit",
        )
    schema["multipleOf"], *others = divisors
    further: list[dict[str, Any]] = [{"multipleOf": other} for other in others]
    if digits > 1 and places and not _is_integer(schema):  # A longer number would lose its last digits.
        largest = 10 ** (MAX_EXACT_DIGITS - places)
        for keyword, inward in INWARD.items():
            bounds = schema.get(keyword), schema.get(EXCLUSIVE[keyword])
            if any(is_number(bound) and bound * inward >= largest for bound in bounds):
                raise InvalidRequestError(
                    "json_schema", f"multipleOf {step} cannot be enforced beyond {largest:.0e}, in a double"
                )
        further.append({"minimum": -largest, "maximum": largest})
    return further


def _is_integer(schema: dict[str, Any]) -> bool:
    return schema.get("type") in ("integer", ["integer", "null"], ["null", "integer"])


def combine_in_32_bits(first: float, second: float) -> bool:
    """Whether llguidance can find the least common multiple of two steps."""
    scale = 10 ** max(_digits(first)[1], _digits(second)[1])
    return bool(Decimal(repr(first)) * scale * Decimal(repr(second)) * scale < REMAINDER_LIMIT)


def _countable_divisors(step: float) -> list[float]:
    """Steps that llguidance reads rightly, and whose common multiples are this one's. There may be none."""
    if _is_countable(step):
        return [step]
    # The least common multiple of step / m and step / n is the step, if m and n have no common factor.
    divisors = sorted({_digits(step)[0]} | {2**i * 5**j for i in range(7) for j in range(4)})
    parts = {n: part for n in divisors if _is_countable(part := float(Decimal(repr(step)) / n))}
    pairs = ([parts[m], parts[n]] for n in parts for m in parts if math.gcd(m, n) == 1)
    return next((pair for pair in pairs if combine_in_32_bits(*pair)), [])


def _is_countable(step: float) -> bool:
    """llguidance multiplies by ten until the step is whole, and so takes 0.07 to 7.000000000000001."""
    digits, places = _digits(step)
    for _ in range(places):
        step *= 10
    return step == digits and digits < REMAINDER_LIMIT


def _digits(value: float) -> tuple[int, int]:
    """The number's digits, as an integer, and how many of them follow the point."""
    exact = abs(Decimal(repr(value))).normalize()
    places = max(0, -int(exact.as_tuple().exponent))
    return int(exact.scaleb(places)), places
