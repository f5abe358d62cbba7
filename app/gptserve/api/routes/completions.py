"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any, Self

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, SkipValidation, model_validator

from gptserve.api.errors import ERROR_RESPONSES
from gptserve.api.intake.body import body_schema, prepare_requests, read_body, use_engine
from gptserve.api.intake.unsupported import ON_COMPLETIONS
from gptserve.api.routes.openai_common import LIMIT_NAMES, MAX_CHOICES, OpenAiBody, OpenAiDialect, check_fit
from gptserve.api.streaming.reply import Reply
from gptserve.engine.admission import is_batch, prompt_ids
from gptserve.engine.decoding.answer import Prompt
from gptserve.engine.engine import Engine
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, NO_LIMIT
from gptserve.engine.request import Request
from gptserve.engine.results import Delta, TokenLogprob

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)


class CompletionBody(OpenAiBody):
    UNSUPPORTED = ON_COMPLETIONS

    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]] = Field(
        description="Text or token ids, or a list of such prompts."
    )
    max_new_tokens: int = Field(
        16, ge=NO_LIMIT, le=MAX_NEW_TOKENS, validation_alias=AliasChoices(*LIMIT_NAMES)
    )
    echo: bool = Field(False, description="Begin with the prompt; with logprobs, score it too.")
    add_special_tokens: bool = Field(True, description="Begin a text with BOS, if the tokenizer does.")

    @model_validator(mode="wrap")
    @classmethod
    def _a_null_prompt_is_empty(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        is_null = isinstance(values, dict) and values.get("prompt", "") is None
        return validate(values | {"prompt": ""} if is_null else values)


class _Choice:
    """Words one answer. If its prompt is scored, `starts` has the offsets of the prompt's tokens."""

    def __init__(self, request: Request, prompt: str, starts: list[int], echo: bool) -> None:
        self.request, self._stream = request, request.answer.new_text_stream()
        if (
            self._stream.inside_character and request.answer.limit
        ):  # then the answer begins with that character
            prompt = prompt.removesuffix("\ufffd")
        self._echo, self._starts, self._end = prompt if echo else "", starts, len(prompt)

    def word(self, delta: Delta) -> dict[str, object]:
        text, starts = self._echo + delta.text, self._starts
        self._echo, self._starts = "", []
        if delta.logprobs is None:
            return {"text": text, "logprobs": None}
        entries = self.request.answer.prompt_logprobs + delta.logprobs if starts else delta.logprobs
        logprobs = {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry) for entry in entries],
            "text_offset": [*starts, *map(self._offset, delta.logprobs)],
        }
        return {"text": text, "logprobs": logprobs}

    def _offset(self, entry: TokenLogprob) -> int:
        """Its label is no guide to a token's length: it may spell out bytes, or a special token's name."""
        start, text = self._end, self._stream.push(entry.id)
        self._end += len(text)
        return self._end - len(entry.token) if text.endswith(entry.token) else start


class CompletionDialect(OpenAiDialect):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, body: OpenAiBody, choices: Sequence[_Choice]) -> None:
        super().__init__(model, body)
        self._choices = choices

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        return self._choices[index].word(delta)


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
    return await prepare_requests(http, engine, body, _reply)


def _reply(engine: Engine, body: CompletionBody) -> Response:
    options, given = body.resolved(), body.prompt
    prompts: Sequence[Any] = given if is_batch(given) else [given]
    if len(prompts) * body.n > MAX_CHOICES:
        raise InvalidRequestError("prompt", f"prompts x n must be at most {MAX_CHOICES}")
    choices, tokenizer, score = [], engine.model.tokenizer, body.echo and body.logprobs is not None
    for prompt in prompts:
        tokenized = Prompt(prompt_ids(engine.model, prompt, body.add_special_tokens), scored=score)
        check_fit(tokenized, engine.model, body)
        requests = engine.prepare_choices(tokenized, options, body.n)
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt) if tokenizer else ""
        starts = tokenizer.starts(prompt, body.add_special_tokens) if score and tokenizer else []
        starts += [0] * (score * len(tokenized.ids) - len(starts))  # where there is no text
        choices += [_Choice(request, text, starts, body.echo) for request in requests]
    dialect = CompletionDialect(engine.model.name, options, choices)
    return Reply(engine, [choice.request for choice in choices], dialect, body.stream)
