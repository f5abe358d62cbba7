"""From the bytes of an HTTP request to a checked engine request."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from fastapi import HTTPException
from fastapi import Request as HttpRequest
from pydantic import BaseModel, Field, field_validator
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from gptserve.api.intake.cache_scope import cache_scope
from gptserve.api.intake.executors import BULK_BYTES, SMALL_BYTES, Workrooms, size_of
from gptserve.api.intake.timeouts import client_timeout
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError, validate
from gptserve.engine.options import MAX_DEPTH, TOO_DEEP, GenerationOptions, is_too_deep

MAX_BODY_BYTES = 4 << 20
MAX_FIELDS = 200
CLIENT_SECONDS = 60.0  # for sending a body, and for taking each part of a stream
EXAMPLE = {"prompt": "ROMEO:", "temperature": 0.8}

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")


class ServedOptions(GenerationOptions):
    model: str | None = Field(None, description="The model's name. By default, the first.")
    stream: bool = Field(False, description="Answer with server-sent events.")
    prompt_cache_key: str = Field("", description="Scopes the prefix cache, as cache_salt does.")
    user: str = Field("", description="Scopes the prefix cache, as cache_salt does.")
    safety_identifier: str = Field("", description="OpenAI's newer name for user.")

    @field_validator("prompt_cache_key", "user", "safety_identifier", mode="before")
    @classmethod
    def _any_id_will_do(cls, value: Any) -> Any:
        """Programs often number their users."""
        return value if isinstance(value, str) else json.dumps(value)


Options = TypeVar("Options", bound=ServedOptions)


async def read_body(http: HttpRequest, kind: type[Body]) -> Body:
    """JSON whatever the content type says, so that plain `curl -d` works."""
    body, too_large = bytearray(), f"the body is over the limit of {MAX_BODY_BYTES} bytes"
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, too_large)
    try:
        async with client_timeout(CLIENT_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, too_large)
    except (ClientDisconnect, TimeoutError):
        raise InvalidRequestError(None, "the body was cut short") from None
    http.state.body_bytes = len(body)
    if len(body) <= BULK_BYTES:  # parsing this much takes less than handing it over
        return _parse(body, kind)
    return await workrooms(http).by_size(http, lambda: _parse(body, kind))


def _parse(body: bytearray, kind: type[Body]) -> Body:
    try:
        values = json.loads(body)
    except ValueError as error:
        raise InvalidRequestError(None, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequestError(None, f"the body is {TOO_DEEP}") from None
    if not isinstance(values, dict) or len(values) > MAX_FIELDS:
        raise InvalidRequestError(None, f"the body must be a JSON object of at most {MAX_FIELDS} fields")
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and is_too_deep(values):
        raise InvalidRequestError(None, f"the body is {TOO_DEEP}")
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


class Holding:
    """Releases what a request holds when its response has ended. A dependency would cost far more."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope["gptserve.held"]:
            await self._app(scope, receive, send)


def use_engine(http: HttpRequest, name: str | None, any_name: bool) -> Engine:
    """`Catalog.use`, for as long as the response lasts."""
    engine: Engine = http.scope["gptserve.held"].enter_context(http.app.state.catalog.use(name, any_name))
    return engine


def workrooms(http: HttpRequest) -> Workrooms:
    rooms: Workrooms = http.app.state.workrooms
    return rooms


async def prepare_requests(
    http: HttpRequest,
    engine: Engine,
    body: Options,
    prepare: Callable[[Engine, Options], Result],
    chat: bool = False,
) -> Result:
    """Call `prepare` with the body, salted so that it shares the prefix cache only within its scope.

    Tokenizing a long prompt, rendering a chat or compiling a grammar must not hold up other streams.
    """
    engine.check_room(1)  # so that an overloaded server spends nothing on what it will refuse
    chosen = [body.cache_salt, body.prompt_cache_key, body.user, body.safety_identifier]
    salt = json.dumps([*chosen, *cache_scope(http, http.app.state.settings)])
    job = partial(prepare, engine, body.model_copy(update={"cache_salt": salt}))
    if chat:
        return await workrooms(http).for_chat(http, engine.model.name, job)
    many = size_of(http) * getattr(body, "n", 1) > SMALL_BYTES
    constrained = body.json_schema is not None or body.regex or getattr(body, "response_format", None)
    return await workrooms(http).by_size(http, job, slow=many or bool(constrained))
