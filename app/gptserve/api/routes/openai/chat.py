"""`/v1/chat/completions`."""

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import prepare_requests, use_engine
from gptserve.api.intake.unsupported import ON_CHAT
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.api.routes.openai.body import LIMIT_NAMES, OpenAiBody
from gptserve.api.routes.openai.dialect import OpenAiDialect
from gptserve.api.streaming.reply import Reply
from gptserve.backends.settings import MAX_LOGPROBS
from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.turns import prepare_chat
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, NO_LIMIT
from gptserve.engine.results import Alternative, Delta, TokenLogprob
from gptserve_model.info import ModelInfo

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)
EXAMPLE = {"messages": [{"role": "user", "content": "Name three rivers."}]}


class ChatBody(OpenAiBody, ConversationFields):
    """A conversation, and how to answer it."""

    model_config = OpenAiBody.model_config

    UNSUPPORTED = ON_CHAT

    max_new_tokens: int = Field(
        NO_LIMIT,
        ge=NO_LIMIT,
        le=MAX_NEW_TOKENS,
        validation_alias=AliasChoices(*LIMIT_NAMES),
        description="By default, the answer may fill the context.",
    )
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS, description="Alternatives, with logprobs: true.")


class ChatDialect(OpenAiDialect):
    """The choices of a chat completion."""

    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ModelInfo, body: OpenAiBody) -> None:
        super().__init__(model.name, body)
        self._tokenizer = model.tokenizer

    def opening(self) -> list[object]:
        """Each choice's role, in order and with no token: the `openai` package's helpers depend on both."""
        fields: dict[str, object] = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None if self._body.logprobs is None else {"content": []},
            "finish_reason": None,
        }
        return [self._chunk([{"index": index, **fields}]) for index in range(self._body.n)]

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        logprobs = None if delta.logprobs is None else {"content": list(map(self._entry, delta.logprobs))}
        if streamed:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text}, "logprobs": logprobs}

    def _entry(self, entry: TokenLogprob) -> dict[str, object]:
        return self._token(entry) | {"top_logprobs": list(map(self._token, entry.top))}

    def _token(self, one: Alternative) -> dict[str, object]:
        piece = self._tokenizer.piece(one.id) if self._tokenizer else b""
        return {"id": one.id, "token": one.token, "logprob": one.logprob, "bytes": list(piece) or None}


@router.post("/chat/completions", openapi_extra=body_schema(ChatBody, EXAMPLE))
async def chat_completions(http: Request) -> Response:
    """Answer a conversation, through the model's own chat template."""
    body = await read_body(http, ChatBody)
    engine = use_engine(http, body.model, any_name=True)
    return await prepare_requests(http, engine, body, _reply, chat=True)


def _reply(engine: Engine, body: ChatBody) -> Response:
    if body.top_logprobs and body.logprobs is None:
        raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
    options = body.resolved(logprobs=None if body.logprobs is None else max(body.logprobs, body.top_logprobs))
    requests = [turn.request for turn in prepare_chat(engine, body, options, body.n)]
    return Reply(engine, requests, ChatDialect(engine.model, options), body.stream)
