"""`/generate`: the native route."""

from typing import Any

from fastapi import APIRouter, Request, Response

from gptserve.api.errors import ERROR_RESPONSES, UnknownModelError
from gptserve.api.intake import PromptBody, body_schema, engine_of, prepare, read_body, validate
from gptserve.api.reply import Reply
from gptserve.engine.results import Completion, Delta

router = APIRouter(responses=ERROR_RESPONSES)
EVENT_STREAM: dict[str, Any] = {"content": {"text/event-stream": {}}}


class NativeDialect:
    def whole(self, answer: Completion) -> object:
        return answer

    def events(self, delta: Delta) -> list[object]:
        return [{name: value for name, value in vars(delta).items() if value is not None}]


@router.post(
    "/generate", openapi_extra=body_schema(PromptBody), responses={200: {"model": Completion, **EVENT_STREAM}}
)
async def generate(http: Request) -> Response:
    """Continue a prompt. `"stream": true` or `Accept: text/event-stream` gives server-sent events."""
    body = await read_body(http, PromptBody)
    return await _reply(http, body, body.stream or "text/event-stream" in http.headers.get("accept", ""))


def _query_schema() -> dict[str, Any]:
    fields = PromptBody.model_json_schema()["properties"] | {"prompt": {"type": "string"}}
    fields["logit_bias"] = {"type": "string", "description": fields["logit_bias"]["description"]}
    parameters = [
        {"name": name, "in": "query", "required": name == "prompt", "schema": schema}
        for name, schema in fields.items()
        if name != "stream"
    ]
    return {"parameters": parameters}


@router.get(
    "/generate", openapi_extra=_query_schema(), response_class=Response, responses={200: EVENT_STREAM}
)
async def generate_for_event_source(http: Request) -> Response:
    """The same stream, for a browser's EventSource."""
    if "last-event-id" in http.headers:  # it reconnects after every stream, until it is told 204
        return Response(status_code=204)
    values = {**http.query_params, "stop": http.query_params.getlist("stop")}
    return await _reply(http, validate(PromptBody, values), stream=True)


async def _reply(http: Request, body: PromptBody, stream: bool) -> Response:
    engine = engine_of(http)
    if body.model not in (None, engine.model.name):
        raise UnknownModelError("model", f"this server has only {engine.model.name!r}")
    return Reply(engine, await prepare(http, body), NativeDialect(), stream, last_id=http.method == "GET")
