"""Reads the JSON schema out of a request's `response_format`."""

from typing import Any

from gptserve.engine.errors import InvalidRequestError

IGNORED_FIELDS = ("name", "description", "strict")  # These do not change which answers fit.


def schema_of(response_format: dict[str, Any]) -> dict[str, Any] | None:
    """OpenAI puts the schema inside `json_schema`, and llama.cpp beside the type."""
    fields = _significant(response_format)
    kind = fields.pop("type", "text")
    wrapper = fields.pop("json_schema", {})
    if kind not in ("text", "json_object", "json_schema") or not isinstance(wrapper, dict):
        raise InvalidRequestError(
            "response_format",
            'its type must be text, json_object, or json_schema with {"json_schema": {"schema": {}}}',
        )
    inner = _significant(wrapper)
    schemas = [part.pop("schema") for part in (fields, inner) if "schema" in part]
    if unknown := [*fields, *inner]:
        raise InvalidRequestError(
            "response_format", f"{unknown[0]!a:.40} is not supported; a schema goes in json_schema.schema"
        )
    if not schemas:
        if kind == "json_schema" and not wrapper:
            raise InvalidRequestError("response_format", "the type json_schema needs json_schema.schema")
        return None if kind == "text" else {"type": "object"}
    schema = schemas[0]
    if kind == "text" or schema != schemas[-1] or not isinstance(schema, dict):
        raise InvalidRequestError("response_format", "it takes one schema, an object, with a type of JSON")
    return schema or ({"type": "object"} if kind == "json_object" else {})


def _significant(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None and name not in IGNORED_FIELDS}
