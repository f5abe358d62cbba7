"""The options of one generation, declared once for HTTP, Python and the command line."""

import json
import secrets
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gptserve.backends.settings import MAX_LOGPROBS
from gptserve_model.config import OnContextFull
from gptserve_model.nesting import TOO_DEEP, is_too_deep

# The limits were set by hand, far above ordinary use, to bound what one request can cost.
MAX_NEW_TOKENS = 2**17
NO_LIMIT = -1  # As `max_new_tokens`, it lets the answer fill the context.
MAX_STOPS = 256
SWITCHES = (bool, bool | None)

Pooling = Literal["last", "mean"]
StopString = Annotated[str, Field(max_length=1024)]


def random_seed() -> int:
    return secrets.randbits(53)  # JavaScript holds a number of this size exactly.


class RequestOptions(BaseModel):
    """What generation and embedding have in common."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    cache_salt: str = Field("", description="Share the prefix cache only with requests that have this salt.")

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: value for name, value in values.items() if value is not None}
        return values


class GenerationOptions(RequestOptions):
    """How one answer is generated. Each field is an HTTP field, a Python argument and a flag."""

    max_new_tokens: int = Field(
        128,
        ge=NO_LIMIT,
        le=MAX_NEW_TOKENS,
        validation_alias=AliasChoices("max_new_tokens", "max_tokens"),
        description="The most tokens to generate. With -1, the answer may fill the context.",
    )
    min_tokens: int = Field(
        0, ge=0, le=MAX_NEW_TOKENS, description="Tokens to generate before an end of text or a stop counts."
    )
    temperature: float = Field(1.0, ge=0, description="Higher is more random. 0 picks the likeliest token.")
    top_k: int = Field(0, ge=-1, description="Keep the k likeliest tokens. 0 or -1 is off.")
    top_p: float = Field(
        1.0, ge=0, le=1, description="Keep the fewest tokens that hold this much probability."
    )
    min_p: float = Field(
        0.0, ge=0, le=1, description="Keep tokens at least this likely, relative to the best."
    )
    repetition_penalty: float = Field(
        1.0, ge=0.01, le=100, description="Over 1 discourages tokens that are in the prompt or the answer."
    )
    presence_penalty: float = Field(
        0.0, ge=-2, le=2, description="Subtracted from the logit of each token that is in the answer."
    )
    frequency_penalty: float = Field(
        0.0, ge=-2, le=2, description="Subtracted once for each time that a token is in the answer."
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, fail_fast=True, description='Added to logits, by token id: {"13": -100}.'
    )
    allowed_token_ids: list[int] | None = Field(
        None, min_length=1, fail_fast=True, description="Sample only these tokens."
    )
    seed: int | None = Field(
        None, ge=-(2**63), lt=2**63, description="The same seed gives the same answer. Random by default."
    )
    stop: list[StopString] = Field(
        [], max_length=MAX_STOPS, fail_fast=True, description="End before the first of these strings."
    )
    stop_token_ids: list[int] = Field(
        [], max_length=MAX_STOPS, fail_fast=True, description="End at these tokens, as at an end of text."
    )
    include_stop_str_in_output: bool = Field(False, description="Keep what stopped the answer in its text.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    ignore_eos: bool = Field(False, description="Go on after an end-of-text token.")
    logprobs: int | None = Field(
        None,
        ge=0,
        le=MAX_LOGPROBS,
        description="Report each token's log-probability and this many alternatives.",
    )
    json_schema: dict[str, Any] | None = Field(None, description="Write only JSON that fits this schema.")
    regex: str | None = Field(None, min_length=1, description="Write only text that this matches, whole.")
    on_context_full: OnContextFull | None = Field(
        None, description="Slide the window or stop, when the context is full. By default, as the model says."
    )

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @field_validator("*", mode="before")
    @classmethod
    def _a_switch_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read true as 1. Its strict mode would also refuse the text that flags are."""
        name = info.field_name or ""
        if name in ("logit_bias", "allowed_token_ids", "stop_token_ids") and isinstance(value, dict | list):
            is_switch = bool in map(type, value.values() if isinstance(value, dict) else value)
        else:
            is_switch = isinstance(value, bool) and cls.model_fields[name].annotation not in SWITCHES
        if is_switch and name != "logprobs":
            raise ValueError("it cannot be true or false")
        return value

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_stop_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("stop")
    @classmethod
    def _an_empty_stop_is_none(cls, stops: list[str]) -> list[str]:
        return [stop for stop in stops if stop]

    @field_validator("logprobs", mode="before")
    @classmethod
    def _logprobs_as_a_switch(cls, value: Any) -> Any:
        return None if value is False else 0 if value is True else value

    @field_validator("logit_bias", "json_schema", mode="before")
    @classmethod
    def _object_as_text(cls, value: Any) -> Any:
        """A flag and a query string can only hold an object as JSON text."""
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise ValueError("must be a JSON object") from None
        if isinstance(value, dict) and is_too_deep(value):
            raise ValueError(f"it is {TOO_DEEP}")
        return value
