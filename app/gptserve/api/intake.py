"""From the bytes of an HTTP request to a checked engine request."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException
from fastapi import Request as HttpRequest
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError, validate
from gptserve.engine.options import GenerationOptions

MAX_BODY_BYTES = 4 << 20
MAX_FIELDS = 200
CLIENT_SECONDS = 60.0  # for sending a body, and for taking each part of a stream
LARGE_BYTES = 2000
EXAMPLE = {"prompt": "ROMEO:", "temperature": 0.8}

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")


class ServedOptions(GenerationOptions):
    model: str | None = Field(None, description="The model's name. By default, the first.")
    stream: bool = Field(False, description="Answer with server-sent events.")


async def read_body(http: HttpRequest, kind: type[Body]) -> Body:
    """JSON whatever the content type says, so that plain `curl -d` works."""
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
        http.state.body_bytes = len(body)
        values = json.loads(body)
    except (ClientDisconnect, TimeoutError):
        raise InvalidRequestError(None, "the body was cut short") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict) or len(values) > MAX_FIELDS:
        raise InvalidRequestError(None, f"the body must be a JSON object of at most {MAX_FIELDS} fields")
    return validate(kind, values)


def body_schema(kind: type[BaseModel], example: object = EXAMPLE) -> dict[str, Any]:
    """The OpenAPI description of a body that `read_body` reads, with its definitions written in place."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})
    inlined = json.loads(
        json.dumps(schema), object_hook=lambda o: definitions.get(o.get("$ref", "").rpartition("/")[2], o)
    )
    content = {"schema": inlined, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


async def _engines(http: HttpRequest) -> AsyncIterator[Callable[[str | None, bool], Engine]]:
    """`Catalog.use`, for as long as the response lasts."""
    with ExitStack() as held:
        yield lambda name, any_name: held.enter_context(http.app.state.catalog.use(name, any_name))


Engines = Annotated[Callable[[str | None, bool], Engine], Depends(_engines)]


async def off_the_loop_if_large(
    http: HttpRequest, body: GenerationOptions, prepare: Callable[[], Result]
) -> Result:
    """Tokenizing a long prompt, or compiling any grammar, must not hold up other streams."""
    size = getattr(http.state, "body_bytes", len(http.scope["query_string"])) * getattr(body, "n", 1)
    constrained = body.json_schema is not None or body.regex or getattr(body, "response_format", None)
    return await run_in_threadpool(prepare) if constrained or size > LARGE_BYTES else prepare()
