"""`/v1/completions` and `/v1/models`, as the OpenAI API words them."""

import secrets
import time
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field

from gptserve.api.errors import ERROR_RESPONSES
from gptserve.api.intake import PromptBody, body_schema, engine_of, prepare, read_body
from gptserve.api.reply import Reply
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS
from gptserve.engine.results import Completion, Delta, TokenLogprob

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)

# These would change the answer, so they are refused. Other extra fields are ignored.
UNSUPPORTED = ("suffix", "response_format", "json_schema", "regex")


class CompletionBody(PromptBody):
    model_config = ConfigDict(extra="allow")

    max_new_tokens: int = Field(
        16, ge=0, le=MAX_NEW_TOKENS, validation_alias=AliasChoices("max_tokens", "max_new_tokens")
    )
    stream_options: dict[str, bool | None] = Field(
        {}, fail_fast=True, description='{"include_usage": true} adds a usage chunk.'
    )
    n: Literal[1] = 1
    best_of: Literal[1] = 1
    echo: Literal[False] = False


class CompletionDialect:
    def __init__(self, model: str, body: CompletionBody) -> None:
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._include_usage = body.stream_options.get("include_usage")
        self._offset = len(body.prompt) if isinstance(body.prompt, str) else 0

    def whole(self, answer: Completion) -> object:
        return self._chunk(answer) | {"usage": _usage(answer)}

    def events(self, delta: Delta) -> list[object]:
        if self._include_usage and isinstance(delta, Completion):
            return [self._chunk(delta), self._head | {"choices": [], "usage": _usage(delta)}]
        return [self._chunk(delta)]

    def _chunk(self, delta: Delta) -> dict[str, object]:
        choice: dict[str, object] = {"index": 0, "text": delta.text, "logprobs": None, "finish_reason": None}
        chunk: dict[str, object] = {**self._head, "choices": [choice]}
        if delta.logprobs is not None:
            choice["logprobs"] = self._logprobs(delta.logprobs)
        if isinstance(delta, Completion):
            choice["finish_reason"], chunk["seed"] = delta.finish_reason, delta.seed
        return chunk

    def _logprobs(self, entries: list[TokenLogprob]) -> object:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry.token)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{one.token: one.logprob for one in [*entry.top, entry]} for entry in entries],
            "text_offset": offsets,
        }


def _usage(answer: Completion) -> object:
    prompt, completion = answer.usage.prompt_tokens, answer.usage.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


@router.post("/completions", openapi_extra=body_schema(CompletionBody))
async def completions(http: Request) -> Response:
    """Continue one prompt. Any model name is accepted."""
    body = await read_body(http, CompletionBody)
    for name in UNSUPPORTED:
        if (body.model_extra or {}).get(name):
            raise InvalidRequestError(name, "this field is not supported")
    if isinstance(batch := body.prompt, list) and len(batch) == 1 and not isinstance(batch[0], int):
        body = body.model_copy(update={"prompt": batch[0]})  # many clients send a batch of one
    engine = engine_of(http)
    return Reply(engine, await prepare(http, body), CompletionDialect(engine.model.name, body), body.stream)


@router.get("/models")
async def models(http: Request) -> dict[str, Any]:
    """The model that is being served."""
    model = {"id": engine_of(http).model.name, "object": "model", "created": 0, "owned_by": "gptserve"}
    return {"object": "list", "data": [model]}
