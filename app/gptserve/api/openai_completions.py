"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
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
from gptserve.engine.text import TextStream
from gptserve_model.model import ModelInfo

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
        self, model: ModelInfo, body: OpenAiBody, requests: Sequence[Request], texts: list[str], echo: bool
    ):
        super().__init__(model.name, body)
        self._requests = requests
        self._to_echo = dict(enumerate(texts)) if echo else {}
        if body.logprobs is not None:
            self._offsets = [
                _Offsets(TextStream(model.tokenizer, () if echo else request.tokens, ()), text)
                for request, text in zip(requests, texts, strict=True)
            ]

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        scored = self._requests[index].prompt_logprobs if index in self._to_echo else []
        text = self._to_echo.pop(index, "") + delta.text
        if delta.logprobs is None:
            return {"text": text, "logprobs": None}
        entries, offsets = scored + delta.logprobs, self._offsets[index]
        logprobs = {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry) for entry in entries],
            "text_offset": [*offsets.in_prompt(scored), *offsets.in_answer(delta.logprobs)],
        }
        return {"text": text, "logprobs": logprobs}


class _Offsets:
    """Where tokens begin in a prompt and its answer. A label is no guide: it may spell out bytes."""

    def __init__(self, stream: TextStream, prompt: str) -> None:
        self._stream, self._prompt, self._end = stream, prompt, len(prompt)

    def in_prompt(self, entries: list[TokenLogprob]) -> Iterator[int]:
        at = 0
        for entry in entries:
            yield min(at, len(self._prompt))
            named = self._prompt.startswith(entry.token, at)  # a special token is, unless it was added
            at += len(self._stream.push(entry.id)) or named * len(entry.token)

    def in_answer(self, entries: list[TokenLogprob]) -> Iterator[int]:
        for entry in entries:
            start, text = self._end, self._stream.push(entry.id)
            self._end += len(text)
            yield self._end - len(entry.token) if text.endswith(entry.token) else start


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
    dialect = CompletionDialect(engine.model, options, requests, texts, body.echo)
    return Reply(engine, requests, dialect, body.stream)
