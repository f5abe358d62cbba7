"""`/v1/responses`."""

from fastapi import APIRouter, HTTPException, Request, Response

from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import prepare_requests, use_engine
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.api.routes.responses.body import ResponseBody
from gptserve.api.routes.responses.dialect import ResponseDialect
from gptserve.api.routes.translating.body import count_tokens
from gptserve.api.streaming.reply import Reply
from gptserve.engine.engine import Engine

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)
BODY_SCHEMA = body_schema(ResponseBody, {"input": "Name three rivers."})


@router.post("/responses", openapi_extra=BODY_SCHEMA)
async def responses(http: Request) -> Response:
    """Answer a conversation, as OpenAI's Responses API does. Nothing is stored, so send all of it."""
    body = await read_body(http, ResponseBody)
    engine = use_engine(http, body.model, any_name=True)
    return await prepare_requests(http, engine, body, _reply, chat=True)


def _reply(engine: Engine, body: ResponseBody) -> Response:
    turn, options = body.prepare(engine)
    return Reply(engine, [turn.request], ResponseDialect(engine, turn, options), body.stream)


@router.post("/responses/input_tokens", openapi_extra=BODY_SCHEMA)
async def input_tokens(http: Request) -> dict[str, str | int]:
    """The length of the prompt that this request would have."""
    return {"object": "response.input_tokens", "input_tokens": await count_tokens(http, ResponseBody)}


@router.api_route("/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
async def stored_response() -> None:
    raise HTTPException(404, "Responses are not stored")
