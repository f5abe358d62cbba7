"""A conversation as the token ids that transformers would give, except that messages are always text."""

import secrets
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from itertools import islice
from typing import Any, Literal

from gptserve_model.chat.control_tokens import ControlTokens
from gptserve_model.chat.formats import ReasoningFormat
from gptserve_model.chat.history import (
    DefaultTools,
    Message,
    TemplateTools,
    Tool,
    uses_tools,
    with_arguments_read,
)
from gptserve_model.chat.learning import Learner
from gptserve_model.chat.template import ChatTemplate, RefusedError
from gptserve_model.errors import ChatError
from gptserve_model.info import ModelInfo
from gptserve_model.tokenizers.tokenizer import Tokenizer

# Rendering these shows which added tokens a template writes around each role's turn.
PROBE_MESSAGES = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
PROMPT_END_TOKENS = 64  # These hold a marker of reasoning, even at one token to a byte.

ReasoningState = Literal["open", "possible", "over"]


@dataclass(frozen=True)
class Conversation:
    """What a chat template is given. The switches mean what they do in transformers.

    Tools, calls and results have OpenAI's shape, whatever the template wants.
    """

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Tool] = field(default_factory=list)


@dataclass(frozen=True)
class Rendered:
    """What a template wrote, and the same with placeholders, in which every control token is its own."""

    text: str
    escaped: str

    def without_suffix(self, suffix: str) -> "Rendered":
        return Rendered(self.text.removesuffix(suffix), self.escaped.removesuffix(suffix))


class ChatPrompts:
    """Makes one model's prompts. Any thread may call it, and a call blocks while the template renders."""

    def __init__(self, model: ModelInfo, today: date | None = None) -> None:
        """A template that writes the date gets `today`, or else the real one."""
        self._model = model
        self._template = ChatTemplate(model.defaults.chat_template or "", today)

    def reads(self, variable: str) -> bool:
        """Whether the template could be affected by this variable."""
        return variable in self._template.source

    @property
    def can_end_turn(self) -> bool:
        """Whether the model has a token with which to say that it has no more to add."""
        return bool(self._model.defaults.eos_ids)

    def encode(self, conversation: Conversation) -> list[int]:
        """The prompt's token ids. The template writes every special token itself, BOS included."""
        ids = self.tokenize(self.render(conversation))
        if not ids:
            raise ChatError("the model's chat template made an empty prompt of them")
        return ids

    def render(self, conversation: Conversation) -> Rendered:
        """The prompt's text."""
        if not self._template.source:
            raise ChatError(
                f"{self._model.name} has no chat template; "
                "give it one with --chat-template, or send a prompt to /v1/completions"
            )
        texts = list(map(self._render, self._forms(conversation)))
        return Rendered(texts[0], texts[-1])

    def render_batch(self, conversations: list[Conversation]) -> list[Rendered | None]:
        """Many prompts of whole messages at once. Where there is none, `render` gives it or the reason."""
        groups = []
        for conversation in conversations:
            try:
                groups.append(list(map(self._variables, self._forms(conversation))))
            except ChatError:
                groups.append([])
        texts = iter(self._template.render_batch([variables for group in groups for variables in group]))
        results: list[Rendered | None] = []
        for group in groups:
            own = list(islice(texts, len(group)))
            results.append(Rendered(own[0], own[-1]) if own and own[0] and own[-1] else None)
        return results

    def tokenize(self, rendered: Rendered) -> list[int]:
        return self.control_tokens.encode(rendered.text, rendered.escaped)

    def _forms(self, conversation: Conversation) -> list[Conversation]:
        """The conversation as the template takes it, and then with placeholders if it needs any."""
        given = adapted = conversation
        if given.tools or uses_tools(given.messages):
            # JSON text can spell any character as an escape, so it is read before it is looked through.
            given = replace(given, messages=list(map(with_arguments_read, given.messages)))
            messages, tools = self.tool_use.adapt(given.messages, given.tools)
            adapted = replace(given, messages=messages, tools=tools)
        escaped = self._escaped(given)
        if escaped == given:  # Nothing in it could begin a control token.
            return [adapted]
        return [adapted, escaped if adapted is given else self._escaped(adapted)]

    @cached_property
    def tool_use(self) -> TemplateTools | DefaultTools:
        """How tools are shown to the model, and how it calls them."""
        return self._learner.tool_use()

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """The markers of the model's reasoning, if its template knows any."""
        return self._learner.reasoning

    def reasoning_after(self, conversation: Conversation, ids: list[int]) -> ReasoningState:
        """Whether the answer to this prompt begins inside reasoning, may begin some, or has none."""
        markers, tokenizer = self.reasoning, self._model.tokenizer
        if not (markers and tokenizer):
            return "over"
        if conversation.continue_final_message:
            begun = conversation.messages[-1]["content"] or ""
            return "open" if begun.rfind(markers.opening) > begun.rfind(markers.closing) else "over"
        end = tokenizer.decode(ids[-PROMPT_END_TOKENS:]).rstrip()
        if end.endswith(markers.closing):
            return "over"
        return "open" if end.endswith(markers.opening) else "possible"

    def _escaped(self, conversation: Conversation) -> Conversation:
        control = self.control_tokens
        return replace(
            conversation,
            messages=[control.escaped(turn) | {"role": turn["role"]} for turn in conversation.messages],
            variables=control.escaped(conversation.variables),
            tools=control.escaped(conversation.tools),
        )

    def _render(self, conversation: Conversation) -> str:
        if not conversation.continue_final_message:
            return self._template.render(self._variables(conversation))
        # The prompt ends where a mark after the last message lands. The space shows if the template trims.
        *earlier, last = conversation.messages
        mark = secrets.token_hex(16)
        marked = replace(conversation, messages=[*earlier, last | {"content": f"{last['content']}{mark} "}])
        text, found, rest = self._template.render(self._variables(marked)).rpartition(mark)
        if not found:
            raise ChatError("the model's chat template leaves out the last one, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        return {
            "tools": conversation.tools or self._no_tools,
            "documents": None,
            **self._model.defaults.chat_tokens,
            **conversation.variables,
            "messages": conversation.messages,
            "add_generation_prompt": conversation.add_generation_prompt,
        }

    @cached_property
    def _no_tools(self) -> list[Tool] | None:
        """transformers gives None, but a template that was written only for tools needs a list."""
        if not self.reads("tools"):
            return None
        takes_none = _probe(
            self._template, self._model.defaults.chat_tokens, PROBE_MESSAGES[1:2], {"tools": None}
        )
        return None if takes_none else []

    @cached_property
    def _learner(self) -> Learner:
        tokenizer = self._model.tokenizer
        ends = [tokenizer.label(id_) for id_ in self._model.defaults.eos_ids] if tokenizer else []
        render = partial(_probe, self._template, self._model.defaults.chat_tokens | {"tools": self._no_tools})
        return Learner(render, self._template.source, [end for end in ends if end.strip()])

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The special tokens, and the added ones that mark turns although nobody declared them special."""
        tokenizer = self._model.tokenizer
        if tokenizer is None:
            raise ChatError(f"{self._model.name} has no tokenizer, so it cannot chat")
        eos_ids = tokenizer.added.keys() & self._model.defaults.eos_ids
        return ControlTokens(tokenizer, tokenizer.special_ids | eos_ids | self._turn_markers(tokenizer))

    def _turn_markers(self, tokenizer: Tokenizer) -> set[int]:
        """The added tokens that the template writes, apart from plain words and white space."""
        # Many templates have no system turn.
        probes = (PROBE_MESSAGES, PROBE_MESSAGES[1:], PROBE_MESSAGES[1:2])
        sample = "".join(self._learner.render(messages, {}) for messages in probes)
        if isinstance(self.tool_use, TemplateTools):
            sample += self._learner.sample_with_tools(self.tool_use)
        return {
            id_
            for id_, token in tokenizer.added.items()
            if token.content in sample and not all(c.isalnum() or c.isspace() for c in token.content)
        }


def _probe(
    template: ChatTemplate, usual: dict[str, Any], messages: list[Message], variables: dict[str, Any]
) -> str:
    """What the template writes, or nothing if it refuses."""
    try:
        return template.render(
            {"documents": None, "add_generation_prompt": False, **usual, **variables, "messages": messages}
        )
    except RefusedError:
        return ""
