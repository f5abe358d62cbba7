"""From the bytes of an HTTP request to a checked engine request."""

import asyncio
import json
from typing import Any, TypeVar

from fastapi import HTTPException
from fastapi import Request as HttpRequest
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, SkipValidation, ValidationError
from starlette.requests import ClientDisconnect

from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import GenerationOptions
from gptserve.engine.request import Request

MAX_BODY_BYTES = 4 << 20
MAX_FIELDS = 200
CLIENT_SECONDS = 60.0  # for sending a body, and for taking each part of a stream
LONG_PROMPT = 2000  # characters or ids; longer ones are prepared off the event loop

Body = TypeVar("Body", bound=BaseModel)


class PromptBody(GenerationOptions):
    prompt: SkipValidation[str | list[int]] = Field(description="Text, or a list of token ids.")
    model: str | None = Field(None, description="The model's name.")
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
        values = json.loads(body)
    except (ClientDisconnect, TimeoutError):
        raise InvalidRequestError(None, "the body was cut short") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict) or len(values) > MAX_FIELDS:
        raise InvalidRequestError(None, f"the body must be a JSON object of at most {MAX_FIELDS} fields")
    return validate(kind, values)


def validate(kind: type[Body], values: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InvalidRequestError.from_validation(error) from None


def body_schema(kind: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI description of a body that `read_body` reads."""
    content = {"schema": kind.model_json_schema(), "example": {"prompt": "ROMEO:", "temperature": 0.8}}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def engine_of(http: HttpRequest) -> Engine:
    engine: Engine = http.app.state.engine
    return engine


async def prepare(http: HttpRequest, body: PromptBody) -> Request:
    engine = engine_of(http)
    if isinstance(body.prompt, str | list) and len(body.prompt) + len(body.logit_bias) > LONG_PROMPT:
        return await run_in_threadpool(engine.prepare, body.prompt, body)
    return engine.prepare(body.prompt, body)
