"""Closes the gaps between a JSON Schema and what llguidance would enforce for it."""

import json
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from llguidance import LLMatcher

from gptserve.engine.decoding.grammar import number_bounds
from gptserve.engine.decoding.grammar.regexes import (
    MAX_TRANSLATED_CHARACTERS,
    Dialect,
    UnsupportedRegexError,
    translate,
)
from gptserve.engine.decoding.grammar.string_formats import FORMATS
from gptserve.engine.errors import InvalidRequestError

# Fixed separators, or a model that loves newlines would never finish. A schema cannot change these.
JSON_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON_OPTIONS |= {"whitespace_pattern": None, "lenient": False, "coerce_one_of": False}
SHORT_ESCAPES = 'nrbtf"\\'
NEEDS_U_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
# The keys of these are names and not keywords. OpenAPI keeps its definitions in the last.
BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "schemas")
VALUES = ("default", "examples", "const", "enum")
APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref"}
DRAFT_3 = ("divisibleBy", "disallow", "extends")  # llguidance would skip these as unknown.
# llguidance refuses these keywords, even where they say nothing. zod writes the last for every record.
NO_OPERATIONS = (("uniqueItems", False), ("propertyNames", True), ("propertyNames", {"type": "string"}))


def grammar_from_schema(schema: dict[str, Any]) -> str:
    """llguidance's grammar for JSON that is valid against the schema, even when its numbers are rounded."""
    tightener = _Tightener(str(schema.get("$schema")))
    tightened = tightener.visit(schema)
    tightener.check_steps()
    options = JSON_OPTIONS | {"json_allowed_escapes": tightener.escapes()}
    return LLMatcher.grammar_from_json_schema(json.dumps(tightened), overrides=options)


class _Tightener:
    """Rewrites each subschema, and notes what can be judged only once all have been seen."""

    def __init__(self, draft: str) -> None:
        self._is_draft_3 = "draft-03" in draft
        self._has_open_object = self._has_control_character = self._has_intersection = False
        self._steps: set[float] = set()
        self._pattern_characters = 0

    def visit(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.visit(part) for part in schema]
        if not isinstance(schema, dict):
            return schema
        result = {
            keyword: self._value(keyword, value)
            for keyword, value in schema.items()
            if (keyword, value) not in NO_OPERATIONS
        }
        self._note_intersection(result)
        self._tighten_object(result)
        _tighten_array(result)
        _expose_options(result)
        further = self._tighten_string(result) + self._tighten_number(result)
        if further and isinstance(others := result.get("allOf", []), list):
            result["allOf"] = others + further
        return result

    def escapes(self) -> str:
        """With \\u, a key of the model's choosing could respell a named one and replace its value."""
        if self._has_open_object and self._has_control_character:
            raise _refusal(
                "a control character in const or enum needs additionalProperties: false throughout"
            )
        return SHORT_ESCAPES if self._has_open_object else SHORT_ESCAPES + "u"

    def check_steps(self) -> None:
        if not self._has_intersection:
            return
        for first, second in combinations(sorted(self._steps, reverse=True), 2):
            if not number_bounds.combine_in_32_bits(first, second):
                raise _refusal(f"multipleOf {first} and {second} have too many digits to be combined")

    def _value(self, keyword: str, value: Any) -> Any:
        if keyword in DRAFT_3 and self._is_draft_3:
            raise _refusal(f"{keyword} is not supported; use a draft later than 3")
        if keyword in ("const", "enum"):
            self._check_constants(keyword, value)
        if keyword in BY_NAME and isinstance(value, dict):
            return {name: self.visit(part) for name, part in value.items()}
        return value if keyword in VALUES else self.visit(value)

    def _check_constants(self, keyword: str, constants: Any) -> None:
        for value in _leaves(constants):
            if isinstance(value, str) and NEEDS_U_ESCAPE.search(value):
                self._has_control_character = True
            elif number_bounds.is_number(value) and number_bounds.is_misread(value):
                kind = (
                    "an integer past 2^53"
                    if abs(value) > number_bounds.MAX_EXACT_INTEGER
                    else f"{value}, which would be rounded"
                )
                raise _refusal(f"{keyword} has {kind}; make it a string")

    def _note_intersection(self, schema: dict[str, Any]) -> None:
        parts = schema.get("allOf")
        beside = schema.keys() & APPLICATORS and schema.keys() & {"multipleOf", "properties", "items"}
        if beside or (isinstance(parts, list) and len(parts) > 1):
            self._has_intersection = True

    def _tighten_object(self, schema: dict[str, Any]) -> None:
        others, patterns = schema.get("additionalProperties", True), schema.get("patternProperties")
        least, required = schema.get("minProperties"), schema.get("required")
        named = len(set(map(str, required))) if isinstance(required, list) else 0
        if (patterns or others is not False) and number_bounds.is_number(least) and least > named + 1:
            raise _refusal("minProperties cannot be enforced, since a key that is not required may repeat")
        if others is not False and (named or patterns or schema.get("properties")):
            self._has_open_object = True
        if isinstance(patterns, dict) and others in (False, True, {}):
            # A key on which validators disagree is left out if others are, and held to the pattern if not.
            dialect: Dialect = "narrow" if others is False else "wide"
            translated = {self._pattern("patternProperties", key, dialect): patterns[key] for key in patterns}
            if len(translated) < len(patterns):
                raise _refusal("two of the patternProperties match the same keys")
            schema["patternProperties"] = translated

    def _tighten_string(self, schema: dict[str, Any]) -> list[dict[str, Any]]:
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"] = self._pattern("pattern", pattern, "narrow")
        if isinstance(name := schema.get("format"), str) and name in FORMATS:
            del schema["format"]
            return FORMATS[name]
        return []

    def _tighten_number(self, schema: dict[str, Any]) -> list[dict[str, Any]]:
        further = []
        if "multipleOf" in schema and not isinstance(schema["multipleOf"], dict):
            further = number_bounds.tighten_multiple(schema)
            self._steps.update(part["multipleOf"] for part in (schema, *further) if "multipleOf" in part)
        return further + number_bounds.tighten_bounds(schema)

    def _pattern(self, keyword: str, pattern: str, dialect: Dialect) -> str:
        try:
            translated = translate(pattern, dialect)
        except UnsupportedRegexError as error:
            raise _refusal(f"{keyword} {pattern[:60]!a}: {error}") from None
        self._pattern_characters += len(translated)
        if self._pattern_characters > MAX_TRANSLATED_CHARACTERS:
            raise _refusal("its patterns are too large once their classes are spelled out")
        return translated


def _tighten_array(schema: dict[str, Any]) -> None:
    """llguidance sees `additionalItems` only beside `items`, and then skips `prefixItems`."""
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        if "prefixItems" in schema:
            raise _refusal("items must be one schema, and not a list, beside prefixItems")
        if rest is not None:
            schema.update(items=schema.pop("items"), additionalItems=rest)


def _expose_options(schema: dict[str, Any]) -> None:
    """llguidance takes a oneOf whose options exclude each other, but looks behind no lone $ref for that.

    A keyword that says nothing makes it look. pydantic writes its discriminated unions with such options.
    """
    options = schema.get("oneOf")
    if isinstance(options, list) and len(options) > 1:
        schema["oneOf"] = [
            {"minItems": 0} | option if isinstance(option, dict) and "$ref" in option else option
            for option in options
        ]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError("json_schema", problem)
