"""What the two OpenAI routes share: their options, their choices and their envelope."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from gptserve.api.intake.body import ServedOptions
from gptserve.api.intake.unsupported import Unsupported, refuse_unsupported
from gptserve.engine.admission import check_fits_context
from gptserve.engine.decoding.answer import Prompt
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, MAX_STOPS, StopString, random_seed
from gptserve.engine.results import Completion, Delta
from gptserve_model.model import ModelInfo

MAX_CHOICES = 128  # prompts times n
RANDOM_SEED = -1  # llama.cpp's and vLLM's clients send this for a random one.

# Each server's name for one thing.
LIMIT_NAMES = ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
MINIMUM_NAMES = ("min_tokens", "min_new_tokens")
STOP_NAMES = ("stop", "stop_sequences", "stop_strings")
CHOICES_NAMES = ("n", "n_cmpl", "num_return_sequences")


class OpenAiBody(ServedOptions):
    """Extra fields are ignored, unless they are known to change the prompt or the answer."""

    model_config = ConfigDict(extra="allow")

    UNSUPPORTED: ClassVar[dict[str, Unsupported]]

    n: int = Field(
        1,
        ge=1,
        le=MAX_CHOICES,
        validation_alias=AliasChoices(*CHOICES_NAMES),
        description="Answers for each prompt.",
    )
    min_tokens: int = Field(0, ge=0, le=MAX_NEW_TOKENS, validation_alias=AliasChoices(*MINIMUM_NAMES))
    stop: list[StopString] = Field(
        [], max_length=MAX_STOPS, fail_fast=True, validation_alias=AliasChoices(*STOP_NAMES)
    )
    do_sample: bool = Field(True, description="false picks the likeliest token.")
    stream_options: dict[str, bool | None] = Field(
        {}, fail_fast=True, description='{"include_usage": true} adds a usage chunk.'
    )
    response_format: dict[str, Any] = Field({}, description="Of type text, json_object or json_schema.")

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_dropped(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        refuse_unsupported(values, cls.UNSUPPORTED)
        values = {
            name: value for name, value in values.items() if name not in STOP_NAMES or value not in ("", [])
        }
        if values.get("max_completion_tokens") is not None:  # OpenAI defines it as replacing max_tokens.
            values.pop("max_tokens", None)
        for names in (LIMIT_NAMES, MINIMUM_NAMES, STOP_NAMES, CHOICES_NAMES):
            given = [name for name in names if values.get(name) is not None]
            for other in given[1:]:
                if values[other] != values[given[0]]:
                    raise InvalidRequestError(
                        other, f"it means the same as {given[0]}; give only one of them"
                    )
        return values

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bias_as_pairs(cls, value: Any) -> Any:
        """llama.cpp lists [id, bias], where false bans the token."""
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            return {str(token): -100 if bias is False else bias for token, bias in value}
        return value

    def resolved(self, **changes: Any) -> Self:
        """In the engine's terms: one seed for all choices, and the response format as a schema."""
        dependent = {"best_of": Unsupported((0, self.n))}
        if self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty:
            dependent["repeat_last_n"] = Unsupported((-1,))  # Our penalties look back without a limit.
        refuse_unsupported(self.model_extra or {}, dependent)
        if (schema := _schema_of(self.response_format)) is not None:
            if self.json_schema is not None or self.regex is not None:
                raise InvalidRequestError("response_format", "give only one of it, json_schema and regex")
            changes["json_schema"] = schema
        if not self.do_sample:
            changes["temperature"] = 0.0
        if self.seed in (None, RANDOM_SEED):
            changes["seed"] = random_seed()
        return self.model_copy(update=changes)


def _schema_of(response_format: dict[str, Any]) -> dict[str, Any] | None:
    """OpenAI puts the schema inside `json_schema`, and llama.cpp beside the type."""
    fields = _without(response_format, "name", "description", "strict")
    kind, wrapper = fields.pop("type", "text"), fields.pop("json_schema", {})
    if kind not in ("text", "json_object", "json_schema") or not isinstance(wrapper, dict):
        raise InvalidRequestError(
            "response_format",
            'its type must be text, json_object, or json_schema with {"json_schema": {"schema": {}}}',
        )
    inner = _without(wrapper, "name", "description", "strict")
    schemas = [part.pop("schema") for part in (fields, inner) if "schema" in part]
    if unknown := [*fields, *inner]:
        raise InvalidRequestError(
            "response_format", f"{unknown[0]!a:.40} is not supported; a schema goes in json_schema.schema"
        )
    if not schemas:
        if kind == "json_schema" and not wrapper:
            raise InvalidRequestError("response_format", "the type json_schema needs json_schema.schema")
        return None if kind == "text" else {"type": "object"}
    schema = schemas[0]
    if kind == "text" or schema != schemas[-1] or not isinstance(schema, dict):
        raise InvalidRequestError("response_format", "it takes one schema, an object, with a type of JSON")
    return schema or ({"type": "object"} if kind == "json_object" else {})


def _without(fields: dict[str, Any], *labels: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None and name not in labels}


def check_fit(prompt: Prompt, model: ModelInfo, body: OpenAiBody) -> None:
    """OpenAI's clients do not expect a prompt to be cropped, so only the request itself can allow that."""
    if body.on_context_full != "slide":
        check_fits_context(prompt, model.config.context)


class OpenAiDialect:
    """A subclass words one choice."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: str, body: OpenAiBody) -> None:
        self._head = {
            "id": self.ID_PREFIX + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._body = body

    def choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        raise NotImplementedError

    def whole(self, answers: Sequence[Completion]) -> object:
        choices = [self._choice(index, answer, streamed=False) for index, answer in enumerate(answers)]
        return {**self._head, "object": self.WHOLE, "choices": choices, **self._totals(answers)}

    def opening(self) -> list[object]:
        return []

    def event(self, index: int, delta: Delta) -> object:
        chunk = {**self._head, "object": self.CHUNK, "choices": [self._choice(index, delta, streamed=True)]}
        return chunk | {"seed": delta.seed} if isinstance(delta, Completion) else chunk

    def closing(self, ends: Sequence[Completion]) -> object | None:
        if not self._body.stream_options.get("include_usage"):
            return None
        return {**self._head, "object": self.CHUNK, "choices": [], **self._totals(ends)}

    def _choice(self, index: int, delta: Delta, streamed: bool) -> dict[str, object]:
        reason = delta.finish_reason if isinstance(delta, Completion) else None
        return {"index": index, **self.choice(index, delta, streamed), "finish_reason": reason}

    def _totals(self, ends: Sequence[Completion]) -> dict[str, object]:
        firsts = [end.usage for end in ends[:: self._body.n]]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(end.usage.completion_tokens for end in ends)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        }
        if self._body.on_context_full == "slide":
            usage["cropped_tokens"] = sum(usage.cropped_tokens for usage in firsts)
        return {"usage": usage, "seed": self._body.seed}
