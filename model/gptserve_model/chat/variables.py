"""The fields beside a conversation's messages that become variables of the chat template."""

from typing import Any

from pydantic import BaseModel, Field

from gptserve_model.chat.prompts import ChatPrompts
from gptserve_model.errors import ChatError

# These have fields of their own, so chat_template_kwargs may not set them.
RESERVED_VARIABLES = {
    "messages", "tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message",
}  # fmt: skip


class VariableError(ChatError):
    """A field that the template cannot be given."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class VariableFields(BaseModel):
    """A request and a line of a training file both have these."""

    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the chat template.")
    documents: list[dict[str, Any]] = Field([], fail_fast=True, description="For a template that reads them.")
    reasoning_effort: str | None = Field(None, description="none, or a level that the template reads.")

    def variables(self, prompts: ChatPrompts) -> dict[str, Any]:
        if reserved := RESERVED_VARIABLES & self.chat_template_kwargs.keys():
            raise VariableError("chat_template_kwargs", f"give {min(reserved)} as a field of the request")
        variables: dict[str, Any] = {}
        if self.documents:
            if not prompts.reads("documents"):
                raise VariableError("documents", "the model's chat template does not read them")
            variables["documents"] = self.documents
        if effort := self.reasoning_effort:
            if effort != "none" and not (
                prompts.reads("reasoning_effort") or prompts.reads("enable_thinking")
            ):
                raise VariableError("reasoning_effort", "the model's chat template has no reasoning")
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | self.chat_template_kwargs
