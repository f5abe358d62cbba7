"""The parts of the OpenAPI document that FastAPI cannot infer, since it reads no body and checks no key."""

import json
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from gptserve.api.errors import ErrorBody

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody} for status in (400, 401, 403, 404, 413, 429, 503)
}
PROMPT_EXAMPLE = {"prompt": "ROMEO:", "temperature": 0.8}


def body_schema(kind: type[BaseModel], example: object = PROMPT_EXAMPLE) -> dict[str, Any]:
    """The description of a body that `read_body` reads, with its definitions written in place."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def resolve(part: dict[str, Any]) -> Any:
        name = part.get("$ref", "").rpartition("/")[2]
        return definitions.get(name, part)

    content = {"schema": json.loads(json.dumps(schema), object_hook=resolve), "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def declare_key(app: FastAPI, public_paths: frozenset[str]) -> None:
    """Have the document say which routes need the API key, which gives `/docs` its Authorize button."""
    inferred = app.openapi

    def with_key() -> dict[str, Any]:
        document = inferred()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path in document["paths"].keys() - public_paths:
            for operation in document["paths"][path].values():
                operation["security"] = [{"key": []}]
        return document

    app.openapi = with_key  # type: ignore[method-assign]  # FastAPI documents this way to extend it.
