"""Closes the gaps between a JSON Schema and what llguidance would enforce for it."""

from typing import Any

from gptserve.engine.errors import InvalidRequestError

EXACT = 2**53  # llguidance holds numbers as doubles
INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # their keys are no keywords
REMARKS = ("default", "examples")


def enforceable(schema: Any) -> Any:
    """A schema that allows nothing that this one does not, even when its numbers are rounded."""
    if isinstance(schema, list):
        return list(map(enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    least, required = schema.get("minProperties"), schema.get("required")
    free_keys = schema.get("patternProperties") or schema.get("additionalProperties") is not False
    named = len(required) if isinstance(required, list) else 0
    if free_keys and isinstance(least, int | float) and least > named + 1:
        raise InvalidRequestError(
            "json_schema", "minProperties cannot be enforced, since a key that is not required may repeat"
        )
    return {keyword: _value(keyword, value) for keyword, value in schema.items()}


def _value(keyword: str, value: Any) -> Any:
    if keyword in ("const", "enum"):
        if _is_inexact(value):
            raise InvalidRequestError("json_schema", f"{keyword} has an integer past 2^53; make it a string")
        return value
    if keyword in INWARD and isinstance(value, int) and _is_inexact(value):
        return value + INWARD[keyword] * (4 * abs(value) // EXACT)  # a few roundings' worth
    if keyword in BY_NAME and isinstance(value, dict):
        return {name: enforceable(part) for name, part in value.items()}
    return value if keyword in REMARKS else enforceable(value)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT
