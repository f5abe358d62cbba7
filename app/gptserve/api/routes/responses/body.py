"""The fields of a request for a response."""

from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from gptserve.api.intake.unsupported import (
    IN_CACHE_OPTIONS,
    IN_REASONING,
    ON_RESPONSES,
    refuse_unsupported,
)
from gptserve.api.routes.responses.items import chat_messages, chat_tool, chat_tool_choice
from gptserve.api.routes.translating.body import Json, TranslatedBody, required, unsupported_kind
from gptserve.backends.settings import MAX_LOGPROBS
from gptserve.engine.chat.conversation import MAX_MESSAGES
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.options import MAX_NEW_TOKENS

# No template reads a verbosity, and the Agents SDK sends one by default. So the model is told in words.
VERBOSITY_INSTRUCTIONS = {"low": "Keep your answer brief.", "high": "Give a detailed answer."}


class ResponseBody(TranslatedBody):
    """A whole conversation, and how to answer it."""

    UNSUPPORTED = ON_RESPONSES
    OWN_NAMES: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_new_tokens": "max_output_tokens",
        "json_schema": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: list[Json] = Field(
        [], max_length=MAX_MESSAGES, fail_fast=True, description="A user's text, or a list of items."
    )
    instructions: str | None = Field(None, description="A system message, to go before the input.")
    max_output_tokens: int | None = Field(None, ge=0, le=MAX_NEW_TOKENS)
    tools: list[Json] = Field([], fail_fast=True, description="Functions to call.")
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field({}, description="Its format is of type text, json_object or json_schema.")
    reasoning: Json = Field({}, description="Its effort is none, or a level that the template reads.")
    include: list[str] = Field(
        [], fail_fast=True, description="message.output_text.logprobs, reasoning.encrypted_content."
    )
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    truncation: Literal["auto", "disabled"] = Field("disabled", description="auto crops a long prompt.")
    metadata: dict[str, str] = Field({}, fail_fast=True, description="It is only sent back.")
    prompt_cache_options: Json = Field({}, description="Prompts are cached without being asked.")

    @field_validator("input", mode="before", json_schema_input_type=str | list[Json])
    @classmethod
    def _text_is_a_users_message(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @property
    def wants_summary(self) -> bool:
        return bool(self.reasoning.get("summary") or self.reasoning.get("generate_summary"))

    def chat_fields(self) -> Json:
        refuse_unsupported(self.reasoning, IN_REASONING, inside="reasoning")
        messages = chat_messages(self.input)
        if self.reasoning.get("context") == "current_turn":
            _drop_earlier_reasoning(messages)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if (verbosity := self.text.get("verbosity")) not in (None, "medium"):
            _ask_for_verbosity(messages, verbosity)
        return {
            "messages": messages,
            "tools": list(map(chat_tool, self.tools)),
            "tool_choice": chat_tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.get("effort"),
        }

    def answer_schema(self) -> Json | None:
        match form := self.text.get("format"):
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"} if not form.get("schema"):
                return {"type": "object"}
            case {"type": "json_schema" | "json_object"}:
                return dict(required("text.format", form, "schema", dict))
        raise unsupported_kind("text.format", "format", form, "text, json_object or json_schema")

    def option_changes(self) -> Json:
        refuse_unsupported(self.prompt_cache_options, IN_CACHE_OPTIONS, inside="prompt_cache_options")
        changes: Json = {}
        if self.max_output_tokens is not None:
            if "max_new_tokens" in self.model_fields_set and self.max_new_tokens != self.max_output_tokens:
                raise InvalidRequestError(
                    "max_tokens", "it means the same as max_output_tokens; give only one"
                )
            changes["max_new_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            changes["logprobs"] = max(self.logprobs or 0, self.top_logprobs)
        if self.truncation == "auto":
            if self.on_context_full == "stop":
                raise InvalidRequestError("truncation", 'auto means the same as on_context_full: "slide"')
            changes["on_context_full"] = "slide"
        return changes


def _ask_for_verbosity(messages: list[Json], verbosity: Any) -> None:
    """Many templates take only one system message, so the sentence joins the first."""
    if verbosity not in ("low", "high"):
        raise InvalidRequestError("text.verbosity", "it must be low, medium or high")
    sentence = VERBOSITY_INSTRUCTIONS[verbosity]
    if messages and messages[0]["role"] in ("system", "developer"):
        messages[0]["content"] += f"\n{sentence}"
    elif messages:
        messages.insert(0, {"role": "system", "content": sentence})


def _drop_earlier_reasoning(messages: list[Json]) -> None:
    """The current turn is all that follows the user's last message."""
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    for message in messages[:last]:
        message.pop("reasoning_content", None)
