"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any, Self

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, SkipValidation, model_validator

from gptserve.api.intake.body import read_body
from gptserve.api.intake.preparation import prepare_requests, use_engine
from gptserve.api.intake.unsupported import ON_COMPLETIONS
from gptserve.api.openapi import ERROR_RESPONSES, body_schema
from gptserve.api.routes.openai.body import LIMIT_NAMES, MAX_CHOICES, OpenAiBody, check_fit
from gptserve.api.routes.openai.dialect import OpenAiDialect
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
    """One prompt or several, and how to continue them."""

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
    """Formats one answer, delta by delta. An echoed prompt and its scores go before the first."""

    def __init__(self, request: Request, prompt: str, prompt_offsets: list[int], echo: bool) -> None:
        self.request = request
        self._text_stream = request.answer.new_text_stream()
        if self._text_stream.inside_character and request.answer.limit:
            # The prompt ends inside a character, so the answer begins with that character.
            prompt = prompt.removesuffix("\ufffd")
        self._unsent_text = prompt if echo else ""
        self._unsent_offsets = prompt_offsets
        self._text_length = len(prompt)

    def format(self, delta: Delta) -> dict[str, object]:
        text = self._unsent_text + delta.text
        prompt_offsets = self._unsent_offsets
        self._unsent_text = ""
        self._unsent_offsets = []
        if delta.logprobs is None:
            return {"text": text, "logprobs": None}
        entries = self.request.answer.prompt_logprobs + delta.logprobs if prompt_offsets else delta.logprobs
        logprobs = {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry) for entry in entries],
            "text_offset": [*prompt_offsets, *map(self._next_offset, delta.logprobs)],
        }
        return {"text": text, "logprobs": logprobs}

    def _next_offset(self, entry: TokenLogprob) -> int:
        """Where the answer's next token begins, counted in the text that the client gets.

        Its label is no guide to a token's length: it may spell out bytes, or a special token's name.
        """
        start = self._text_length
        text = self._text_stream.push(entry.id)
        self._text_length += len(text)
        return self._text_length - len(entry.token) if text.endswith(entry.token) else start


class CompletionDialect(OpenAiDialect):
    """The choices of a text completion."""

    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, model: str, body: OpenAiBody, choices: Sequence[_Choice]) -> None:
        super().__init__(model, body)
        self._choices = choices

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        return self._choices[index].format(delta)


def _by_text(entry: TokenLogprob) -> dict[str, float | None]:
    """The alternatives, likeliest first. Where two tokens read the same, the likelier one stands."""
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
    options = body.resolved()
    prompts: Sequence[Any] = body.prompt if is_batch(body.prompt) else [body.prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        raise InvalidRequestError("prompt", f"prompts x n must be at most {MAX_CHOICES}")
    choices = [choice for prompt in prompts for choice in _choices_for(engine, prompt, options)]
    dialect = CompletionDialect(engine.model.name, options, choices)
    return Reply(engine, [choice.request for choice in choices], dialect, body.stream)


def _choices_for(engine: Engine, given: Any, body: CompletionBody) -> list[_Choice]:
    """The `n` choices for one prompt, which is text or token ids."""
    tokenizer = engine.model.tokenizer
    scored = body.echo and body.logprobs is not None
    prompt = Prompt(prompt_ids(engine.model, given, body.add_special_tokens), scored=scored)
    check_fit(prompt, engine.model, body)
    requests = engine.prepare_choices(prompt, body, body.n)

    text = given
    if not isinstance(given, str):
        text = tokenizer.decode(given) if tokenizer else ""
    offsets: list[int] = []
    if scored:
        offsets = tokenizer.starts(given, body.add_special_tokens) if tokenizer else []
        # A model with no tokenizer has no text, and neither has the token that stands for an empty prompt.
        offsets += [0] * (len(prompt.ids) - len(offsets))
    return [_Choice(request, text, offsets, body.echo) for request in requests]
