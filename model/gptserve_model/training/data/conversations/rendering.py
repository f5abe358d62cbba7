"""Makes the examples of a conversation: each answer, after the very prompt that the server would make."""

from dataclasses import dataclass, field, replace
from datetime import date

import numpy as np

from gptserve_model.chat.answers import Answers
from gptserve_model.chat.history import Message, TemplateTools, uses_tools
from gptserve_model.chat.prompts import ChatPrompts, Conversation
from gptserve_model.info import ModelInfo
from gptserve_model.training.data.conversations.dialogue import Dialogue
from gptserve_model.training.data.conversations.omissions import Kind
from gptserve_model.training.data.conversations.segments import SegmentTokenizer
from gptserve_model.training.data.examples import Example


@dataclass
class Rendering:
    """What is learnt of one conversation, and what is not."""

    examples: list[Example] = field(default_factory=list)
    omitted: set[Kind] = field(default_factory=set)
    excess_length: int = 0  # This is the length of the first example that did not fit.

    def add(self, prompt: list[int], answer: list[int]) -> None:
        """The last example grows, unless the template or the tokenizer has rewritten what it holds."""
        ids = np.array(prompt + answer, np.uint32)
        has_loss = np.arange(len(ids)) >= len(prompt)
        last = self.examples[-1] if self.examples else None
        if last and np.array_equal(last.ids, ids[: len(prompt)][: len(last.ids)]):
            has_loss[: len(last.ids)] = self.examples.pop().has_loss
        self.examples.append(Example(ids, has_loss))


class Renderer:
    """Renders conversations for one model, into examples of at most `context` tokens."""

    def __init__(self, model: ModelInfo, context: int, today: date) -> None:
        assert model.tokenizer
        tokenizer = SegmentTokenizer(model.tokenizer.definition)
        self._prompts = ChatPrompts(replace(model, tokenizer=tokenizer), today)
        self._answers = Answers(self._prompts, model.defaults.eos_ids)
        self._context = context

    def render(self, dialogue: Dialogue) -> Rendering:
        tools = [tool.for_template() for tool in dialogue.tools]
        start = Conversation([], dialogue.variables(self._prompts), tools=tools)
        rendering = Rendering()
        history: list[Message] = []
        for message, is_learnt in self._turns(dialogue):
            if is_learnt and not history:
                rendering.omitted.add("unasked")
            elif is_learnt and _is_empty(message):
                rendering.omitted.add("empty")
            elif is_learnt:
                exchange = self._answers.exchange(replace(start, messages=list(history)), message)
                if (length := len(exchange.prompt) + len(exchange.answer)) > self._context:
                    rendering.omitted.add("shortened" if rendering.examples else "too_long")
                    rendering.excess_length = length
                    return rendering
                rendering.omitted.update(exchange.unwritten)
                rendering.add(exchange.prompt, exchange.answer)
            history.append(message)
        if not rendering.examples:
            rendering.omitted = rendering.omitted or {"no_answer"}
        elif history[-1]["role"] != "assistant":
            rendering.omitted.add("unanswered")
        return rendering

    def _turns(self, dialogue: Dialogue) -> list[tuple[Message, bool]]:
        """Each message as the model would meet or write it, and whether it is an answer to learn."""
        messages = [one.for_template() | {"weight": one.weight} for one in dialogue.messages]
        if uses_tools(messages) and isinstance(tool_use := self._prompts.tool_use, TemplateTools):
            messages = tool_use.turns(messages)
        turns = []
        weight = 1
        for message in messages:
            if message["role"] == "assistant":  # A call that got a turn of its own has the weight before it.
                weight = message.get("weight", weight)
            message.pop("weight", None)
            turns.append((message, message["role"] == "assistant" and bool(weight)))
        return turns


def _is_empty(answer: Message) -> bool:
    return not (answer.get("tool_calls") or answer["content"].strip())
