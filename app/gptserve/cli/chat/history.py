"""The messages of a chat, of which the oldest are dropped when it outgrows the context."""

from bisect import bisect_left
from typing import Any

from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.turns import Turn, prepare_chat
from gptserve.engine.engine import Engine
from gptserve.engine.errors import ContextLengthError, validate
from gptserve.engine.options import GenerationOptions

# These shares of the context were set by hand.
ANSWER_SHARE = 0.25  # Exchanges are dropped once the prompt leaves less than this for the answer.
KEPT_SHARE = 0.5  # The prompt is then cut to this, so that the next few turns hit the prefix cache uncut.


class History:
    """The system prompt, and each question with its answer."""

    def __init__(
        self, engine: Engine, options: GenerationOptions, system: str, reasoning_effort: str | None
    ) -> None:
        self.system = system
        self.exchanges: list[tuple[str, str]] = []
        self.context = min(engine.model.context, engine.runner.capacity.tokens)
        self._engine, self._options, self._reasoning_effort = engine, options, reasoning_effort

    def prepare(self, question: str) -> tuple[Turn, int]:
        """The turn that answers it, and how many of the oldest exchanges were dropped to make room."""

        def tokens_without(dropped: int) -> int:
            return len(self._conversation(dropped, question).chat_prompt(self._engine.chat).ids)

        dropped, count = 0, len(self.exchanges)
        if tokens_without(0) > (1 - ANSWER_SHARE) * self.context:
            if (least := tokens_without(count)) >= self.context:
                raise ContextLengthError(
                    None, f"the message makes a prompt of {least} tokens, and the context is {self.context}"
                )
            kept_tokens = KEPT_SHARE * self.context
            dropped = bisect_left(range(count), True, key=lambda some: tokens_without(some) <= kept_tokens)
        (turn,) = prepare_chat(self._engine, self._conversation(dropped, question), self._options)
        del self.exchanges[:dropped]
        return turn, dropped

    def _conversation(self, dropped: int, question: str) -> ConversationFields:
        turns = [("system", self.system)] if self.system else []
        for asked, answered in self.exchanges[dropped:]:
            turns += [("user", asked), ("assistant", answered)]
        messages = [{"role": role, "content": content} for role, content in [*turns, ("user", question)]]
        fields: dict[str, Any] = {"messages": messages, "reasoning_effort": self._reasoning_effort}
        return validate(ConversationFields, fields)
