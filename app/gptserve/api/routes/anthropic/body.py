"""The fields of a request for a message."""

from typing import Any, ClassVar

from pydantic import Field, SkipValidation

from gptserve.api.intake.unsupported import IN_OUTPUT_CONFIG, ON_MESSAGES, refuse_unsupported
from gptserve.api.routes.anthropic.content import chat_messages, chat_tool, chat_tool_choice, plain_text
from gptserve.api.routes.translating.body import Json, TranslatedBody, required, unsupported_kind
from gptserve.engine.chat.conversation import MAX_MESSAGES
from gptserve.engine.errors import InvalidRequestError

# A template takes an effort and no budget. These bounds were set by hand, from Anthropic's least of 1,024.
EFFORT_UP_TO_BUDGET = {"low": 2048, "medium": 8192}


class MessageBody(TranslatedBody):
    """A conversation, and how to answer it."""

    UNSUPPORTED = ON_MESSAGES
    OWN_NAMES: ClassVar[dict[str, str]] = {
        "max_new_tokens": "max_tokens",
        "json_schema": "output_config.format",
        "reasoning_effort": "thinking or output_config.effort",
        "stop": "stop_sequences",
    }

    messages: list[Json] = Field(
        min_length=1,
        max_length=MAX_MESSAGES,
        fail_fast=True,
        description="If the last is the assistant's, the answer goes on with it.",
    )
    system: SkipValidation[str | list[Json]] = ""
    tools: list[Json] = Field([], fail_fast=True, description="Each has a name and an input_schema.")
    tool_choice: Json = Field({"type": "auto"}, description="Of type auto, any, tool or none.")
    thinking: Json = Field({"type": "adaptive"}, description="Of type adaptive, enabled or disabled.")
    output_config: Json = Field({}, description="The answer's format, and the effort to think with.")
    output_format: Json | None = Field(None, description="The older name of output_config.format.")
    metadata: Json = Field({}, description="Its user_id scopes the prefix cache, as cache_salt does.")

    @property
    def cache_keys(self) -> list[Any]:
        user_id = self.metadata.get("user_id")
        return super().cache_keys if user_id is None else [*super().cache_keys, {"user_id": user_id}]

    @property
    def omits_thinking(self) -> bool:
        return self.thinking.get("display") == "omitted"

    def chat_fields(self) -> Json:
        messages = chat_messages(self.messages)
        last = messages[-1]
        is_prefill = last["role"] == "assistant" and not (self.model_extra or {}).get("add_generation_prompt")
        if is_prefill and last["tool_calls"]:
            raise InvalidRequestError("messages", "a tool_use must be followed by the user's tool_result")
        if system := plain_text("system", self.system):
            messages.insert(0, {"role": "system", "content": system})
        return {
            "messages": messages,
            "continue_final_message": is_prefill,
            "tools": list(map(chat_tool, self.tools)),
            "tool_choice": chat_tool_choice(self.tool_choice),
            "parallel_tool_calls": not self.tool_choice.get("disable_parallel_tool_use"),
            "reasoning_effort": self._reasoning_effort(),
        }

    def answer_schema(self) -> Json | None:
        form = self.output_config.get("format")
        if form is None:
            form = self.output_format
        elif self.output_format not in (None, form):
            raise InvalidRequestError(
                "output_format", "it means the same as output_config.format; give only one"
            )
        match form:
            case None:
                return None
            case {"type": "json_schema"}:
                return dict(required("output_config.format", form, "schema", dict))
        raise unsupported_kind("output_config.format", "format", form, "json_schema")

    def _reasoning_effort(self) -> Any:
        """None leaves it to the template whether the model thinks."""
        refuse_unsupported(self.output_config, IN_OUTPUT_CONFIG, inside="output_config")
        effort = self.output_config.get("effort")
        match self.thinking:
            case {"type": "adaptive"}:
                return effort
            case {"type": "disabled"} if effort in (None, "high"):  # High is Anthropic's default.
                return "none"
            case {"type": "disabled"}:
                raise InvalidRequestError("output_config.effort", "it applies to thinking, which is disabled")
            case {"type": "enabled", "budget_tokens": int(budget)}:
                fitting = (name for name, most in EFFORT_UP_TO_BUDGET.items() if budget <= most)
                return effort or next(fitting, "high")
            case {"type": "enabled"}:
                raise InvalidRequestError("thinking", "enabled needs budget_tokens, as an integer")
        raise unsupported_kind("thinking", "thinking", self.thinking, "adaptive, enabled or disabled")
