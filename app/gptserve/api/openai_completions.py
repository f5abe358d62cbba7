"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import AliasChoices, Field, SkipValidation

from gptserve.api.errors import ERROR_RESPONSES
from gptserve.api.intake import body_schema, prepare_requests, read_body, use_engine
from gptserve.api.openai_common import MAX_CHOICES, OpenAiBody, OpenAiDialect
from gptserve.api.reply import Reply
from gptserve.engine.admission import is_batch
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS
from gptserve.engine.request import Request
from gptserve.engine.results import Delta, TokenLogprob

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)


class CompletionBody(OpenAiBody):
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]] = Field(
        description="Text or token ids, or a list of such prompts."
    )
    max_new_tokens: int = Field(
        16, ge=0, le=MAX_NEW_TOKENS, validation_alias=AliasChoices("max_tokens", "max_new_tokens")
    )
    echo: bool = Field(False, description="Begin with the prompt; with logprobs, score it too.")


class CompletionDialect(OpenAiDialect):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, model: str, body: OpenAiBody, requests: Sequence[Request], texts: list[str], echo: bool
    ):
        super().__init__(model, body)
        self._requests = requests
        self._to_echo = dict(enumerate(texts)) if echo else {}
        self._offsets = [0 if echo else len(text) for text in texts]

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        text, entries = delta.text, delta.logprobs
        if index in self._to_echo:
            text = self._to_echo.pop(index) + text
            entries = entries if entries is None else self._requests[index].prompt_logprobs + entries
        return {"text": text, "logprobs": None if entries is None else self._logprobs(index, entries)}

    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> object:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry.token)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry) for entry in entries],
            "text_offset": offsets,
        }


def _by_text(entry: TokenLogprob) -> dict[str, float | None]:
    """Likeliest first. Where two tokens read the same, the likelier one stands."""
    found: dict[str, float | None] = {}
    for one in [*entry.top, entry]:
        found.setdefault(one.token, one.logprob)
    return found


@router.post("/completions", openapi_extra=body_schema(CompletionBody))
async def completions(http: HttpRequest) -> Response:
    """Continue one prompt or several."""
    body = await read_body(http, CompletionBody)
    engine = use_engine(http, body.model, any_name=True)
    return await prepare_requests(http, engine, body, lambda: _reply(engine, body))


def _reply(engine: Engine, body: CompletionBody) -> Response:
    options, given = body.resolved(), body.prompt
    prompts: Sequence[Any] = given if is_batch(given) else [given]
    if len(prompts) * body.n > MAX_CHOICES:
        raise InvalidRequestError("prompt", f"prompts x n must be at most {MAX_CHOICES}")
    requests, texts, tokenizer = [], [], engine.model.tokenizer
    for prompt in prompts:
        requests += engine.prepare_choices(
            prompt, options, body.n, score=body.echo and body.logprobs is not None
        )
        texts += [
            prompt if isinstance(prompt, str) else tokenizer.decode(prompt) if tokenizer else ""
        ] * body.n
    dialect = CompletionDialect(engine.model.name, options, requests, texts, body.echo)
    return Reply(engine, requests, dialect, body.stream)
