"""`/v1/chat/completions`."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import prepare_requests, use_engine
from gptserve.api.intake.unsupported import ON_CHAT
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.api.routes.openai.body import ChatLimit, OpenAiBody
from gptserve.api.routes.openai.dialect import OpenAiDialect
from gptserve.api.streaming.reply import Reply
from gptserve.backends.settings import MAX_LOGPROBS
from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.parts import CallArguments, CallStart, Part, Reasoning, Splitter, Text, ToolCall
from gptserve.engine.chat.turns import prepare_chat
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import NO_LIMIT
from gptserve.engine.results import Alternative, Completion, Delta, TokenLogprob
from gptserve_model.info import ModelInfo

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)
EXAMPLE = {"messages": [{"role": "user", "content": "Name three rivers."}]}


class ChatBody(OpenAiBody, ConversationFields):
    """A conversation, and how to answer it."""

    model_config = OpenAiBody.model_config

    UNSUPPORTED = ON_CHAT

    max_new_tokens: ChatLimit = NO_LIMIT
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS, description="Alternatives, with logprobs: true.")


class ChatDialect(OpenAiDialect):
    """The choices of a chat completion."""

    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ModelInfo, body: OpenAiBody, splitters: list[Splitter]) -> None:
        super().__init__(model.name, body)
        self._tokenizer, self._splitters = model.tokenizer, splitters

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
        splitter = self._splitters[index]
        if streamed:
            return {"delta": _as_delta(splitter.split(delta)), "logprobs": logprobs}
        assert isinstance(delta, Completion)
        return {"message": splitter.whole(delta).message, "logprobs": logprobs}

    def finish_reason(self, index: int, end: Completion) -> str:
        return self._splitters[index].finish_reason(end)

    def _entry(self, entry: TokenLogprob) -> dict[str, object]:
        return self._token(entry) | {"top_logprobs": list(map(self._token, entry.top))}

    def _token(self, one: Alternative) -> dict[str, object]:
        piece = self._tokenizer.piece(one.id) if self._tokenizer else b""
        return {"id": one.id, "token": one.token, "logprob": one.logprob, "bytes": list(piece) or None}


def _as_delta(parts: list[Part]) -> dict[str, Any]:
    """One chunk's `delta`. A call is in it at most once, as clients that merge by index need."""
    delta: dict[str, Any] = {}
    calls: dict[int, dict[str, Any]] = {}
    for part in parts:
        match part:
            case Text():
                delta["content"] = delta.get("content", "") + part.text
            case Reasoning():
                delta["reasoning_content"] = delta.get("reasoning_content", "") + part.text
            case CallStart():
                calls[part.index] = {"index": part.index} | ToolCall(part.id, part.name).for_message()
            case CallArguments():
                call = calls.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
                call["function"]["arguments"] += part.text
    if calls:
        delta["tool_calls"] = list(calls.values())
    return delta or {"content": ""}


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
    turns = prepare_chat(engine, body, options, body.n)
    dialect = ChatDialect(engine.model, options, [turn.splitter for turn in turns])
    return Reply(engine, [turn.request for turn in turns], dialect, body.stream)
