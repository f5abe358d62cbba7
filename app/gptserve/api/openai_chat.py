"""`/v1/chat/completions`."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BaseModel, Field, field_validator

from gptserve.api.errors import ERROR_RESPONSES
from gptserve.api.intake import body_schema, prepare_requests, read_body, use_engine
from gptserve.api.openai_common import OpenAiBody, OpenAiDialect
from gptserve.api.reply import Reply
from gptserve.backends.settings import MAX_LOGPROBS
from gptserve.engine.admission import longest_answer
from gptserve.engine.chat import chat_prompt
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS
from gptserve.engine.results import Alternative, Delta
from gptserve_model.model import ModelInfo

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)
EXAMPLE = {"messages": [{"role": "user", "content": "Name three rivers."}]}


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(
            isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str)
            for p in content
        ):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
        return "\n".join(part["text"] for part in content)


class ChatBody(OpenAiBody):
    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    max_new_tokens: int = Field(
        MAX_NEW_TOKENS,
        ge=0,
        le=MAX_NEW_TOKENS,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "max_new_tokens"),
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
    return await prepare_requests(http, engine, body, lambda: _reply(engine, body))


def _reply(engine: Engine, body: ChatBody) -> Response:
    if body.top_logprobs and body.logprobs is None:
        raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
    messages = [{"role": m.role.replace("developer", "system"), "content": m.content} for m in body.messages]
    ids = chat_prompt(engine.model, messages)
    options = body.resolved(logprobs=None if body.logprobs is None else max(body.logprobs, body.top_logprobs))
    if "max_new_tokens" not in body.model_fields_set:
        limit = longest_answer(engine.runner.capacity, len(ids), options.logprobs, body.n)
        options = options.model_copy(update={"max_new_tokens": limit, "on_context_full": "stop"})
    requests = engine.prepare_choices(ids, options, body.n)
    return Reply(engine, requests, ChatDialect(engine.model, options), body.stream)
