"""The fields of a request that make up a conversation, and the prompt that they become."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from gptserve.engine.chat.rules import CallRules, TurnRules
from gptserve.engine.chat.tools import PastCall, ToolFields
from gptserve.engine.decoding.answer import Prompt
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.chat.prompts import ChatPrompts, Conversation, ReasoningState
from gptserve_model.errors import TextError

MAX_MESSAGES = 10_000  # It was set by hand, beyond any real chat, to bound the time that validation takes.
# These have fields of their own, so chat_template_kwargs may not set them.
RESERVED_VARIABLES = {
    "messages", "tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message",
}  # fmt: skip
REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
# Other servers read these fields of a message. Each has the advice for a client that sends it.
UNSUPPORTED_IN_A_MESSAGE = {
    "function_call": "; send tool_calls instead",
    "tools": "; send it as a field of the request instead",
    "prefix": "; send continue_final_message instead",
    "partial": "; send continue_final_message instead",
    "audio": "",
    "images": "",
}


class Message(BaseModel):
    """One turn. Its other fields, such as `name`, go to the template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[PastCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _no_legacy_results(cls, role: Any) -> Any:
        if role == "function":
            raise ValueError("the role function is not supported; send the role tool instead")
        return role

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]] | None)
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    def for_template(self) -> dict[str, Any]:
        fields = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        for name in fields.keys() & UNSUPPORTED_IN_A_MESSAGE.keys():
            if fields[name]:
                advice = UNSUPPORTED_IN_A_MESSAGE[name]
                raise InvalidRequestError("messages", f"the field {name} is not supported{advice}")
        if self.tool_calls:
            if self.role != "assistant":
                raise InvalidRequestError("messages", "only a message of the assistant can have tool_calls")
            fields["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if self.tool_call_id is not None:
            fields["tool_call_id"] = self.tool_call_id
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError("messages", f"a message of the role {self.role} needs content")
        # Clients and templates have several names for an earlier answer's reasoning.
        if reasoning := next((fields[name] for name in REASONING_NAMES if name in fields), None):
            fields |= {"reasoning_content": reasoning, "thinking": fields.get("thinking", reasoning)}
        texts = (self.content, fields.pop("refusal", None))
        content = "\n".join(text for text in texts if text and isinstance(text, str))
        return {"role": self.role.replace("developer", "system"), "content": content} | fields


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')


class ConversationFields(ToolFields):
    """A conversation in OpenAI's shape. The other APIs translate theirs into this."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool | None = Field(
        None, description="End with the start of the assistant's turn. On, unless a message is continued."
    )
    continue_final_message: bool = Field(False, description="Leave the last message open, and go on with it.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the chat template.")
    documents: list[dict[str, Any]] = Field([], fail_fast=True, description="For a template that reads them.")
    reasoning_effort: str | None = Field(None, description="none, or a level that the template reads.")

    def chat_prompt(self, prompts: ChatPrompts) -> Prompt:
        """The rendered and tokenized chat. This waits for the template, so keep it off the event loop."""
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError("continue_final_message", "it needs add_generation_prompt to be false")
        new_turn = self.add_generation_prompt is not False and not self.continue_final_message
        messages = [message.for_template() for message in self.messages]
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise InvalidRequestError("continue_final_message", "a message with calls cannot be continued")
        schemas = self.callable_tools()
        # A small model that is shown tools will write calls, so it sees none unless it may call one.
        tools = [tool.for_template() for tool in self.tools] if schemas else []
        variables = self._variables(prompts)
        conversation = Conversation(messages, variables, new_turn, self.continue_final_message, tools)
        try:
            ids = prompts.encode(conversation)
            turn = self._turn_rules(prompts, prompts.reasoning_after(conversation, ids), schemas)
        except TextError as error:
            raise InvalidRequestError("messages", str(error)) from None
        return Prompt(ids, new_turn=new_turn, field="messages", turn=turn)

    def _turn_rules(
        self, prompts: ChatPrompts, reasoning: ReasoningState, schemas: dict[str, dict[str, Any] | None]
    ) -> TurnRules | None:
        """None where the answer can only be text, which then costs nothing more than any other."""
        calls = None
        if schemas:
            parallel = self.parallel_tool_calls and not self.tool_choice.once and prompts.can_end_turn
            calls = CallRules(prompts.tool_use.calls, schemas, self.tool_choice.mode == "required", parallel)
        if reasoning == "over":
            return TurnRules(None, False, calls) if calls else None
        return TurnRules(prompts.reasoning, reasoning == "open", calls)

    def _variables(self, prompts: ChatPrompts) -> dict[str, Any]:
        if reserved := RESERVED_VARIABLES & self.chat_template_kwargs.keys():
            raise InvalidRequestError(
                "chat_template_kwargs", f"give {min(reserved)} as a field of the request"
            )
        variables: dict[str, Any] = {}
        if self.documents:
            if not prompts.reads("documents"):
                raise InvalidRequestError("documents", "the model's chat template does not read them")
            variables["documents"] = self.documents
        if effort := self.reasoning_effort:
            if effort != "none" and not (
                prompts.reads("reasoning_effort") or prompts.reads("enable_thinking")
            ):
                raise InvalidRequestError("reasoning_effort", "the model's chat template has no reasoning")
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | self.chat_template_kwargs
