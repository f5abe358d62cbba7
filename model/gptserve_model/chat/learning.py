"""Learns how a model writes reasoning and tool calls, by rendering its template with values that stand out.

What surrounds those values is the format, so no family of models needs code of its own.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from gptserve_model.chat.formats import (
    ARGUMENTS,
    CALL_ID,
    DEFAULT_CALLS,
    NAME,
    NUMBER,
    SLOTS,
    TAG,
    CallFormat,
    ReasoningFormat,
)
from gptserve_model.chat.history import DefaultTools, Message, TemplateTools

QUESTION, ANSWER, THOUGHT, RESULT = "ProbeQuestion", "ProbeAnswer", "ProbeThought", "ProbeResult"
ASKED = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
THINKING = (
    ANSWERED | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT),
    ANSWERED | {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]},
)
NAMES = ("probe_one", "probe_two", "probe_six")
SHORT_IDS, LONG_ID = ("probeIdAa", "probeIdBb", "probeIdCc"), "call_with_a_long_id"
PROBE_ARGUMENTS = {"probe_key": "probe value"}
SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": SCHEMA}}
    for name in NAMES
]
AS_JSON = re.compile(r'\{\s*"probe_key"\s*:\s*"probe value"\s*\}')
SLOT_OF = {
    re.compile("|".join(NAMES)): NAME,
    re.compile("|".join(SHORT_IDS)): CALL_ID,
    AS_JSON: ARGUMENTS,
}
CLOSING_TAG = re.compile(r"</[\w:|-]+>|\[/[A-Z_]+\]")
MAX_TAGS_TRIED = 32  # Real templates have under 20, and each costs a rendering.

# It takes messages and further variables, and gives no text where the template refuses them.
Render = Callable[[list[Message], dict[str, Any]], str]


class Learner:
    """Probes one template. `ends` are the names of the tokens that end the model's turn."""

    def __init__(self, render: Render, source: str, ends: list[str]) -> None:
        self.render, self._source, self._ends = render, source, ends

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        return (
            next(filter(None, map(self._reasoning_as_rendered, THINKING)), None)
            or self._reasoning_by_its_tags()
        )

    def tool_use(self) -> TemplateTools | DefaultTools:
        """The template's own way, if it shows tools, calls with JSON arguments, and results."""
        shows_tools = "tools" in self._source and NAMES[0] in self.render([ASKED], {"tools": TOOLS})
        if shows_tools and not self._has_own_syntax():
            for no_content, as_text in product(("", None), (False, True)):
                way = TemplateTools(DEFAULT_CALLS, as_text, no_content)
                if (calls := self._call_format(way)) and RESULT in self.sample_with_tools(way):
                    takes_any_id = RESULT in self.sample_with_tools(way, LONG_ID)
                    return replace(way, calls=calls, short_ids=not takes_any_id)
        system = {"role": "system", "content": THOUGHT}
        return DefaultTools(has_system_turn=THOUGHT in self.render([system, ASKED], {}))

    def sample_with_tools(self, way: TemplateTools, id_: str = SHORT_IDS[0]) -> str:
        """A conversation with tools, a call and its result, but with no markers of reasoning."""
        result = {"role": "tool", "tool_call_id": id_, "name": NAMES[0], "content": RESULT}
        text = self.render([ASKED, way.message(_calling([id_])), result], {"tools": TOOLS})
        if self.reasoning:
            text = text.replace(self.reasoning.opening, "").replace(self.reasoning.closing, "")
        return text

    def _after_question(self, *turns: Message, **variables: Any) -> str:
        """What the template writes for these turns, or else to open one, from the end of the question on."""
        text = self.render([ASKED, *turns], variables | {"add_generation_prompt": not turns})
        return text.rpartition(QUESTION)[2] if QUESTION in text else ""

    def _has_own_syntax(self) -> bool:
        """Whether it takes arguments apart, to write them as XML, as Python or in any way but JSON."""
        text = self._after_question(
            TemplateTools(DEFAULT_CALLS).message(_calling(SHORT_IDS[:1])), tools=TOOLS
        )
        return "probe value" in text and not (AS_JSON.search(text) or str(PROBE_ARGUMENTS) in text)

    def _reasoning_as_rendered(self, turn: Message) -> ReasoningFormat | None:
        """Where the template writes a turn's reasoning, the markers are on either side of it."""
        text = self._after_question(turn)
        before, _, rest = text.partition(THOUGHT)
        between, found, _ = rest.partition(ANSWER)
        if not (found and TAG.search(between)):  # A template may also just print the turn's fields.
            return None
        prompt = self._after_question().rstrip()
        opening = before[len(prompt) :].strip() if before.startswith(prompt) else ""
        if not opening:  # The prompt has opened the reasoning itself.
            tags = list(TAG.finditer(before))
            opening = before[tags[-1].start() :].strip() if tags else before.strip().rpartition("\n")[2]
        return (
            ReasoningFormat(opening, between.strip(), between[len(between.rstrip()) :]) if opening else None
        )

    def _reasoning_by_its_tags(self) -> ReasoningFormat | None:
        """A pair of tags that the template cuts out of earlier answers, or writes to open a new one."""
        closings = list(dict.fromkeys(CLOSING_TAG.findall(self._source)))[:MAX_TAGS_TRIED]
        if not closings:
            return None
        prompts = [self._after_question(enable_thinking=on) for on in (True, False)]
        plain, _, ending = self._after_question(ANSWERED).partition(ANSWER)
        for closing in closings:
            opening = closing.replace("/", "", 1)
            if plain.rfind(opening) > plain.rfind(closing) and closing in ending:
                continue  # These tags go around the answer itself.
            thinking = ANSWERED | {"content": f"{opening}{THOUGHT}{closing}{ANSWER}"}
            earlier = self.render([ASKED, thinking, ASKED], {})
            is_cut_out = ANSWER in earlier and THOUGHT not in earlier
            if is_cut_out or any(opening in text for text in prompts) or opening + closing in plain:
                gaps = [text.rpartition(closing)[2] for text in (*prompts, plain) if closing in text]
                return ReasoningFormat(opening, closing, next(filter(str.isspace, gaps), ""))
        return None

    def _call_format(self, way: TemplateTools) -> CallFormat | None:
        one, three = (self._calls_with_slots(way, count) for count in (1, 3))
        if one.count(ARGUMENTS) != 1 or NAME not in one:
            return None
        between = three.split(ARGUMENTS)[1:-1]
        if len(set(between)) > 1:  # The calls are numbered.
            one, three = (re.sub("[0-9]+", NUMBER, text) for text in (one, three))

        places = [index for index, letter in enumerate(one) if letter in (NAME, ARGUMENTS)]
        start, end = places[0], places[-1] + 1
        if one[end - 1] == NAME:  # Only the character after it shows that a name is whole.
            if end == len(one) or SLOTS.match(one[end]):
                return None
            end += 1
        opening, call, closing = one[:start], one[start:end], one[end:]
        repeated = "{0}{1}(.*){1}\\1{1}{2}".format(*map(re.escape, (opening, call, closing)))
        parallel = re.fullmatch(repeated, three, re.DOTALL)
        # A template that gives each call a turn of its own has no way to write several in one.
        separator = parallel[1] if parallel and not any(end in parallel[1] for end in self._ends) else None
        return CallFormat(opening, call, separator, closing, *self._trigger(opening))

    def _calls_with_slots(self, way: TemplateTools, count: int) -> str:
        """What the model itself writes in a turn of calls: all from the prompt's end to the turn's end."""
        text = self._after_question(way.message(_calling(SHORT_IDS[:count])), tools=TOOLS)
        header = next((header for header in self._headers() if text.startswith(header.rstrip())), None)
        if not text or header is None:
            return ""
        text = text.removeprefix(header if text.startswith(header) else header.rstrip())
        if self.reasoning and self.reasoning.closing in text:
            text = text.partition(self.reasoning.closing)[2].lstrip()
        for pattern, slot in SLOT_OF.items():
            text = pattern.sub(slot, text)

        body, arguments, closing = text.rpartition(ARGUMENTS)
        # What also follows a plain answer belongs to the turn, and not to the calls.
        ending = self._after_question(ANSWERED, tools=TOOLS).rpartition(ANSWER)[2]
        endings = [ending, *(ending[tag.start() :] for tag in TAG.finditer(ending))]
        closing = closing.removesuffix(next(filter(closing.endswith, endings), ""))
        for end in self._ends:
            closing = closing.partition(end)[0]
        return body + arguments + closing.rstrip()

    def _headers(self) -> Iterator[str]:
        """What may stand between a question and the model's words: a prompt's end, or an answer's start."""
        prompt = self._after_question(tools=TOOLS)
        if self.reasoning:
            prompt = prompt.partition(self.reasoning.opening)[0].partition(self.reasoning.closing)[0]
        yield prompt
        if ANSWER in (answered := self._after_question(ANSWERED, tools=TOOLS)):
            yield answered.partition(ANSWER)[0]

    def _trigger(self, opening: str) -> tuple[str, bool]:
        """The least text that shows a call, and whether it must stand at the start of an answer."""
        fixed = SLOTS.split(opening)[0].lstrip()
        tag = TAG.match(fixed)
        if tag and tag[0] not in self._after_question(ANSWERED, tools=TOOLS):
            return tag[0], False
        # One token often holds both the quote and the name's start, and the grammar should choose that one.
        return fixed.rstrip(' "\n'), not any(map(str.isalpha, fixed.partition("{")[0]))


def _calling(ids: Sequence[str]) -> Message:
    arguments = json.dumps(PROBE_ARGUMENTS)
    calls = [
        {"id": id_, "function": {"name": name, "arguments": arguments}}
        for id_, name in zip(ids, NAMES, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
