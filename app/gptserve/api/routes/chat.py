"""`/v1/chat/completions`."""

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from gptserve.api.errors import ERROR_RESPONSES
from gptserve.api.intake.body import body_schema, prepare_requests, read_body, use_engine
from gptserve.api.intake.conversation import ConversationFields
from gptserve.api.intake.unsupported import ON_CHAT
from gptserve.api.routes.openai_common import LIMIT_NAMES, OpenAiBody, OpenAiDialect, check_fit
from gptserve.api.streaming.reply import Reply
from gptserve.backends.settings import MAX_LOGPROBS
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, NO_LIMIT
from gptserve.engine.results import Alternative, Delta
from gptserve_model.model import ModelInfo

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)
EXAMPLE = {"messages": [{"role": "user", "content": "Name three rivers."}]}


class ChatBody(OpenAiBody, ConversationFields):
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
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ModelInfo, body: OpenAiBody) -> None:
        super().__init__(model.name, body)
        self._tokenizer = model.tokenizer
        self._begun: set[int] = set()

    def opening(self) -> list[object]:
        """Each choice's role, in order and with no token: the `openai` package's helpers depend on both."""
        nothing = Delta("", [], None if self._body.logprobs is None else [])
        return [self.event(index, nothing) for index in range(self._body.n)]

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        message = (
            {"content": delta.text} if index in self._begun else {"role": "assistant", "content": delta.text}
        )
        self._begun.add(index)
        entries = [
            self._token(e) | {"top_logprobs": list(map(self._token, e.top))} for e in delta.logprobs or ()
        ]
        logprobs = None if delta.logprobs is None else {"content": entries}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _token(self, one: Alternative) -> dict[str, object]:
        piece = self._tokenizer.piece(one.id) if self._tokenizer else b""
        return {"token": one.token, "logprob": one.logprob, "bytes": list(piece) or None}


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
    prompt = body.chat_prompt(engine.chat)
    check_fit(prompt, engine.model, body)
    requests = engine.prepare_choices(prompt, options, body.n)
    return Reply(engine, requests, ChatDialect(engine.model, options), body.stream)
