"""`/v1/messages`."""

from fastapi import APIRouter, Request, Response

from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import prepare_requests, use_engine
from gptserve.api.openapi import ANTHROPIC_ERROR_RESPONSES, body_schema
from gptserve.api.routes.anthropic.body import MessageBody
from gptserve.api.routes.anthropic.dialect import MessageDialect
from gptserve.api.routes.translating.body import count_tokens
from gptserve.api.streaming.reply import Reply
from gptserve.engine.engine import Engine

router = APIRouter(prefix="/v1", responses=ANTHROPIC_ERROR_RESPONSES)
EXAMPLE = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 100}
BODY_SCHEMA = body_schema(MessageBody, EXAMPLE)


@router.post("/messages", openapi_extra=BODY_SCHEMA)
async def messages(http: Request) -> Response:
    """Answer a conversation, as Anthropic's Messages API does."""
    body = await read_body(http, MessageBody)
    engine = use_engine(http, body.model, any_name=True)
    return await prepare_requests(http, engine, body, _reply, chat=True)


def _reply(engine: Engine, body: MessageBody) -> Response:
    turn, options = body.prepare(engine)
    return Reply(engine, [turn.request], MessageDialect(engine.model.name, turn, options), body.stream)


@router.post("/messages/count_tokens", openapi_extra=BODY_SCHEMA)
async def count_message_tokens(http: Request) -> dict[str, int]:
    """The length of the prompt that this request would have."""
    return {"input_tokens": await count_tokens(http, MessageBody)}
