"""The fields that completions and chat share."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from gptserve.api.intake.options import ServedOptions
from gptserve.api.intake.unsupported import Unsupported, refuse_unsupported
from gptserve.api.routes.openai.response_format import schema_of
from gptserve.engine.admission import check_fits_context
from gptserve.engine.decoding.answer import Prompt
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS, MAX_STOPS, NO_LIMIT, StopString, random_seed
from gptserve_model.info import ModelInfo

MAX_CHOICES = 128  # This bounds prompts times n. It is OpenAI's own limit on n.
RANDOM_SEED = -1  # llama.cpp's and vLLM's clients send this for a random one.

# Each of these lists the names that different servers have for one field.
LIMIT_NAMES = ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
MINIMUM_NAMES = ("min_tokens", "min_new_tokens")
STOP_NAMES = ("stop", "stop_sequences", "stop_strings")
CHOICES_NAMES = ("n", "n_cmpl", "num_return_sequences")

ChatLimit = Annotated[
    int,
    Field(
        ge=NO_LIMIT,
        le=MAX_NEW_TOKENS,
        validation_alias=AliasChoices(*LIMIT_NAMES),
        description="By default, the answer may fill the context.",
    ),
]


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

    @property
    def choices_per_prompt(self) -> int:
        return self.n

    @property
    def may_compile_grammar(self) -> bool:
        return self.has_grammar or bool(self.response_format)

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
        """A copy in the engine's terms: one seed for all choices, and the response format as a schema."""
        dependent = {"best_of": Unsupported((0, self.n))}
        if self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty:
            dependent["repeat_last_n"] = Unsupported((-1,))  # Our penalties look back without a limit.
        refuse_unsupported(self.model_extra or {}, dependent)
        schema = schema_of(self.response_format)
        if schema is not None:
            if self.json_schema is not None or self.regex is not None:
                raise InvalidRequestError("response_format", "give only one of it, json_schema and regex")
            changes["json_schema"] = schema
        if not self.do_sample:
            changes["temperature"] = 0.0
        if self.seed in (None, RANDOM_SEED):
            changes["seed"] = random_seed()
        return self.model_copy(update=changes)


def check_fit(prompt: Prompt, model: ModelInfo, body: OpenAiBody) -> None:
    """OpenAI's clients do not expect a prompt to be cropped, so only the request itself can allow that."""
    if body.on_context_full != "slide":
        check_fits_context(prompt, model.context)
