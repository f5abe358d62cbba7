"""The tokens that a model must write after a served prompt, to give a certain answer and stop."""

from dataclasses import dataclass, replace
from typing import Literal

from gptserve_model.chat.history import Message
from gptserve_model.chat.learning import ANSWER, ANSWERED, ASKED, QUESTION
from gptserve_model.chat.prompts import ChatPrompts, Conversation, Rendered
from gptserve_model.chat.turn_end import turn_end
from gptserve_model.errors import ChatError

Part = Literal["system", "reasoning", "text"]


@dataclass(frozen=True)
class Exchange:
    """A served prompt, and the answer to it up to and with its end of turn."""

    prompt: list[int]
    answer: list[int]
    unwritten: list[Part]  # The template has no place for these.


class Answers:
    """Finds each answer in what the template writes. `eos_ids` must include its end of turn."""

    def __init__(self, prompts: ChatPrompts, eos_ids: tuple[int, ...]) -> None:
        self._prompts = prompts
        self._eos_ids = frozenset(eos_ids)
        self._end = turn_end(prompts, eos_ids)

    def exchange(self, asked: Conversation, answer: Message) -> Exchange:
        """The tokens of the prompt for `asked`, and those with which a model would give `answer`."""
        prompts = self._prompts
        prompt = prompts.render(asked)
        prompt_ids = prompts.tokenize(prompt)
        if not prompt_ids:
            raise ChatError("the model's chat template made an empty prompt of them")
        thought, text = self._thought_and_text(answer)
        whole = prompts.render(_answered(asked, answer))
        said = Rendered(whole.text.removeprefix(prompt.text), whole.escaped.removeprefix(prompt.escaped))
        follows = whole.text.startswith(prompt.text) and whole.escaped.startswith(prompt.escaped)
        if not follows:
            said = self._on_its_own(asked, answer)
        if prompts.reasoning and (not follows or thought not in said.text):
            said = self._with_reasoning(said, thought, asked, prompt_ids)

        first = asked.messages[0]
        written: dict[Part, bool] = {
            "system": first["role"] != "system" or first["content"].strip() in prompt.text,
            "reasoning": thought in said.text,
            "text": text in said.text,
        }
        unwritten = [part for part, is_written in written.items() if not is_written]
        return Exchange(prompt_ids, self._ids_after(prompt, prompt_ids, said), unwritten)

    def _thought_and_text(self, answer: Message) -> tuple[str, str]:
        """Reasoning is in a field of its own, or between the model's markers at the start of the content."""
        thought, text = str(answer.get("reasoning_content") or ""), answer.get("content") or ""
        markers = self._prompts.reasoning
        if markers and not thought and markers.closing in text:
            thought, _, text = text.partition(markers.closing)
            thought = thought.strip().removeprefix(markers.opening)
        return thought.strip(), text.strip()

    def _on_its_own(self, asked: Conversation, answer: Message) -> Rendered:
        """The answer after a bare question, for a template that changes a prompt once it is answered."""
        bare = replace(asked, messages=[ASKED])
        opened, plain, whole = map(
            self._prompts.render, (bare, _answered(bare, ANSWERED), _answered(bare, answer))
        )
        header = _after_question(opened.text)
        headers = [header, _after_question(plain.text).partition(ANSWER)[0], header.rstrip()]
        if markers := self._prompts.reasoning:
            headers.insert(1, header.partition(markers.opening)[0].partition(markers.closing)[0])
        text, escaped = _after_question(whole.text), _after_question(whole.escaped)
        for header in headers:
            if text and text.startswith(header):
                return Rendered(text.removeprefix(header), escaped.removeprefix(header))
        raise ChatError("the chat template writes this answer in a way that cannot follow its own prompt")

    def _with_reasoning(self, said: Rendered, thought: str, asked: Conversation, ids: list[int]) -> Rendered:
        """Many templates cut reasoning out of every answer, although their models must write it."""
        markers = self._prompts.reasoning
        assert markers
        state = self._prompts.reasoning_after(asked, ids)
        if state == "possible" and thought in said.text:
            return said
        escape = self._prompts.control_tokens.escaped

        def rewritten(turn: str, thought: str) -> str:
            for closing in (markers.closing, escape(markers.closing)):
                if closing in turn:
                    turn = turn.partition(closing)[2].lstrip()
            if state == "over":
                return turn
            opening = "" if state == "open" else f"{markers.opening}\n"
            lines = f"{thought}\n" if thought else ""
            return opening + lines + markers.closing + markers.gap + turn

        return Rendered(rewritten(said.text, thought), rewritten(said.escaped, escape(thought)))

    def _ids_after(self, prompt: Rendered, prompt_ids: list[int], said: Rendered) -> list[int]:
        """The ids of `said`, as far as the token at which the served model stops."""
        end, control_ids = self._end, self._prompts.control_tokens.ids
        assert end.token is not None
        ids = self._continuation(prompt, prompt_ids, said)
        for index, id_ in enumerate(ids):
            if id_ in self._eos_ids and id_ in control_ids:
                return ids[: index + 1]
        # The template writes no end, or an ordinary token, which could merge with the answer's last one.
        bare = Rendered(said.text.removesuffix(end.text), said.escaped.removesuffix(end.text))
        ids = self._continuation(prompt, prompt_ids, bare)
        if early := self._eos_ids.intersection(ids):
            raise ChatError(f"an answer holds the token {min(early)}, at which the served model stops")
        return [*ids, end.token]

    def _continuation(self, prompt: Rendered, prompt_ids: list[int], said: Rendered) -> list[int]:
        """A model cannot take back the prompt's last token, so an answer that merges with it starts anew."""
        ids = self._prompts.tokenize(Rendered(prompt.text + said.text, prompt.escaped + said.escaped))
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        return self._prompts.tokenize(said)


def _answered(asked: Conversation, answer: Message) -> Conversation:
    return replace(asked, messages=[*asked.messages, answer], add_generation_prompt=False)


def _after_question(text: str) -> str:
    return text.partition(QUESTION)[2]
