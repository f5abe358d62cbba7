"""The fields of a request that make up a conversation, and the prompt that they become."""

from typing import Any

from pydantic import Field

from gptserve.engine.chat.rules import CallRules, TurnRules
from gptserve.engine.chat.tools import ToolFields
from gptserve.engine.decoding.answer import Prompt
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.chat.messages import Message
from gptserve_model.chat.prompts import ChatPrompts, Conversation, ReasoningState
from gptserve_model.chat.variables import VariableError, VariableFields
from gptserve_model.errors import TextError

MAX_MESSAGES = 10_000  # It was set by hand, beyond any real chat, to bound the time that validation takes.


class ConversationFields(VariableFields, ToolFields):
    """A conversation in OpenAI's shape. The other APIs translate theirs into this."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool | None = Field(
        None, description="End with the start of the assistant's turn. On, unless a message is continued."
    )
    continue_final_message: bool = Field(False, description="Leave the last message open, and go on with it.")

    def chat_prompt(self, prompts: ChatPrompts) -> Prompt:
        """The rendered and tokenized chat. This waits for the template, so keep it off the event loop."""
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError("continue_final_message", "it needs add_generation_prompt to be false")
        new_turn = self.add_generation_prompt is not False and not self.continue_final_message
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise InvalidRequestError("continue_final_message", "a message with calls cannot be continued")
        schemas = self.callable_tools()
        # A small model that is shown tools will write calls, so it sees none unless it may call one.
        tools = [tool.for_template() for tool in self.tools] if schemas else []
        try:
            messages = [message.for_template() for message in self.messages]
            variables = self.variables(prompts)
            conversation = Conversation(messages, variables, new_turn, self.continue_final_message, tools)
            ids = prompts.encode(conversation)
            turn = self._turn_rules(prompts, prompts.reasoning_after(conversation, ids), schemas)
        except VariableError as error:
            raise InvalidRequestError(error.field, str(error)) from None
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
