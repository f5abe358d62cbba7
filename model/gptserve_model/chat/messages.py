"""Messages and tools in OpenAI's shape, as a request or a training file has them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from gptserve_model.errors import ChatError
from gptserve_model.nesting import TOO_DEEP, is_too_deep

# OpenAI allows 64 letters, digits, underscores and hyphens. MCP's names are longer, and may have the rest.
TOOL_NAME = "[A-Za-z0-9_.:/-]{1,128}"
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


class Function(BaseModel):
    """What a tool is called, what it does, and the JSON Schema of its arguments."""

    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Arguments fit the schema whether or not this is set.")

    @model_validator(mode="before")
    @classmethod
    def _the_schema_is_not_dropped(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for name in ("input_schema", "inputSchema", "schema", "arguments"):
                if values.get(name) and not values.get("parameters"):
                    raise ValueError(f"the schema of the arguments goes in parameters, and not in {name}")
            if is_too_deep(values):
                raise ValueError(f"it is {TOO_DEEP}")
        return values


class Tool(BaseModel):
    """A function that the model may call."""

    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """Many templates fail on a tool that lacks a description or parameters."""
        function = self.function
        parameters = function.parameters or {"type": "object", "properties": {}}
        fields = {"name": function.name, "description": function.description or "", "parameters": parameters}
        return {"type": "function", "function": fields}


class FunctionCall(BaseModel):
    """The function that was called. Its arguments are JSON text, or the object itself."""

    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(BaseModel):
    """A call in an earlier turn of the assistant."""

    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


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
                raise ChatError(f"the field {name} is not supported{advice}")
        if self.tool_calls:
            if self.role != "assistant":
                raise ChatError("only a message of the assistant can have tool_calls")
            fields["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if self.tool_call_id is not None:
            fields["tool_call_id"] = self.tool_call_id
        if self.content is None and self.role != "assistant":
            raise ChatError(f"a message of the role {self.role} needs content")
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
