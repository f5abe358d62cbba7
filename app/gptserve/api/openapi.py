"""The parts of the OpenAPI document that FastAPI cannot infer, because routes read their own bodies."""

import json
from typing import Any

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
