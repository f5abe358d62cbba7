"""The tools that a request offers, and its choice among them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from gptserve.engine.errors import InvalidRequestError
from gptserve_model.chat.messages import Tool

MAX_TOOLS = 512  # It was set by hand, at four times OpenAI's limit, to bound the time that compiling takes.


class ToolChoice(BaseModel):
    """Whether the answer may or must be calls, and of which tools. Each of OpenAI's forms is read as this."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: list[str] | None = None  # Without them, any tool may be called.
    once: bool = False  # A function that is named is called exactly once.

    @classmethod
    def read(cls, value: Any) -> Self:
        match value:
            case "none" | "auto" | "required":
                return cls(mode=value)
            case {"function": {"name": str(name)}} if value.get("type", "function") == "function":
                return cls(mode="required", names=[name], once=True)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
                return cls(mode=mode, names=list(map(_name_of, tools)))
        raise ValueError(
            'it must be none, auto, required, {"type": "function", "function": {"name": "..."}} '
            'or {"type": "allowed_tools", "allowed_tools": {"mode": "...", "tools": [...]}}'
        )


def _name_of(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError('each allowed tool must be {"type": "function", "function": {"name": "..."}}')


class ToolFields(BaseModel):
    """The fields of a request that are about tools."""

    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True, description="Functions to call.")
    tool_choice: ToolChoice = Field(
        default_factory=ToolChoice, description="none, auto, required, or which tools."
    )
    parallel_tool_calls: bool = Field(True, description="With false, an answer has one call at most.")

    @model_validator(mode="before")
    @classmethod
    def _null_is_left_out(cls, values: Any) -> Any:
        if isinstance(values, dict) and None in values.values():
            return {name: value for name, value in values.items() if value is not None}
        return values

    @field_validator("tool_choice", mode="plain", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _any_form_of_choice(cls, value: Any) -> ToolChoice:
        if isinstance(value, ToolChoice):
            return value
        return ToolChoice.read(value or "auto")

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[Tool]) -> list[Tool]:
        seen = set()
        for tool in tools:
            if tool.function.name in seen:
                raise ValueError(f"two tools are named {tool.function.name}")
            seen.add(tool.function.name)
        return tools

    def callable_tools(self) -> dict[str, dict[str, Any] | None]:
        """The schema of each tool that the answer may call, by its name."""
        choice = self.tool_choice
        schemas = {tool.function.name: tool.function.parameters for tool in self.tools}
        if choice.names is not None:
            if unknown := [name for name in choice.names if name not in schemas]:
                raise InvalidRequestError("tool_choice", f"there is no {unknown[0]!a:.140} among the tools")
            schemas = {name: schemas[name] for name in choice.names}
        if choice.mode == "required" and not schemas:
            raise InvalidRequestError("tool_choice", "it requires a call, but there is no tool to call")
        return {} if choice.mode == "none" else schemas
