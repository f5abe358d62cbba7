"""The parts of the OpenAPI document that FastAPI cannot infer, since it reads no body and checks no key.

Making the schemas takes a tenth of a second, so it is put off until somebody asks for the document.
"""

import json
from functools import cache, partial
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter

from gptserve.api.errors import AnthropicErrorBody, ErrorBody

SCHEMA_REFERENCE = "#/components/schemas/{model}"
PROMPT_EXAMPLE = {"prompt": "ROMEO:", "temperature": 0.8}


def _error_responses(kind: type) -> dict[int | str, dict[str, Any]]:
    content = {"application/json": {"schema": {"$ref": SCHEMA_REFERENCE.format(model=kind.__name__)}}}
    return {status: {"content": content} for status in (400, 401, 403, 404, 413, 429, 503)}


ERROR_RESPONSES = _error_responses(ErrorBody)
ANTHROPIC_ERROR_RESPONSES = _error_responses(AnthropicErrorBody)


def body_schema(kind: type[BaseModel], example: object = PROMPT_EXAMPLE) -> dict[str, Any]:
    """The `openapi_extra` of a route whose body `read_body` reads."""
    return {"requestBody": partial(_request_body, kind, example)}


def _request_body(kind: type[BaseModel], example: object) -> dict[str, Any]:
    """The description of a body, with its definitions written in place."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def resolve(part: dict[str, Any]) -> Any:
        name = part.get("$ref", "").rpartition("/")[2]
        return inlined(definitions[name]) if name in definitions else part

    def inlined(part: dict[str, Any]) -> Any:
        return json.loads(json.dumps(part), object_hook=resolve)

    content = {"schema": inlined(schema), "example": example}
    return {"required": True, "content": {"application/json": content}}


def complete_document(app: FastAPI, public_paths: frozenset[str] | None) -> None:
    """Have the document filled in when it is first asked for. `public_paths` is None if there is no key.

    A function among the values of a route's `openapi_extra` is called then.
    """
    inferred = app.openapi

    @cache
    def completed() -> dict[str, Any]:
        for route in app.routes:
            if isinstance(route, APIRoute) and (extra := route.openapi_extra):
                extra |= {name: value() for name, value in extra.items() if callable(value)}
        document = inferred()
        errors = TypeAdapter(tuple[ErrorBody, AnthropicErrorBody]).json_schema(ref_template=SCHEMA_REFERENCE)
        document["components"]["schemas"] |= errors["$defs"]
        if public_paths is not None:
            _declare_key(document, public_paths)
        return document

    app.openapi = completed  # type: ignore[method-assign]  # FastAPI documents this way to extend it.


def _declare_key(document: dict[str, Any], public_paths: frozenset[str]) -> None:
    """Say which routes need the API key, which gives `/docs` its Authorize button."""
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path in document["paths"].keys() - public_paths:
        for operation in document["paths"][path].values():
            operation["security"] = [{"key": []}]
