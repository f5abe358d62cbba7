"""Makes the examples of a conversation: each answer, after the very prompt that the server would make."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import accumulate, islice

import numpy as np

from gptserve_model.chat.answers import Answers, before_answer
from gptserve_model.chat.history import Message, TemplateTools, uses_tools
from gptserve_model.chat.prompts import ChatPrompts, Conversation
from gptserve_model.info import ModelInfo
from gptserve_model.training.data.conversations.dialogue import Dialogue, naming
from gptserve_model.training.data.conversations.omissions import Kind
from gptserve_model.training.data.conversations.segments import SegmentTokenizer
from gptserve_model.training.data.examples import Example

# Set by hand. A batch hides the cost of a call, and takes a small part of the template's time limit.
BATCH_ANSWERS, BATCH_CHARACTERS = 256, 1 << 19
LIKELY_TOKEN_CHARACTERS = 6  # English has about 4. An answer beyond this is rendered only if it is reached.


@dataclass
class Rendering:
    """What is learnt of one conversation, and what is not."""

    examples: list[Example] = field(default_factory=list)
    omitted: set[Kind] = field(default_factory=set)
    excess_length: int = 0  # If even the first answer does not fit, this is its example's length.

    def add(self, prompt: list[int], answer: list[int]) -> None:
        """The last example grows, unless the template or the tokenizer has rewritten what it holds."""
        ids = np.array(prompt + answer, np.uint32)
        has_loss = np.arange(len(ids)) >= len(prompt)
        last = self.examples[-1] if self.examples else None
        if last and np.array_equal(last.ids, ids[: len(prompt)][: len(last.ids)]):
            has_loss[: len(last.ids)] = self.examples.pop().has_loss
        self.examples.append(Example(ids, has_loss))


@dataclass
class _Plan:
    """A conversation whose answers are about to be rendered."""

    where: str
    dialogue: Dialogue
    whole: Conversation
    answers: dict[int, Message] = field(default_factory=dict)  # These are to be learnt, by their places.
    omitted: set[Kind] = field(default_factory=set)

    def up_to(self, place: int) -> Conversation:
        messages = [*self.whole.messages[:place], self.answers[place]]
        return Conversation(
            messages, self.whole.variables, add_generation_prompt=False, tools=self.whole.tools
        )


class Renderer:
    """Renders conversations for one model, into examples of at most `context` tokens."""

    def __init__(self, model: ModelInfo, context: int, today: date) -> None:
        assert model.tokenizer
        self._tokenizer = SegmentTokenizer(model.tokenizer.definition)
        self._prompts = ChatPrompts(replace(model, tokenizer=self._tokenizer), today)
        self._answers = Answers(self._prompts, model)
        self._context = context

    def render(self, dialogues: Iterable[tuple[str, Dialogue]]) -> Iterator[tuple[str, Dialogue, Rendering]]:
        """Each conversation with its place and its examples.

        They go through the template's process and the tokenizer in batches, since a call to either costs
        more than a short conversation does.
        """
        plans: list[_Plan] = []
        ahead: dict[tuple[int, int], Conversation] = {}
        characters = 0
        for where, dialogue in dialogues:
            with naming(where):
                plan = self._plan(where, dialogue)
            lengths = list(accumulate(len(message["content"]) for message in plan.whole.messages))
            for place in islice(plan.answers, BATCH_ANSWERS):
                if lengths[place] <= LIKELY_TOKEN_CHARACTERS * self._context:
                    ahead[len(plans), place] = plan.up_to(place)
                    characters += lengths[place]
            plans.append(plan)
            characters += sum(lengths[-1:])
            if max(len(plans), len(ahead)) >= BATCH_ANSWERS or characters >= BATCH_CHARACTERS:
                yield from self._render_batch(plans, ahead)
                plans, ahead, characters = [], {}, 0
        yield from self._render_batch(plans, ahead)

    def _plan(self, where: str, dialogue: Dialogue) -> _Plan:
        turns = self._turns(dialogue)
        tools = [tool.for_template() for tool in dialogue.tools]
        messages = [message for message, _ in turns]
        plan = _Plan(where, dialogue, Conversation(messages, dialogue.variables(self._prompts), tools=tools))
        for place, (message, is_learnt) in enumerate(turns):
            if is_learnt and not place:
                plan.omitted.add("unasked")
            elif is_learnt and _is_empty(message):
                plan.omitted.add("empty")
            elif is_learnt:
                plan.answers[place] = self._answers.with_reasoning_apart(message)
        if not plan.answers:
            plan.omitted = plan.omitted or {"no_answer"}
        elif messages[-1]["role"] != "assistant":
            plan.omitted.add("unanswered")
        if dialogue.had_separators:
            plan.omitted.add("separators")
        return plan

    def _render_batch(
        self, plans: list[_Plan], ahead: dict[tuple[int, int], Conversation]
    ) -> Iterator[tuple[str, Dialogue, Rendering]]:
        """`ahead` has the answers that are likely to fit, by the number of their plan and their place."""
        prompts = self._prompts.render_batch(list(map(before_answer, ahead.values())))
        wholes = self._prompts.render_batch(list(ahead.values()))
        self._tokenizer.prepare([rendered.text for rendered in prompts + wholes if rendered])
        ready = dict(zip(ahead, zip(prompts, wholes, strict=True), strict=True))
        for number, plan in enumerate(plans):
            rendering = Rendering(omitted=plan.omitted)
            for place in plan.answers:
                with naming(plan.where):
                    prompt, whole = ready.get((number, place), (None, None))
                    exchange = self._answers.exchange(plan.up_to(place), prompt, whole)
                if (length := len(exchange.prompt) + len(exchange.answer)) > self._context:
                    rendering.omitted.add("shortened" if rendering.examples else "too_long")
                    rendering.excess_length = 0 if rendering.examples else length
                    break
                rendering.omitted.update(exchange.unwritten)
                rendering.add(exchange.prompt, exchange.answer)
            yield plan.where, plan.dialogue, rendering

    def _turns(self, dialogue: Dialogue) -> list[tuple[Message, bool]]:
        """Each message as the model would meet or write it, and whether it is an answer to learn."""
        messages = [one.for_template() | {"weight": one.weight} for one in dialogue.messages]
        if uses_tools(messages) and isinstance(tool_use := self._prompts.tool_use, TemplateTools):
            messages = tool_use.turns(messages)
        turns = []
        weight = 1.0
        for message in messages:
            # Of the turns that parallel calls were split into, only the first has the message's weight.
            if message["role"] == "assistant":
                weight = message.get("weight", weight)
            message.pop("weight", None)
            turns.append(({"content": ""} | message, message["role"] == "assistant" and bool(weight)))
        return turns


def _is_empty(answer: Message) -> bool:
    return not (answer.get("tool_calls") or answer["content"].strip())
