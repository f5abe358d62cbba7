"""`/generate`: the native route."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, SkipValidation

from gptserve.api.intake.body import read_body
from gptserve.api.intake.options import ServedOptions
from gptserve.api.intake.preparation import prepare_requests, use_engine
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.api.streaming.dialect import Dialect
from gptserve.api.streaming.reply import Reply
from gptserve.engine.engine import Engine
from gptserve.engine.errors import validate
from gptserve.engine.request import Request as EngineRequest
from gptserve.engine.results import Completion, Delta

router = APIRouter(responses=ERROR_RESPONSES)
EVENT_STREAM: dict[str, Any] = {"content": {"text/event-stream": {}}}
LIST_FIELDS = ("stop", "stop_token_ids", "allowed_token_ids")  # A query repeats them for each item.


class PromptBody(ServedOptions):
    """One prompt, and how to continue it."""

    prompt: SkipValidation[str | list[int]] = Field(description="Text, or a list of token ids.")


class NativeDialect(Dialect):
    """The output of `/generate`, which is the engine's own results."""

    def whole(self, answers: Sequence[Completion]) -> object:
        return answers[0]

    def events(self, index: int, delta: Delta) -> list[object]:
        return [{name: value for name, value in vars(delta).items() if value is not None}]


@router.post(
    "/generate", openapi_extra=body_schema(PromptBody), responses={200: {"model": Completion, **EVENT_STREAM}}
)
async def generate(http: Request) -> Response:
    """Continue a prompt. `"stream": true` or `Accept: text/event-stream` gives server-sent events."""
    body = await read_body(http, PromptBody)
    stream = body.stream or "text/event-stream" in http.headers.get("accept", "")
    return await _reply(http, body, stream)


def _query_parameters() -> list[dict[str, Any]]:
    fields = PromptBody.model_json_schema()["properties"] | {"prompt": {"type": "string"}}
    for name in ("logit_bias", "json_schema"):  # A query can hold an object only as JSON text.
        fields[name] = {"type": "string", "description": fields[name]["description"]}
    return [
        {"name": name, "in": "query", "required": name == "prompt", "schema": schema}
        for name, schema in fields.items()
        if name != "stream"
    ]


@router.get(
    "/generate",
    openapi_extra={"parameters": _query_parameters},
    response_class=Response,
    responses={200: EVENT_STREAM},
)
async def generate_for_event_source(http: Request) -> Response:
    """The same stream, for a browser's EventSource."""
    if "last-event-id" in http.headers:  # It reconnects after every stream, until it is told 204.
        return Response(status_code=204)
    lists = {name: http.query_params.getlist(name) for name in LIST_FIELDS if name in http.query_params}
    values = {**http.query_params, **lists}
    body = validate(PromptBody, values)
    return await _reply(http, body, stream=True)


def _prepare(engine: Engine, body: PromptBody) -> EngineRequest:
    return engine.prepare(body.prompt, body)


async def _reply(http: Request, body: PromptBody, stream: bool) -> Response:
    engine = use_engine(http, body.model, any_name=False)
    request = await prepare_requests(http, engine, body, _prepare)
    return Reply(engine, [request], NativeDialect(), stream, mark_end=http.method == "GET")
